// Tiles in shared memory, and Hopper's `wgmma`, by which four warps multiply 64 rows while they go on with other work.
//
// Warp w of the four has rows 16 w to 16 w + 15. Its sums and its first operands lie in the registers as for `mma`.
#pragma once

#include <cstdint>

#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda {

constexpr int kPieceDim = 8;   ///< The numbers in 16 bytes.
constexpr int kRowPieces = 8;  ///< Within a panel.
constexpr int kPanelDim = kRowPieces * kPieceDim;

/// Rows in shared memory, as panels. Within a panel the pieces of a row are swizzled, so that eight rows of a column
/// lie in different banks.
template <int kDim, int kRows = 64>
struct alignas(1024) Tile {
  __device__ uint4& piece(int row, int index) { return panels[index / kRowPieces][row][(index ^ row) % kRowPieces]; }

  uint4 panels[kDim / kPanelDim][kRows][kRowPieces];
};

/// Each thread calls this between its writes to a tile and the barrier before that is multiplied.
__device__ inline void publish_copies() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// Rows of 128 bytes, swizzled, in groups of eight that lie 1,024 bytes apart. Adding to it moves it by pieces.
__device__ inline std::uint64_t descriptor(const void* tile) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(tile));
  return std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32 | (1024 / 16 << 16 | (address & 0x3FFFF) / 16);
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_group_of_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// For all groups but the newest few.
template <int kNewest>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kNewest) : "memory");
}

/// Keeps the compiler from moving a use of these registers across the start of products or a wait for them.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}
__device__ inline void pin(unsigned (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

#define LONGFOLD_EIGHT(i)                                                                                       \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
      "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define LONGFOLD_SIXTEEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define LONGFOLD_WGMMA_OF(type, of_32, of_64, ...)                                                                 \
  if constexpr (kCount == 16) {                                                                                    \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %16, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32." type   \
                 "." type " {" LONGFOLD_SIXTEEN "}, " of_32 "; }"                                                  \
                 : LONGFOLD_EIGHT(0), LONGFOLD_EIGHT(8)                                                            \
                 : "r"(static_cast<int>(adds)), __VA_ARGS__);                                                      \
  } else {                                                                                                         \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type   \
                 "." type " {" LONGFOLD_SIXTEEN                                                                    \
                 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " of_64 "; }" \
                 : LONGFOLD_EIGHT(0), LONGFOLD_EIGHT(8), LONGFOLD_EIGHT(16), LONGFOLD_EIGHT(24)                    \
                 : "r"(static_cast<int>(adds)), __VA_ARGS__);                                                      \
  }
#define LONGFOLD_WGMMA(...)                  \
  if constexpr (std::is_same_v<T, __half>) { \
    LONGFOLD_WGMMA_OF("f16", __VA_ARGS__)    \
  } else {                                   \
    LONGFOLD_WGMMA_OF("bf16", __VA_ARGS__)   \
  }

/// 64 x 32 or 64 x 64 sums become, or gain, the product of 16 columns of two tiles.
template <typename T, int kCount>
__device__ void start_product(float (&sums)[kCount], std::uint64_t a, std::uint64_t b, bool adds) {
  LONGFOLD_WGMMA("%17, %18, adds, 1, 1, 0, 0", "%33, %34, adds, 1, 1, 0, 0", "l"(a), "l"(b))
}

/// The same with the first operand in registers. With `kOverRows` the product runs over 16 rows of the tile.
template <typename T, bool kOverRows, int kCount>
__device__ void start_product(float (&sums)[kCount], const unsigned (&a)[4], std::uint64_t b, bool adds) {
  LONGFOLD_WGMMA("{%17, %18, %19, %20}, %21, adds, 1, 1, %22", "{%33, %34, %35, %36}, %37, adds, 1, 1, %38", "r"(a[0]),
                 "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(static_cast<int>(kOverRows)))
}

#undef LONGFOLD_WGMMA
#undef LONGFOLD_WGMMA_OF
#undef LONGFOLD_SIXTEEN
#undef LONGFOLD_EIGHT

#endif

}  // namespace longfold::cuda
