// The caller's own buffers and encoders.
#include <utility>

#include "backends/webgpu/runtime/context.h"
#include "common/text.h"
#include "longfold/webgpu.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

Context& checked_context(std::string_view operation, const Device& device) {
  core::require(device.info().backend == "webgpu", operation, ": the device is ", device.info().id);
  return context_of(*device.backend());
}

}  // namespace

Tensor view(const Device& device, WGPUBuffer buffer, DType dtype, Shape shape, Shape strides, std::int64_t offset) {
  Context& context = checked_context("webgpu::view", device);
  core::require(context.gpu.is_adopted(), "webgpu::view: the device is not from webgpu::adopt");
  core::require(buffer != nullptr, "webgpu::view: the buffer is null");
  constexpr WGPUBufferUsage kNeeded = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc;
  core::require((wgpuBufferGetUsage(buffer) & kNeeded) == kNeeded,
                "webgpu::view: the buffer needs the usages Storage and CopySrc");
  const std::uint64_t bytes = wgpuBufferGetSize(buffer);
  const std::size_t limit = context.gpu.capabilities().max_buffer_bytes;
  // Shaders load 16 bytes at a time, and a GPU gives zeros for a last piece that is not whole.
  core::require(bytes <= limit && bytes % 16 == 0, "webgpu::view: the buffer has ", bytes,
                " bytes, but it is bound whole, which takes a multiple of 16 up to ", limit);
  if (strides.empty()) strides = core::row_major_strides(shape);
  return Tensor::over(std::make_shared<GpuBuffer>(context.shared_from_this(), buffer), device, dtype,
                      static_cast<std::int64_t>(bytes / size_of(dtype)))
      .as_strided(std::move(shape), std::move(strides), offset);
}

WGPUBuffer buffer(const Tensor& tensor) {
  const std::optional<Device>& device = tensor.device();
  core::require(device && device->info().backend == "webgpu", "webgpu::buffer: the tensor is not on a webgpu device");
  return handle_of(tensor.buffer().get());
}

void record(const Device& device, WGPUCommandEncoder encoder, const std::function<void()>& calls) {
  Context& context = checked_context("webgpu::record", device);
  core::require(encoder != nullptr, "webgpu::record: the encoder is null");
  context.run([&] { context.stream.borrow(encoder); });
  const auto give_back = [&] {
    const std::scoped_lock lock(context.mutex);
    const Gpu::Watch watch(context.gpu);
    context.stream.give_back();
  };
  try {
    calls();
  } catch (...) {
    give_back();  // The calls before the one that failed have taken effect, and need their tables.
    throw;
  }
  give_back();
  context.run([] {});  // Throws what that has met.
}

}  // namespace longfold::webgpu
