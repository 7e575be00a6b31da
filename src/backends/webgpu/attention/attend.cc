// Attention over spans that the host knows: it plans the batches, and makes the lists of their dispatches.
#include <algorithm>
#include <limits>

#include "backends/webgpu/attention/attend_passes.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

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
      : stream_(context.stream),
        call_(call),
        batch_(batch),
        results_(context, views_of(batch, &core::AttendItem::out), views_of(batch, &core::AttendItem::lse)),
        passes_(context, call, planner, results_) {}

  void run() {
    const std::size_t tiles = batch_.tiles.size();
    const bool merges = !batch_.needs_no_merge();
    const auto slots = [&](int Tile::* own) { return tiles * (std::ranges::max(batch_.tiles, {}, own).*own); };
    if (merges) passes_.reserve_partials(slots(&Tile::cold_slots), slots(&Tile::exact_slots));
    const Operand& queries = passes_.place_queries(views_of(batch_, &core::AttendItem::queries), tiles);
    list_tiles(queries);
    if (passes_.needs_prepare()) prepare();
    const Operand& mask = passes_.place_mask(views_of(batch_, &core::AttendItem::mask));
    for (const PageSet& set : batch_.page_sets) attend(set, queries, mask, merges);
    if (merges) merge();
    results_.fetch();
  }

 private:
  void list_tiles(const Operand& queries) {
    const Operand& lse = results_.lse();
    for (const Tile& tile : batch_.tiles) {
      const std::size_t index = tiles_.size() / 2;
      tiles_.push_back(to_entry(queries.at(tile.piece, tile.query), tile.first_head, tile.rows,
                                tile.cold_slots + (tile.exact_slots << 16)));
      tiles_.push_back(to_entry(results_.out().at(tile.piece, tile.query),
                                lse.starts.empty() ? 0 : lse.at(tile.piece, tile.query), index + (index << 16), 0));
    }
  }

  void prepare() {
    const core::Channels& channels = call_.channels;
    const std::size_t floats = channels.query_bias.size() + channels.key_scale.size() + channels.key_bias.size();
    Tables tables = stream_.begin_dispatch(tiles_.size() + floats / 4 + 3 + RotationTables::kMaxEntries);
    passes_.prepare({.tiles = tables.add(tiles_),
                     .query_bias = tables.add_floats(channels.query_bias),
                     .key_scale = tables.add_floats(channels.key_scale),
                     .key_bias = tables.add_floats(channels.key_bias),
                     .rotation = {tables, passes_.cold().keys}},
                    batch_.tiles.size());
  }

  void attend(const PageSet& set, const Operand& queries, const Operand& mask, bool merges) {
    std::vector<TableEntry> items;
    for (const WorkItem& item : set.items) {
      const Tile& tile = batch_.tiles[item.tile];
      items.push_back(to_entry(item.first_span, item.spans, item.tile, item.slot));
      items.push_back(to_entry(tile.position, queries.at(tile.piece, tile.query),
                               mask.starts.empty() ? 0 : mask.at(tile.piece, tile.query),
                               tile.first_head | tile.rows << 16 | (item.continues ? 1 << 24 : 0)));
    }
    Tables tables = stream_.begin_dispatch(
        items.size() + set.spans.size() + output_entries() + RotaryTable::kMaxEntries + RotationTables::kMaxEntries,
        set.work);
    AttendLists lists = merges ? AttendLists() : output_lists(tables);
    lists.rotary = {tables, set.format->keys.basis.get()};
    lists.rotation = {tables, set.format->keys};
    lists.items = tables.add(items);
    lists.spans = tables.add(set.spans);
    passes_.attend(lists, set, set.items.size());
  }

  void merge() {
    Tables tables = stream_.begin_dispatch(output_entries() + RotationTables::kMaxEntries);
    AttendLists lists = output_lists(tables);
    lists.rotation = {tables, passes_.cold().values};
    passes_.merge(lists, batch_.tiles.size(), batch_.tiles.size());
  }

  std::size_t output_entries() const {
    const core::Channels& channels = call_.channels;
    return tiles_.size() + (call_.sink_logits.size() + channels.value_scale.size() + channels.value_bias.size()) / 4 +
           3;
  }

  AttendLists output_lists(Tables& tables) const {
    std::vector<float> sinks(call_.sink_logits.begin(), call_.sink_logits.end());
    for (float& logit : sinks) logit = std::max(logit * kLog2E, std::numeric_limits<float>::lowest());
    return {.tiles = tables.add(tiles_),
            .sink_logits = tables.add_floats(sinks),
            .value_scale = tables.add_floats(call_.channels.value_scale),
            .value_bias = tables.add_floats(call_.channels.value_bias)};
  }

  Stream& stream_;
  const core::AttendCall& call_;
  const Batch& batch_;
  AttentionResults results_;
  AttendPasses passes_;
  std::vector<TableEntry> tiles_;
};

}  // namespace

void attend(Context& context, const core::AttendCall& call) {
  AttendPlanner planner(call, limits_of(context.gpu.capabilities()));
  while (!planner.is_done()) {
    const Batch batch = planner.next_batch();
    BatchRunner(context, call, planner, batch).run();
  }
}

}  // namespace longfold::webgpu
