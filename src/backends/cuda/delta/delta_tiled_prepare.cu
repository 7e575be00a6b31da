// What the chunked form can know of each chunk before any state reaches it.
#include "backends/cuda/delta/delta_tiled.cuh"
#include "ops/delta_call.h"

namespace longfold::cuda::tiled {
namespace {

constexpr int kThreads = kTokenBlocks * kWarp;
/// A decay of 2^-126 is as good as none. Anything lower would only cost the sums their digits, or make them NaN.
constexpr float kLowestLogDecay = -126;

struct Memory {
  KeyTile rows[2];  ///< q and k
  TokenTerms tokens;
  float diagonals[kTokenBlocks][kBlock][kBlock + 4];
};

/// The first warp takes g, and the second beta.
__device__ void load_gates(const DeltaRound& round, const Chunk& chunk, int head, TokenTerms& terms) {
  const auto in_bits = [](float g) {
    g *= 1.44269504F;
    return g < kLowestLogDecay ? kLowestLogDecay : g;  // Unlike fmaxf, this keeps a NaN.
  };
  const HeadActivations activations(round.activations, head);
  const auto load = [&](const View& view, int token) {
    return PendingFloat(view, chunk.at(view, token, head), token < chunk.tokens_left);
  };
  const View& view = threadIdx.x < kWarp ? round.inputs.g : round.inputs.beta;
  const PendingFloat pair[2] = {load(view, 2 * lane()), load(view, 2 * lane() + 1)};
  const auto activated = [&](int i) {
    if (2 * lane() + i >= chunk.tokens_left) return 0.F;
    return threadIdx.x < kWarp ? in_bits(activations.log_decay(pair[i].get())) : activations.strength(pair[i].get());
  };
  const float2 gates{activated(0), activated(1)};
  if (threadIdx.x < kWarp) {
    reinterpret_cast<float2*>(terms.log_decay)[lane()] = running_sums(gates);
  } else {
    reinterpret_cast<float2*>(terms.beta)[lane()] = gates;
  }
}

/// -N from a block -L of the diagonal, in f32: N = L - L beta N, and a lane substitutes down one column.
__device__ Sums solved(const Sums& negated, const float* beta, float (&matrix)[kBlock][kBlock + 4]) {
#pragma unroll
  for (int e = 0; e < Sums::kSize; ++e) matrix[Sums::row(e)][Sums::column(e)] = negated.at[e];
  __syncwarp();
  float column[kBlock];
  float weighted[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    column[i] = matrix[i][lane() % kBlock];
#pragma unroll
    for (int j = 1; j < i; ++j) column[i] += matrix[i][j] * weighted[j];
    weighted[i] = beta[i] * column[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    if (lane() < kBlock) matrix[i][lane()] = column[i];
  }
  __syncwarp();
  return Sums::from([&](int e) { return matrix[Sums::row(e)][Sums::column(e)]; });
}

__device__ void store_token(const DeltaRound& round, const TokenTerms& terms, int token, Record& record) {
  const float whole = terms.log_decay[kTokens - 1];
  const float entering = power_of_two(terms.log_decay[token]);
  record.scan.q_entering[token] = round.scale * entering * terms.factors[0][token];
  record.scan.k_entering[token] = entering * terms.factors[1][token];
  record.scan.k_leaving[token] = power_of_two(whole - terms.log_decay[token]) * terms.factors[1][token];
  record.scan.beta[token] = terms.beta[token];
  if (token == kTokens - 1) record.scan.decay = entering;
}

/// A block takes one chunk of one head. Warp w makes row w of the solver and row 3 - w of the scores: five blocks.
template <typename T>
__global__ void __launch_bounds__(kThreads) prepare_chunk(const __grid_constant__ DeltaRound round) {
  auto& [rows, terms, diagonals] = *shared_memory<Memory>();
  const int head = blockIdx.x % round.heads;
  const Chunk chunk = Chunk::numbered(round, blockIdx.x / round.heads);
  const int warp = threadIdx.x / kWarp;
  for (int i = threadIdx.x; i < round.sequences && round.clears_marks && blockIdx.x == 0; i += kThreads)
    round.marks[i] = 0;
  const bool goes_on = chunk.index + chunk.chunks_left() > round.chunks;
  if (!chunk.exists() || (round.pass == DeltaPass::kStates && !goes_on)) return;

  rows[0].fetch<kThreads>(rows_of(round.inputs.q, chunk, head / round.group, 0, round.key_dim), threadIdx.x);
  rows[1].fetch<kThreads>(rows_of(round.inputs.k, chunk, head / round.group, 0, round.key_dim), threadIdx.x);
  end_group_of_copies();
  if (warp < 2) load_gates(round, chunk, head, terms);
  terms.factors[threadIdx.x / kTokens][threadIdx.x % kTokens] = 1;
  wait_for_copies(0);
  __syncthreads();

  if (round.normalises) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float* factors = terms.factors[side] + warp * kBlock;
      row_products<T>(rows[side], warp, rows[side], warp).on_diagonal([&](int token, float squares) {
        factors[token] = squares == 0 ? 0 : rsqrtf(squares + core::DeltaCall::kNormFloor);
      });
    }
    __syncthreads();
  }

  Record& record = Record::of(round, chunk, head);
  if (threadIdx.x < kTokens) {
    store_token(round, terms, threadIdx.x, record);
  } else if (round.pass == DeltaPass::kGradients) {
    static_assert(sizeof terms == kTokens * sizeof(uint4));
    reinterpret_cast<uint4*>(&record.tokens)[threadIdx.x - kTokens] =
        reinterpret_cast<uint4*>(&terms)[threadIdx.x - kTokens];
  }
#pragma unroll 1
  for (int i = 0; i <= kTokenBlocks; ++i) {
    const int is_solver = i <= warp;
    const int row = is_solver ? warp : kTokenBlocks - 1 - warp;
    const int column = is_solver ? i : i - warp - 1;
    Sums block = row_products<T>(rows[is_solver], row, rows[1], column) * terms.decays(row, column, is_solver) *
                 (Sums::in_each_column(terms.factors[is_solver] + row * kBlock) * (is_solver ? -1 : round.scale)) *
                 Sums::in_each_row(terms.factors[1] + column * kBlock);
    if (i == warp) block = solved(block, terms.beta + row * kBlock, diagonals[warp]);
    (is_solver ? record.scan.solver : record.scan.scores).at(row, column).store(rounded<T>(block));
  }
}

struct RowCopy {
  View source;
  std::uint16_t* target;
  std::int64_t tokens, heads, dim, size;
};

__global__ void copy_rows(const RowCopy copy) {
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < copy.size; i += gridDim.x * blockDim.x) {
    const std::int64_t row = i / copy.dim;
    const std::int64_t token = row / copy.heads;
    const auto& strides = copy.source.strides;
    copy.target[i] = static_cast<const std::uint16_t*>(
        copy.source.data)[token / copy.tokens * strides[0] + token % copy.tokens * strides[1] +
                          row % copy.heads * strides[2] + i % copy.dim * strides[3]];
  }
}

}  // namespace

int record_bytes(const DeltaRound& round) {
  const int column_bytes = 2 * sizeof(StateStrip) / kBlock + kTokens * sizeof(std::uint16_t);
  return sizeof(Record) + (round.pass == DeltaPass::kOutputs ? 0 : round.value_dim * column_bytes);
}

void prepare(Call& call, const DeltaRound& round) {
  const auto kernel = round.inputs.q.dtype == DType::kF16 ? prepare_chunk<__half> : prepare_chunk<__nv_bfloat16>;
  call.launch(kernel, {dim3(round.chunks * round.heads), kThreads, sizeof(Memory)}, round);
}

bool takes(DType dtype, int key_dim, int value_dim) {
  return dtype != DType::kF32 && key_dim >= kKeyWidth / 2 && key_dim <= kKeyWidth && key_dim % kPiece == 0 &&
         value_dim % kSlice == 0;
}

View with_aligned_rows(Call& call, const View& view, const Shape& shape) {
  bool is_aligned = view.strides[3] == 1 && reinterpret_cast<std::uintptr_t>(view.data) % kPieceBytes == 0;
  for (int axis = 0; axis < 3; ++axis)
    is_aligned = is_aligned && (shape[axis] == 1 || view.strides[axis] % kPiece == 0);
  if (is_aligned) return view;
  const std::int64_t size = shape[0] * shape[1] * shape[2] * shape[3];
  const RowCopy copy{view, call.scratch<std::uint16_t>(size), shape[1], shape[2], shape[3], size};
  call.launch(copy_rows, {dim3(8 * call.properties().multiProcessorCount), 256}, copy);
  return {copy.target, view.dtype, {size / shape[0], shape[2] * shape[3], shape[3], 1}};
}

}  // namespace longfold::cuda::tiled
