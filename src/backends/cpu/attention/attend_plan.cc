#include "backends/cpu/attention/attend_plan.h"

#include <algorithm>
#include <atomic>

#include "common/numbers.h"

namespace longfold::cpu {
namespace {

constexpr int kTasksPerThread = 4;
/// A task rotates its queries and its sums once, which costs about as much as two pages.
constexpr std::int64_t kMinSplitTokens = 1024;

std::int64_t length_of(core::KeyRange range) { return std::max<std::int64_t>(range.end - range.begin, 0); }

/// Enough for a slow thread to be helped out. Where a few less give each thread as many tasks, those.
int count_splits(std::int64_t tiles, std::int64_t longest_splits, std::int64_t threads) {
  if (threads == 1) return 1;
  const auto most = static_cast<int>(std::min(core::ceil_div(kTasksPerThread * threads, tiles), longest_splits));
  for (int splits = most; splits > 0; --splits) {
    if (splits * tiles % threads == 0) return splits;
  }
  return std::max(most, 1);
}

/// Where a token's heads lie side by side, a task of one head would read a little of every row, and waste most of each
/// cache line and of each page of memory. So if memory sets the pace and splits alone can feed the threads, a task
/// takes all the heads.
int heads_of_a_dense_task(const core::AttendCall& call, const core::AttendItem& item, int threads) {
  constexpr int kMostRows = 8 * kBlockRows;
  constexpr int kMostHeads = 64;
  constexpr int kLeastPages = 4;
  if (item.runs.empty() || item.count() * call.group() > kMostRows || call.kv_heads > kMostHeads) return 1;
  const std::optional<core::Strides>& strides = item.runs[0].format->keys.dense;
  const bool feeds_all = std::ssize(item.runs[0].spans) * std::ssize(call.items) >= std::int64_t{kLeastPages} * threads;
  return strides && strides->head < strides->token && feeds_all ? call.kv_heads : 1;
}

/// One head of a quantized page is only a few kilobytes, and a core reads such pieces more slowly than longer ones. So
/// a decoding task takes two heads, if the threads still get equal shares.
int heads_of_a_paged_task(const core::AttendCall& call, std::int64_t threads) {
  constexpr int kHeads = 2;  // The queries and sums of more would leave the L1 cache between two pages.
  constexpr std::int64_t kLeastSplitPages = 32;     // Every split pays for the rotations of each head.
  constexpr std::int64_t kLeastPagesPerExact = 64;  // Exact pages take longer, and the last split has them all.
  constexpr std::int64_t kUnevenTasksPerThread = 16;
  std::int64_t all = 0;
  std::int64_t exact = 0;
  std::int64_t longest = 0;
  for (const core::AttendItem& item : call.items) {
    if (item.count() * call.group() > kBlockRows) return 1;
    std::int64_t pages = 0;
    for (const core::Run& run : item.runs) {
      if (run.format->keys.basis || run.format->values.basis) return 1;
      if (!run.format->is_quantized()) exact += std::ssize(run.spans);
      pages += std::ssize(run.spans);
    }
    all += pages;
    longest = std::max(longest, pages);
  }
  if (call.kv_heads % kHeads != 0 || 2 * exact >= all) return 1;
  const std::int64_t tiles = std::ssize(call.items) * call.kv_heads / kHeads;
  const int splits = count_splits(tiles, longest * core::kPageTokens / kMinSplitTokens, threads);
  if (splits > 1 && (longest < kLeastSplitPages * splits || all < kLeastPagesPerExact * exact)) return 1;
  const std::int64_t tasks = tiles * splits;
  const bool are_even = all == longest * std::ssize(call.items) && tasks % threads == 0 && tasks > 2 * threads;
  const bool are_small = longest * kHeads * kUnevenTasksPerThread * threads <= all * call.kv_heads * splits;
  return threads == 1 || are_even || are_small ? kHeads : 1;
}

/// The pages that the rows [first, end) see.
core::KeyRange pages_of(const core::AttendCall& call, const core::AttendItem& item, std::int64_t first,
                        std::int64_t end) {
  const core::KeyRange visible =
      call.visible(item.position + first / call.group(), item.position + (end - 1) / call.group());
  core::KeyRange pages{core::AttendCall::kUnbounded, 0};
  for (const core::Run& run : item.runs) {
    const std::span<const core::Span> spans = core::overlapping(run.spans, visible);
    if (spans.empty()) continue;
    pages = {std::min(pages.begin, spans.front().position), std::max(pages.end, spans.back().end())};
  }
  return pages;
}

/// One task for each KV head and tile of rows, over all the pages that the tile sees; the longest come first.
void list_tiles(const core::AttendCall& call, const core::AttendItem& item, ForeignRows foreign, int heads,
                std::vector<AttendTask>& tiles) {
  const std::int64_t rows = item.count() * call.group();
  for (int kv_head = 0; kv_head < call.kv_heads; kv_head += heads) {
    for (std::int64_t tile = core::ceil_div(rows, AttendTask::kMaxRows) - 1; tile >= 0; --tile) {
      const std::int64_t first = tile * AttendTask::kMaxRows;
      const std::int64_t end = std::min(first + AttendTask::kMaxRows, rows);
      tiles.push_back(
          {&item, kv_head, first, static_cast<int>(end - first), pages_of(call, item, first, end), heads, foreign});
    }
  }
}

}  // namespace

void AttendPlan::make(const core::AttendCall& call, Kernel kernel, int threads, std::span<const ForeignRows> foreign) {
  call_ = &call;
  kernel_ = kernel;
  tiles_.clear();
  const int paged_heads = heads_of_a_paged_task(call, threads);
  for (std::size_t i = 0; i < call.items.size(); ++i) {
    const core::AttendItem& item = call.items[i];
    const int heads = std::max(paged_heads, heads_of_a_dense_task(call, item, threads));
    list_tiles(call, item, foreign.empty() ? ForeignRows{} : foreign[i], heads, tiles_);
  }

  work_ = 0;
  most_heads_ = 1;
  std::int64_t longest = 0;
  int most_rows = 0;
  for (const AttendTask& tile : tiles_) {
    work_ += length_of(tile.pages) * tile.heads * tile.rows * (call.key_dim() + call.value_dim());
    longest = std::max(longest, length_of(tile.pages));
    most_rows = std::max(most_rows, tile.rows);
    most_heads_ = std::max(most_heads_, tile.heads);
  }
  const std::int64_t count = std::ssize(tiles_);
  const std::int64_t least_splits = most_heads_ > 1 ? core::ceil_div<std::int64_t>(threads, count) : 1;
  splits_ = count_splits(count, std::max(longest / kMinSplitTokens, least_splits), threads);
  stride_ = Partial::floats(most_rows, call.value_dim());
  if (splits_ == 1) return;
  partials_ = scratch_.get(tasks() * most_heads_ * stride_);
  finished_.assign(count, 0);
}

void AttendPlan::run(std::int64_t index) {
  thread_local Scratch<float> own_scratch;
  const std::size_t split_stride = most_heads_ * stride_;
  const std::int64_t tile = index / splits_;
  const std::int64_t split = index % splits_;
  float* partials = splits_ == 1 ? own_scratch.get(split_stride) : partials_ + tile * splits_ * split_stride;

  AttendTask task = tiles_[tile];
  const std::int64_t length = length_of(task.pages);
  task.pages = {task.pages.begin + length * split / splits_, task.pages.begin + length * (split + 1) / splits_};
  kernel_(*call_, task, partials + split * split_stride, stride_);
  if (splits_ > 1 && ++std::atomic_ref(finished_[tile]) < splits_) return;
  for (int i = 0; i < task.heads; ++i)
    merge_partials(*call_, task.head(i), partials + i * stride_, splits_, split_stride);
}

}  // namespace longfold::cpu
