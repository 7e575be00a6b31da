// Views of tensors, and walks over host tensors of any strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/numbers.h"
#include "longfold/tensor.h"

namespace longfold::core {

/// Also validates the shape.
Shape row_major_strides(const Shape& shape);

/// The step along an axis.
inline std::int64_t byte_stride(const Tensor& tensor, std::size_t axis) {
  return tensor.strides()[axis] * static_cast<std::int64_t>(size_of(tensor.dtype()));
}

inline std::byte* row_of(const Tensor& tensor, std::int64_t i) { return tensor.data() + i * byte_stride(tensor, 0); }

/// The first element of row (i, j).
inline std::byte* row_of(const Tensor& tensor, std::int64_t i, std::int64_t j) {
  return tensor.data() + i * byte_stride(tensor, 0) + j * byte_stride(tensor, 1);
}

inline float element_of(const Tensor& tensor, std::int64_t i, std::int64_t j, std::int64_t k) {
  return load_element(tensor.dtype(), row_of(tensor, i, j) + k * byte_stride(tensor, 2));
}

/// A view of one entry of the first axis, without that axis.
Tensor entry(const Tensor& tensor, std::int64_t index);

/// A view with `shape`, by NumPy's rules, if there is one.
std::optional<Tensor> broadcast(const Tensor& tensor, const Shape& shape);

/// A view of entries [first, first + count) of the first axis.
Tensor slice(const Tensor& tensor, std::int64_t first, std::int64_t count);

/// Writes the elements in row-major order, as `dtype`.
void gather(const Tensor& tensor, DType dtype, std::byte* target);

/// The same as f32.
std::vector<float> floats_of(const Tensor& tensor);

/// Fills a tensor whose last stride is one from rows that lie `row_bytes` apart.
void scatter(const std::byte* rows, std::size_t row_bytes, const Tensor& tensor);

/// |got - want| / |want|, for floats of one shape on any devices. NaN if either holds one.
double relative_error(const Tensor& got, const Tensor& want);

struct Element {
  Shape index;
  float value;
};

/// The first element that is NaN or larger in magnitude than `range`, which is finite.
std::optional<Element> find_out_of_range(const Tensor& tensor, float range);

}  // namespace longfold::core
