#include "backends/webgpu/runtime/context.h"

#include <algorithm>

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
  context_->stream.forget(handle());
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
