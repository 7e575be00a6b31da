// How the kernels for few rows take a query, which a warp holds, to the operands of 16-bit tensor cores.
#pragma once

#include "backends/cuda/attention/attend_task.cuh"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/attention/tokens.cuh"
#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda {

/// A pair rounded to T, and what that left over.
template <typename T>
__device__ uint2 in_two_parts(float x, float y) {
  const unsigned rounded = pack_pair<T>(x, y);
  const float2 kept = unpack_pair<T>(rounded);
  return {rounded, pack_pair<T>(x - kept.x, y - kept.y)};
}

/// Where a row's query lies. A row beyond the tile's last has no elements, and so stays zeros.
struct QuerySource {
  __device__ QuerySource(const Task& task, int row)
      : layout{.step = task.p.queries.strides[2],
               .dim = row < task.end_row ? task.p.key_dim : 0,
               .dtype = task.p.queries.dtype},
        first(static_cast<const std::byte*>(task.queries()) +
              task.offset(task.p.queries, row) * size_of(layout.dtype)) {}

  template <int kPerLane>
  __device__ void load(float (&q)[kPerLane]) const {
    load_vector(layout, first, q);
  }

  SideLayout layout;
  const std::byte* first;
};

/// Brings a query into the range of f16 by a power of two, which it returns.
template <int kPerLane>
__device__ float normalise(float (&q)[kPerLane]) {
  float largest = 0;
  for (const float x : q) largest = fmaxf(largest, fabsf(x));
  const float factor = inverse_power_of_two(warp_max_of_positive(largest));
  for (float& x : q) x *= factor;
  return factor;
}

/// `operands` is [step of 16 dimensions][row][place in a quad], for `steps` and `rows`. In the product, rows 0 to 7 are
/// eight queries rounded, and rows 8 to 15 what that left over.
template <int kPerLane>
__device__ void place_query(const float (&q)[kPerLane], bool is_f16, int row, int rows, uint4* operands,
                            int steps = 2 * kPerLane) {
  uint2* own = reinterpret_cast<uint2*>(operands + (lane() / 4 % 2 * rows + row) * 4 + lane() / 8) + lane() / 2 % 2;
  const auto place_as = [&](auto element) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint2 parts = in_two_parts<decltype(element)>(q[i], __shfl_down_sync(kAllLanes, q[i], 1));
      if (lane() % 2 == 0 && 2 * i < steps) own[16 * i * rows] = parts;
    }
  };
  if (is_f16) {
    place_as(__half());
  } else {
    place_as(__nv_bfloat16());
  }
}

}  // namespace longfold::cuda
