// The PTX instructions for tensor cores and their operands. All are Ampere's.
#pragma once

#include <type_traits>

#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

template <typename T>
__device__ unsigned pack_pair(float low, float high) {
  unsigned word = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <typename T>
__device__ float2 unpack_pair(unsigned word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U)};
  }
}

/// Each NaN of a pair becomes the lowest finite number.
template <typename T>
__device__ unsigned without_nan(unsigned pair) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("max.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0xFBFFFBFFU));
  } else {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0xFF7FFF7FU));
  }
  return pair;
}

/// 16 x 8 sums += 16 x 16 by 16 x 8.
template <typename T>
__device__ void multiply_add(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define LONGFOLD_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    LONGFOLD_MMA("f16");
  } else {
    LONGFOLD_MMA("bf16");
  }
#undef LONGFOLD_MMA
}

/// 16 x 8 sums += 16 x 32 signed bytes by 32 x 8 bytes of the type B.
template <typename B>
__device__ void multiply_add_bytes(int (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#define LONGFOLD_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8." type                       \
      ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_signed_v<B>) {
    LONGFOLD_MMA("s8");
  } else {
    LONGFOLD_MMA("u8");
  }
#undef LONGFOLD_MMA
}

template <bool kTransposes>
__device__ void load_corners(unsigned (&words)[4], const void* row) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(row));
#define LONGFOLD_LDMATRIX(option)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(address))
  if constexpr (kTransposes) {
    LONGFOLD_LDMATRIX(".trans");
  } else {
    LONGFOLD_LDMATRIX("");
  }
#undef LONGFOLD_LDMATRIX
}

__device__ inline unsigned transpose_corner(unsigned word) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

/// 16 bytes; zeros unless they exist.
__device__ inline void copy_async(void* shared, const void* global, bool exists) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(static_cast<unsigned>(__cvta_generic_to_shared(shared))),
      "l"(global), "r"(exists ? 16 : 0)
      : "memory");
}

__device__ inline void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups of copies but the newest few, which are at most three.
__device__ inline void wait_for_copies(int newest) {
  if (newest == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (newest == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (newest == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (newest == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
}

/// A barrier for the whole block, which its warps may reach in different places.
__device__ inline void meet_other_roles() { asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory"); }

}  // namespace longfold::cuda
