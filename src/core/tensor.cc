#include "longfold/tensor.h"

#include <functional>
#include <numeric>
#include <utility>

#include "core/host_backend.h"
#include "core/strided.h"
#include "core/text.h"

namespace longfold {
namespace {

constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;

/// Also validates the shape.
Shape row_major_strides(const Shape& shape) {
  core::require(!shape.empty(), "a tensor needs at least one axis");
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    core::require(shape[axis] >= 0 && shape[axis] <= kMaxElements / stride, "a tensor cannot have the shape ", shape);
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

}  // namespace

std::string_view name_of(DType dtype) {
  if (dtype == DType::kF32) return "f32";
  return dtype == DType::kF16 ? "f16" : "bf16";
}

DType parse_dtype(std::string_view name) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name_of(dtype) == name) return dtype;
  }
  throw InvalidArgument(core::text("unknown dtype '", name, "'; the types are f32, f16, bf16"));
}

Tensor Tensor::view(const void* data, DType dtype, Shape shape, Shape strides) {
  core::require(strides.empty() || strides.size() == shape.size(), "Tensor::view: the strides ", strides,
                " do not match the shape ", shape);
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.strides_ = row_major_strides(shape);
  if (!strides.empty()) tensor.strides_ = std::move(strides);
  tensor.shape_ = std::move(shape);
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));  // The library never writes to an argument.
  core::require(data != nullptr || tensor.size() == 0, "Tensor::view: data is null");
  core::require(reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) == 0, "Tensor::view: data is not aligned to ",
                size_of(dtype), " bytes");
  return tensor;
}

Tensor Tensor::empty(DType dtype, Shape shape, const std::optional<Device>& device) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.strides_ = row_major_strides(shape);
  tensor.shape_ = std::move(shape);
  const std::size_t bytes = tensor.size() * size_of(dtype);
  if (device && !device->backend()->uses_host_memory()) {
    tensor.device_ = device;
    tensor.buffer_ = device->backend()->allocate(bytes);
  } else {
    tensor.buffer_ = core::allocate_on_host(bytes);
    tensor.data_ = tensor.buffer_->host();
  }
  return tensor;
}

Tensor Tensor::to(const Device& device) const {
  Tensor packed = to_host();
  if (device.backend()->uses_host_memory()) return packed;
  Tensor moved = empty(dtype_, shape_, device);
  device.backend()->upload({packed.data(), size() * size_of(dtype_)}, {moved.buffer_.get()});
  return moved;
}

Tensor Tensor::to_host(std::optional<DType> dtype) const {
  Tensor source = *this;
  if (device_) {
    source = empty(dtype_, shape_);
    const core::Location location{buffer_.get()};
    device_->backend()->download({&location, 1}, size() * size_of(dtype_), source.data());
    if (dtype.value_or(dtype_) == dtype_) return source;
  }
  Tensor packed = empty(dtype.value_or(dtype_), shape_);
  core::gather(source, packed.dtype(), packed.data());
  return packed;
}

std::int64_t Tensor::size() const {
  return std::accumulate(shape_.begin(), shape_.end(), std::int64_t{1}, std::multiplies<>());
}

}  // namespace longfold
