// How a block of an attention kernel gets its item. In a cache's step it makes that from its row's state, and the block
// that will read the last page first stores its head of the new token there.
#pragma once

#include "backends/cuda/attention/attend_task.cuh"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/attention/schedule.h"
#include "backends/cuda/attention/tokens.cuh"

namespace longfold::cuda {

/// All but the position and the pages. A row has one query, whose results are row-major.
__device__ inline Item step_item(const AttendRules& p, const StepRow& row, int index) {
  const auto of_row = [&](const View& view) {
    return static_cast<std::byte*>(view.data) + index * view.strides[0] * size_of(view.dtype);
  };
  Item item{};
  item.queries = of_row(p.queries);
  item.out = of_row(p.out);
  item.lse = p.lse.data != nullptr ? reinterpret_cast<float*>(of_row(p.lse)) : nullptr;
  item.rows = p.group;
  item.splits = row.splits;
  item.first_block = row.first_split * p.heads * p.step_tiles;
  item.first_partial = row.first_split * p.heads * p.group;
  return item;
}

/// A block's item, and its part in a step if this is one. It lies in shared memory, where an item's members are a tenth
/// as far away as in the table.
struct BlockStep {
  /// The whole block calls this.
  __device__ const Item& begin(const Attend& p, int block) {
    if (p.step_tiles == 0) {
      const auto* listed = reinterpret_cast<const uint4*>(&Task::item_of(p, block));
      if (threadIdx.x < sizeof(Item) / sizeof(uint4))
        reinterpret_cast<uint4*>(&item)[threadIdx.x] = listed[threadIdx.x];
      __syncthreads();
      return item;
    }
    const auto* rows = reinterpret_cast<const StepRow*>(items_of(p));
    const int found =
        last_at_most(p.items, quotient(block, p.heads * p.step_tiles), [&](int i) { return rows[i].first_split; });
    if (p.is_replayed) wait_for_earlier_kernels();  // One of them may have counted the last step.
    if (threadIdx.x == 0) describe(p, rows[found], found, block);
    __syncthreads();
    return item;
  }

  /// One warp of each last split calls this, and the block must meet before it reads the page.
  template <int kPerLane>
  __device__ void store_token(const Attend& p, int kv_head) const {
    if (item.is_void) return;
    const ListLayout& exact = p.layouts[kExactList];
    const PageEntry page = entry_of(p, item, kExactList, item.lists[kExactList].pages - 1);
    const Transfer sides[2] = {{p.step.sources[0], exact.keys, 0, p.step.ranges[0]},
                               {p.step.sources[1], exact.values, exact.values_offset, p.step.ranges[1]}};
    if (cuda::store_token<kPerLane>(sides, p.step.tokens, index, kv_head, page.keys, item.position - page.position)) {
      *p.step.fault_flag = 1;
    }
  }

  /// The same for heads of any size, if the task is a step's last split. The whole block calls this.
  __device__ void store_any_token(const Task& task) const {
    if (!uniform(task.p.step_tiles > 0 && warp() == 0 && task.split == task.item.splits - 1)) return;
    wait_for_earlier_kernels();
    store_token<kMostPerLane>(task.p, task.kv_head);
  }

  /// One thread calls this. In a replay the last of the row's blocks counts the step, which all have then read.
  __device__ void end(const Attend& p) const {
    if (!p.is_replayed || item.is_void) return;
    const unsigned last = item.splits * p.heads * p.step_tiles - 1;
    if (atomicInc(&state->arrivals, last) == last) state->length = item.end;
  }

  Item item;
  core::RowState* state;
  int index;  ///< Of the row.

 private:
  __device__ void describe(const Attend& p, const StepRow& row, int row_index, int block) {
    const core::RowState now = *row.state;
    const int length = p.is_replayed ? now.length : now.start + row.steps_taken;
    Item made = step_item(p, row, row_index);
    made.position = length;
    made.end = length + 1;
    made.is_void = p.is_replayed && length >= now.replay_end;
    const core::StepPages pages = made.is_void ? core::StepPages{} : now.pages_of_step(length, p.window);
    const auto list_of = [](core::EntryRange first, core::EntryRange rest) {
      return PageList{first.first, rest.first, 0, first.count, first.count + rest.count};
    };
    const bool is_quantized = p.step.cold_list == kQuantizedList;
    if (is_quantized) made.lists[kQuantizedList] = list_of(pages.cold, {});
    made.lists[kExactList] = list_of(is_quantized ? pages.prefix : pages.cold, pages.hot);
    if (p.step.deals_warps) deal_out_warps(made, {p.step.cold_load, 1, 1});
    set_exact_pages_apart(made, p.step.cold_load, p.step.detour);
    item = made;
    state = row.state;
    index = row_index;

    if (made.is_void) *p.step.fault_flag = core::kNoRoomFault;
    if (p.step.ageings == nullptr || block != made.first_block) return;
    Job job{};
    if (pages.ageing != nullptr) {
      const std::byte* source = pages.ageing->keys;
      job = {pages.aged_into->keys, {source, source + p.layouts[kExactList].values_offset}, 0, kPageTokens};
    }
    p.step.ageings[row_index] = job;
  }
};

}  // namespace longfold::cuda
