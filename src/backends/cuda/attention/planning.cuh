// What the kernels that plan a launch from the caller's tables work with.
#pragma once

#include "backends/cuda/attention/attend_launch.h"
#include "backends/cuda/runtime/block_team.cuh"

namespace longfold::cuda {

/// The items and the plan of one launch.
struct Planned {
  Planned() = default;
  Planned(const Attend& params, const PlanningMemory& memory)
      : items(reinterpret_cast<Item*>(const_cast<std::byte*>(params.large_table))),
        plan(params.device_plan),
        count(memory.items),
        costs(memory.costs) {}

  /// The whole block calls this, once the items have their rows and lists. One warp does for a few.
  __device__ void make_plan() const {
    const int warps = count <= kWarp ? 1 : blockDim.x / kWarp;
    if (warp() >= warps) return;
    BlockTeam team(warps);
    const Schedule made = schedule(team, items, count, costs);
    if (threadIdx.x == 0) static_cast<Plan&>(*plan) = made.plan;
  }

  Item* items = nullptr;
  DevicePlan* plan = nullptr;
  int count = 0;
  Costs costs{};
};

}  // namespace longfold::cuda
