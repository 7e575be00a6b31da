// A codec's rotation, of a vector that one warp holds: lane l has coordinates l, 32 + l, ... and zeros beyond the last.
// Several vectors may lie one after another in the same array, so that their shuffles overlap.
#pragma once

#include <array>
#include <numbers>

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

constexpr int kMostPerLane = core::kMaxDim / kWarp;

__device__ inline void butterfly(float& a, float& b) {
  const float difference = a - b;
  a += b;
  b = difference;
}

__device__ inline void butterfly_across_lanes(float& x, int gap) {
  x = fmaf(x, (lane() & gap) != 0 ? -1 : 1, __shfl_xor_sync(kAllLanes, x, gap));
}

/// cos + sin of k / kBlocks of a turn, from their series.
template <int kBlocks>
constexpr std::array<float, kBlocks> hartley_weights() {
  std::array<float, kBlocks> weights{};
  for (int k = 0; k < kBlocks; ++k) {
    double sum = 0;
    double term = 1;
    for (int power = 0; power < 48; ++power) {
      sum += power % 4 < 2 ? term : -term;
      term *= 2 * std::numbers::pi * k / kBlocks / (power + 1);
    }
    weights[k] = static_cast<float>(sum);
  }
  return weights;
}

/// The product with the Hartley matrix, where a lane has kEach coordinates of every block. Blocks b and kBlocks - b
/// have the same cosines and opposite sines, which halves the work.
template <int kBlocks, int kEach>
__device__ void mix_blocks_in_lanes(float* x) {
  constexpr std::array kWeights = hartley_weights<kBlocks>();
  static_assert(kBlocks % 2 == 1);
  constexpr int kPairs = kBlocks / 2;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    float own[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) own[b] = x[b * kEach + i];
#pragma unroll
    for (int b = 1; b <= kPairs; ++b) {
      butterfly(own[b], own[kBlocks - b]);
      x[i] += own[b];
    }
#pragma unroll
    for (int a = 1; a <= kPairs; ++a) {
      float of_cosines = own[0];
      float of_sines = 0;
#pragma unroll
      for (int b = 1; b <= kPairs; ++b) {
        const float forward = kWeights[a * b % kBlocks];
        const float backward = kWeights[a * (kBlocks - b) % kBlocks];
        of_cosines += (forward + backward) / 2 * own[b];
        of_sines += (forward - backward) / 2 * own[kBlocks - b];
      }
      x[a * kEach + i] = of_cosines + of_sines;
      x[(kBlocks - a) * kEach + i] = of_cosines - of_sines;
    }
  }
}

/// Coordinate j of that product, for any blocks of `size`. It is the real and the imaginary part of a Fourier sum.
__device__ __noinline__ inline float mix_blocks(const float* vector, int j, int size, int dim) {
  float2 turn;
  sincospif(2.0F * static_cast<float>(j & -size) / static_cast<float>(dim), &turn.y, &turn.x);
  float2 sum{};
  for (int at = dim - size + (j & (size - 1)); at >= 0; at -= size) {
    sum = {fmaf(sum.x, turn.x, fmaf(-sum.y, turn.y, vector[at])), fmaf(sum.x, turn.y, sum.y * turn.x)};
  }
  return sum.x + sum.y;
}

/// For one vector whose size is no power of two.
template <int kPerLane>
__device__ void mix_across_blocks(float* x, int dim, float* buffer) {
  if constexpr (kPerLane >= 3) {
    if (dim == 96) return mix_blocks_in_lanes<3, 1>(x);
  }
  if constexpr (kPerLane >= 6) {
    if (dim == 192) return mix_blocks_in_lanes<3, 2>(x);
  }
  if constexpr (kPerLane >= 18) {
    if (dim == 576) return mix_blocks_in_lanes<9, 2>(x);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i * kWarp + lane() < dim) buffer[i * kWarp + lane()] = x[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i * kWarp + lane() < dim) x[i] = mix_blocks(buffer, i * kWarp + lane(), dim & -dim, dim);
  }
}

/// `buffer` is the warp's own `dim` floats of shared memory. A power of two needs none.
template <int kVectors, int kCount>
__device__ void mix(float (&x)[kCount], int dim, float* buffer) {
  constexpr int kPerLane = kCount / kVectors;
  const int size = dim & -dim;
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    if (gap >= 8 && gap >= size) break;
#pragma unroll
    for (float& own : x) butterfly_across_lanes(own, gap);
  }
#pragma unroll
  for (int gap = 1; gap < kPerLane; gap *= 2) {
    if (gap * kWarp >= size) break;
#pragma unroll
    for (int i = 0; i + gap < kCount; ++i) {
      if ((i & gap) == 0) butterfly(x[i], x[i + gap]);
    }
  }
  if (size == dim) return;
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) mix_across_blocks<kPerLane>(x + vector * kPerLane, dim, buffer);
}

/// The rounds in order, or undone from the last.
template <bool kUndo, int kVectors, int kCount>
__device__ void run_rounds(const StageCodec& stage, float (&x)[kCount], int dim, float* buffer) {
  constexpr int kRounds = core::Rotation::kRounds;
  const float norm = 1 / sqrtf(dim);
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    if (kUndo) mix<kVectors>(x, dim, buffer);
    const std::uint32_t* flips = stage.flips[kUndo ? kRounds - 1 - round : round];
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] *= (flips[i % (kCount / kVectors)] >> lane() & 1) != 0 ? -norm : norm;
    if (!kUndo) mix<kVectors>(x, dim, buffer);
  }
}

/// Several vectors must each take a power of two of the array.
template <int kVectors = 1, int kCount>
__device__ void rotate(const StageCodec& stage, float (&x)[kCount], int dim, float* buffer) {
  run_rounds<false, kVectors>(stage, x, dim, buffer);
}

template <int kPerLane>
__device__ void rotate_back(const StageCodec& stage, float (&x)[kPerLane], int dim, float* buffer) {
  run_rounds<true, 1>(stage, x, dim, buffer);
}

}  // namespace longfold::cuda
