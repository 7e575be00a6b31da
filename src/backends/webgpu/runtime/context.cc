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

WGPUBuffer columns_of(Context& context, const core::SideFormat& keys) {
  if (const auto found = context.columns.find(keys.quantizer); found != context.columns.end())
    return found->second.get();
  std::erase_if(context.columns, [&](const auto& entry) {
    const bool is_dead = entry.first.expired();
    if (is_dead) context.stream.forget(entry.second.get());
    return is_dead;
  });
  Handle<WGPUBuffer> buffer = context.stream.constant_buffer(std::as_bytes(keys.quantizer->columns()));
  return context.columns.emplace(keys.quantizer, std::move(buffer)).first->second.get();
}

std::size_t head_bytes(const core::SideFormat& format) {
  return format.is_quantized() ? core::QuadLayout(format).head_bytes
                               : size_of(format.dtype) * core::kPageTokens * format.dim;
}

}  // namespace longfold::webgpu
