#include "job.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::bench {
namespace {

std::span<float> floats_of(const Tensor& tensor) {
  return {reinterpret_cast<float*>(tensor.data()), static_cast<std::size_t>(tensor.size())};
}

}  // namespace

int Settings::copies_to_rotate(std::int64_t bytes_each) const {
  constexpr std::int64_t kMaxCopies = 256;
  if (bytes_each >= 2 * rotation_bytes) return 1;
  return static_cast<int>(std::clamp<std::int64_t>(core::ceil_div(rotation_bytes, bytes_each), 2, kMaxCopies));
}

Tensor random_vectors(DType dtype, const Shape& shape, unsigned seed) {
  Shape strides(shape.size(), 1);
  std::int64_t vectors = 1;
  for (auto axis = std::ssize(shape) - 2; axis >= 0; --axis) {
    strides[axis] = vectors;
    vectors *= shape[axis];
  }
  const Tensor series = Tensor::empty(DType::kF32, {vectors + shape.back()});
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::ranges::generate(floats_of(series), [&] { return normal(random); });
  return series.to_host(dtype).as_strided(shape, strides);
}

Tensor narrow(const Tensor& tensor, int axis, std::int64_t first, std::int64_t count) {
  Shape shape = tensor.shape();
  shape[axis] = count;
  return tensor.as_strided(shape, tensor.strides(), first * tensor.strides()[axis]);
}

double checked_error(const Tensor& found, const Tensor& expected, double bound) {
  const Tensor got = found.to_host(DType::kF32);
  const Tensor want = expected.to_host(DType::kF32);
  core::require(got.shape() == want.shape(), "the result has the shape ", got.shape(), ", not ", want.shape());
  double squared_difference = 0;
  double squared_size = 0;
  for (std::int64_t i = 0; i < want.size(); ++i) {
    squared_difference += std::pow(floats_of(got)[i] - floats_of(want)[i], 2);
    squared_size += std::pow(floats_of(want)[i], 2);
  }
  const double error = std::sqrt(squared_difference / squared_size);
  if (error <= bound) return error;
  throw Error(core::text("off by ", error, " from the reference, beyond the bound of ", bound));
}

}  // namespace longfold::bench
