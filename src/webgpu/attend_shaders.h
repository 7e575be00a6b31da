// Composes the three shaders of attention.
#pragma once

#include <optional>

#include "webgpu/attend_plan.h"
#include "webgpu/context.h"

namespace longfold::webgpu {

const Pipeline& prepare_pipeline(Context& context, int dim, std::size_t stages, DType source);

struct AttendVariant {
  const core::PageFormat& format;
  Tiling tiling;
  int query_stride;
  std::array<bool, 2> aligned;  ///< Whether dense keys, and dense values, can be read 16 bytes at a time.
  std::optional<DType> mask;
  std::optional<DType> output;  ///< If there is no merge.
};

/// Whether this many vec4 of each block's query record fit in workgroup memory.
bool can_stage(int items, Tiling tiling);

const Pipeline& attend_pipeline(Context& context, const AttendVariant& variant);

const Pipeline& merge_pipeline(Context& context, int dim, const core::SideFormat& cold, Tiling tiling, DType output);

}  // namespace longfold::webgpu
