// The threads of a block as one team: sums, maxima and prefix sums of a few numbers at once.
#pragma once

#include <array>

#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

/// The first `warps` of a block, all of whose threads must make each call. With several, that is the whole block.
class BlockTeam {
 public:
  __device__ explicit BlockTeam(int warps = blockDim.x / kWarp) : warps_(warps) {}

  __device__ int rank() const { return threadIdx.x; }
  __device__ int size() const { return warps_ * kWarp; }

  template <std::size_t kCount>
  __device__ void sum(std::array<float, kCount>& values) const {
    reduce(values, [](float x) { return warp_sum(x); });
  }

  /// Of numbers that are not negative.
  template <std::size_t kCount>
  __device__ void max(std::array<float, kCount>& values) const {
    reduce(values, [](float x) { return warp_max_of_positive(x); });
  }

  /// Replaces each value by the sum of the lower ranks'.
  template <std::size_t kCount>
  __device__ void scan(std::array<int, kCount>& values, std::array<int, kCount>& totals) const {
    __shared__ int of_warps[kCount][kWarp];
    if (warps_ > 1) __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      int through = values[k];
#pragma unroll
      for (int gap = 1; gap < kWarp; gap *= 2) {
        const int lower = __shfl_up_sync(kAllLanes, through, gap);
        if (lane() >= gap) through += lower;
      }
      values[k] = through - values[k];
      totals[k] = __shfl_sync(kAllLanes, through, kWarp - 1);
      if (warps_ > 1 && lane() == 0) of_warps[k][warp()] = totals[k];
    }
    if (warps_ == 1) return;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int of_warp = lane() < warps_ ? of_warps[k][lane()] : 0;
      values[k] += __reduce_add_sync(kAllLanes, lane() < warp() ? of_warp : 0);
      totals[k] = __reduce_add_sync(kAllLanes, of_warp);
    }
  }

 private:
  template <std::size_t kCount, typename OverWarp>
  __device__ void reduce(std::array<float, kCount>& values, OverWarp over_warp) const {
    __shared__ float of_warps[kCount][kWarp];
#pragma unroll
    for (int k = 0; k < kCount; ++k) values[k] = over_warp(values[k]);
    if (warps_ == 1) return;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (lane() == 0) of_warps[k][warp()] = values[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kCount; ++k) values[k] = over_warp(lane() < warps_ ? of_warps[k][lane()] : 0);
  }

  int warps_;
};

}  // namespace longfold::cuda
