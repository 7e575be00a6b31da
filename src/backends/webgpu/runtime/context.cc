#include "backends/webgpu/runtime/context.h"

#include <algorithm>

#include "backends/webgpu/runtime/runtime.h"
#include "common/numbers.h"
#include "formats/quad_layout.h"

namespace longfold::webgpu {

GpuBuffer::GpuBuffer(std::shared_ptr<Context> context, std::size_t bytes) : context_(std::move(context)) {
  const std::scoped_lock lock(context_->mutex);
  handle_ = context_->gpu.create_buffer(core::round_up(std::max<std::size_t>(bytes, 1), 16), kStorageUsage);
}

GpuBuffer::GpuBuffer(std::shared_ptr<Context> context, WGPUBuffer buffer)
    : context_(std::move(context)), handle_(buffer) {
  wgpuBufferAddRef(buffer);
}

GpuBuffer::~GpuBuffer() {
  const std::scoped_lock lock(context_->mutex);
  if (handle_) context_->stream.forget(handle_.get());
}

bool GpuBuffer::prefers_to_grow() const { return runtime::is_browser(); }

void GpuBuffer::move_into(std::shared_ptr<core::Buffer> larger, std::size_t bytes) {
  context_->run([&] {
    context_->stream.copy({handle(), 0}, {handle_of(larger.get()), 0}, bytes);
    context_->stream.forget(handle());
  });
  handle_.reset();
  larger_ = std::static_pointer_cast<GpuBuffer>(std::move(larger));
}

std::vector<WGPUBuffer> handles_of(const SlabList& list) {
  std::vector<WGPUBuffer> handles(list.slabs().size());
  std::ranges::transform(list.slabs(), handles.begin(), handle_of);
  return handles;
}

std::size_t head_bytes(const core::SideFormat& format) {
  return format.is_quantized() ? core::QuadLayout(format).head_bytes
                               : size_of(format.dtype) * core::kPageTokens * format.dim;
}

}  // namespace longfold::webgpu
