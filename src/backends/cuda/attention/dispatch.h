// Describes a call's options and formats to the attention kernels, and says which kernel serves an item.
#pragma once

#include <cstdint>
#include <string_view>

#include "backends/cuda/attention/attend_params.h"
#include "ops/backend.h"

namespace longfold::cuda {

enum class Route : std::uint8_t { kGeneral, kDecode, kSliced, kPrefill };
constexpr std::size_t kRoutes = 4;

std::string_view name_of(Route route);
AttendKernel kernel_of(Route route, const Attend& params);

/// Which kernel serves an item, by its number of rows.
struct Routing {
  static constexpr std::int64_t kNever = std::int64_t{1} << 40;

  Route for_few_rows;
  std::int64_t least_prefill_rows;
  unsigned restored_lists;           ///< See `Attend`.
  bool prefill_takes_steps = false;  ///< Only the wide kernel can, and over pages that it reads as they are.

  Route route(std::int64_t rows) const { return rows >= least_prefill_rows ? Route::kPrefill : for_few_rows; }
  /// For a step that the GPU plans.
  Route step_route(int group) const { return prefill_takes_steps ? route(group) : for_few_rows; }
};

/// `lists` has a bit for each that the item has pages in. `params` has the item's own views of its tensors, and
/// `has_aligned_pages` says that its pages begin at multiples of 16 bytes.
Routing routing_of(const Attend& params, unsigned lists, bool has_aligned_pages = true);
/// For contiguous queries over pages of both formats.
Route route_of(const core::PageFormat& exact, const core::PageFormat& cold, std::int64_t rows, DType queries);
/// Whether the GPU should plan a step over such pages, and not the host, which could restore them for the prefill
/// kernel.
bool suits_planned_step(const core::PageFormat& exact, const core::PageFormat& cold, int group, DType queries);

/// All but the items, their tensors and the formats. It does not read the call's items.
Attend describe_scores(Call& call, const core::AttendCall& scores, int heads, int key_dim, int value_dim);
/// A side's `head_stride` is kept. A latent needs no `values_offset`.
void describe_list(Attend& params, int list, const core::PageFormat& format, std::int64_t values_offset);

/// A cache's or the caller's two pools, with each page's heads back to back, and the lists that they make.
unsigned describe_pools(Attend& params, const core::PageFormat& exact, const core::PageFormat& cold);

}  // namespace longfold::cuda
