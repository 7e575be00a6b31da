#include "ops/strided.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::core {
namespace {

/// Calls visit(first element, index) for each row along the last axis, until it returns false.
template <typename Visit>
void for_each_row(const Tensor& tensor, const Visit& visit) {
  if (tensor.size() == 0) return;
  const Shape& shape = tensor.shape();
  const auto element_bytes = static_cast<std::int64_t>(size_of(tensor.dtype()));
  Shape index(shape.size());
  std::int64_t offset = 0;
  while (visit(tensor.data() + offset * element_bytes, index)) {
    auto axis = std::ssize(shape) - 2;
    for (; axis >= 0 && index[axis] + 1 == shape[axis]; --axis) {
      offset -= index[axis] * tensor.strides()[axis];
      index[axis] = 0;
    }
    if (axis < 0) return;
    ++index[axis];
    offset += tensor.strides()[axis];
  }
}

/// Magnitudes order as their bits do, with NaN above infinity, and a maximum of integers vectorises.
template <typename Bits>
Bits largest_magnitude(const std::byte* row, std::int64_t count, std::int64_t step) {
  constexpr Bits kWithoutSign = std::numeric_limits<Bits>::max();
  Bits largest = 0;
  if (step == sizeof(Bits)) {
    for (std::int64_t j = 0; j < count; ++j) {
      largest = std::max<Bits>(largest, read_as<Bits>(row + j * sizeof(Bits)) & kWithoutSign);
    }
  } else {
    for (std::int64_t j = 0; j < count; ++j) {
      largest = std::max<Bits>(largest, read_as<Bits>(row + j * step) & kWithoutSign);
    }
  }
  return largest;
}

}  // namespace

Tensor slice(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  Shape shape = tensor.shape();
  shape[0] = count;
  return tensor.as_strided(std::move(shape), tensor.strides(), first * tensor.strides()[0]);
}

Shape row_major_strides(const Shape& shape) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;
  require(!shape.empty(), "a tensor needs at least one axis");
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    require(shape[axis] >= 0 && shape[axis] <= kMaxElements / stride, "a tensor cannot have the shape ", shape);
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

Tensor entry(const Tensor& tensor, std::int64_t index) {
  return tensor.as_strided({tensor.shape().begin() + 1, tensor.shape().end()},
                           {tensor.strides().begin() + 1, tensor.strides().end()}, index * tensor.strides()[0]);
}

std::optional<Tensor> broadcast(const Tensor& tensor, const Shape& shape) {
  if (tensor.shape().size() > shape.size()) return std::nullopt;
  const std::size_t added = shape.size() - tensor.shape().size();
  Shape strides(shape.size());
  for (std::size_t axis = added; axis < shape.size(); ++axis) {
    if (tensor.shape()[axis - added] == 1) continue;
    if (tensor.shape()[axis - added] != shape[axis]) return std::nullopt;
    strides[axis] = tensor.strides()[axis - added];
  }
  return tensor.as_strided(shape, std::move(strides));
}

void scatter(const std::byte* rows, std::size_t row_bytes, const Tensor& tensor) {
  for_each_row(tensor, [&](std::byte* row, const Shape&) {
    std::memcpy(row, rows, tensor.shape().back() * size_of(tensor.dtype()));
    rows += row_bytes;
    return true;
  });
}

void gather(const Tensor& tensor, DType dtype, std::byte* target) {
  const std::int64_t count = tensor.shape().back();
  const std::int64_t step = byte_stride(tensor, tensor.shape().size() - 1);
  const std::size_t size = size_of(dtype);
  for_each_row(tensor, [&](const std::byte* row, const Shape&) {
    if (dtype == tensor.dtype() && tensor.strides().back() == 1) {
      std::memcpy(target, row, count * size);
    } else if (dtype == tensor.dtype()) {
      for (std::int64_t j = 0; j < count; ++j) std::memcpy(target + j * size, row + j * step, size);
    } else {
      for (std::int64_t j = 0; j < count; ++j) {
        store_element(dtype, target + j * size, load_element(tensor.dtype(), row + j * step));
      }
    }
    target += count * size;
    return true;
  });
}

std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  gather(tensor, DType::kF32, reinterpret_cast<std::byte*>(values.data()));
  return values;
}

double relative_error(const Tensor& got, const Tensor& want) {
  const Tensor first = got.to_host(DType::kF32);
  const Tensor second = want.to_host(DType::kF32);
  double error = 0;
  double size = 0;
  for (std::size_t at = 0; at < second.size() * sizeof(float); at += sizeof(float)) {
    const double wanted = read_as<float>(second.data() + at);
    const double difference = read_as<float>(first.data() + at) - wanted;
    error += difference * difference;
    size += wanted * wanted;
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

std::optional<Element> find_out_of_range(const Tensor& tensor, float range) {
  const DType dtype = tensor.dtype();
  const std::int64_t count = tensor.shape().back();
  const std::int64_t step = byte_stride(tensor, tensor.shape().size() - 1);
  std::optional<Element> found;
  for_each_row(tensor, [&](const std::byte* row, const Shape& index) {
    float largest = 0;
    if (dtype == DType::kF32) {
      largest = std::bit_cast<float>(largest_magnitude<std::int32_t>(row, count, step));
    } else {
      const auto bits = static_cast<std::uint16_t>(largest_magnitude<std::int16_t>(row, count, step));
      largest = dtype == DType::kF16 ? from_f16(bits) : from_bf16(bits);
    }
    if (largest <= range) return true;
    std::int64_t j = 0;
    while (std::abs(load_element(dtype, row + j * step)) <= range) ++j;
    found = Element{index, load_element(dtype, row + j * step)};
    found->index.back() = j;
    return false;
  });
  return found;
}

}  // namespace longfold::core
