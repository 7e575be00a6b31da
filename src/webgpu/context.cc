#include "webgpu/context.h"

#include <algorithm>
#include <bit>

#include "core/quad_layout.h"
#include "core/strided.h"

namespace longfold::webgpu {

GpuBuffer::GpuBuffer(std::shared_ptr<Context> context, std::size_t bytes) : context_(std::move(context)) {
  const std::scoped_lock lock(context_->mutex);
  handle_ = context_->gpu.create_buffer(core::round_up(std::max<std::size_t>(bytes, 1), 16), kStorageUsage);
}

GpuBuffer::~GpuBuffer() {
  const std::scoped_lock lock(context_->mutex);
  context_->stream.forget(handle());
}

Place place_rows(Context& context, const Tensor& tensor, std::int64_t first, std::int64_t count) {
  const std::size_t row_bytes = tensor.size() / tensor.shape()[0] * size_of(tensor.dtype());
  if (tensor.device()) return {handle_of(tensor.buffer().get()), first * row_bytes};
  context.gathered.resize(count * row_bytes);
  core::gather(core::slice(tensor, first, count), tensor.dtype(), context.gathered.data());
  return context.stream.stage(context.gathered);
}

RotationTables::RotationTables(Tables& tables, const core::SideFormat& format) {
  if (!format.is_quantized()) return;
  std::vector<std::uint32_t> words(format.dim);
  int shift = 0;
  for (const core::Stage& stage : format.stages()) {
    for (int j = 0; j < format.dim; ++j) words[j] |= std::uint32_t{stage.rotation.flips()[j]} << shift;
    shift += core::Rotation::kRounds;
  }
  flips = tables.add_words(words);
  words.clear();
  for (const double weight : format.stages()[0].rotation.hartley()) {
    words.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(weight)));
  }
  hartley = tables.add_words(words);
}

std::size_t head_bytes(const core::SideFormat& format) {
  return format.is_quantized() ? core::QuadLayout(format).head_bytes
                               : size_of(format.dtype) * core::kPageTokens * format.dim;
}

}  // namespace longfold::webgpu
