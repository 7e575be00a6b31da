// The gradients in f32, from what the two scans recorded. delta_tiled_gradients.cu has the formulas.
#include "backends/cuda/delta/delta_plain.cuh"

namespace longfold::cuda::plain {
namespace {

constexpr int kThreads = kRowThreads * kTokens;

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
#pragma unroll 8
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
  GradientMemory<kWidth>& shared_ = *shared_memory<GradientMemory<kWidth>>();
  const int token_ = threadIdx.x / kRowThreads;
  const int part_ = threadIdx.x % kRowThreads;
  const int key_head_;
  const Chunk chunk_;
  float4 d_q_[kQuads]{};
  float4 d_k_[kQuads]{};
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads) find_token_gradients(const __grid_constant__ DeltaRound round) {
  if (is_skipped(round, Chunk::numbered(round, blockIdx.x / (round.heads / round.group)))) return;
  TokenGradients<kWidth>(round).run();
}

}  // namespace

void find_gradients(Call& call, const DeltaRound& round) {
  const dim3 blocks(round.chunks * (round.heads / round.group));
  with_width(round.key_dim, [&](auto width) {
    call.launch(find_token_gradients<width()>, {blocks, kThreads, sizeof(GradientMemory<width()>)}, round);
  });
}

}  // namespace longfold::cuda::plain
