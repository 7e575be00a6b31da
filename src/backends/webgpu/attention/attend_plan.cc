#include "backends/webgpu/attention/attend_plan.h"

#include <algorithm>
#include <bit>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::webgpu {
namespace {

constexpr int kPagesTimesBlocks = 8;  ///< A workgroup has 16 threads for each.
constexpr std::size_t kScratchBytes = std::size_t{64} << 20;
/// These keep a dispatch within 65,535 workgroups a dimension, and its lists within `Tables::kMaxEntries`.
constexpr std::int64_t kMaxTiles = 2000;
constexpr std::int64_t kMaxSetSpans = 12'288;

std::int64_t begin_of(const TableEntry& span) { return span[2]; }
std::int64_t end_of(const TableEntry& span) { return std::int64_t{span[2]} + (span[3] & 0xFFU); }

std::int64_t span_count(const core::AttendItem& item) {
  std::int64_t spans = 0;
  for (const core::Run& run : item.runs) spans += std::ssize(run.spans);
  return spans;
}

/// How many workgroups a multiprocessor runs at once, going by the registers that NVIDIA's compiler gives each shader,
/// and by 48 KiB of workgroup memory for all. A dispatch of a few more would take up to half as long again.
std::size_t resident_workgroups(const core::PageFormat& format, Tiling tiling, const PlanLimits& limits) {
  const int query_items = tiling.row_blocks * format.keys.dim;
  const bool is_large = query_items > 128 && query_items <= 256;
  if (format.is_quantized()) return is_large ? 2 : 3;
  return is_large || (limits.has_warps && !limits.has_subgroups) ? 3 : 4;
}

/// On NVIDIA's GPUs a few blocks of rows are faster as a tile each, since one block's shader needs fewer registers and
/// the others find its codes in the L2 cache. Two blocks still gain from sharing the look-ups of a table. Other head
/// sizes have not been timed so.
bool prefers_single_blocks(const core::PageFormat& format, std::uint64_t blocks) {
  const bool looks_up = has_table(format.keys) || has_table(format.values);
  return format.keys.dim == 128 && !format.keys.basis && (blocks == 4 || (blocks == 2 && !looks_up));
}

/// The bytes of a host mask that an item's queries need uploaded: some once, and some for each.
struct MaskBytes {
  explicit MaskBytes(const core::AttendItem& item) {
    if (!item.mask || item.mask->device()) return;
    const auto extent = [&](int axis) { return item.mask->strides()[axis] == 0 ? 1 : item.mask->shape()[axis]; };
    const std::int64_t bytes = extent(1) * extent(2) * static_cast<std::int64_t>(size_of(item.mask->dtype()));
    (item.mask->strides()[0] == 0 ? once : each) = bytes;
  }

  std::int64_t once = 0;
  std::int64_t each = 0;
};

/// The sets of a batch while they are gathered, each with where every piece's spans begin in it.
class SetBuilder {
 public:
  SetBuilder(std::size_t most_slabs, std::size_t most_spans) : most_slabs_(most_slabs), most_spans_(most_spans) {}

  void add(const core::Run& run, const core::Span& span, std::size_t piece) {
    const core::PageFormat& format = *run.format;
    const auto suits = [&](const PageSet& set) {
      return set.spans.size() < most_spans_ && *set.format == format && set.bases == run.bases &&
             set.keys.can_take(span.keys.buffer) && set.values.can_take(span.values.buffer);
    };
    const bool is_like_last = &format == last_format_ && run.bases == sets[current_].bases &&
                              span.keys.buffer == last_keys_ && span.values.buffer == last_values_;
    if (!is_like_last || sets[current_].spans.size() == most_spans_) {
      current_ = std::ranges::find_if(sets, suits) - sets.begin();
      if (current_ == sets.size()) {
        sets.push_back({&format, run.bases, SlabList(most_slabs_), SlabList(most_slabs_)});
        first_spans.emplace_back();
      }
      slabs_ = sets[current_].keys.take(span.keys.buffer) << 8 | sets[current_].values.take(span.values.buffer) << 16;
      last_format_ = &format;
      last_keys_ = span.keys.buffer;
      last_values_ = span.values.buffer;
      key_shift_ = address_shift(format.keys);
      value_shift_ = address_shift(format.values);
    }
    PageSet& set = sets[current_];
    if (first_spans[current_].size() <= piece) first_spans[current_].resize(piece + 1, set.spans.size());
    set.spans.push_back(to_entry(span.keys.offset >> key_shift_, span.values.offset >> value_shift_, span.position,
                                 span.count | slabs_));
  }

  std::vector<PageSet> sets;
  std::vector<std::vector<std::size_t>> first_spans;

 private:
  /// The address of a page counts vec4, and that of the caller's tokens elements.
  static int address_shift(const core::SideFormat& side) {
    return side.dense ? std::countr_zero(size_of(side.dtype)) : 4;
  }

  std::size_t most_slabs_;
  std::size_t most_spans_;
  std::size_t current_ = 0;
  const core::PageFormat* last_format_ = nullptr;
  const core::Buffer* last_keys_ = nullptr;
  const core::Buffer* last_values_ = nullptr;
  std::uint32_t slabs_ = 0;
  int key_shift_ = 0;
  int value_shift_ = 0;
};

}  // namespace

bool Batch::needs_no_merge() const {
  return page_sets.size() == 1 && std::ranges::all_of(tiles, [](const Tile& tile) { return tile.exact_slots == 1; });
}

AttendPlanner::AttendPlanner(const core::AttendCall& call, const PlanLimits& limits)
    : call_(call), limits_(limits), scratch_bytes_(std::min(limits.buffer_bytes, kScratchBytes)) {
  std::int64_t most_rows = 1;
  for (const core::AttendItem& item : call.items) {
    most_rows = std::max(most_rows, item.count() * call.group());
    for (const core::Run& run : item.runs) {
      if (run.format->is_quantized()) cold_format_ = run.format;
    }
  }
  const auto blocks = std::bit_ceil(static_cast<std::uint64_t>(core::ceil_div(most_rows, 4)));
  tiling_.row_blocks = static_cast<int>(std::min<std::uint64_t>(blocks, kPagesTimesBlocks));
  if (limits.has_warps && cold_format_ != nullptr && prefers_single_blocks(*cold_format_, blocks))
    tiling_.row_blocks = 1;
  while (tiling_.row_blocks > 1 && bytes_per_tile() > scratch_bytes_) tiling_.row_blocks /= 2;
  tiling_.pages = kPagesTimesBlocks / tiling_.row_blocks;
  const unsigned threads_per_column = std::max(16 * tiling_.pages / (padded(call.value_dim()) / 4), 1);
  tiling_.teams = std::min(static_cast<int>(std::bit_floor(threads_per_column)), 2 * tiling_.pages);

  const MaskBytes mask(call.items[0]);
  const std::size_t needed =
      std::max<std::size_t>(core::ceil_div(call.group(), tiling_.rows()) * bytes_per_tile(), mask.once + mask.each);
  core::require(needed <= limits.buffer_bytes, "one query of ", call.heads(), " heads needs ", needed,
                " bytes for its mask or its sums, but a buffer holds at most ", limits.buffer_bytes);
}

int AttendPlanner::query_stride() const {
  const int dim = padded(call_.key_dim());
  const int stages = cold_format_ == nullptr ? 0 : static_cast<int>(cold_format_->keys.stages().size());
  return dim + 1 + (stages == 0 ? 0 : dim + stages * (core::round_up(dim, 32) / 2 + 2));
}

int AttendPlanner::partial_stride(bool is_cold) const {
  const bool has_second_sum =
      is_cold && cold_format_ != nullptr && (cold_format_->values.stages().size() > 1 || cold_format_->values.basis);
  return 1 + (has_second_sum ? 2 : 1) * padded(call_.value_dim()) / 4;
}

std::size_t AttendPlanner::bytes_per_tile() const {
  return std::size_t{16} * call_.kv_heads * tiling_.row_blocks * std::max(query_stride(), 4 * partial_stride(true));
}

std::int64_t AttendPlanner::work_per_span(std::int64_t rows) const {
  return rows * call_.kv_heads * core::kPageTokens * (call_.key_dim() + call_.value_dim());
}

std::int64_t AttendPlanner::most_slots() const {
  return std::max<std::int64_t>(static_cast<std::int64_t>(scratch_bytes_ / bytes_per_tile()), 1);
}

std::size_t AttendPlanner::workgroups(const core::PageFormat& format) const {
  return limits_.multiprocessors * resident_workgroups(format, tiling_, limits_);
}

int AttendPlanner::pages_per_step(const core::PageFormat& format,
                                  const std::function<std::size_t(int)>& all_steps) const {
  // Where there is little to read, the time is that of one step, and fewer pages make it shorter.
  int pages = tiling_.pages;
  while (pages > 1 && pages >= tiling_.teams && all_steps(pages / 2) <= workgroups(format)) pages /= 2;
  return pages;
}

void AttendPlanner::take_pieces(Batch& batch) {
  const int group = call_.group();
  const std::int64_t most_tiles = std::min(kMaxTiles, most_slots());
  std::int64_t work_left = limits_.work;
  auto mask_bytes_left = static_cast<std::int64_t>(scratch_bytes_);
  while (!is_done()) {
    const core::AttendItem& item = call_.items[next_item_];
    // A tile reads what any of its queries sees, and without causality that is every later key.
    const std::int64_t reach = call_.causal ? call_.window + tiling_.rows() / group : core::AttendCall::kUnbounded;
    const std::int64_t work =
        work_per_span(group) * std::clamp<std::int64_t>(span_count(item), 1, reach / core::kPageTokens + 2);
    const MaskBytes mask(item);
    mask_bytes_left -= mask.once;
    const std::int64_t room = std::min({(most_tiles - std::ssize(batch.tiles)) * tiling_.rows() / group,
                                        work_left / work, mask_bytes_left / std::max<std::int64_t>(mask.each, 1)});
    if (room <= 0 && !batch.pieces.empty()) return;
    const std::int64_t count = std::clamp<std::int64_t>(room, 1, item.count() - next_query_);

    for (std::int64_t row = 0; row < count * group; row += tiling_.rows()) {
      batch.tiles.push_back({batch.pieces.size(), row / group, item.position + next_query_ + row / group,
                             static_cast<int>(row % group),
                             static_cast<int>(std::min<std::int64_t>(tiling_.rows(), count * group - row))});
    }
    batch.pieces.push_back({&item, next_query_, count});
    work_left -= count * work;
    mask_bytes_left -= count * mask.each;
    next_query_ += count;
    if (next_query_ < item.count()) return;
    ++next_item_;
    next_query_ = 0;
  }
}

Batch AttendPlanner::next_batch() {
  Batch batch;
  take_pieces(batch);
  // A lone query may be more than a submit's work; then its pages are spread over several dispatches.
  const std::int64_t most_spans = limits_.work / work_per_span(call_.group());
  SetBuilder builder(limits_.slabs, std::clamp<std::int64_t>(most_spans, 1, kMaxSetSpans));
  for (std::size_t index = 0; index < batch.pieces.size(); ++index) {
    const auto& [item, first, count] = batch.pieces[index];
    const core::KeyRange visible = call_.visible(item->position + first, item->position + first + count - 1);
    for (const core::Run& run : item->runs) {
      for (const core::Span& span : core::overlapping(run.spans, visible)) builder.add(run, span, index);
    }
  }
  // The few exact pages of a quantized cache come last, and run beside the tail of the rest.
  for (const bool quantized : {true, false}) {
    for (std::size_t index = 0; index < builder.sets.size(); ++index) {
      PageSet& set = builder.sets[index];
      if (set.format->is_quantized() != quantized) continue;
      builder.first_spans[index].resize(batch.pieces.size() + 1, set.spans.size());
      plan_items(batch, set, builder.first_spans[index]);
      batch.page_sets.push_back(std::move(set));
    }
  }
  return batch;
}

/// Splits the spans that each tile sees into equal parts that fill the device once.
void AttendPlanner::plan_items(Batch& batch, PageSet& set, std::span<const std::size_t> first_spans) const {
  std::vector<std::span<const TableEntry>> seen;
  for (const Tile& tile : batch.tiles) {
    const auto spans = std::span(set.spans).first(first_spans[tile.piece + 1]).subspan(first_spans[tile.piece]);
    const core::KeyRange range =
        call_.visible(tile.position, tile.position + (tile.first_head + tile.rows - 1) / call_.group());
    const auto first =
        std::ranges::partition_point(spans, [&](const TableEntry& s) { return end_of(s) <= range.begin; });
    seen.emplace_back(
        first, std::partition_point(first, spans.end(), [&](const TableEntry& s) { return begin_of(s) < range.end; }));
    set.work += std::ssize(seen.back()) * work_per_span(tile.rows);
  }

  const auto all_steps = [&](int pages) {
    std::size_t steps = 0;
    for (const auto& spans : seen) steps += core::ceil_div(spans.size(), pages);
    return std::max<std::size_t>(steps * call_.kv_heads, 1);
  };
  const std::size_t places = workgroups(*set.format);
  const int pages = set.pages_per_step = pages_per_step(*set.format, all_steps);

  const std::size_t tiles = batch.tiles.size();
  const std::size_t total_steps = all_steps(pages);
  const std::size_t steps_per_item = core::ceil_div(total_steps, places);
  const std::size_t most_splits = std::max<std::size_t>(most_slots() / tiles, 1);
  // The last tiles see the most under a causal mask, so they start first.
  for (std::size_t index = tiles; index-- > 0;) {
    Tile& tile = batch.tiles[index];
    int& slots = set.format->is_quantized() ? tile.cold_slots : tile.exact_slots;
    const std::size_t count = seen[index].size();
    const std::size_t steps = core::ceil_div(count, pages);
    // Long splits fill every place, though they then differ by a step. Among short ones, the longer would run on alone.
    const std::size_t wanted = steps_per_item > 4 ? std::max<std::size_t>(steps * places / total_steps, 1)
                                                  : core::ceil_div(steps, steps_per_item);
    const std::size_t splits = std::min({wanted, steps, most_splits});
    // The longer splits come first, so that they are dealt out to different multiprocessors.
    const auto edge = [&](std::size_t split) {
      return (steps / splits * split + std::min(split, steps % splits)) * pages;
    };
    for (std::size_t split = 0; split < splits; ++split) {
      const std::size_t begin = edge(split);
      const std::size_t end = std::min(edge(split + 1), count);
      set.items.push_back({static_cast<std::size_t>(&seen[index][begin] - set.spans.data()), end - begin, index,
                           split * tiles + index, static_cast<int>(split) < slots});
    }
    slots = std::max(slots, static_cast<int>(splits));
  }
}

}  // namespace longfold::webgpu
