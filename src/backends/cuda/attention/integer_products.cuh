// The operands of integer tensor cores, for codes of int4.
//
// One `lop3` turns four codes c into the bytes 16 (c - 7.5), which are the first operand of both products. The second
// has a column for each of two bytes of each of four rows: a query as 16 bits with a step of its own, and a page's
// weights likewise. The sums of a page are thus exact, and only then become floats. With g = `quad()` and t =
// `place_in_quad()`:
//
//                    first operand                  second operand              a lane's results, for row t
//   scores = K q     16 tokens by 32 dimensions     column g: row g / 2         tokens g, 8 + g, ... 56 + g
//   sums = V' w      16 dimensions by 32 tokens     column g: row g / 2         dimensions 4 g to 4 g + 3 of each 32
//
// Even columns have the high bytes. More rows are more such tiles of columns, which share the first operand.
#pragma once

#include "backends/cuda/attention/attend_params.h"
#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda::integers {

constexpr int kTileRows = 4;
constexpr int kOwnTokens = kPageTokens / 8;  ///< Of which a lane has the scores.
constexpr float kLevelsPerCode = 16;
constexpr float kLargestWeight = 65535;
/// The least that counts as the largest of a query, which has been brought near one unless it is all zeros.
constexpr float kLeastQuery = 0x1p-30F;
/// The same for a page's weights, so that the inverse of their step is finite.
constexpr float kLeastWeight = 0x1p-110F;
/// Added to a float, this leaves its nearest whole number in the low bits.
constexpr float kRounder = 0x1.8p23F;

__device__ inline int result_row(int tile) { return 4 * tile + place_in_quad(); }
__device__ inline int operand_row(int tile) { return 4 * tile + quad() / 2; }
__device__ inline bool has_low_bytes() { return quad() % 2 == 1; }
/// From the lanes that have a row's operands to those that have its results.
__device__ inline float to_results(float x) { return __shfl_sync(kAllLanes, x, 8 * place_in_quad()); }
__device__ inline float joined(int high, int low) { return static_cast<float>(256 * high + low); }

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over the eight lanes that have a row's results.
template <typename Join>
__device__ float over_quads(float x, Join join) {
#pragma unroll
  for (int gap = 4; gap < kWarp; gap *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, gap));
  return x;
}

/// The first operand, from a word with eight codes for each of its rows g and 8 + g.
__device__ inline void levels_of(unsigned upper_row, unsigned lower_row, unsigned (&levels)[4]) {
  const unsigned words[4] = {upper_row << 4, lower_row << 4, upper_row, lower_row};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("lop3.b32 %0, %1, 0xF0F0F0F0, 0x88888888, 0x6A;" : "=r"(levels[i]) : "r"(words[i]));  // (a & b) ^ c
  }
}

/// The low bytes and the high bytes of four numbers, once they are multiplied by `per_step` and rounded.
__device__ inline uint2 unsigned_bytes_of(float4 x, float per_step, float rounder = kRounder) {
  const auto whole = [&](float each) { return __float_as_uint(fmaf(each, per_step, rounder)); };
  const unsigned first = __byte_perm(whole(x.x), whole(x.y), 0x5140);
  const unsigned second = __byte_perm(whole(x.z), whole(x.w), 0x5140);
  return {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
}

/// With 128 more, the high byte is rounded to the nearest, and the low one is 128 too large.
__device__ inline uint2 signed_bytes_of(float4 x, float per_step) {
  const uint2 bytes = unsigned_bytes_of(x, per_step, kRounder + 128);
  return {bytes.x ^ 0x80808080U, bytes.y};
}

/// What one of a page's sums is worth. Past 2^126 the division gives zero, and they must then not pass for a result.
__device__ inline float step_of_sums(float largest_weight, float per_step) {
  return per_step > 0 ? largest_weight * (1 / (kLargestWeight * kLevelsPerCode)) : NAN;
}

/// One of a pair of scales in bf16.
__device__ inline float scale_of(unsigned pair, int which) {
  return __uint_as_float(__byte_perm(pair, 0, which == 0 ? 0x1044 : 0x3244));
}

/// Lane l has word l of a side's scales. Returns that of token 8 i + g.
__device__ inline float own_scale(unsigned word, int i) {
  return scale_of(__shfl_sync(kAllLanes, word, quad() / 2 * kOwnTokens + i), quad() % 2);
}

/// Calls `visit(score, tile, i)` for token 8 i + g of each tile.
template <int kTiles, typename Visit>
__device__ void for_each_score(float (&scores)[kTiles][kOwnTokens], Visit visit) {
#pragma unroll
  for (int i = 0; i < kTiles * kOwnTokens; ++i)
    visit(scores[i / kOwnTokens][i % kOwnTokens], i / kOwnTokens, i % kOwnTokens);
}

}  // namespace longfold::cuda::integers
