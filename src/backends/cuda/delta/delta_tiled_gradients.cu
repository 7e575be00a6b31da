// The chunked form's gradients, from what the two scans recorded. In the terms of delta_tiled.cuh, with dv = beta x:
//
//   A_ij = scale D_ij beta_j dout_i e_j  (j <= i)       B_ij = -D_ij beta_j dv_i e_j  (j < i)
//   dq_i = scale a_i S dout_i + (A k)_i                 dbeta_i = x_i e_i
//   dk_i = -a_i S dv_i + z_i beta_i dS e_i + (A^T q + B k + B^T k)_i
//
// The gradient of g_t is the sum of the terms whose decay spans token t. It is not taken as q dq - k dk, whose large
// parts cancel only as far as 16 bits reach.
#include <algorithm>
#include <type_traits>

#include "backends/cuda/delta/delta_tiled.cuh"
#include "ops/delta_call.h"

namespace longfold::cuda::tiled {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kKeyParts = 4;
constexpr int kMaxStages = 5;

/// One slice of the columns.
struct Stage {
  ValueTile left[2];  ///< The gradient of out, and x.
  ValueTile errors;
  StateStrip states[2][kSlice / kBlock];  ///< By direction.
};

/// A and B, each twice: over the norm of k_j, and over that of row i. They take the place of the stages.
struct Pairs {
  Triangle by_column[2];
  Triangle by_row[2];
};

/// The stages follow. Sums that several warps add to have a place for each, so their order is fixed.
struct Memory {
  KeyTile rows[2];  ///< q and k, and in the end their gradients.
  TokenTerms terms;
  /// What a token gives the gradient of its own g and each earlier one: through S, and through A and B.
  float from_later[kKeyParts + 2 * (kTokenBlocks + 1)][kTokens];
  float from_earlier[kKeyParts][kTokens];  ///< What it gives each later one, through dS.
  float from_states[kWarps];
  float along_rows[2][kKeyParts][kTokens];

  __device__ Stage& stage(int slot) { return reinterpret_cast<Stage*>(this + 1)[slot]; }
  __device__ Pairs& pairs() { return *reinterpret_cast<Pairs*>(this + 1); }
};

struct Gradients {
  DeltaRound round;
  int stages;
};

__device__ void store_row_sums(const Sums& block, float* sums) {
  const float upper = sum_across<3>(block.at[0] + block.at[1] + block.at[4] + block.at[5]);
  const float lower = sum_across<3>(block.at[2] + block.at[3] + block.at[6] + block.at[7]);
  if (lane() % 4 < 2) sums[Sums::row(0) + lane() % 4 * 8] = lane() % 4 == 0 ? upper : lower;
}

__device__ void store_column_sums(const Sums& block, float* sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int e = i % 2 + i / 2 * 4;
    const float sum = sum_across<28>(block.at[e] + block.at[e + 2]);
    if (lane() < 4) sums[Sums::column(e)] = sum;
  }
}

template <int kParts>
__device__ float total(const float (&parts)[kParts][kTokens], int token) {
  float sum = 0;
#pragma unroll
  for (int part = 0; part < kParts; ++part) sum += parts[part][token];
  return sum;
}

/// A block takes one chunk of one key head, and its heads one after the other. A warp has 2 x 2 blocks of dq and dk,
/// and every fourth block of either A or B.
template <typename T>
class ChunkGradients {
 public:
  __device__ explicit ChunkGradients(const Gradients& launch)
      : round_(launch.round),
        stages_(launch.stages),
        key_head_(blockIdx.x % (round_.heads / round_.group)),
        chunk_(Chunk::numbered(round_, blockIdx.x / (round_.heads / round_.group))) {}

  __device__ void run() {
    if (!chunk_.exists()) return;
    shared_.rows[0].fetch<kThreads>(key_rows(round_.inputs.q), threadIdx.x);
    shared_.rows[1].fetch<kThreads>(key_rows(round_.inputs.k), threadIdx.x);
    for (int head = key_head_ * round_.group; head < (key_head_ + 1) * round_.group; ++head) {
      if (head > key_head_ * round_.group) __syncthreads();
      ColumnSums sums{};
      sum_over_columns(head, sums);
      add_state_terms(sums);
      __syncthreads();
      share_pairs(head, sums);
      __syncthreads();
      add_pair_terms();
      if (warp_ == 0) store_decay_gradient(head);
    }
    store_rows();
  }

 private:
  static constexpr int kOwnPairs = 3;

  struct ColumnSums {
    Sums by_left[2][2][2];  ///< S dout and S x
    Sums by_error[2][2];    ///< dS e
    Sums pairs[kOwnPairs];  ///< dout e or x e
    float states;           ///< S dS
  };

  struct Place {
    int row, column;
  };

  __device__ GlobalRows key_rows(const View& view) const { return rows_of(view, chunk_, key_head_, 0, round_.key_dim); }
  __device__ int key_part() const { return warp_ % kKeyParts; }
  __device__ int token_block(int i) const { return warp_ / kKeyParts * 2 + i; }
  __device__ int key_block(int b) const { return key_part() * 2 + b; }
  /// Zero for A, which belongs with q, and one for B, which belongs with k.
  __device__ int side() const { return warp_ % 2; }
  /// A row past the last stands for none.
  __device__ Place own_pair(int n) const {
    const int index = warp_ / 2 + n * kWarps / 2;
    const int row = (index >= 1) + (index >= 3) + (index >= 6) + (index >= Triangle::kBlocks);
    return {row, index - row * (row + 1) / 2};
  }
  __device__ Sums own_rows(int which, int i, int b) const {
    return widened<T>(shared_.rows[which].block(token_block(i), key_block(b)).left());
  }

  __device__ void fetch(int head, int column, Stage& stage) const {
    Record& record = Record::of(round_, chunk_, head);
    stage.left[0].fetch<kThreads>(rows_of(round_.out, chunk_, head, column, kSlice), threadIdx.x);
    stage.left[1].fetch<kThreads>(rows_of(round_.gradients.v, chunk_, head, column, kSlice), threadIdx.x);
    stage.errors.fetch<kThreads>(record.errors(round_, chunk_, column), threadIdx.x);
    fetch_object<kThreads>(stage.states[kForward], record.strips(round_, kForward) + column / kBlock, threadIdx.x);
    fetch_object<kThreads>(stage.states[kReverse], record.strips(round_, kReverse) + column / kBlock, threadIdx.x);
  }

  __device__ void sum_over_columns(int head, ColumnSums& sums) const {
    fetch_object<kThreads>(shared_.terms, &Record::of(round_, chunk_, head).tokens, threadIdx.x);
    const int slices = round_.value_dim / kSlice;
    const int ahead = stages_ - 1;
    for (int slice = -ahead, slot = 0; slice < slices; ++slice) {
      if (slice >= 0) {
        wait_for_copies(ahead - 1);
        __syncthreads();
      }
      if (slice + ahead < slices) fetch(head, (slice + ahead) * kSlice, shared_.stage(slot));
      end_group_of_copies();
      slot = slot == ahead ? 0 : slot + 1;
      if (slice < 0) continue;
      store_value_gradient(head, slice * kSlice, shared_.stage(slot).left[1]);
#pragma unroll
      for (int strip = 0; strip < kSlice / kBlock; ++strip) add_strip(shared_.stage(slot), strip, sums);
    }
  }

  __device__ void store_value_gradient(int head, int column, ValueTile& x) const {
    const int token = threadIdx.x / ValueTile::kPieces;
    const int index = threadIdx.x % ValueTile::kPieces;
    if (token >= chunk_.tokens_left) return;
    const uint4 piece = *reinterpret_cast<uint4*>(x.piece(token, index));
    const auto [a, b, c, d] =
        rounded<T>(widened<T>(Left{{piece.x, piece.y, piece.z, piece.w}}) * shared_.terms.beta[token]).words;
    *reinterpret_cast<uint4*>(rows_of(round_.gradients.v, chunk_, head, column, kSlice).piece(token, index)) = {a, b, c,
                                                                                                                d};
  }

  __device__ void add_strip(Stage& stage, int strip, ColumnSums& sums) const {
    Right state[2], d_state[2];
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      state[b] = stage.states[kForward][strip].blocks[key_block(b)].block().right();
      d_state[b] = stage.states[kReverse][strip].blocks[key_block(b)].block().right();
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Left d_out = stage.left[0].block(token_block(i), strip).left();
      const Left x = stage.left[1].block(token_block(i), strip).left();
      const Left errors = stage.errors.block(token_block(i), strip).left();
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        add_product<T>(sums.by_left[0][i][b], d_out, state[b]);
        add_product<T>(sums.by_left[1][i][b], x, state[b]);
        add_product<T>(sums.by_error[i][b], errors, d_state[b]);
      }
    }
#pragma unroll
    for (int n = 0; n < kOwnPairs; ++n) {
      const auto [row, column] = own_pair(n);
      if (n == kOwnPairs - 1 && row == kTokenBlocks) break;
      add_product<T>(sums.pairs[n], stage.left[side()].block(row, strip).left(),
                     stage.errors.block(column, strip).right_transposed());
    }
    if (strip != warp_ / kKeyParts) return;  // Two warps have these keys.
    const Sums products = widened<T>(state[0]) * widened<T>(d_state[0]) + widened<T>(state[1]) * widened<T>(d_state[1]);
#pragma unroll
    for (const float product : products.at) sums.states += product;
  }

  __device__ void add_state_terms(const ColumnSums& sums) {
    const TokenTerms& terms = shared_.terms;
    const float whole = terms.log_decay[kTokens - 1];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int first = token_block(i) * kBlock;
      const Sums log_decay = Sums::in_each_column(terms.log_decay + first);
      const Sums beta = Sums::in_each_column(terms.beta + first);
      const Sums entering = Sums::from([&](int e) { return power_of_two(log_decay.at[e]); });
      const Sums leaving = Sums::from([&](int e) { return power_of_two(whole - log_decay.at[e]); });
      Sums q_reads{}, k_reads{}, k_writes{};
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        const Sums q_read = sums.by_left[0][i][b] * (entering * round_.scale);
        const Sums k_read = sums.by_left[1][i][b] * (entering * beta);
        const Sums k_written = sums.by_error[i][b] * (leaving * beta);
        gradients_[0][i][b] = gradients_[0][i][b] + q_read;
        gradients_[1][i][b] = gradients_[1][i][b] + k_written - k_read;
        const Sums k = own_rows(1, i, b);
        q_reads = q_reads + q_read * own_rows(0, i, b);
        k_reads = k_reads + k_read * k;
        k_writes = k_writes + k_written * k;
      }
      const Sums k_factors = Sums::in_each_column(terms.factors[1] + first);
      store_row_sums(q_reads * Sums::in_each_column(terms.factors[0] + first) - k_reads * k_factors,
                     shared_.from_later[key_part()] + first);
      store_row_sums(k_writes * k_factors, shared_.from_earlier[key_part()] + first);
    }
    const float states = warp_sum(sums.states);
    if (lane() == 0) shared_.from_states[warp_] = states * power_of_two(whole);
  }

  /// A pair (i, j) counts for each g in (j, i]: so for all up to i, less all up to j.
  __device__ void share_pairs(int head, const ColumnSums& sums) const {
    const TokenTerms& terms = shared_.terms;
#pragma unroll
    for (int n = 0; n < kOwnPairs; ++n) {
      const auto [row, column] = own_pair(n);
      if (n == kOwnPairs - 1 && row == kTokenBlocks) break;
      const int first = row * kBlock;
      const bool is_diagonal = row == column;
      if (side() == 1 && is_diagonal) {
        sums.pairs[n].on_diagonal(
            [&](int i, float sum) { chunk_.store(round_.gradients.beta, first + i, head, 0, sum); });
      }
      const Sums beta = Sums::in_each_column(terms.beta + first);
      const Sums block = sums.pairs[n] * Sums::from([&](int e) { return side() == 0 ? round_.scale : -beta.at[e]; }) *
                         terms.decays(row, column, side()) * Sums::in_each_row(terms.beta + column * kBlock);
      const Sums row_factors = Sums::in_each_column(terms.factors[side()] + first);
      const Sums by_column = block * Sums::in_each_row(terms.factors[1] + column * kBlock);
      shared_.pairs().by_column[side()].at(row, column).store(rounded<T>(by_column));
      shared_.pairs().by_row[side()].at(row, column).store(rounded<T>(block * row_factors));

      const Sums all = by_column * row_factors * row_products<T>(shared_.rows[side()], row, shared_.rows[1], column);
      const Sums spans =
          Sums::from([&](int e) { return is_diagonal && Sums::row(e) == Sums::column(e) ? 0 : all.at[e]; });
      auto* places = shared_.from_later + kKeyParts + side() * (kTokenBlocks + 1);
      store_row_sums(spans, places[column] + first);
      store_column_sums(spans * -1, places[row + 1] + column * kBlock);
    }
  }

  __device__ void add_pair_terms() {
    Pairs& pairs = shared_.pairs();
#pragma unroll 1
    for (int j = 0; j < kTokenBlocks; ++j) {
      Right rows[2][2];
#pragma unroll
      for (int which = 0; which < 2; ++which) {
#pragma unroll
        for (int b = 0; b < 2; ++b) rows[which][b] = shared_.rows[which].block(j, key_block(b)).right();
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto add = [&](int target, const Left& left, int source) {
          add_product<T>(gradients_[target][i][0], left, rows[source][0]);
          add_product<T>(gradients_[target][i][1], left, rows[source][1]);
        };
        const int own = token_block(i);
        if (j <= own) {
          add(0, pairs.by_column[0].at(own, j).block().left(), 1);
          add(1, pairs.by_column[1].at(own, j).block().left(), 1);
        }
        if (j >= own) {
          add(1, pairs.by_row[0].at(j, own).block().left_transposed(), 0);
          add(1, pairs.by_row[1].at(j, own).block().left_transposed(), 1);
        }
      }
    }
  }

  __device__ void store_decay_gradient(int head) const {
    const int token = 2 * lane();
    const int mirrored = kTokens - 1 - token;
    const float2 later = running_sums({total(shared_.from_later, mirrored), total(shared_.from_later, mirrored - 1)});
    const float2 earlier =
        running_sums({token == 0 ? 0 : total(shared_.from_earlier, token - 1), total(shared_.from_earlier, token)});
    const float states = warp_sum(lane() < kWarps ? shared_.from_states[lane()] : 0);
    const float even = states + earlier.x + __shfl_xor_sync(kAllLanes, later.y, kWarp - 1);
    const float odd = states + earlier.y + __shfl_xor_sync(kAllLanes, later.x, kWarp - 1);
    chunk_.store(round_.gradients.g, token, head, 0, even);
    chunk_.store(round_.gradients.g, token + 1, head, 0, odd);
  }

  /// Visits this warp's two blocks of tokens of dq, and then of dk.
  template <typename Visit>
  __device__ void for_own_tokens(Visit visit) {
#pragma unroll
    for (int n = 0; n < 4; ++n) visit(n / 2, n % 2, gradients_[n / 2][n % 2], token_block(n % 2) * kBlock);
  }

  __device__ void store_rows() {
    if constexpr (std::is_same_v<T, __half>) {
      // Whatever has overflowed f16 in the records or the pairs is a factor of these.
      bool is_finite = true;
      for_own_tokens([&](int, int, Sums(&gradient)[2], int) { is_finite = is_finite && are_finite(gradient); });
      if (!is_finite) round_.marks[chunk_.sequence] = 1;
    }
    if (round_.normalises) {
      for_own_tokens([&](int which, int i, Sums(&gradient)[2], int first) {
        store_row_sums(gradient[0] * own_rows(which, i, 0) + gradient[1] * own_rows(which, i, 1),
                       shared_.along_rows[which][key_part()] + first);
      });
    }
    __syncthreads();
    for_own_tokens([&](int which, int i, Sums(&gradient)[2], int first) {
      if (round_.normalises) {
        const Sums stored = Sums::in_each_column(shared_.terms.factors[which] + first);
        const Sums factors =
            Sums::from([&](int e) { return stored.at[e] == 0 ? rsqrtf(core::DeltaCall::kNormFloor) : stored.at[e]; });
        const Sums along =
            Sums::from([&](int e) { return total(shared_.along_rows[which], first + Sums::row(e)); }) * stored * stored;
        gradient[0] = (gradient[0] - own_rows(which, i, 0) * along) * factors;
        gradient[1] = (gradient[1] - own_rows(which, i, 1) * along) * factors;
        __syncwarp();
      }
      shared_.rows[which].store(token_block(i), key_block(0), rounded<T>(gradient[0]));
      shared_.rows[which].store(token_block(i), key_block(1), rounded<T>(gradient[1]));
    });
    __syncthreads();
    shared_.rows[0].write_back<kThreads>(key_rows(round_.gradients.q), threadIdx.x);
    shared_.rows[1].write_back<kThreads>(key_rows(round_.gradients.k), threadIdx.x);
  }

  const DeltaRound& round_;
  Memory& shared_ = *shared_memory<Memory>();
  const int stages_;
  const int warp_ = threadIdx.x / kWarp;
  const int key_head_;
  const Chunk chunk_;
  Sums gradients_[2][2][2]{};  ///< Of the normalised q and k.
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) find_chunk_gradients(const __grid_constant__ Gradients launch) {
  ChunkGradients<T>(launch).run();
}

}  // namespace

void find_gradients(Call& call, const DeltaRound& round) {
  const int stages =
      std::min<int>(kMaxStages, (call.properties().sharedMemPerBlockOptin - sizeof(Memory)) / sizeof(Stage));
  const Launch shape{dim3(round.chunks * (round.heads / round.group)), kThreads,
                     static_cast<int>(sizeof(Memory) + stages * sizeof(Stage))};
  call.launch(round.inputs.q.dtype == DType::kF16 ? find_chunk_gradients<__half> : find_chunk_gradients<__nv_bfloat16>,
              shape, Gradients{round, stages});
}

}  // namespace longfold::cuda::tiled
