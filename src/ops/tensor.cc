#include "longfold/tensor.h"

#include <array>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

#include "common/text.h"
#include "ops/host_backend.h"
#include "ops/strided.h"

namespace longfold {

using core::row_major_strides;

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 7> kNames{"f32", "f16", "bf16", "int8", "bool", "uint8", "int32"};
  return kNames.at(static_cast<std::size_t>(dtype));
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
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));  // Only paged.h writes to arguments.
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
  tensor.capacity_ = tensor.size();
  if (std::cmp_greater(tensor.size(), std::numeric_limits<std::size_t>::max() / 2 / size_of(dtype))) {
    throw OutOfMemory(
        core::text("out of memory: a tensor of ", tensor.shape_, " has more bytes than can be addressed"));
  }
  const std::size_t bytes = tensor.size() * size_of(dtype);
  if (device && !device->backend()->uses_host_memory()) {
    tensor.device_ = device;
    tensor.buffer_ = device->backend()->allocate_tensor(dtype, tensor.shape_, bytes);
  } else {
    tensor.buffer_ = core::allocate_on_host(bytes, core::Lifetime::kShort);
    tensor.data_ = tensor.buffer_->host();
  }
  return tensor;
}

Tensor Tensor::over(std::shared_ptr<core::Buffer> buffer, const Device& device, DType dtype, std::int64_t size) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.shape_ = {size};
  tensor.capacity_ = size;
  tensor.device_ = device;
  tensor.buffer_ = std::move(buffer);
  return tensor;
}

Tensor Tensor::as_strided(Shape shape, Shape strides, std::int64_t offset) const {
  core::require(strides.size() == row_major_strides(shape).size(), "as_strided: the strides ", strides,
                " do not match the shape ", shape);
  Tensor view = *this;
  view.shape_ = std::move(shape);
  view.strides_ = std::move(strides);
  if (view.size() == 0) return view;
  if (buffer_) {
    // In doubles, which cannot overflow and are exact for any index that is in range.
    double lowest = static_cast<double>(offset_) + static_cast<double>(offset);
    double highest = lowest;
    for (std::size_t axis = 0; axis < view.shape_.size(); ++axis) {
      const double reach = static_cast<double>(view.shape_[axis] - 1) * static_cast<double>(view.strides_[axis]);
      core::require(reach >= 0 || !device_, "as_strided: a GPU tensor cannot have the strides ", view.strides_);
      (reach < 0 ? lowest : highest) += reach;
    }
    core::require(lowest >= 0 && highest < static_cast<double>(capacity_), "as_strided: the shape ", view.shape_,
                  " with the strides ", view.strides_, " at ", offset, " leaves the tensor's ", capacity_, " elements");
  }
  view.offset_ += offset;
  if (!device_) view.data_ += offset * static_cast<std::int64_t>(size_of(dtype_));
  return view;
}

Tensor Tensor::to(const Device& device) const {
  Tensor packed = to_host();
  if (device.backend()->uses_host_memory()) return packed;
  Tensor moved = empty(dtype_, shape_, device);
  device.backend()->upload({packed.data(), size() * size_of(dtype_)}, {moved.buffer_.get()});
  return moved;
}

Tensor Tensor::to_host(std::optional<DType> dtype) const {
  core::require(dtype.value_or(dtype_) == dtype_ || is_float(dtype.value_or(dtype_)), "to_host: cannot convert ",
                name_of(dtype_), " to ", name_of(dtype.value_or(dtype_)));
  Tensor source = *this;
  if (device_) {
    const Tensor whole = empty(dtype_, {capacity_});
    const core::Location location{buffer_.get()};
    device_->backend()->download({&location, 1}, capacity_ * size_of(dtype_), whole.data());
    source = whole.as_strided(shape_, strides_, offset_);
  }
  Tensor packed = empty(dtype.value_or(dtype_), shape_);
  core::gather(source, packed.dtype(), packed.data());
  return packed;
}

std::int64_t Tensor::size() const {
  return std::accumulate(shape_.begin(), shape_.end(), std::int64_t{1}, std::multiplies<>());
}

}  // namespace longfold
