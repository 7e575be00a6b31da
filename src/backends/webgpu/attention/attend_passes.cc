#include "backends/webgpu/attention/attend_passes.h"

#include <utility>

#include "backends/webgpu/attention/attend_shaders.h"

namespace longfold::webgpu {
namespace {

/// `Params.keys` or `Params.values` in ops/attend.wgsl.
TableEntry side_params(const core::SideFormat& side) {
  if (!side.dense) return to_entry(head_stride(side) / 16, 0, 0, 0);
  return to_entry(side.dense->head, side.dense->token, side.dense->dim, side.dim);
}

bool is_aligned(const core::SideFormat& side, std::span<const TableEntry> spans) {
  if (!side.dense) return false;
  const std::size_t address = side.side == core::Side::kKeys ? 0 : 1;
  std::int64_t all_bits = side.dense->token | side.dense->head;
  for (const TableEntry& span : spans) all_bits |= span[address];
  return side.dense->dim == 1 && side.dim % 8 == 0 && all_bits * size_of(side.dtype) % 16 == 0;
}

}  // namespace

AttendPasses::AttendPasses(Context& context, const core::AttendCall& call, const AttendPlanner& planner,
                           const AttentionResults& results)
    : context_(context),
      call_(call),
      planner_(planner),
      results_(results),
      cold_(planner.cold_format() != nullptr ? *planner.cold_format() : core::PageFormat()) {}

bool AttendPasses::needs_prepare() const {
  const core::Channels& channels = call_.channels;
  // A mask would take the queries' place in the staging buffer.
  return call_.items[0].mask ||
         !can_stage(context_.gpu.capabilities(), call_.key_dim(), cold_, planner_.query_stride(), planner_.tiling()) ||
         !channels.query_bias.empty() || !channels.key_scale.empty() || !channels.key_bias.empty();
}

void AttendPasses::reserve_partials(std::size_t cold_slots, std::size_t exact_slots) {
  Stream& stream = context_.stream;
  const std::size_t rows = std::size_t{1} * planner_.tiling().rows() * call_.kv_heads;
  const std::size_t exact_bytes = 16 * rows * exact_slots * planner_.partial_stride(false);
  cold_partials_ = stream.reserve(context_.cold_partials, 16 * rows * cold_slots * planner_.partial_stride(true));
  exact_partials_ = cold_.is_quantized() && exact_bytes <= Stream::kFreshBytes
                        ? stream.fresh_buffer()
                        : stream.reserve(context_.exact_partials, exact_bytes);
}

const Operand& AttendPasses::place_queries(Views queries, std::size_t tiles) {
  const std::size_t blocks = tiles * planner_.tiling().row_blocks * call_.kv_heads;
  if (needs_prepare()) queries_ = context_.stream.reserve(context_.queries, 16 * blocks * planner_.query_stride());
  source_ = place_input(context_, std::move(queries));
  if (!needs_prepare()) queries_ = source_.buffer;
  return source_;
}

const Operand& AttendPasses::place_mask(Views mask) {
  if (!mask.empty()) mask_ = place_input(context_, std::move(mask));
  return mask_;
}

void AttendPasses::prepare(const AttendLists& lists, std::size_t tiles) {
  struct Params {
    std::array<std::uint32_t, 3> strides;
    std::uint32_t dim, tiles, row_blocks, kv_heads, group, query_stride;
    float scale;
    std::uint32_t query_bias, key_scale, key_bias;
    RotationTables rotation;
  };
  const Pipeline& pipeline =
      prepare_pipeline(context_, call_.key_dim(), cold_.keys.stages().size(), call_.items[0].queries.dtype());
  const int row_blocks = planner_.tiling().row_blocks;
  const Params params{source_.three_strides(),
                      word(call_.key_dim()),
                      lists.tiles,
                      word(row_blocks),
                      word(call_.kv_heads),
                      word(call_.group()),
                      word(planner_.query_stride()),
                      call_.scale * kLog2E,
                      lists.query_bias,
                      lists.key_scale,
                      lists.key_bias,
                      lists.rotation};
  context_.stream.dispatch(
      params, {pipeline, {source_.buffer, queries_}, {word(call_.kv_heads), tiles * row_blocks}, {}, lists.tables});
}

void AttendPasses::attend(const AttendLists& lists, const PageSet& set, std::size_t items) {
  struct Params {
    OutputParams output;
    TableEntry keys, values;
    RotaryTable rotary;
    std::array<std::uint32_t, 3> mask_strides;
    float softcap;
    std::array<std::uint32_t, 3> source_strides;
    std::uint32_t source_dtype, source_dim;
    float scale;
    RotationTables rotation;
    std::uint32_t items, spans, kv_heads, group, query_stride, window, reach, key_rows, value_rows, pages, none;
  };
  const core::PageFormat& format = *set.format;
  const core::AttendItem& first = call_.items[0];
  const bool merges = exact_partials_ != nullptr;
  const Pipeline& pipeline =
      attend_pipeline(context_, {format,
                                 planner_.tiling(),
                                 needs_prepare() ? std::nullopt : std::optional(planner_.query_stride()),
                                 {is_aligned(format.keys, set.spans), is_aligned(format.values, set.spans)},
                                 first.mask ? std::optional(first.mask->dtype()) : std::nullopt,
                                 merges ? std::nullopt : std::optional(first.out.dtype())});
  const Params params{output_params(lists),
                      side_params(format.keys),
                      side_params(format.values),
                      lists.rotary,
                      mask_.three_strides(),
                      call_.softcap * kLog2E,
                      source_.three_strides(),
                      static_cast<std::uint32_t>(first.queries.dtype()),
                      word(call_.key_dim()),
                      call_.scale * kLog2E,
                      lists.rotation,
                      lists.items,
                      lists.spans,
                      word(call_.kv_heads),
                      word(call_.group()),
                      word(planner_.query_stride()),
                      word(call_.window),
                      word(call_.causal ? 0 : core::AttendCall::kUnbounded),
                      word(set.bases[0].rows),
                      word(set.bases[1].rows),
                      word(set.pages_per_step),
                      kNone};
  WGPUBuffer mask = first.mask ? mask_.buffer : queries_;
  Dispatch dispatch{pipeline,
                    {queries_, mask},
                    {word(call_.kv_heads), items},
                    {handles_of(set.keys), handles_of(set.values)},
                    lists.tables};
  if (format.keys.basis || format.values.basis) {
    for (const core::BasisRows& basis : set.bases) {
      dispatch.buffers.push_back(basis.buffer != nullptr ? handle_of(basis.buffer) : queries_);
    }
  }
  if (merges) {
    dispatch.buffers.push_back(format.is_quantized() ? cold_partials_ : exact_partials_);
  } else {
    dispatch.buffers.insert(dispatch.buffers.end(), {results_.out().buffer, results_.lse().buffer});
  }
  context_.stream.dispatch(params, dispatch);
}

void AttendPasses::merge(const AttendLists& lists, std::size_t tiles, std::size_t slot_stride) {
  struct Params {
    OutputParams output;
    std::uint32_t slot_stride, tile_rows, kv_heads;
    RotationTables rotation;
  };
  const Tiling tiling = planner_.tiling();
  const Pipeline& pipeline =
      merge_pipeline(context_, call_.value_dim(), cold_.values, tiling, call_.items[0].out.dtype());
  const Params params{output_params(lists), word(slot_stride), word(tiling.rows()), word(call_.kv_heads),
                      lists.rotation};
  context_.stream.dispatch(params, {pipeline,
                                    {cold_partials_, exact_partials_, results_.out().buffer, results_.lse().buffer},
                                    {word(call_.kv_heads), tiles * tiling.rows()},
                                    {},
                                    lists.tables});
}

OutputParams AttendPasses::output_params(const AttendLists& lists) const {
  OutputParams params{.tiles = lists.tiles,
                      .sink_logits = lists.sink_logits,
                      .value_scale = lists.value_scale,
                      .value_bias = lists.value_bias,
                      .strides = {results_.out().strides[0], results_.out().strides[1]},
                      .group = word(call_.group()),
                      .dim = word(call_.value_dim())};
  if (call_.items[0].lse) params.lse_strides = {results_.lse().strides[0], results_.lse().strides[1]};
  return params;
}

}  // namespace longfold::webgpu
