// The chunked form of the delta rule: what its three kernels share.
//
// Within a chunk, let a_i be the decay from its start to just after token i, z_i that from there to its end, and D_ij
// that from token j to token i. With S the state before the chunk, and q and k normalised:
//
//   e_i   = v_i - a_i S^T k_i - sum_{j < i} L_ij beta_j e_j,       L_ij = D_ij k_i k_j
//   out_i = scale a_i S^T q_i + sum_{j <= i} P_ij beta_j e_j,      P_ij = scale D_ij q_i k_j
//   S     = a_last S + sum_j z_j k_j beta_j e_j^T
//
// The first is solved by substitution over blocks of 16 tokens. Inside a block, e = r - N beta r for the rest r of the
// right side, where N = (1 + L beta)^-1 L. The reverse scan is the transpose of all this, and uses the same blocks.
// Rows of q and k enter the products as the caller gave them: their norms go into the factors above.
#pragma once

#include "backends/cuda/delta/delta_blocks.cuh"
#include "backends/cuda/delta/delta_chunk.cuh"

namespace longfold::cuda::tiled {

constexpr int kSlice = 32;  ///< The size of values is a multiple of this.
constexpr int kTokenBlocks = kTokens / kBlock;
constexpr int kKeyBlocks = kKeyWidth / kBlock;

using Chunk = DeltaChunk<kTokens>;
using Span = DeltaSpan<kTokens>;
using KeyTile = Tile<kTokens, kKeyWidth>;
using ValueTile = Tile<kTokens, kSlice>;

/// One instruction, since results below 2^-126 may be zero.
__device__ inline float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

/// A lower triangular matrix over a chunk's tokens.
struct Triangle {
  static constexpr int kBlocks = kTokenBlocks * (kTokenBlocks + 1) / 2;

  __device__ PackedBlock& at(int row, int column) { return blocks[row * (row + 1) / 2 + column]; }

  PackedBlock blocks[kBlocks];
};

/// What the scans need of a chunk besides its rows.
struct ScanTerms {
  Triangle solver;            ///< -L, but -N in the blocks of the diagonal.
  Triangle scores;            ///< P
  float q_entering[kTokens];  ///< scale a / |q|
  float k_entering[kTokens];  ///< a / |k|
  float k_leaving[kTokens];   ///< z / |k|
  float beta[kTokens];
  alignas(kPieceBytes) float decay;  ///< Over the whole chunk.
};

struct TokenTerms {
  float log_decay[kTokens];  ///< log2(a)
  float beta[kTokens];
  /// 1 / |q| and 1 / |k|. That of a row of zeros is zero, so that it cannot take a product beyond the range of f16.
  float factors[2][kTokens];

  /// D for one block, and zeros where j > i - `gap`. Only differences are exponentiated, so nothing overflows.
  __device__ Sums decays(int row, int column, int gap) const {
    const Sums logarithms =
        Sums::in_each_column(log_decay + row * kBlock) - Sums::in_each_row(log_decay + column * kBlock);
    return Sums::from([&](int e) {
      return (row - column) * kBlock + Sums::row(e) - Sums::column(e) >= gap ? power_of_two(logarithms.at[e]) : 0;
    });
  }
};

/// 16 columns of a state, transposed.
struct StateStrip {
  PackedBlock blocks[kKeyBlocks];
};

/// One chunk of one head. In the backward pass it is followed by the strips of S, those of dS, and the rows of e.
/// The rows of x wait in the gradient of v.
struct alignas(128) Record {
  __device__ static Record& of(const DeltaRound& round, const Chunk& chunk, int head) {
    return *reinterpret_cast<Record*>(chunk.record(round, head));
  }
  __device__ StateStrip* strips(const DeltaRound& round, int direction) {
    return reinterpret_cast<StateStrip*>(this + 1) + direction * (round.value_dim / kBlock);
  }
  __device__ GlobalRows errors(const DeltaRound& round, const Chunk& chunk, int first_column) {
    return {reinterpret_cast<std::uint16_t*>(strips(round, 2)) + first_column * kTokens, kSlice, chunk.count(), kSlice};
  }

  ScanTerms scan;
  TokenTerms tokens;
};

__device__ inline GlobalRows rows_of(const View& view, const Chunk& chunk, int head, int first_column, int width) {
  return {static_cast<std::uint16_t*>(view.data) + chunk.at(view, 0, head) + first_column, view.strides[1],
          chunk.count(), width};
}

/// The dot products of the rows of one block of tokens with those of another.
template <typename T>
__device__ Sums row_products(KeyTile& rows, int row, KeyTile& columns, int column) {
  Sums sums[2]{};
#pragma unroll
  for (int i = 0; i < kKeyBlocks; ++i) {
    add_product<T>(sums[i % 2], rows.block(row, i).left(), columns.block(column, i).right_transposed());
  }
  return sums[0] + sums[1];
}

/// Whether this lane's part of some blocks is finite. Numbers so large that their sum is not count as infinite too.
template <int kCount>
__device__ bool are_finite(const Sums (&blocks)[kCount]) {
  Sums sums = blocks[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) sums = sums + blocks[i];
  const auto& [a, b, c, d, e, f, g, h] = sums.at;
  return isfinite(((a + b) + (c + d)) + ((e + f) + (g + h)));
}

/// Of 64 numbers, two in each lane.
__device__ inline float2 running_sums(float2 pair) {
  float sum = pair.x + pair.y;
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, gap);
    if (lane() >= gap) sum += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, sum, 1);
  return {lane() == 0 ? pair.x : before + pair.x, sum};
}

/// Fills the beginning of each record. `scan` calls it.
void prepare(Call& call, const DeltaRound& round);

/// Completes the states at a round's cuts, of which each lacks what has come through the piece before it. `scan` calls
/// it. `transitions` is [piece, head, key, key]; see delta_tiled_cuts.cu.
void join_pieces(Call& call, const DeltaRound& round, const View& transitions);

}  // namespace longfold::cuda::tiled
