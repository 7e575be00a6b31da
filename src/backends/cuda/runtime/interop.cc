#include "longfold/cuda.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/runtime/context.h"
#include "common/text.h"

namespace longfold::cuda {

Tensor view(const Device& device, const void* data, DType dtype, Shape shape, Shape strides) {
  core::require(device.info().backend == "cuda", "cuda::view: the device is ", device.info().id);
  const Tensor checked = Tensor::view(data, dtype, std::move(shape), std::move(strides));
  std::int64_t capacity = std::min<std::int64_t>(checked.size(), 1);
  for (std::size_t axis = 0; axis < checked.shape().size() && checked.size() > 0; ++axis) {
    capacity += (checked.shape()[axis] - 1) * checked.strides()[axis];
  }
  return Tensor::over(std::make_shared<GpuBuffer>(checked.data()), device, dtype, capacity)
      .as_strided(checked.shape(), checked.strides());
}

void* data(const Tensor& tensor) {
  const std::optional<Device>& device = tensor.device();
  core::require(device && device->info().backend == "cuda", "cuda::data: the tensor is not on a cuda device");
  return address_of(tensor);
}

void use_stream(int ordinal, void* stream) {
  Context::streams_of_thread()[ordinal] = static_cast<cudaStream_t>(stream);
}

void use_framework(const Framework& framework) { Context::framework() = &framework; }

void* framework_owner(const Tensor& tensor) {
  const std::optional<Device>& device = tensor.device();
  return device && device->info().backend == "cuda" ? gpu_buffer(*tensor.buffer()).framework_owner() : nullptr;
}

}  // namespace longfold::cuda
