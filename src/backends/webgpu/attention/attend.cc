// The host side of attention: ops/prepare.wgsl if need be, ops/attend.wgsl for each set of pages, and ops/merge.wgsl.
#include <algorithm>
#include <numbers>

#include "backends/webgpu/attention/attend_shaders.h"
#include "backends/webgpu/runtime/operands.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// `Params.keys` or `Params.values` in ops/attend.wgsl.
TableEntry side_params(const core::SideFormat& side) {
  if (!side.dense) return to_entry(head_bytes(side) / 16, 0, 0, 0);
  return to_entry(side.dense->head, side.dense->token, side.dense->dim, side.dim);
}

bool is_aligned(const core::SideFormat& side, std::span<const TableEntry> spans) {
  if (!side.dense) return false;
  const std::size_t address = side.side == core::Side::kKeys ? 0 : 1;
  std::int64_t all_bits = side.dense->token | side.dense->head;
  for (const TableEntry& span : spans) all_bits |= span[address];
  return side.dense->dim == 1 && side.dim % 8 == 0 && all_bits * size_of(side.dtype) % 16 == 0;
}

/// Each piece's part of one of its item's tensors, or nothing if the items do not have that tensor.
template <typename Member>
std::vector<Tensor> views_of(const Batch& batch, Member core::AttendItem::* member) {
  std::vector<Tensor> views;
  for (const auto& [item, first, count] : batch.pieces) {
    const std::optional<Tensor> tensor = item->*member;
    if (tensor) views.push_back(core::slice(*tensor, first, count));
  }
  return views;
}

class BatchRunner {
 public:
  BatchRunner(Context& context, const core::AttendCall& call, const AttendPlanner& planner, const Batch& batch)
      : context_(context),
        stream_(context.stream),
        call_(call),
        planner_(planner),
        batch_(batch),
        cold_(planner.cold_format() != nullptr ? *planner.cold_format() : core::PageFormat()),
        results_(context, views_of(batch, &core::AttendItem::out), views_of(batch, &core::AttendItem::lse)) {}

  void run() {
    const std::size_t blocks = batch_.tiles.size() * planner_.tiling().row_blocks * call_.kv_heads;
    const bool merges = !batch_.needs_no_merge();
    if (merges) {
      const auto bytes = [&](bool is_cold, int Tile::* slots) {
        return 16 * blocks * 4 * (std::ranges::max(batch_.tiles, {}, slots).*slots) * planner_.partial_stride(is_cold);
      };
      const std::size_t exact_bytes = bytes(false, &Tile::exact_slots);
      cold_partials_ = stream_.reserve(context_.cold_partials, bytes(true, &Tile::cold_slots));
      exact_partials_ = cold_.is_quantized() && exact_bytes <= Stream::kFreshBytes
                            ? stream_.fresh_buffer()
                            : stream_.reserve(context_.exact_partials, exact_bytes);
    }

    if (needs_prepare()) queries_ = stream_.reserve(context_.queries, 16 * blocks * planner_.query_stride());
    place_queries();
    if (needs_prepare()) {
      prepare();
    } else {
      queries_ = source_.buffer;
    }
    const std::vector<Tensor> masks = views_of(batch_, &core::AttendItem::mask);
    if (!masks.empty()) mask_ = place_input(context_, masks);
    for (const PageSet& set : batch_.page_sets) attend(set, merges);
    if (merges) merge();
    results_.fetch();
  }

 private:
  bool needs_prepare() const {
    const core::Channels& channels = call_.channels;
    // A mask would take the queries' place in the staging buffer.
    return call_.items[0].mask ||
           !can_stage(context_.gpu.capabilities(), call_.key_dim(), cold_, planner_.query_stride(),
                      planner_.tiling()) ||
           !channels.query_bias.empty() || !channels.key_scale.empty() || !channels.key_bias.empty();
  }

  void place_queries() {
    source_ = place_input(context_, views_of(batch_, &core::AttendItem::queries));
    const Operand& lse = results_.lse();
    for (const Tile& tile : batch_.tiles) {
      tiles_.push_back(to_entry(source_.at(tile.piece, tile.query), tile.first_head, tile.rows,
                                tile.cold_slots + (tile.exact_slots << 16)));
      tiles_.push_back(to_entry(results_.out().at(tile.piece, tile.query),
                                lse.starts.empty() ? 0 : lse.at(tile.piece, tile.query), 0, 0));
    }
  }

  void prepare() {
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
    const core::Channels& channels = call_.channels;
    const std::size_t floats = channels.query_bias.size() + channels.key_scale.size() + channels.key_bias.size();
    Tables tables = stream_.begin_dispatch(tiles_.size() + floats / 4 + 3 + RotationTables::kMaxEntries);
    const Params params{source_.three_strides(),
                        word(call_.key_dim()),
                        tables.add(tiles_),
                        word(row_blocks),
                        word(call_.kv_heads),
                        word(call_.group()),
                        word(planner_.query_stride()),
                        call_.scale * kLog2E,
                        tables.add_floats(channels.query_bias),
                        tables.add_floats(channels.key_scale),
                        tables.add_floats(channels.key_bias),
                        {tables, cold_.keys}};
    stream_.dispatch(params,
                     {pipeline, {source_.buffer, queries_}, {word(call_.kv_heads), batch_.tiles.size() * row_blocks}});
  }

  void attend(const PageSet& set, bool merges) {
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
    const Pipeline& pipeline =
        attend_pipeline(context_, {format,
                                   planner_.tiling(),
                                   needs_prepare() ? std::nullopt : std::optional(planner_.query_stride()),
                                   {is_aligned(format.keys, set.spans), is_aligned(format.values, set.spans)},
                                   first.mask ? std::optional(first.mask->dtype()) : std::nullopt,
                                   merges ? std::nullopt : std::optional(first.out.dtype())});
    std::vector<TableEntry> items;
    for (const WorkItem& item : set.items) {
      const Tile& tile = batch_.tiles[item.tile];
      items.push_back(to_entry(item.first_span, item.spans, item.tile, item.slot));
      items.push_back(to_entry(tile.position, source_.at(tile.piece, tile.query),
                               first.mask ? mask_.at(tile.piece, tile.query) : 0,
                               tile.first_head | tile.rows << 16 | (item.continues ? 1 << 24 : 0)));
    }
    Tables tables = stream_.begin_dispatch(
        items.size() + set.spans.size() + output_entries() + RotaryTable::kMaxEntries + RotationTables::kMaxEntries,
        set.work);
    const Params params{merges ? OutputParams() : output_params(tables),
                        side_params(format.keys),
                        side_params(format.values),
                        {tables, format.keys.basis.get()},
                        mask_.three_strides(),
                        call_.softcap * kLog2E,
                        source_.three_strides(),
                        static_cast<std::uint32_t>(first.queries.dtype()),
                        word(call_.key_dim()),
                        call_.scale * kLog2E,
                        {tables, format.keys},
                        tables.add(items),
                        tables.add(set.spans),
                        word(call_.kv_heads),
                        word(call_.group()),
                        word(planner_.query_stride()),
                        word(call_.window),
                        word(call_.causal ? 0 : core::AttendCall::kUnbounded),
                        word(set.bases[0].rows),
                        word(set.bases[1].rows),
                        word(set.pages_per_step),
                        kNone};
    Dispatch dispatch{pipeline,
                      {queries_, first.mask ? mask_.buffer : queries_},
                      {word(call_.kv_heads), set.items.size()},
                      {handles_of(set.keys), handles_of(set.values)}};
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
    stream_.dispatch(params, dispatch);
  }

  void merge() {
    struct Params {
      OutputParams output;
      std::uint32_t tile_count, tile_rows, kv_heads;
      RotationTables rotation;
    };
    const Tiling tiling = planner_.tiling();
    const Pipeline& pipeline =
        merge_pipeline(context_, call_.value_dim(), cold_.values, tiling, call_.items[0].out.dtype());
    const std::size_t tiles = batch_.tiles.size();
    Tables tables = stream_.begin_dispatch(output_entries() + RotationTables::kMaxEntries);
    const Params params{
        output_params(tables), word(tiles), word(tiling.rows()), word(call_.kv_heads), {tables, cold_.values}};
    stream_.dispatch(params, {pipeline,
                              {cold_partials_, exact_partials_, results_.out().buffer, results_.lse().buffer},
                              {word(call_.kv_heads), tiles * tiling.rows()}});
  }

  std::size_t output_entries() const {
    const core::Channels& channels = call_.channels;
    return tiles_.size() + (call_.sink_logits.size() + channels.value_scale.size() + channels.value_bias.size()) / 4 +
           3;
  }

  OutputParams output_params(Tables& tables) const {
    std::vector<float> sinks(call_.sink_logits.begin(), call_.sink_logits.end());
    for (float& logit : sinks) logit = std::max(logit * kLog2E, std::numeric_limits<float>::lowest());
    OutputParams params{.tiles = tables.add(tiles_),
                        .sink_logits = tables.add_floats(sinks),
                        .value_scale = tables.add_floats(call_.channels.value_scale),
                        .value_bias = tables.add_floats(call_.channels.value_bias),
                        .strides = {results_.out().strides[0], results_.out().strides[1]},
                        .group = word(call_.group()),
                        .dim = word(call_.value_dim())};
    if (call_.items[0].lse) params.lse_strides = {results_.lse().strides[0], results_.lse().strides[1]};
    return params;
  }

  Context& context_;
  Stream& stream_;
  const core::AttendCall& call_;
  const AttendPlanner& planner_;
  const Batch& batch_;
  core::PageFormat cold_;  ///< Without quantizers if the call has no quantized run.
  AttentionResults results_;
  Operand source_;
  Operand mask_;
  std::vector<TableEntry> tiles_;
  WGPUBuffer queries_ = nullptr;  ///< The records of `prepare`, or else the caller's queries.
  WGPUBuffer cold_partials_ = nullptr;
  WGPUBuffer exact_partials_ = nullptr;
};

}  // namespace

void attend(Context& context, const core::AttendCall& call) {
  const Capabilities& device = context.gpu.capabilities();
  AttendPlanner planner(
      call, {device.max_buffer_bytes, device.work_per_submit, device.multiprocessors, device.slabs_per_dispatch});
  while (!planner.is_done()) {
    const Batch batch = planner.next_batch();
    BatchRunner(context, call, planner, batch).run();
  }
}

}  // namespace longfold::webgpu
