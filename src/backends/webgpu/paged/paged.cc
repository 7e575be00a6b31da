#include "backends/webgpu/paged/paged.h"

#include "common/text.h"

namespace longfold::webgpu {
namespace {

Pool pool_of(const Tensor& tensor, core::PageFormat format) {
  format.keys.head_stride = format.values.head_stride = tensor.strides()[1];
  return {&tensor, std::move(format)};
}

TableEntry pool_params(const Pool& pool) {
  if (pool.tensor == nullptr) return {};
  return to_entry(pool.tensor->buffer_offset() / 16, pool.tensor->strides()[0] / 16, head_bytes(pool.format.keys) / 16,
                  0);
}

}  // namespace

std::size_t PagedOperations::head_bytes(const core::PageFormat& format) const {
  return webgpu::head_bytes(format.keys) + webgpu::head_bytes(format.values);
}

std::string_view PagedOperations::kernel(const core::PagedFormat& /*format*/, int /*heads*/, std::int64_t /*queries*/,
                                         DType /*dtype*/) const {
  return "webgpu";
}

BatchPlanner::BatchPlanner(Context& context, const core::PagedCall& call, std::int64_t tokens, WGPUBuffer plan,
                           std::uint32_t plan_start)
    : context_(context), tables_(call.batch), plan_(plan) {
  const core::PageFormat& cold = call.format.cold;
  pools_.at(cold.is_quantized() ? kCold : kExact) = pool_of(tables_.pages, cold);
  if (tables_.exact_pages) pools_[kExact] = pool_of(*tables_.exact_pages, call.format.exact);
  Tables lists(lists_);
  rotations_ = {RotationTables(lists, cold.keys), RotationTables(lists, cold.values)};
  for (RotationTables& rotation : rotations_) {
    rotation.flips += plan_start;
    rotation.hartley += plan_start;
  }
  batch_ = {.pools = {pool_params(pools_[kCold]), pool_params(pools_[kExact])},
            .block_table = word(tables_.block_table.buffer_offset()),
            .lengths = word(tables_.lengths.buffer_offset()),
            .query_starts = word(tables_.query_starts.buffer_offset()),
            .exact_slots = tables_.exact_slots ? word(tables_.exact_slots->buffer_offset()) : kNone,
            .table_stride = word(tables_.block_table.strides()[0]),
            .rows = word(call.rows()),
            .row_pages = word(call.row_pages()),
            .pages = word(call.pages()),
            .slots = word(call.slots()),
            .is_quantized = word(cold.is_quantized()),
            .tokens = word(tokens),
            .plan_start = plan_start,
            .first_copied = 0,
            .copied_count = word(lists_.size()),
            .unused = {}};
}

const Pipeline& BatchPlanner::pipeline(std::string_view shader) const {
  return context_.pipelines.get(ShaderKey(shader), [&] { return Shader(shader, 5, 1).include("paged/batch.wgsl"); });
}

std::vector<WGPUBuffer> BatchPlanner::buffers(const std::optional<Tensor>& sinks) const {
  const auto buffer = [](const Tensor& tensor) { return handle_of(tensor.buffer().get()); };
  // The lengths fill the bindings of what is not there.
  return {buffer(tables_.block_table),
          buffer(tables_.lengths),
          buffer(tables_.query_starts),
          buffer(tables_.exact_slots.value_or(tables_.lengths)),
          buffer(sinks.value_or(tables_.lengths)),
          plan_};
}

void require_apart(std::string_view operation, const NamedTensor& written, std::initializer_list<NamedTensor> others) {
  for (const auto& [name, other] : others) {
    core::require(
        !written.tensor || !other || handle_of(written.tensor->buffer().get()) != handle_of(other->buffer().get()),
        operation, ": ", written.name, " and ", name,
        " lie in one buffer, but WebGPU lets a shader bind a buffer that it writes only once");
  }
}

}  // namespace longfold::webgpu
