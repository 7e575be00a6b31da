// The delta rule in f32 without tensor cores: the decoding step, and whatever the tiled method does not take.
// `kWidth` is the size of a key, rounded up; the rest is zeros.
#include "core/delta_call.h"
#include "core/numbers.h"
#include "cuda/delta_chunk.cuh"

namespace longfold::cuda {
namespace {

constexpr int kTokens = 32;
constexpr int kColumns = 32;    ///< Of the state, that a block works on at once.
constexpr int kRowThreads = 8;  ///< That share a token's row.
constexpr int kScanThreads = 4 * kColumns;
constexpr int kGradientThreads = kRowThreads * kTokens;

using Chunk = DeltaChunk<kTokens>;

__device__ float4& four(float* at) { return *reinterpret_cast<float4*>(at); }
__device__ float dot(const float4& a, const float4& b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ float4 scaled(const float4& a, float by) { return {a.x * by, a.y * by, a.z * by, a.w * by}; }
__device__ void add(float4& sum, const float4& a, float by) {
  sum = {sum.x + a.x * by, sum.y + a.y * by, sum.z + a.z * by, sum.w + a.w * by};
}

/// What one scan leaves of one chunk and head. The forward scan's half comes first.
template <int kWidth>
struct HalfRecord {
  __device__ HalfRecord(const DeltaRound& round, const Chunk& chunk, int head, int direction)
      : state(reinterpret_cast<float*>(chunk.record(round, head) + direction * (round.record_bytes / 2))),
        errors(state + round.value_dim * kWidth) {}

  float* state;   ///< [column][kWidth]: S or dS.
  float* errors;  ///< [token][column]: e or x.
};

/// A chunk's q and k in shared memory, normalised if the call asks for it.
template <int kWidth>
struct Keys {
  alignas(16) float rows[2][kTokens][kWidth + 4];
  float factors[2][kTokens];

  __device__ float* q(int token) { return rows[0][token]; }
  __device__ float* k(int token) { return rows[1][token]; }

  /// Fills at least the first `tokens` rows of both.
  __device__ void load(const DeltaRound& round, const Chunk& chunk, int key_head, int tokens) {
    constexpr int kEach = kWidth / kRowThreads;
    const int part = threadIdx.x % kRowThreads;
    const int side = threadIdx.x / kRowThreads % 2;
    const View& view = side == 0 ? round.inputs.q : round.inputs.k;
    // A warp has two tokens, and all of it takes part in the sums.
    for (int token = threadIdx.x / 16; token < tokens + tokens % 2; token += blockDim.x / 16) {
      const std::int64_t first = chunk.at(view, token, key_head, part);
      const std::int64_t step = kRowThreads * view.strides[3];
      const int size = token < chunk.tokens_left ? round.key_dim - part : 0;
      float elements[kEach];
      const auto load_as = [&](DType dtype) {  // With a constant type, the loads are all in flight at once.
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          elements[i] = i * kRowThreads < size ? load_element(view.data, dtype, first + i * step) : 0;
        }
      };
      if (round.inputs.q.dtype == DType::kF32) {
        load_as(DType::kF32);
      } else if (round.inputs.q.dtype == DType::kF16) {
        load_as(DType::kF16);
      } else {
        load_as(DType::kBF16);
      }
      float squares = 0;
#pragma unroll
      for (const float element : elements) squares += element * element;
      squares = sum_across<kRowThreads - 1>(squares);
      const float factor = round.normalises ? rsqrtf(squares + core::DeltaCall::kNormFloor) : 1;
#pragma unroll
      for (int i = 0; i < kEach; ++i) rows[side][token][part + i * kRowThreads] = elements[i] * factor;
      if (part == 0) factors[side][token] = factor;
    }
  }
};

struct Gates {
  float decay[kTokens];
  float beta[kTokens];

  __device__ void load(const DeltaRound& round, const Chunk& chunk, int head) {
    const int token = blockDim.x - 1 - threadIdx.x;  // In a step, the last warp has nothing else to load.
    if (token >= kTokens) return;
    const float g = chunk.load(round.inputs.g, token, head);
    beta[token] = chunk.load(round.inputs.beta, token, head);
    decay[token] = expf(g);
  }
};

template <int kWidth>
struct ScanMemory {
  Keys<kWidth> keys;
  Gates gates;
  float values[kTokens][kColumns];  ///< v, or the gradient of out.
};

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

/// A block takes 32 columns of one head's state through one sequence, token by token.
template <int kWidth>
__global__ void __launch_bounds__(kScanThreads) scan(const __grid_constant__ DeltaRound round) {
  auto& shared = shared_memory<ScanMemory<kWidth>>();
  const int slices = core::ceil_div(round.value_dim, kColumns);
  const int head = blockIdx.x / slices;
  const int first_column = blockIdx.x % slices * kColumns;
  const int own_column = threadIdx.x / kWarp * 8 + threadIdx.x % 8;
  const int column = first_column + own_column;
  const bool is_reverse = blockIdx.z == kReverse;
  const bool keeps_records = round.pass == DeltaPass::kGradients && column < round.value_dim;
  const bool speaks_for_column = threadIdx.x % kWarp < 8 && column < round.value_dim;
  let_later_kernels_start();
  wait_for_earlier_kernels();

  ColumnPart<kWidth> state;
  const StateColumn source(round, round.states[blockIdx.z].source, blockIdx.y, head, column);
  state.for_each([&](float4& quad, int key) {
    quad = {source.load(key), source.load(key + 1), source.load(key + 2), source.load(key + 3)};
  });

  const Chunk start(round, blockIdx.y);
  const int chunks = start.chunks_left();
  for (int step = 0; step < chunks; ++step) {
    const Chunk chunk = start.later(is_reverse ? chunks - 1 - step : step);
    const int count = chunk.count();
    if (step > 0) __syncthreads();
    shared.keys.load(round, chunk, head / round.group, count);
    shared.gates.load(round, chunk, head);
    for (int token = (threadIdx.x / kWarp + 2) % 4; token < count; token += 4) {
      const int at = first_column + threadIdx.x % kWarp;
      shared.values[token][at - first_column] =
          at < round.value_dim ? chunk.load(is_reverse ? round.out : round.inputs.v, token, head, at) : 0;
    }
    __syncthreads();

    const HalfRecord<kWidth> record(round, chunk, head, blockIdx.z);
    if (keeps_records)
      state.for_each([&](float4& quad, int key) { four(record.state + column * kWidth + key) = quad; });
    for (int i = 0; i < count; ++i) {
      const int token = is_reverse ? count - 1 - i : i;
      const float value = shared.values[token][own_column];
      float error = 0;
      if (is_reverse) {
        state.learn(shared.keys.q(token), round.scale * value);
        error = state.times(shared.keys.k(token));
        state.learn(shared.keys.k(token), -shared.gates.beta[token] * error);
        state.scale(shared.gates.decay[token]);
      } else {
        state.scale(shared.gates.decay[token]);
        error = value - state.times(shared.keys.k(token));
        state.learn(shared.keys.k(token), shared.gates.beta[token] * error);
      }
      if (keeps_records && speaks_for_column) record.errors[token * round.value_dim + column] = error;
      if (round.pass != DeltaPass::kOutputs) continue;
      const float out = round.scale * state.times(shared.keys.q(token));
      if (speaks_for_column) chunk.store(round.out, token, head, column, out);
    }
  }

  const StateColumn target(round, round.states[blockIdx.z].target, blockIdx.y, head, column);
  state.for_each([&](float4& quad, int key) {
    target.store(key, quad.x);
    target.store(key + 1, quad.y);
    target.store(key + 2, quad.z);
    target.store(key + 3, quad.w);
  });
}

using Square = float[kTokens][kTokens + 1];

template <int kWidth>
struct GradientMemory {
  Keys<kWidth> keys;
  Gates gates;
  Square decay;             ///< From just after token j to just after token i; zero where j > i.
  float entering[kTokens];  ///< The decay from the chunk's start to just after each token.
  /// First a slice of columns of the gradient of out, of e and of x. Then, for pairs of tokens, the gradients of q_i
  /// k_j and k_i k_j, and what the pair gives the gradient of each g between them.
  Square squares[3];
  /// What the gradient of a g gets from S and each later token, from dS and each earlier token, and from S and dS.
  float from_later[kTokens], from_earlier[kTokens], from_states[kTokens];
};

/// Eight threads find the gradients of token i of a chunk, for one key head. Each has four of every 32 keys, and
/// pairs i with every eighth token j.
template <int kWidth>
class TokenGradients {
 public:
  __device__ explicit TokenGradients(const DeltaRound& round)
      : round_(round),
        key_head_(blockIdx.x % (round.heads / round.group)),
        chunk_(Chunk::numbered(round, blockIdx.x / (round.heads / round.group))) {}

  __device__ void run() {
    shared_.keys.load(round_, chunk_, key_head_, kTokens);
    for (int head = key_head_ * round_.group; head < (key_head_ + 1) * round_.group; ++head) {
      __syncthreads();
      shared_.gates.load(round_, chunk_, head);
      __syncthreads();
      multiply_decays();
      Sums sums{};
      for (int first = 0; first < round_.value_dim; first += kColumns) add_columns(head, first, sums);
      __syncthreads();
      share_sums(head, sums);
      __syncthreads();
      add_pairs();
      store_decay_gradient(head);
    }
    store_row(round_.gradients.q, 0, d_q_);
    store_row(round_.gradients.k, 1, d_k_);
  }

 private:
  static constexpr int kQuads = kWidth / 32;
  static constexpr int kPairs = kTokens / kRowThreads;

  struct Sums {
    float out_by_error[kPairs], x_by_error[kPairs];
    float from_later, from_earlier, from_states;
  };

  __device__ int key(int quad) const { return 32 * quad + 4 * part_; }
  __device__ int partner(int pair) const { return kRowThreads * pair + part_; }

  /// Decays are only ever multiplied, so any of them may be zero.
  __device__ void multiply_decays() {
    const int j = threadIdx.x;
    if (j >= kTokens) return;
    float product = 0;
    for (int i = 0; i < kTokens; ++i) {
      product = i <= j ? static_cast<float>(i == j) : product * shared_.gates.decay[i];
      shared_.decay[i][j] = product;
      if (j == 0) shared_.entering[i] = product * shared_.gates.decay[0];
    }
  }

  /// Whatever sums over the state's columns, for 32 of them. It also writes their gradient of v.
  __device__ void add_columns(int head, int first, Sums& sums) {
    const HalfRecord<kWidth> forward(round_, chunk_, head, kForward);
    const HalfRecord<kWidth> reverse(round_, chunk_, head, kReverse);
    auto& [d_out, errors, x] = shared_.squares;
    const int columns = min(kColumns, round_.value_dim - first);
    const float beta = shared_.gates.beta[token_];
    __syncthreads();
    for (int c = part_; c < columns; c += kRowThreads) {
      const int at = token_ * round_.value_dim + first + c;
      d_out[token_][c] = round_.scale * chunk_.load(round_.out, token_, head, first + c);
      errors[token_][c] = token_ < chunk_.tokens_left ? forward.errors[at] : 0;
      x[token_][c] = token_ < chunk_.tokens_left ? reverse.errors[at] : 0;
      chunk_.store(round_.gradients.v, token_, head, first + c, beta * x[token_][c]);
    }
    __syncthreads();

    for (int c = 0; c < columns; ++c) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        sums.out_by_error[pair] += d_out[token_][c] * errors[partner(pair)][c];
        sums.x_by_error[pair] += x[token_][c] * errors[partner(pair)][c];
      }
    }
    const float entering = shared_.entering[token_];
    const float leaving = shared_.decay[kTokens - 1][token_];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float* state = forward.state + first * kWidth + key(quad);
      float* d_state = reverse.state + first * kWidth + key(quad);
      float4 by_out{}, by_x{}, by_error{};
      for (int c = 0; c < columns; ++c) {
        add(by_out, four(state + c * kWidth), d_out[token_][c]);
        add(by_x, four(state + c * kWidth), x[token_][c]);
        add(by_error, four(d_state + c * kWidth), errors[token_][c]);
      }
      add(d_q_[quad], by_out, entering);
      add(d_k_[quad], by_x, -entering * beta);
      add(d_k_[quad], by_error, leaving * beta);
      const float4 k = four(shared_.keys.k(token_) + key(quad));
      sums.from_later += entering * (dot(by_out, four(shared_.keys.q(token_) + key(quad))) - beta * dot(by_x, k));
      sums.from_earlier += leaving * beta * dot(by_error, k);
      if (token_ < columns) sums.from_states += dot(four(state + token_ * kWidth), four(d_state + token_ * kWidth));
    }
  }

  /// It also writes the gradient of beta.
  __device__ void share_sums(int head, const Sums& sums) {
    auto& [of_qk, of_kk, of_decay] = shared_.squares;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int j = partner(pair);
      float qk = 0;
      float kk = 0;
      for (int at = 0; j < token_ && at < round_.key_dim; at += 4) {
        qk += dot(four(shared_.keys.q(token_) + at), four(shared_.keys.k(j) + at));
        kk += dot(four(shared_.keys.k(token_) + at), four(shared_.keys.k(j) + at));
      }
      const float weight = shared_.decay[token_][j] * shared_.gates.beta[j];
      of_qk[token_][j] = j <= token_ ? weight * sums.out_by_error[pair] : 0;
      of_kk[token_][j] = j < token_ ? -weight * shared_.gates.beta[token_] * sums.x_by_error[pair] : 0;
      of_decay[token_][j] = of_qk[token_][j] * qk + of_kk[token_][j] * kk;
      if (j == token_) chunk_.store(round_.gradients.beta, token_, head, 0, sums.x_by_error[pair]);
    }
    const float from_later = sum_across<kRowThreads - 1>(sums.from_later);
    const float from_earlier = sum_across<kRowThreads - 1>(sums.from_earlier);
    const float from_states = sum_across<kRowThreads - 1>(sums.from_states);
    if (part_ > 0) return;
    shared_.from_later[token_] = from_later;
    shared_.from_earlier[token_] = from_earlier;
    shared_.from_states[token_] = from_states * shared_.entering[kTokens - 1];
  }

  __device__ void add_pairs() {
    auto& [of_qk, of_kk, of_decay] = shared_.squares;
    for (int j = 0; j < chunk_.count(); ++j) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float4 k = four(shared_.keys.k(j) + key(quad));
        add(d_q_[quad], k, of_qk[token_][j]);
        add(d_k_[quad], k, of_kk[token_][j] + of_kk[j][token_]);
        add(d_k_[quad], four(shared_.keys.q(j) + key(quad)), of_qk[j][token_]);
      }
    }
  }

  /// The sum over all that this token's decay lies between. Nothing is subtracted, so a tiny gradient keeps its digits.
  __device__ void store_decay_gradient(int head) {
    float sum = 0;
    for (int i = part_; i < kTokens; i += kRowThreads) {
      sum += shared_.from_states[i] + (i < token_ ? shared_.from_earlier[i] : shared_.from_later[i]);
      for (int j = 0; i >= token_ && j < token_; ++j) sum += shared_.squares[2][i][j];
    }
    sum = sum_across<kRowThreads - 1>(sum);
    if (part_ == 0) chunk_.store(round_.gradients.g, token_, head, 0, sum);
  }

  /// Takes the gradient back through the norm, by way of the row's own place in shared memory.
  __device__ void store_row(const View& view, int side, float4 (&gradient)[kQuads]) {
    float* row = shared_.keys.rows[side][token_];
    float along = 0;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) along += dot(gradient[quad], four(row + key(quad)));
    along = sum_across<kRowThreads - 1>(along);
    __syncthreads();
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (round_.normalises) add(gradient[quad], four(row + key(quad)), -along);
      four(row + key(quad)) = scaled(gradient[quad], shared_.keys.factors[side][token_]);
    }
    __syncwarp();
    for (int at = part_; at < round_.key_dim; at += kRowThreads) chunk_.store(view, token_, key_head_, at, row[at]);
  }

  const DeltaRound& round_;
  GradientMemory<kWidth>& shared_ = shared_memory<GradientMemory<kWidth>>();
  const int token_ = threadIdx.x / kRowThreads;
  const int part_ = threadIdx.x % kRowThreads;
  const int key_head_;
  const Chunk chunk_;
  float4 d_q_[kQuads]{};
  float4 d_k_[kQuads]{};
};

template <int kWidth>
__global__ void __launch_bounds__(kGradientThreads) find_gradients(const __grid_constant__ DeltaRound round) {
  TokenGradients<kWidth>(round).run();
}

template <int kWidth>
constexpr DeltaMethod kMethod{
    .chunk_tokens = kTokens,
    .record_bytes = [](const DeltaRound& round) -> int {
      return round.pass == DeltaPass::kOutputs ? 0 : 2 * sizeof(float) * round.value_dim * (kWidth + kTokens);
    },
    .scan =
        [](Call& call, const DeltaRound& round) {
          const dim3 blocks(round.heads * core::ceil_div(round.value_dim, kColumns), round.sequences,
                            round.directions());
          call.launch(scan<kWidth>, {blocks, kScanThreads, sizeof(ScanMemory<kWidth>), true}, round);
        },
    .find_gradients =
        [](Call& call, const DeltaRound& round) {
          const dim3 blocks(round.chunks() * (round.heads / round.group));
          call.launch(find_gradients<kWidth>, {blocks, kGradientThreads, sizeof(GradientMemory<kWidth>)}, round);
        },
};

}  // namespace

DeltaMethod plain_delta_method(int key_dim) {
  if (key_dim <= 64) return kMethod<64>;
  return key_dim <= 128 ? kMethod<128> : kMethod<256>;
}

}  // namespace longfold::cuda
