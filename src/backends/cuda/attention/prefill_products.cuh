// The two products of the prefill kernel, for a block of four warps: by `wgmma` on Hopper, and by `mma` elsewhere.
//
// Both leave a 64 x 64 square of sums in the same registers. Warp w has rows 16 w to 16 w + 15. Element i of a lane is
// in row quad + 8 (i / 2 % 2) of those, and in column 8 (i / 4) + 2 (place in the quad) + i % 2.
#pragma once

#include "backends/cuda/runtime/warp_groups.cuh"

namespace longfold::cuda {

using Square = float[32];
/// A square in 16 bits, as the first operands of four steps.
using PackedSquare = unsigned[4][4];

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// The products run beside the code that follows their start, square by square.
template <int kDim, int kSquares, typename T>
struct Products {
  /// Returns when the first square is done.
  template <typename Work>
  __device__ static void start_scores(Tile<kDim>* queries, Tile<kDim>& keys, Square (&scores)[kSquares],
                                      Work meanwhile) {
    const std::uint64_t first_queries = descriptor(queries);
    const std::uint64_t first_keys = descriptor(&keys);
    begin_products();
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        const int pieces = step / 4 * kPanelPieces + step % 4 * 2;
        start_product<T>(scores[square], first_queries + square * kDim / 64 * kPanelPieces + pieces,
                         first_keys + pieces, step > 0);
      }
      end_group_of_products();
    }
    meanwhile();
    wait_for_products<kSquares - 1>();
    pin(scores[0]);
  }

  __device__ static void await_all_scores(Square (&scores)[kSquares]) {
    wait_for_products<0>();
    if (kSquares > 1) pin(scores[kSquares - 1]);
  }

  __device__ static void start_values(int square, PackedSquare (&weights)[kSquares], Tile<kDim>& values,
                                      Square (&sums)[kSquares][kDim / 64]) {
    const std::uint64_t first_values = descriptor(&values);
#pragma unroll
    for (Square& part : sums[square]) pin(part);
#pragma unroll
    for (auto& a : weights[square]) pin(a);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int panel = 0; panel < kDim / 64; ++panel) {
        start_product<T, true>(sums[square][panel], weights[square][step],
                               first_values + panel * kPanelPieces + step * 16 * 8, true);
      }
    }
    end_group_of_products();
  }

  __device__ static void await_values(Square (&sums)[kSquares][kDim / 64]) {
    wait_for_products<0>();
#pragma unroll
    for (int i = 0; i < kSquares * kDim / 64; ++i) pin(sums[i % kSquares][i / kSquares]);
  }

 private:
  static constexpr int kPanelPieces = 64 * 8;
};

#else

/// The products are done when they return. All squares share each load of keys or values.
template <int kDim, int kSquares, typename T>
struct Products {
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
