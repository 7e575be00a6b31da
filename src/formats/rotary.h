// RoPE as kernels see it: a vector is pairs of dimensions, each of which turns at its own rate.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "longfold/rope.h"

namespace longfold::core {

/// The pairs that turn come first. The rest are neighbouring dimensions.
class Rotary {
 public:
  /// One that turns nothing.
  explicit Rotary(int dim);
  /// Validates `rope`.
  Rotary(std::string_view operation, const Rope& rope, int dim);

  int pairs() const { return static_cast<int>(rates_.size()); }
  int turning_pairs() const { return turning_pairs_; }
  /// Pair i below this is dimensions i and i + split_pairs(); any other is 2i and 2i + 1.
  int split_pairs() const { return split_pairs_; }
  std::array<int, 2> dimensions(int pair) const {
    return pair < split_pairs_ ? std::array{pair, pair + split_pairs_} : std::array{2 * pair, 2 * pair + 1};
  }

  /// The angle in units of 2^-64 turns. Whole turns wrap away, so it is as exact at any position as at the first.
  std::uint64_t phase(int pair, std::int64_t position) const {
    return rates_[pair] * static_cast<std::uint64_t>(position);
  }
  /// The same in radians, from -pi to pi.
  double angle(int pair, std::int64_t position) const;

  /// From the order of pairs, before RoPE, to the order of dimensions, after it; and back. Neither applies the
  /// attention factor.
  std::vector<double> turned(std::span<const double> pairs, std::int64_t position) const;
  std::vector<double> unturned(std::span<const double> vector, std::int64_t position) const;

 private:
  std::vector<std::uint64_t> rates_;
  int turning_pairs_ = 0;
  int split_pairs_ = 0;
};

}  // namespace longfold::core
