// Lays out the next step of a replay. A warp takes one sequence.
#include "backends/cuda/attention/replay.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {
namespace {

__global__ void __launch_bounds__(kWarp) lay_out_step(const __grid_constant__ Advance p) {
  const int sequence = blockIdx.x;
  const Schedule schedule = p.schedules[sequence];
  const int step = *schedule.counter;
  __syncwarp();
  const bool has_room = step < schedule.steps;
  int index = 0;  // A stretch has at most a page's steps, so no earlier one can hold this step.
  if (has_room) {
    for (index = step / kPageTokens; schedule.stretches[index].last_step < step;) ++index;
  }
  const Stretch& stretch = schedule.stretches[index];
  const int taken = has_room ? step - stretch.first_step : 0;

  for (int i = lane(); i < stretch.extent_count; i += kWarp) {
    Extent extent = stretch.extents[i];
    if (i == stretch.growing_extent) extent.tokens += taken;
    schedule.live_extents[i] = extent;
  }
  if (lane() < 2) {
    Job store = stretch.stores[lane()];
    Job ageing = stretch.ageings[lane()];
    store.slot += taken;
    if (!has_room) store.count = 0;
    if (step != stretch.last_step) ageing.count = 0;
    p.live_stores[lane()][sequence] = store;
    p.live_ageings[lane()][sequence] = ageing;
  }
  if (lane() != 0) return;
  Item item = stretch.item;
  item.position += taken;
  if (has_room) {
    *schedule.counter = step + 1;
  } else {
    for (PageList& list : item.lists) list.extents = list.pages = 0;
    *p.fault_flag = core::ReplayCall::kNoStepLeft;
  }
  p.live_items[sequence] = item;
}

}  // namespace

void advance(Call& call, const Advance& params, int sequences) {
  call.launch(lay_out_step, {.blocks = dim3(sequences), .threads = kWarp}, params);
}

}  // namespace longfold::cuda
