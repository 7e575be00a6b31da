// Cuts a call to attention into tasks for the threads.
#include <algorithm>
#include <vector>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/parallel.h"
#include "backends/cpu/runtime/scratch.h"
#include "common/numbers.h"

namespace longfold::cpu {
namespace {

constexpr int kTasksPerThread = 4;
/// A task rotates its queries and its sums once, which costs about as much as two pages.
constexpr std::int64_t kMinSplitTokens = 1024;

std::int64_t length_of(core::KeyRange range) { return std::max<std::int64_t>(range.end - range.begin, 0); }

/// Enough for a slow thread to be helped out. Where a few less give each thread as many tasks, those.
int count_splits(std::int64_t tiles, std::int64_t tokens) {
  const std::int64_t threads = thread_count();
  if (threads == 1) return 1;
  const auto most =
      static_cast<int>(std::min(core::ceil_div(kTasksPerThread * threads, tiles), tokens / kMinSplitTokens));
  for (int splits = most; splits > 0; --splits) {
    if (splits * tiles % threads == 0) return splits;
  }
  return most;
}

/// One task for each KV head and tile of rows, over all the pages that the tile sees; the longest come first.
void list_tiles(const core::AttendCall& call, std::vector<AttendTask>& tiles) {
  tiles.clear();
  for (const core::AttendItem& item : call.items) {
    const std::int64_t rows = item.count() * call.group();
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      for (std::int64_t tile = core::ceil_div(rows, AttendTask::kMaxRows) - 1; tile >= 0; --tile) {
        const std::int64_t first = tile * AttendTask::kMaxRows;
        const std::int64_t end = std::min(first + AttendTask::kMaxRows, rows);
        const core::KeyRange visible =
            call.visible(item.position + first / call.group(), item.position + (end - 1) / call.group());
        core::KeyRange pages{core::AttendCall::kUnbounded, 0};
        for (const core::Run& run : item.runs) {
          const std::span<const core::Span> spans = core::overlapping(run.spans, visible);
          if (spans.empty()) continue;
          pages = {std::min(pages.begin, spans.front().position), std::max(pages.end, spans.back().end())};
        }
        tiles.push_back({&item, kv_head, first, static_cast<int>(end - first), pages});
      }
    }
  }
}

}  // namespace

void attend(const core::AttendCall& call) {
  thread_local std::vector<AttendTask> tile_list;
  thread_local Scratch<float> partial_scratch;
  list_tiles(call, tile_list);
  const std::span<const AttendTask> tiles = tile_list;
  const std::int64_t count = std::ssize(tiles);

  std::int64_t work = 0;
  std::int64_t longest = 0;
  int most_rows = 0;
  for (const AttendTask& tile : tiles) {
    work += length_of(tile.pages) * tile.rows * (call.key_dim() + call.value_dim());
    longest = std::max(longest, length_of(tile.pages));
    most_rows = std::max(most_rows, tile.rows);
  }
  const std::size_t stride = Partial::floats(most_rows, call.value_dim());
  const int splits = count_splits(count, longest);

  if (splits <= 1) {
    parallel_for(count, work, [&](std::int64_t index) {
      thread_local Scratch<float> own_scratch;
      float* partial = own_scratch.get(stride);
      attend_task(call, tiles[index], partial);
      merge_partials(call, tiles[index], partial, 1, stride);
    });
    return;
  }

  float* partials = partial_scratch.get(count * splits * stride);
  parallel_for(count * splits, work, [&](std::int64_t index) {
    AttendTask task = tiles[index / splits];
    const std::int64_t split = index % splits;
    const std::int64_t length = length_of(task.pages);
    task.pages = {task.pages.begin + length * split / splits, task.pages.begin + length * (split + 1) / splits};
    attend_task(call, task, partials + index * stride);
  });
  parallel_for(count, count * splits * static_cast<std::int64_t>(stride), [&](std::int64_t index) {
    merge_partials(call, tiles[index], partials + index * splits * stride, splits, stride);
  });
}

}  // namespace longfold::cpu
