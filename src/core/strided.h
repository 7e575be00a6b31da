// Walking over host tensors of any strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/numbers.h"
#include "longfold/tensor.h"

namespace longfold::core {

/// The first element of row (i, j).
inline std::byte* row_of(const Tensor& tensor, std::int64_t i, std::int64_t j) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(tensor.dtype()));
  return tensor.data() + (i * tensor.strides()[0] + j * tensor.strides()[1]) * element_bytes;
}

inline float element_of(const Tensor& tensor, std::int64_t i, std::int64_t j, std::int64_t k) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(tensor.dtype()));
  return load_element(tensor.dtype(), row_of(tensor, i, j) + k * tensor.strides()[2] * element_bytes);
}

/// A view of entries [first, first + count) of the first axis.
Tensor slice(const Tensor& tensor, std::int64_t first, std::int64_t count);

/// Writes the elements in row-major order, as `dtype`.
void gather(const Tensor& tensor, DType dtype, std::byte* target);

struct Element {
  Shape index;
  float value;
};

/// The first element that is NaN or larger in magnitude than `range`, which is finite.
std::optional<Element> find_out_of_range(const Tensor& tensor, float range);

}  // namespace longfold::core
