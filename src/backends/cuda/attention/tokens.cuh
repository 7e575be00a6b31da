// Reads and stores one head of a token, which a warp holds. A bad token, as `core::WriteCall` defines it, becomes a key
// of NaN and a value of zeros.
#pragma once

#include "backends/cuda/attention/write_params.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

/// `x` must hold zeros. The loads leave together, before any is looked at.
template <int kPerLane>
__device__ void load_vector(const SideLayout& source, const std::byte* row, float (&x)[kPerLane]) {
  if (source.dtype == DType::kF32) {
    for_each_own(x, source.dim, [&](float& own, int j) { own = reinterpret_cast<const float*>(row)[j * source.step]; });
    return;
  }
  unsigned short bits[kPerLane] = {};
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int j = i * kWarp + lane();
    if (j < source.dim) bits[i] = reinterpret_cast<const unsigned short*>(row)[j * source.step];
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    x[i] = source.dtype == DType::kF16 ? __half2float(__ushort_as_half(bits[i]))
                                       : __uint_as_float(unsigned{bits[i]} << 16);
  }
}

template <int kPerLane>
__device__ bool is_out_of_range(const float (&x)[kPerLane], float range) {
  bool is_out = false;
  for (const float own : x) is_out = is_out || !(fabsf(own) <= range);
  return __any_sync(kAllLanes, is_out);
}

template <int kPerLane>
__device__ void store_vector(const SideLayout& target, std::byte* row, float (&x)[kPerLane], bool is_bad, int side) {
  const float instead = side == 0 ? NAN : 0;
  for_each_own(x, target.dim, [&](float own, int j) { store_element(row, target.dtype, j, is_bad ? instead : own); });
}

/// Both sides of token `token` of the tensors, into an exact page. Returns whether it was bad.
template <int kPerLane>
__device__ bool store_token(const Transfer (&sides)[2], const std::byte* const (&tensors)[2], std::int64_t token,
                            int head, std::byte* page, int slot) {
  float x[2][kPerLane] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const SideLayout& source = sides[side].source;
    load_vector(source, tensors[side] + token * source.token_bytes + head * source.head_stride, x[side]);
  }
  const bool is_bad = is_out_of_range(x[0], sides[0].range) || is_out_of_range(x[1], sides[1].range);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side == 1 && sides[1].target_offset == sides[0].target_offset) break;  // A latent is stored once.
    const SideLayout& target = sides[side].target;
    std::byte* row = page + sides[side].target_offset + head * target.head_stride + slot * target.token_bytes;
    store_vector(target, row, x[side], is_bad, side);
  }
  return is_bad;
}

}  // namespace longfold::cuda
