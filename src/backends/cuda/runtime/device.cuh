// What all kernels share: elements of any type, sums over a warp, and the order of kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "backends/cuda/runtime/view.h"

namespace longfold::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ inline float load_element(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::kF16) return __half2float(static_cast<const __half*>(data)[index]);
  if (dtype == DType::kBF16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
  if (dtype == DType::kF32) return static_cast<const float*>(data)[index];
  return static_cast<const std::int8_t*>(data)[index];
}

__device__ inline void store_element(void* data, DType dtype, std::int64_t index, float value) {
  if (dtype == DType::kF16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else if (dtype == DType::kBF16) {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int gap = kWarp / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(kAllLanes, value, gap);
  return value;
}

__device__ inline float warp_max(float value) {
#pragma unroll
  for (int gap = kWarp / 2; gap > 0; gap /= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, gap));
  return value;
}

/// See `Launch::starts_early`.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may take its place on the GPU. It still waits for all of this one's results.
__device__ inline void let_later_kernels_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace longfold::cuda
