#include "webgpu/attend_plan.h"

#include <algorithm>
#include <bit>

#include "core/numbers.h"
#include "core/text.h"

namespace longfold::webgpu {
namespace {

constexpr int kPagesTimesBlocks = 8;  ///< A workgroup has 16 threads for each.
constexpr std::size_t kScratchBytes = std::size_t{64} << 20;
/// These keep a dispatch within 65,535 workgroups a dimension, and its lists within `Tables::kMaxEntries`.
constexpr std::size_t kMaxTiles = 2000;
constexpr std::size_t kMaxSetSpans = 32'768;

std::int64_t begin_of(const TableEntry& span) { return span[2]; }
std::int64_t end_of(const TableEntry& span) { return std::int64_t{span[2]} + span[3]; }

std::int64_t stored_tokens(const core::AttendItem& item) {
  std::int64_t tokens = 0;
  for (const core::Run& run : item.runs) tokens += std::ssize(run.spans) * core::kPageTokens;
  return tokens;
}

/// The sets of a batch while they are gathered, each with where every item's spans begin in it.
class SetBuilder {
 public:
  void add(const core::PageFormat& format, const core::Span& span, std::size_t item) {
    const auto suits = [&](const PageSet& set) {
      return set.keys == span.keys.buffer && set.values == span.values.buffer && set.format == &format &&
             set.spans.size() < kMaxSetSpans;
    };
    if (current_ >= sets.size() || !suits(sets[current_])) current_ = std::ranges::find_if(sets, suits) - sets.begin();
    if (current_ == sets.size()) {
      sets.push_back({&format, span.keys.buffer, span.values.buffer, {}, {}});
      first_spans.emplace_back();
    }
    first_spans[current_].resize(item + 1, sets[current_].spans.size());
    sets[current_].spans.push_back(to_entry(span.keys.offset / 16, span.values.offset / 16, span.position, span.count));
  }

  std::vector<PageSet> sets;
  std::vector<std::vector<std::size_t>> first_spans;

 private:
  std::size_t current_ = 0;
};

}  // namespace

AttendPlanner::AttendPlanner(const core::AttendCall& call, const PlanLimits& limits) : call_(call), limits_(limits) {
  limits_.buffer_bytes = std::min(limits.buffer_bytes, kScratchBytes);
  std::int64_t most_rows = 1;
  for (const core::AttendItem& item : call.items) {
    most_rows = std::max(most_rows, item.queries * call.group());
    for (const core::Run& run : item.runs) {
      if (run.format->is_quantized()) cold_format_ = run.format;
    }
  }
  const auto blocks = std::bit_ceil(static_cast<std::uint64_t>(core::ceil_div(most_rows, 4)));
  tiling_.row_blocks = static_cast<int>(std::min<std::uint64_t>(blocks, kPagesTimesBlocks));
  while (tiling_.row_blocks > 1 && bytes_per_tile() > limits_.buffer_bytes) tiling_.row_blocks /= 2;
  tiling_.pages = kPagesTimesBlocks / tiling_.row_blocks;
  const std::size_t needed = core::ceil_div(call.group(), tiling_.rows()) * bytes_per_tile();
  core::require(needed <= limits.buffer_bytes, "one query of ", call.heads(), " heads needs ", needed,
                " bytes of scratch, but a buffer holds at most ", limits.buffer_bytes);
}

int AttendPlanner::query_stride() const {
  const int dim = call_.key_dim();
  const int stages = cold_format_ == nullptr ? 0 : static_cast<int>(cold_format_->keys.stages().size());
  return stages == 0 ? dim : 2 * dim + stages * (core::round_up(dim, 32) / 2 + 2);
}

int AttendPlanner::partial_stride(bool is_cold) const {
  const int stages = is_cold && cold_format_ != nullptr ? static_cast<int>(cold_format_->values.stages().size()) : 0;
  return 1 + std::max(stages, 1) * call_.value_dim() / 4;
}

std::size_t AttendPlanner::bytes_per_tile() const {
  return std::size_t{16} * call_.kv_heads * tiling_.row_blocks * std::max(query_stride(), 4 * partial_stride(true));
}

Batch AttendPlanner::plan(std::int64_t first_query) const {
  const int group = call_.group();
  const auto most_tiles = static_cast<std::int64_t>(std::min(kMaxTiles, limits_.buffer_bytes / bytes_per_tile()));
  Batch batch{first_query, 0, {}, {}};
  SetBuilder builder;
  std::vector<std::size_t> first_tiles;
  std::int64_t work_left = limits_.work;
  for (const core::AttendItem& item : call_.items) {
    const std::int64_t done = first_query + batch.queries - item.first_query;
    if (done >= item.queries) continue;
    const std::int64_t keys = std::min(stored_tokens(item), call_.window) + 1;
    const std::int64_t work_per_query = keys * call_.heads() * (call_.key_dim() + call_.value_dim());
    const std::int64_t room =
        std::min((most_tiles - std::ssize(batch.tiles)) * tiling_.rows() / group, work_left / work_per_query);
    const std::int64_t queries =
        std::min(item.queries - done, std::max<std::int64_t>(room, batch.queries == 0 ? 1 : 0));
    if (queries == 0) break;

    const std::int64_t position = item.position + done;
    for (const core::Run& run : item.runs) {
      for (const core::Span& span : core::overlapping(run.spans, call_.visible(position, position + queries - 1))) {
        builder.add(*run.format, span, first_tiles.size());
      }
    }
    first_tiles.push_back(batch.tiles.size());
    for (std::int64_t row = 0; row < queries * group; row += tiling_.rows()) {
      batch.tiles.push_back({item.first_query + done + row / group, position + row / group,
                             static_cast<int>(row % group),
                             static_cast<int>(std::min<std::int64_t>(tiling_.rows(), queries * group - row))});
    }
    batch.queries += queries;
    work_left -= queries * work_per_query;
    if (done + queries < item.queries) break;
  }

  first_tiles.push_back(batch.tiles.size());
  for (std::size_t index = 0; index < builder.sets.size(); ++index) {
    PageSet& set = builder.sets[index];
    builder.first_spans[index].resize(first_tiles.size(), set.spans.size());
    plan_items(batch, set, first_tiles, builder.first_spans[index]);
    batch.page_sets.push_back(std::move(set));
  }
  return batch;
}

/// Splits the spans that each tile sees into equal parts, as few as fill the device.
void AttendPlanner::plan_items(Batch& batch, PageSet& set, std::span<const std::size_t> first_tiles,
                               std::span<const std::size_t> first_spans) const {
  std::vector<std::span<const TableEntry>> seen;
  std::size_t total_steps = 0;
  for (std::size_t item = 0; item + 1 < first_tiles.size(); ++item) {
    const auto spans = std::span(set.spans).subspan(first_spans[item], first_spans[item + 1] - first_spans[item]);
    for (std::size_t index = first_tiles[item]; index < first_tiles[item + 1]; ++index) {
      const Tile& tile = batch.tiles[index];
      const core::KeyRange range =
          call_.visible(tile.position, tile.position + (tile.first_head + tile.rows - 1) / call_.group());
      const auto first =
          std::ranges::partition_point(spans, [&](const TableEntry& s) { return end_of(s) <= range.begin; });
      seen.emplace_back(first, std::partition_point(first, spans.end(),
                                                    [&](const TableEntry& s) { return begin_of(s) < range.end; }));
      total_steps += core::ceil_div(seen.back().size(), tiling_.pages);
    }
  }

  const std::size_t tiles = batch.tiles.size();
  const std::size_t steps_per_item =
      std::max<std::size_t>(core::ceil_div(total_steps * call_.kv_heads, limits_.workgroups), 1);
  const std::size_t most_splits = std::max<std::size_t>(limits_.buffer_bytes / (tiles * bytes_per_tile()), 1);
  // The last tiles see the most under a causal mask, so they start first.
  for (std::size_t index = tiles; index-- > 0;) {
    Tile& tile = batch.tiles[index];
    int& slots = set.format->is_quantized() ? tile.cold_slots : tile.exact_slots;
    const std::size_t count = seen[index].size();
    const std::size_t steps = core::ceil_div(count, tiling_.pages);
    const std::size_t splits = std::min(core::ceil_div(steps, steps_per_item), most_splits);
    for (std::size_t split = 0; split < splits; ++split) {
      const std::size_t begin = steps * split / splits * tiling_.pages;
      const std::size_t end = std::min(steps * (split + 1) / splits * tiling_.pages, count);
      set.items.push_back(to_entry(&seen[index][begin] - set.spans.data(), end - begin, index, split * tiles + index));
      set.items.push_back(to_entry(tile.position, tile.first_head, static_cast<int>(split) < slots, 0));
    }
    slots = std::max(slots, static_cast<int>(splits));
    set.work += static_cast<std::int64_t>(count) * core::kPageTokens * tiling_.rows() * call_.kv_heads *
                (call_.key_dim() + call_.value_dim());
  }
}

}  // namespace longfold::webgpu
