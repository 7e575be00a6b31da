// Arrays, devices and float64 attention for the tests. It uses nothing of the library but its public API.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "longfold/cache.h"
#include "longfold/error.h"

namespace longfold::test {

/// [tokens, heads, dim] floats.
struct Array {
  Array(std::int64_t token_count, int head_count, int dimensions, float value = 0);
  explicit Array(const Tensor& tensor);
  /// Seeded N(0, 1) values.
  static Array normal(std::int64_t tokens, int heads, int dim, unsigned seed);

  float& at(std::int64_t token, int head, int j) { return values[(token * heads + head) * dim + j]; }
  float at(std::int64_t token, int head, int j) const { return values[(token * heads + head) * dim + j]; }
  void fill_token(std::int64_t token, float value);
  Array slice(std::int64_t first, std::int64_t count) const;
  Array followed_by(const Array& more) const;
  /// A copy, rounded to `dtype`.
  Tensor tensor(DType dtype = DType::kF32) const;
  Array rounded(DType dtype) const { return Array(tensor(dtype)); }

  bool operator==(const Array&) const = default;

  std::int64_t tokens;
  int heads;
  int dim;
  std::vector<float> values;
};

/// |got - want| / |want|; NaN if anything is.
double relative_error(const Array& got, const Array& want);

struct Expected {
  Array out;
  Array lse;
};

struct Positions {
  std::int64_t first_query;
  std::int64_t first_key = 0;
  std::int64_t window = INT32_MAX;
};

Expected attention_in_float64(const Array& q, const Array& k, const Array& v, Positions positions,
                              const AttendOptions& options = {});

/// The relative error that a kernel may have against float64 attention over the decoded cache.
double kernel_bound(DType query_dtype, bool quantized);
bool is_quantized(Format format);
std::vector<Format> quantized_formats();

/// "reference", "cpu", "webgpu", and "webgpu_portable" at the standard's default limits with no optional feature.
const std::vector<std::string>& device_names();
/// Those with memory of their own. Like the last, this has "cuda" where there is such a GPU.
std::vector<std::string> gpu_names();
Device shared_device(const std::string& name);
Device own_device(const std::string& name, DeviceOptions options);

/// A suite that runs on every device.
class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  static Device device() { return shared_device(GetParam()); }
  static CacheOptions one_layer(Format format, int kv_heads, int head_dim);
};

#define LONGFOLD_RUN_ON_EACH_DEVICE(Suite)                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(test::device_names()), \
                           [](const auto& entry) { return entry.param; })

#define LONGFOLD_RUN_ON_EACH_GPU(Suite)                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(test::gpu_names()), \
                           [](const auto& entry) { return entry.param; })

#define LONGFOLD_RUN_ON_WEBGPU(Suite)                                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("webgpu", "webgpu_portable"), \
                           [](const auto& entry) { return entry.param; })

template <typename Exception>
void expect_error(const std::function<void()>& call, const std::string& part_of_message) {
  try {
    call();
    ADD_FAILURE() << "no error; expected one with: " << part_of_message;
  } catch (const Exception& error) {
    EXPECT_NE(std::string(error.what()).find(part_of_message), std::string::npos) << error.what();
  }
}

}  // namespace longfold::test
