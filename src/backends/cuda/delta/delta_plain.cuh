// The delta rule in f32 without tensor cores: what its two kernels share.
// `kWidth` is the size of a key, rounded up; the rest is zeros.
#pragma once

#include <type_traits>

#include "backends/cuda/delta/delta_chunk.cuh"
#include "ops/delta_call.h"

namespace longfold::cuda::plain {

constexpr int kColumns = 32;    ///< Of the state, that a block works on at once.
constexpr int kRowThreads = 8;  ///< That share a token's row.

using Chunk = DeltaChunk<kTokens>;

__device__ inline float4& four(float* at) { return *reinterpret_cast<float4*>(at); }
__device__ inline float dot(const float4& a, const float4& b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ inline float4 scaled(const float4& a, float by) { return {a.x * by, a.y * by, a.z * by, a.w * by}; }
__device__ inline void add(float4& sum, const float4& a, float by) {
  sum = {sum.x + a.x * by, sum.y + a.y * by, sum.z + a.z * by, sum.w + a.w * by};
}

__device__ inline bool is_skipped(const DeltaRound& round, const Chunk& chunk) {
  return !chunk.exists() || (round.marks != nullptr && round.marks[chunk.sequence] == 0);
}

template <typename Use>
void with_width(int key_dim, Use use) {
  if (key_dim <= 64) return use(std::integral_constant<int, 64>());
  if (key_dim <= 128) return use(std::integral_constant<int, 128>());
  use(std::integral_constant<int, core::DeltaCall::kMaxKeyDim>());
}

/// Loads `count` elements that lie `step` apart, and zeros after them. All the loads are in flight at once.
template <int kSize>
__device__ void load_elements(const View& view, std::int64_t first, std::int64_t step, int count,
                              float (&elements)[kSize]) {
  const auto load_as = [&](DType dtype) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements[i] = i < count ? load_element(view.data, dtype, first + i * step) : 0;
  };
  if (view.dtype == DType::kF32) return load_as(DType::kF32);
  if (view.dtype == DType::kF16) return load_as(DType::kF16);
  load_as(DType::kBF16);
}

/// What one scan leaves of one chunk and head. The forward scan's half comes first.
template <int kWidth>
struct HalfRecord {
  __device__ HalfRecord(const DeltaRound& round, const Chunk& chunk, int head, int direction)
      : state(reinterpret_cast<float*>(chunk.record(round, head) + direction * (round.record_bytes / 2))),
        errors(state + round.value_dim * kWidth) {}

  float* state;   ///< [column][kWidth]: S or dS.
  float* errors;  ///< [token][column]: e or x.
};

/// A chunk's q and k in shared memory, normalised if the call asks for it.
template <int kWidth>
struct Keys {
  alignas(16) float rows[2][kTokens][kWidth + 4];
  float factors[2][kTokens];

  __device__ float* q(int token) { return rows[0][token]; }
  __device__ float* k(int token) { return rows[1][token]; }

  /// Fills at least the first `tokens` rows of both.
  __device__ void load(const DeltaRound& round, const Chunk& chunk, int key_head, int tokens) {
    constexpr int kEach = kWidth / kRowThreads;
    const int part = threadIdx.x % kRowThreads;
    const int side = threadIdx.x / kRowThreads % 2;
    const View& view = side == 0 ? round.inputs.q : round.inputs.k;
    // A warp has two tokens, and all of it takes part in the sums.
    for (int token = threadIdx.x / 16; token < tokens + tokens % 2; token += blockDim.x / 16) {
      const int count = token < chunk.tokens_left ? (round.key_dim - part + kRowThreads - 1) / kRowThreads : 0;
      float elements[kEach];
      load_elements(view, chunk.at(view, token, key_head, part), kRowThreads * view.strides[3], count, elements);
      float squares = 0;
#pragma unroll
      for (const float element : elements) squares += element * element;
      squares = sum_across<kRowThreads - 1>(squares);
      const float factor = round.normalises ? rsqrtf(squares + core::DeltaCall::kNormFloor) : 1;
#pragma unroll
      for (int i = 0; i < kEach; ++i) rows[side][token][part + i * kRowThreads] = elements[i] * factor;
      if (part == 0) factors[side][token] = factor;
    }
  }
};

struct Gates {
  float decay[kTokens];
  float beta[kTokens];

  __device__ void load(const DeltaRound& round, const Chunk& chunk, int head) {
    const int token = blockDim.x - 1 - threadIdx.x;  // In a step, the last warp has nothing else to load.
    if (token >= kTokens) return;
    const float2 gates = chunk.load_gates(round, token, head);
    decay[token] = expf(gates.x);
    beta[token] = gates.y;
  }
};

}  // namespace longfold::cuda::plain
