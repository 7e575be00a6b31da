// A thread's place in its block, and vectors that are spread over a warp.
#pragma once

#include <cfloat>

#include "backends/cuda/runtime/device.cuh"

namespace longfold::cuda {

/// The compiler moves all that follows from a thread's index to the start of a kernel. A kernel of many stages has no
/// registers for that, and defines this macro, so that each stage works out its own.
__device__ inline unsigned thread_index() {
#ifdef LONGFOLD_REREADS_THREAD_INDEX
  constexpr unsigned kMostThreads = 1024;
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kMostThreads);
  return index;
#else
  return threadIdx.x;
#endif
}

__device__ inline int lane() { return static_cast<int>(thread_index() % kWarp); }
/// Tells the compiler that all lanes have the same value, so that branches on it keep the warp together.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int warp() { return static_cast<int>(thread_index() / kWarp); }
__device__ inline float square(float x) { return x * x; }

/// n / d, for n >= 0 and d > 0. A short kernel has no time for the long chain of an integer division, and f32 is exact
/// enough for small numbers.
__device__ inline int quotient(int n, int d) {
  if (n < 1 << 19) [[likely]]
    return __float2int_rz(__fdividef(n + 0.5F, d));
  return n / d;
}

__device__ inline int quad() { return lane() / 4; }
__device__ inline int place_in_quad() { return lane() % 4; }

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

/// Numbers that are not negative have the order of their bits, which one instruction reduces.
__device__ inline float warp_max_of_positive(float x) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x)));
}

constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((kExponentBias + exponent) << kMantissaBits);
}

/// The power of two that brings a positive number into [1, 2), as far as both it and its inverse stay well within f32.
__device__ inline float inverse_power_of_two(float x) {
  constexpr int kFarthest = 116;
  const auto biased = static_cast<int>(__float_as_uint(x) >> kMantissaBits);
  return power_of_two(min(max(kExponentBias - biased, -kFarthest), kFarthest));
}

/// The block's dynamic shared memory.
template <typename T>
__device__ T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

/// Calls `visit(x[i], j)` for the coordinates j = 32 i + lane of a vector that a warp holds.
template <int kPerLane, typename Visit>
__device__ void for_each_own(float (&x)[kPerLane], int dim, Visit visit) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i * kWarp + lane() < dim) visit(x[i], i * kWarp + lane());
  }
}

}  // namespace longfold::cuda
