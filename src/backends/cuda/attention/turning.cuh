// RoPE, with angles computed where they are needed.
#pragma once

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

__device__ inline int2 dimensions_of(const Turning& turning, int pair) {
  return pair < turning.split_pairs ? int2{pair, pair + turning.split_pairs} : int2{2 * pair, 2 * pair + 1};
}

/// A negative position turns back.
__device__ inline float2 turned(const Turning& turning, int pair, std::int64_t position, float2 x) {
  const auto phase = static_cast<std::int32_t>(turning.rates[pair] * static_cast<std::uint64_t>(position) >> 32);
  float sine;
  float cosine;
  sincospif(static_cast<float>(phase) * 0x1p-31F, &sine, &cosine);
  return {x.x * cosine - x.y * sine, x.x * sine + x.y * cosine};
}

/// Dimension j of a row of a basis, at a position.
__device__ inline float turned_element(const Turning& turning, const __nv_bfloat162* row, int j, int position) {
  const int split = turning.split_pairs;
  const bool is_second = j < 2 * split ? j >= split : j % 2 != 0;
  const int pair = j < 2 * split ? j - (is_second ? split : 0) : j / 2;
  const float2 both = turned(turning, pair, position, __bfloat1622float2(row[pair]));
  return is_second ? both.y : both.x;
}

}  // namespace longfold::cuda
