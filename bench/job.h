// What each benchmark hands in, and the data and checks that they share.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "longfold/codec.h"

namespace longfold::bench {

struct Settings {
  Device device{"cpu"};
  std::optional<std::int64_t> tokens{};
  std::vector<Format> formats{Format::kF16, Format::kInt8, Format::kInt4, Format::kTq4};
  /// Calls rotate over this much memory, so that no cache of the processor holds what they read.
  std::int64_t rotation_bytes = std::int64_t{512} << 20;

  bool on_gpu() const { return device.info().backend != "cpu"; }
  int copies_to_rotate(std::int64_t bytes_each) const;
};

/// A call that has been checked, and is ready to be timed.
struct Job {
  std::function<void(int copy)> call;
  int copies = 1;
  double error = 0;
  std::int64_t bytes = 0;  ///< That one call must read, if those bound it.
  std::int64_t flops = 0;
  std::optional<int> calls_per_round{};  ///< If unset, enough to outweigh the start of a round.
  std::function<void()> before_round = [] {};
};

struct Entry {
  std::string name;
  std::function<Job()> prepare;  ///< Throws if the result is wrong.
};

std::vector<Entry> attention_entries(const Settings& settings);
std::vector<Entry> delta_rule_entries(const Settings& settings);

/// Normal elements on the host. Each vector starts one place further in a random series, which is quick to draw.
Tensor random_vectors(DType dtype, const Shape& shape, unsigned seed);

/// Part [first, first + count) of an axis.
Tensor narrow(const Tensor& tensor, int axis, std::int64_t first, std::int64_t count);

/// The relative error. Throws if it is beyond the bound.
double checked_error(const Tensor& found, const Tensor& expected, double bound);

}  // namespace longfold::bench
