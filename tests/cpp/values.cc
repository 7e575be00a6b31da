#include "values.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

namespace longfold::test {
namespace {

std::int64_t product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

/// Where each element lies, in row-major order.
std::vector<std::int64_t> strided_offsets(const Shape& shape, const Shape& strides) {
  std::vector<std::int64_t> offsets(product(shape));
  std::size_t inner = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; inner *= shape[axis]) {
    const std::size_t end = std::min<std::size_t>(inner * shape[axis], offsets.size());
    for (std::size_t i = inner; i < end; ++i) offsets[i] = offsets[i - inner] + strides[axis];
  }
  return offsets;
}

struct Placement {
  Placement(const Shape& shape, Storage storage) : strides(shape.size()) {
    const bool has_gaps = storage == Storage::kPadded || storage == Storage::kMisaligned;
    const std::int64_t gap = storage == Storage::kPadded ? 16 : 3;
    for (std::size_t i = 0; i < shape.size(); ++i) {
      const std::size_t axis = storage == Storage::kColumnMajor ? i : shape.size() - 1 - i;
      strides[axis] = storage == Storage::kReversed ? -capacity : capacity;
      capacity = capacity * std::max<std::int64_t>(shape[axis], 1) + (has_gaps ? gap : 0);
    }
    if (has_gaps) first = gap;
    if (storage == Storage::kReversed) first = capacity - 1;
  }

  Shape strides;
  std::int64_t first = 0;
  std::int64_t capacity = 1;
};

Tensor converted(const std::vector<float>& floats, DType dtype) {
  if (is_float(dtype)) return Tensor::view(floats.data(), DType::kF32, {std::ssize(floats)}).to_host(dtype);
  Tensor bytes = Tensor::empty(dtype, {std::ssize(floats)});
  std::ranges::transform(floats, reinterpret_cast<std::int8_t*>(bytes.data()),
                         [](float x) { return static_cast<std::int8_t>(x); });
  return bytes;
}

bool row_matches(std::span<const float> got, std::span<const float> want, double bound) {
  double error = 0;
  double size = 0;
  for (std::size_t j = 0; j < want.size(); ++j) {
    if (std::isnan(want[j]) && std::isnan(got[j])) continue;
    error += std::pow(double{got[j]} - want[j], 2);
    size += std::pow(double{want[j]}, 2);
  }
  return error <= bound * bound * size;
}

bool lse_matches(float got, float want) {
  if (std::isnan(want)) return std::isnan(got);
  return std::isinf(want) ? got == want : std::abs(got - want) <= 1e-5 * std::max(std::abs(want), 1.0F);
}

}  // namespace

std::vector<std::optional<Device>> homes_for(const Device& device) {
  if (device.info().backend == "webgpu" || device.info().backend == "cuda") return {std::nullopt, device};
  return {std::nullopt};
}

Values::Values(Shape extents, float value) : shape(std::move(extents)), elements(product(shape), value) {}

Values::Values(const Tensor& tensor) : Values(tensor.shape()) {
  const Tensor floats = tensor.to_host(DType::kF32);
  std::copy_n(reinterpret_cast<const float*>(floats.data()), elements.size(), elements.begin());
}

Values Values::normal(const Shape& shape, unsigned seed, DType rounded_to) {
  Values values(shape);
  values.elements = Array::normal(1, 1, static_cast<int>(product(shape)), seed).rounded(rounded_to).values;
  return values;
}

std::size_t Values::offset_of(std::initializer_list<std::int64_t> index) const {
  const std::int64_t* entry = index.end() - shape.size();
  std::size_t offset = 0;
  for (const std::int64_t extent : shape) offset = offset * extent + (*entry++) * (extent == 1 ? 0 : 1);
  return offset;
}

Values Values::transposed(const std::vector<std::size_t>& order) const {
  const Placement packed(shape, Storage::kPacked);
  Shape extents;
  Shape strides;
  for (const std::size_t axis : order) {
    extents.push_back(shape[axis]);
    strides.push_back(packed.strides[axis]);
  }
  Values result(extents);
  std::ranges::transform(strided_offsets(extents, strides), result.elements.begin(),
                         [&](std::int64_t offset) { return elements[offset]; });
  return result;
}

Tensor Values::tensor(DType dtype, Storage storage, const std::optional<Device>& home) const {
  const Placement place(shape, storage);
  std::vector<float> spread(place.capacity, is_float(dtype) ? NAN : 1);
  const std::vector<std::int64_t> offsets = strided_offsets(shape, place.strides);
  for (std::size_t i = 0; i < elements.size(); ++i) spread[place.first + offsets[i]] = elements[i];
  const Tensor buffer = converted(spread, dtype);
  return (home ? buffer.to(*home) : buffer).as_strided(shape, place.strides, place.first);
}

::testing::AssertionResult matches(const Attention& got, const ExpectedValues& want) {
  if (got.out.shape() != want.out.shape || got.lse.shape() != want.lse.shape || got.lse.dtype() != DType::kF32) {
    return ::testing::AssertionFailure() << "the results have the shapes " << ::testing::PrintToString(got.out.shape())
                                         << " and " << ::testing::PrintToString(got.lse.shape());
  }
  const Values out(got.out);
  const Values lse(got.lse);
  const std::size_t dim = out.shape.back();
  for (std::size_t row = 0; row < lse.elements.size(); ++row) {
    if (!lse_matches(lse.elements[row], want.lse.elements[row])) {
      return ::testing::AssertionFailure()
             << "row " << row << " has the log-sum-exp " << lse.elements[row] << ", not " << want.lse.elements[row];
    }
    const auto got_row = std::span(out.elements).subspan(row * dim, dim);
    const auto want_row = std::span(want.out.elements).subspan(row * dim, dim);
    if (!row_matches(got_row, want_row, kernel_bound(got.out.dtype(), false))) {
      return ::testing::AssertionFailure() << "row " << row << " is " << ::testing::PrintToString(got_row) << ", not "
                                           << ::testing::PrintToString(want_row);
    }
  }
  return ::testing::AssertionSuccess();
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  return a.size() == 0 || std::memcmp(a.to_host().data(), b.to_host().data(), a.size() * size_of(a.dtype())) == 0;
}

}  // namespace longfold::test
