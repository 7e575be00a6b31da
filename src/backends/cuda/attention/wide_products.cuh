// The two products of the wide kernel, for one part of a block: by `wgmma` on Hopper, and by `mma` elsewhere.
//
// Part p has dimensions 256 p to 256 p + 255. A head of over 512 has a tail of 64 more, and part p has 32 of those too.
// Warp w of a part has rows 16 w to 16 w + 15. Its queries and weights are first operands of `mma`, in steps of 16
// columns, and its scores and sums lie as prefill_products.cuh says. Keys and values are tiles in shared memory.
#pragma once

#include "backends/cuda/runtime/warp_groups.cuh"

namespace longfold::cuda::wide {

constexpr int kUnitTokens = 32;
constexpr int kParts = 2;
constexpr int kPartWarps = 4;
constexpr int kPartDim = 256;
constexpr int kPartPanels = kPartDim / 64;
constexpr int kBodyDim = kParts * kPartDim;
constexpr int kTailDim = 64;
constexpr int kPartTailDim = kTailDim / kParts;

template <bool kHasTail>
using UnitTile = Tile<kBodyDim + (kHasTail ? kTailDim : 0), kUnitTokens>;
using Scores = float[kUnitTokens / 2];
using PackedWeights = unsigned[kUnitTokens / 16][4];

/// A warp's registers, and its products with a unit of tokens.
template <typename T, bool kHasTail>
struct Products {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  template <typename Work>
  __device__ void find_scores(Tile<kTailDim>& tail_queries, UnitTile<kHasTail>& keys, Scores& scores, Work meanwhile) {
    const std::uint64_t body = descriptor(keys.panels[kPartPanels * part]);
    begin_products();
#pragma unroll
    for (int step = 0; step < kPartDim / 16; ++step) {
      start_product<T, false>(scores, queries[step], body + step / 4 * kPanelPieces + step % 4 * 2, step > 0);
    }
    if constexpr (kHasTail) {
#pragma unroll
      for (int step = 0; step < kPartTailDim / 16; ++step) {
        start_product<T>(scores, tail_of(&tail_queries) + 2 * step, tail_of(keys.panels[kBodyDim / 64]) + 2 * step,
                         true);
      }
    }
    end_group_of_products();
    meanwhile();
    wait_for_products<0>();
    pin(scores);
  }

  __device__ void add_values(PackedWeights& weights, UnitTile<kHasTail>& values) {
    const std::uint64_t body = descriptor(values.panels[kPartPanels * part]);
    pin_sums();
#pragma unroll
    for (auto& a : weights) pin(a);
    begin_products();
#pragma unroll
    for (int step = 0; step < kUnitTokens / 16; ++step) {
#pragma unroll
      for (int panel = 0; panel < kPartPanels; ++panel) {
        start_product<T, true>(sums[panel], weights[step], body + panel * kPanelPieces + step * 16 * 8, true);
      }
      if constexpr (kHasTail) {
        start_product<T, true>(tail_sums, weights[step], tail_of(values.panels[kBodyDim / 64]) + step * 16 * 8, true);
      }
    }
    end_group_of_products();
    wait_for_products<0>();
    pin_sums();
  }

  __device__ std::uint64_t tail_of(const void* panel) const { return descriptor(panel) + kPartTailDim / 8 * part; }
  __device__ void pin_sums() {
#pragma unroll
    for (auto& panel : sums) pin(panel);
    if constexpr (kHasTail) pin(tail_sums);
  }

  static constexpr int kPanelPieces = kUnitTokens * 8;
#else
  template <typename Work>
  __device__ void find_scores(Tile<kTailDim>& tail_queries, UnitTile<kHasTail>& keys, Scores& scores, Work meanwhile) {
    meanwhile();
#pragma unroll
    for (float& score : scores) score = 0;
    const auto multiply = [&](const unsigned (&q)[4], int panel, int piece) {
#pragma unroll
      for (int tile = 0; tile < kUnitTokens / 16; ++tile) {
        unsigned k[4];
        load_corners<false>(k, at(keys, panel, lane() / 16 * 8 + lane() % 8, piece + lane() / 8 % 2) + 16 * 8 * tile);
        multiply_add<T>(&scores[8 * tile], q, k[0], k[1]);
        multiply_add<T>(&scores[8 * tile + 4], q, k[2], k[3]);
      }
    };
#pragma unroll
    for (int step = 0; step < kPartDim / 16; ++step)
      multiply(queries[step], kPartPanels * part + step / 4, step % 4 * 2);
#pragma unroll
    for (int step = 0; step < kPartTailDim / 16 && kHasTail; ++step) {
      const int piece = kPartTailDim / 8 * part + 2 * step;
      unsigned q[4];
      load_corners<false>(q, at(tail_queries, 0, warp() % kPartWarps * 16 + lane() % 16, piece + lane() / 16));
      multiply(q, kBodyDim / 64, piece);
    }
  }

  __device__ void add_values(PackedWeights& weights, UnitTile<kHasTail>& values) {
    const auto multiply = [&](float* own, int panel, int piece) {
#pragma unroll
      for (int step = 0; step < kUnitTokens / 16; ++step) {
        unsigned v[4];
        load_corners<true>(v, at(values, panel, lane() % 16, piece + lane() / 16) + 16 * 8 * step);
        multiply_add<T>(own, weights[step], v[0], v[1]);
        multiply_add<T>(own + 4, weights[step], v[2], v[3]);
      }
    };
#pragma unroll
    for (int i = 0; i < kPartDim / 16; ++i) multiply(&sums[i / 4][i % 4 * 8], kPartPanels * part + i / 4, i % 4 * 2);
#pragma unroll
    for (int i = 0; i < kPartTailDim / 16 && kHasTail; ++i) {
      multiply(&tail_sums[8 * i], kBodyDim / 64, kPartTailDim / 8 * part + 2 * i);
    }
  }

  template <int kDim, int kRows>
  __device__ static const uint4* at(Tile<kDim, kRows>& tile, int panel, int row, int piece) {
    return &tile.panels[panel][row][piece ^ row % 8];
  }
#endif

  int part;
  unsigned queries[kPartDim / 16][4];  ///< As first operands. Those of a tail lie in shared memory.
  float sums[kPartPanels][32] = {};
  float tail_sums[kPartTailDim / 2] = {};
};

}  // namespace longfold::cuda::wide
