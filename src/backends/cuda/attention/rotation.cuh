// A codec's rotation, of a vector that one warp holds: lane l has coordinates l, 32 + l, ... and zeros beyond the last.
#pragma once

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

constexpr int kMostPerLane = core::kMaxDim / kWarp;

/// Coordinate j of the product with the Hartley matrix, which mixes blocks of `size`.
__device__ __noinline__ inline float mix_blocks(const float* vector, int j, int size, int blocks) {
  float sum = 0;
  for (int b = 0, k = 0; b < blocks; ++b) {
    sum += cospif(2.0F * k / blocks - 0.25F) * vector[b * size + j % size];
    k += j / size;
    if (k >= blocks) k -= blocks;
  }
  return sum * sqrtf(2);
}

/// `buffer` is the warp's own `dim` floats of shared memory. A power of two needs none.
template <int kPerLane>
__device__ void mix(float (&x)[kPerLane], int dim, float* buffer) {
  const int size = dim & -dim;
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    if (gap >= 8 && gap >= size) break;
    const float sign = (lane() & gap) != 0 ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], gap));
  }
#pragma unroll
  for (int gap = 1; gap < kPerLane; gap *= 2) {
    if (gap * kWarp >= size) break;
#pragma unroll
    for (int i = 0; i + gap < kPerLane; ++i) {
      if ((i & gap) != 0) continue;
      const float difference = x[i] - x[i + gap];
      x[i] += x[i + gap];
      x[i + gap] = difference;
    }
  }
  if (size < dim) {
    __syncwarp();
    for_each_own(x, dim, [&](float& own, int j) { buffer[j] = own; });
    __syncwarp();
    for_each_own(x, dim, [&](float& own, int j) { own = mix_blocks(buffer, j, size, dim / size); });
  }
}

/// The rounds in order, or undone from the last.
template <bool kUndo, int kPerLane>
__device__ void run_rounds(const StageCodec& stage, float (&x)[kPerLane], int dim, float* buffer) {
  constexpr int kRounds = core::Rotation::kRounds;
  const float norm = 1 / sqrtf(dim);
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    if (kUndo) mix(x, dim, buffer);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      x[i] *= (stage.flips[kUndo ? kRounds - 1 - round : round][i] >> lane() & 1) != 0 ? -norm : norm;
    }
    if (!kUndo) mix(x, dim, buffer);
  }
}

template <int kPerLane>
__device__ void rotate(const StageCodec& stage, float (&x)[kPerLane], int dim, float* buffer) {
  run_rounds<false>(stage, x, dim, buffer);
}

template <int kPerLane>
__device__ void rotate_back(const StageCodec& stage, float (&x)[kPerLane], int dim, float* buffer) {
  run_rounds<true>(stage, x, dim, buffer);
}

}  // namespace longfold::cuda
