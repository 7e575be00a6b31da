// The recurrence itself, token by token.
#include "backends/cuda/delta/delta_plain.cuh"
#include "common/numbers.h"

namespace longfold::cuda::plain {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

template <int kWidth>
struct ScanMemory {
  Keys<kWidth> keys;
  Gates gates;
  float values[kTokens][kColumns];   ///< v, or the gradient of out.
  float results[kTokens][kColumns];  ///< out, e or x.
};

__device__ int own_column() { return threadIdx.x / kWarp * 8 + threadIdx.x % 8; }

/// A quarter of one column of a state, in registers: of every 16 keys, a thread has four.
template <int kWidth>
struct ColumnPart {
  static constexpr int kQuads = kWidth / 16;

  __device__ int key(int quad) const { return 16 * quad + 4 * (threadIdx.x % kWarp / 8); }

  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) visit(quads[i], key(i));
  }
  __device__ void scale(float factor) {
    for_each([&](float4& quad, int) { quad = scaled(quad, factor); });
  }
  __device__ void learn(float* row, float factor) {
    for_each([&](float4& quad, int at) { add(quad, four(row + at), factor); });
  }
  /// Over the whole column.
  __device__ float times(float* row) {
    float4 sums{};
    for_each([&](float4& quad, int at) {
      const float4 by = four(row + at);
      sums = {sums.x + quad.x * by.x, sums.y + quad.y * by.y, sums.z + quad.z * by.z, sums.w + quad.w * by.w};
    });
    return sum_across<24>(sums.x + sums.y + (sums.z + sums.w));
  }

  float4 quads[kQuads];
};

template <bool kGivesOutputs, int kWidth>
__device__ void go_forward(const DeltaRound& round, ScanMemory<kWidth>& shared, int count, ColumnPart<kWidth>& state) {
#pragma unroll 1
  for (int token = 0; token < count; ++token) {
    const float decay = shared.gates.decay[token];
    const float error = shared.values[token][own_column()] - decay * state.times(shared.keys.k(token));
    state.scale(decay);
    state.learn(shared.keys.k(token), shared.gates.beta[token] * error);
    const float result = kGivesOutputs ? round.scale * state.times(shared.keys.q(token)) : error;
    if (threadIdx.x % kWarp < 8) shared.results[token][own_column()] = result;
  }
}

template <int kWidth>
__device__ void go_back(const DeltaRound& round, ScanMemory<kWidth>& shared, int count, ColumnPart<kWidth>& state) {
#pragma unroll 1
  for (int token = count - 1; token >= 0; --token) {
    state.learn(shared.keys.q(token), round.scale * shared.values[token][own_column()]);
    const float x = state.times(shared.keys.k(token));
    state.learn(shared.keys.k(token), -shared.gates.beta[token] * x);
    state.scale(shared.gates.decay[token]);
    if (threadIdx.x % kWarp < 8) shared.results[token][own_column()] = x;
  }
}

/// A block takes 32 columns of one head's state through one span, token by token.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) scan_tokens(const __grid_constant__ DeltaRound round) {
  auto& shared = *shared_memory<ScanMemory<kWidth>>();
  const int slices = core::ceil_div(round.value_dim, kColumns);
  const int head = blockIdx.x / slices;
  const int first_column = blockIdx.x % slices * kColumns;
  const int column = first_column + own_column();
  const bool is_reverse = blockIdx.z == kReverse;

  let_later_kernels_start();
  wait_for_earlier_kernels();
  const auto span = DeltaSpan<kTokens>::numbered(round, blockIdx.y);
  if (span.steps == 0 || is_skipped(round, span.start)) return;
  const int keys = column < round.value_dim ? round.key_dim : 0;

  ColumnPart<kWidth> state;
  const StateColumn source(span.source(round, blockIdx.z), head, column, keys);
  state.for_each([&](float4& quad, int key) {
    quad = {source.load(key), source.load(key + 1), source.load(key + 2), source.load(key + 3)};
  });

  for (int step = 0; step < span.steps; ++step) {
    const Chunk chunk = span.start.later(is_reverse ? span.steps - 1 - step : step);
    const int count = chunk.count();

    shared.keys.load(round, chunk, head / round.group, count);
    shared.gates.load(round, chunk, head);
    // For copying, a lane has a column and a warp every fourth token. The first warp has a step's q and k already.
    const int first_token = (threadIdx.x / kWarp + 2) % kWarps;
    const int lane = threadIdx.x % kWarp;
    const int own_tokens = first_column + lane < round.value_dim ? (count - first_token + kWarps - 1) / kWarps : 0;
    const View& source_values = is_reverse ? round.out : round.inputs.v;
    float values[kTokens / kWarps];
    load_elements(source_values, chunk.at(source_values, first_token, head, first_column + lane),
                  kWarps * source_values.strides[1], own_tokens, values);
#pragma unroll
    for (int i = 0; i < kTokens / kWarps; ++i) shared.values[first_token + i * kWarps][lane] = values[i];
    __syncthreads();

    const HalfRecord<kWidth> record(round, chunk, head, blockIdx.z);
    if (round.pass == DeltaPass::kGradients && column < round.value_dim) {
      state.for_each([&](float4& quad, int key) { four(record.state + column * kWidth + key) = quad; });
    }
    if (is_reverse) {
      go_back(round, shared, count, state);
    } else if (round.pass == DeltaPass::kOutputs) {
      go_forward<true>(round, shared, count, state);
    } else {
      go_forward<false>(round, shared, count, state);
    }
    __syncthreads();

    for (int i = 0, token = first_token; i < own_tokens; ++i, token += kWarps) {
      const float result = shared.results[token][lane];
      if (round.pass == DeltaPass::kOutputs) {
        chunk.store(round.out, token, head, first_column + lane, result);
      } else {
        record.errors[token * round.value_dim + first_column + lane] = result;
      }
    }
  }

  const StateColumn target(span.target(round, blockIdx.z), head, column, keys);
  state.for_each([&](float4& quad, int key) {
    target.store(key, quad.x);
    target.store(key + 1, quad.y);
    target.store(key + 2, quad.z);
    target.store(key + 3, quad.w);
  });
}

}  // namespace

int record_bytes(const DeltaRound& round) {
  int floats = 0;
  with_width(round.key_dim, [&](int width) { floats = 2 * round.value_dim * (width + kTokens); });
  return round.pass == DeltaPass::kOutputs ? 0 : floats * sizeof(float);
}

void scan(Call& call, const DeltaRound& round) {
  const dim3 blocks(round.heads * core::ceil_div(round.value_dim, kColumns), round.spans(), round.directions());
  with_width(round.key_dim, [&](auto width) {
    call.launch(scan_tokens<width()>, {blocks, kThreads, sizeof(ScanMemory<width()>), true}, round);
  });
}

}  // namespace longfold::cuda::plain
