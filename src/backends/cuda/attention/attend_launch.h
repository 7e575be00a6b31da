// From items and their pages to a grid of blocks.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cuda/attention/dispatch.h"
#include "backends/cuda/attention/schedule.h"

namespace longfold::cuda {

/// An item that the host plans, and the entries of its lists that are not on the GPU yet.
struct Work {
  Item item;
  std::array<std::vector<PageEntry>, kLists> rest;
};

/// In the parameters if it fits there, and otherwise by a small launch.
void set_table(Call& call, Attend& params, std::span<const std::byte> table);
Costs costs_of(const cudaDeviceProp& gpu, const Attend& params, const AttendKernel& kernel);

/// Restores pages if the parameters say so, runs the kernel with the keys split to fill the GPU, and joins the splits.
void launch_attention(Call& call, Attend& params, std::span<const Work> works, const AttendKernel& kernel);
/// See `Attend::suspicion`.
void launch_repair(Call& call, Attend& params, std::span<const Work> works);

/// What a launch needs if a kernel plans it. Its size depends on no length.
struct PlanningMemory {
  PlanningMemory(const cudaDeviceProp& gpu, const Attend& params, Route route, std::int64_t item_count);

  /// Points the parameters into `bytes` of memory, aligned to 256.
  void place(Attend& params, std::byte* memory) const;

  AttendKernel kernel;
  Costs costs;
  int items;
  std::size_t bytes;

 private:
  std::size_t items_offset_;
  std::size_t weights_offset_;
  std::size_t sums_offset_;
};

/// The same launches, after a kernel has filled the items and the plan. The items have at most `most_tiles` of rows.
void launch_as_planned(Call& call, const Attend& params, const PlanningMemory& memory, Route route,
                       std::int64_t most_tiles);

}  // namespace longfold::cuda
