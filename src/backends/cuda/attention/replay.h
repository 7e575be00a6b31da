// A step in a CUDA graph. The kernels are those of any step, but they read their jobs and pages from the GPU's memory,
// where a small kernel ahead of them puts those of the step that the counter has come to.
#pragma once

#include "backends/cuda/attention/attend_params.h"
#include "backends/cuda/attention/operations.h"
#include "ops/replay.h"

// NOLINTBEGIN(*-avoid-c-arrays): a kernel indexes these.
namespace longfold::cuda {

/// A `core::Stretch`, as its first step sees it.
struct Stretch {
  int first_step;
  int last_step;
  Item item;
  const Extent* extents;  ///< Of all its lists.
  int extent_count;
  int growing_extent;  ///< It ends with the step's own token.
  Job stores[2];       ///< By side.
  Job ageings[2];
};

struct Schedule {
  int* counter;
  int steps;
  const Stretch* stretches;
  Extent* live_extents;
};

struct Advance {
  const Schedule* schedules;  ///< For each sequence, as are the live items and jobs.
  int* fault_flag;
  Item* live_items;
  Job* live_stores[2];
  Job* live_ageings[2];
};

void advance(Call& call, const Advance& params, int sequences);
void capture_step(Call& call, const core::ReplayCall& replay);

}  // namespace longfold::cuda
// NOLINTEND(*-avoid-c-arrays)
