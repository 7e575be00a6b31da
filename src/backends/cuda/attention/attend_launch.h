// From items and their pages to a grid of blocks.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cuda/attention/attend_params.h"
#include "ops/backend.h"

namespace longfold::cuda {

/// An item, and the pages that any of its rows sees.
struct Work {
  int pages(int list) const {
    return lists[list].empty() ? 0 : lists[list].back().first_page + lists[list].back().pages;
  }

  Item item;
  std::array<std::vector<Extent>, kLists> lists;
};

/// Puts the items and their extents where kernels find them.
void set_table(Call& call, Attend& params, std::span<const Work> works);

/// Splits the keys if that fills the GPU better.
void plan_attention(Call& call, Attend& params, std::span<Work> works, const AttendKernel& kernel);
/// Once the table is set: runs the kernel, and joins the splits.
void launch_planned(Call& call, const Attend& params, std::span<const Work> works, const AttendKernel& kernel);
/// All three.
void launch_attention(Call& call, Attend& params, std::span<Work> works, const AttendKernel& kernel);

/// A call's items, and a kernel that serves them all, whichever of their pages it is then given.
struct Decoding {
  Attend params;
  std::vector<Work> works;
  AttendKernel kernel;
};
Decoding describe_decoding(Call& call, const core::AttendCall& attend);

/// See `Attend::suspicion`.
void launch_repair(Call& call, Attend& params, std::span<Work> works);

}  // namespace longfold::cuda
