// The two products of the prefill kernel, for a block of four warps: by `wgmma` on Hopper, and by `mma` elsewhere.
//
// Both leave a 64 x 64 square of sums in the same registers. Warp w has rows 16 w to 16 w + 15. Element i of a lane is
// in row quad + 8 (i / 2 % 2) of those, and in column 8 (i / 4) + 2 (place in the quad) + i % 2.
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda {

using Square = float[32];
/// A square in 16 bits, as the first operands of four steps.
using PackedSquare = unsigned[4][4];

/// 64 rows in shared memory, as panels of 64 columns. Within a panel the 16-byte pieces of a row are swizzled, so that
/// eight rows of a column lie in different banks.
template <int kDim>
struct alignas(1024) Tile {
  __device__ uint4& piece(int row, int index) { return panels[index / 8][row][(index ^ row) % 8]; }

  uint4 panels[kDim / 64][64][8];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define LONGFOLD_EIGHT(sums, i)                                                                                 \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
      "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define LONGFOLD_SQUARE(sums) \
  LONGFOLD_EIGHT(sums, 0), LONGFOLD_EIGHT(sums, 8), LONGFOLD_EIGHT(sums, 16), LONGFOLD_EIGHT(sums, 24)
#define LONGFOLD_WGMMA_OF(type, sums, operands, ...)                                                           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type \
               "." type                                                                                        \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "  \
               "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands "; }"                  \
               : LONGFOLD_SQUARE(sums)                                                                         \
               : __VA_ARGS__)
#define LONGFOLD_WGMMA(...)                  \
  if constexpr (std::is_same_v<T, __half>) { \
    LONGFOLD_WGMMA_OF("f16", __VA_ARGS__);   \
  } else {                                   \
    LONGFOLD_WGMMA_OF("bf16", __VA_ARGS__);  \
  }

/// The products run beside the code that follows their start, square by square.
template <int kDim, int kSquares, typename T>
struct Products {
  /// Each thread calls this between its copies and the barrier before they are multiplied.
  __device__ static void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  /// Returns when the first square is done.
  template <typename Work>
  __device__ static void start_scores(Tile<kDim>* queries, Tile<kDim>& keys, Square (&scores)[kSquares],
                                      Work meanwhile) {
    const std::uint64_t first_queries = descriptor(queries);
    const std::uint64_t first_keys = descriptor(&keys);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        const int pieces = step / 4 * kPanelPieces + step % 4 * 2;
        LONGFOLD_WGMMA(scores[square], "%33, %34, adds, 1, 1, 0, 0", "r"(step),
                       "l"(first_queries + square * kDim / 64 * kPanelPieces + pieces), "l"(first_keys + pieces))
      }
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    meanwhile();
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kSquares - 1) : "memory");
    pin(scores[0]);
  }

  __device__ static void await_all_scores(Square (&scores)[kSquares]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    if (kSquares > 1) pin(scores[kSquares - 1]);
  }

  __device__ static void start_values(int square, PackedSquare (&weights)[kSquares], Tile<kDim>& values,
                                      Square (&sums)[kSquares][kDim / 64]) {
    const std::uint64_t first_values = descriptor(&values);
#pragma unroll
    for (Square& part : sums[square]) pin(part);
#pragma unroll
    for (auto& a : weights[square]) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto& a = weights[square][step];
#pragma unroll
      for (int panel = 0; panel < kDim / 64; ++panel) {
        LONGFOLD_WGMMA(sums[square][panel], "{%33, %34, %35, %36}, %37, adds, 1, 1, 1", "r"(1), "r"(a[0]), "r"(a[1]),
                       "r"(a[2]), "r"(a[3]), "l"(first_values + panel * kPanelPieces + step * 16 * 8))
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ static void await_values(Square (&sums)[kSquares][kDim / 64]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < kSquares * kDim / 64; ++i) pin(sums[i % kSquares][i / kSquares]);
  }

 private:
  static constexpr int kPanelPieces = 64 * 8;

  /// Rows of 128 bytes, swizzled, in groups of eight that lie 1,024 bytes apart. Addresses count pieces.
  __device__ static std::uint64_t descriptor(const void* tile) {
    const auto address = static_cast<unsigned>(__cvta_generic_to_shared(tile));
    return std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32 | (1024 / 16 << 16 | (address & 0x3FFFF) / 16);
  }

  /// Keeps the compiler from moving a use of these registers across a fence or a wait.
  __device__ static void pin(Square& sums) { asm volatile("" : LONGFOLD_SQUARE(sums)::"memory"); }
};

#else

/// The products are done when they return. All squares share each load of keys or values.
template <int kDim, int kSquares, typename T>
struct Products {
  __device__ static void publish_copies() {}

  template <typename Work>
  __device__ static void start_scores(Tile<kDim>* queries, Tile<kDim>& keys, Square (&scores)[kSquares],
                                      Work meanwhile) {
    meanwhile();
#pragma unroll
    for (int i = 0; i < 32 * kSquares; ++i) scores[i / 32][i % 32] = 0;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      unsigned q[kSquares][4];
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        load_corners<false>(q[square], &queries[square].piece(lane() % 16, 2 * step + lane() / 16) + 16 * 8 * warp());
      }
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        unsigned k[4];
        load_corners<false>(k, &keys.piece(lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2) + 16 * 8 * tile);
#pragma unroll
        for (int square = 0; square < kSquares; ++square) {
          multiply_add<T>(&scores[square][8 * tile], q[square], k[0], k[1]);
          multiply_add<T>(&scores[square][8 * tile + 4], q[square], k[2], k[3]);
        }
      }
    }
  }

  __device__ static void await_all_scores(Square (&)[kSquares]) {}

  __device__ static void start_values(int last, PackedSquare (&weights)[kSquares], Tile<kDim>& values,
                                      Square (&sums)[kSquares][kDim / 64]) {
    if (last < kSquares - 1) return;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int tile = 0; tile < kDim / 16; ++tile) {
        unsigned v[4];
        load_corners<true>(v, &values.piece(lane() % 16, 2 * tile + lane() / 16) + 16 * 8 * step);
#pragma unroll
        for (int square = 0; square < kSquares; ++square) {
          multiply_add<T>(&sums[square][tile / 4][tile % 4 * 8], weights[square][step], v[0], v[1]);
          multiply_add<T>(&sums[square][tile / 4][tile % 4 * 8 + 4], weights[square][step], v[2], v[3]);
        }
      }
    }
  }

  __device__ static void await_values(Square (&)[kSquares][kDim / 64]) {}
};

#endif

}  // namespace longfold::cuda
