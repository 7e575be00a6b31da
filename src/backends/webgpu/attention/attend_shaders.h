// Composes the three shaders of attention.
#pragma once

#include <optional>

#include "backends/webgpu/attention/attend_plan.h"
#include "backends/webgpu/runtime/context.h"

namespace longfold::webgpu {

const Pipeline& prepare_pipeline(Context& context, int dim, std::size_t stages, DType source);

struct AttendVariant {
  const core::PageFormat& format;
  Tiling tiling;
  std::optional<int> staged_stride;  ///< The size of a query record, if the shader is to make its own.
  std::array<bool, 2> aligned;       ///< Whether dense keys, and dense values, can be read 16 bytes at a time.
  std::optional<DType> mask;
  std::optional<DType> output;  ///< If there is no merge.
};

/// Whether the shaders of a call should make their own query records, and have the workgroup memory to.
bool can_stage(const Capabilities& device, int key_dim, const core::PageFormat& cold, int query_stride, Tiling tiling);

const Pipeline& attend_pipeline(Context& context, const AttendVariant& variant);

const Pipeline& merge_pipeline(Context& context, int dim, const core::SideFormat& cold, Tiling tiling, DType output);

}  // namespace longfold::webgpu
