// What the kernels that plan a launch from the caller's tables work with.
#pragma once

#include "backends/cuda/attention/attend_launch.h"
#include "backends/cuda/runtime/block_team.cuh"

namespace longfold::cuda {

/// A call's queries and results. Those are row-major.
struct QueryTensors {
  QueryTensors() = default;
  /// Also tells `params`.
  QueryTensors(Call& call, Attend& params, const Tensor& of_queries, const Tensor& of_out, const Tensor* of_lse)
      : queries(params.queries = call.input(of_queries)),
        out(params.out = call.output(of_out)),
        heads(params.heads * params.group),
        group(params.group),
        value_dim(params.value_dim) {
    if (of_lse != nullptr) lse = static_cast<float*>((params.lse = call.output(*of_lse)).data);
  }

  /// For `count` queries from `first` on, of which the last is at position `end - 1`. It has no pages yet.
  __device__ Item item(std::int64_t first, int count, int end) const {
    Item made{};
    made.queries = static_cast<const std::byte*>(queries.data) + first * queries.strides[0] * size_of(queries.dtype);
    made.out = static_cast<std::byte*>(out.data) + first * heads * value_dim * size_of(out.dtype);
    made.lse = lse != nullptr ? lse + first * heads : nullptr;
    made.rows = count * group;
    made.position = end - count;
    made.end = end;
    return made;
  }

  /// Sets the results of queries [begin, end), as one of `threads` threads.
  __device__ void fill(std::int64_t begin, std::int64_t end, float with_out, float with_lse, std::int64_t thread,
                       std::int64_t threads) const {
    for (std::int64_t i = begin * heads * value_dim + thread; i < end * heads * value_dim; i += threads) {
      store_element(out.data, out.dtype, i, with_out);
    }
    for (std::int64_t i = begin * heads + thread; i < end * heads && lse != nullptr; i += threads) lse[i] = with_lse;
  }

  View queries;
  View out;
  float* lse = nullptr;
  int heads = 0;
  int group = 0;
  int value_dim = 0;
};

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
    if (threadIdx.x == 0) *plan = made.plan;
  }

  Item* items = nullptr;
  Plan* plan = nullptr;
  int count = 0;
  Costs costs{};
};

}  // namespace longfold::cuda
