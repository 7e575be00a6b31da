// A decoding step: one token of each sequence. The state is read once and written once.
//
// A block takes 32 columns of one head's state, and each of its warps 32 keys of those. A thread has two tiles of 4
// x 4. For few sequences the time is one trip to memory and the instructions around it. So addresses are worked out
// while the kernel before this one ends, and every load is issued before any is used.
#include <algorithm>

#include "backends/cuda/delta/delta_chunk.cuh"
#include "common/numbers.h"
#include "ops/delta_call.h"

namespace longfold::cuda {
namespace {

constexpr int kMaxWarps = core::DeltaCall::kMaxKeyDim / kWarp;
constexpr int kMaxSequences = 65535;  ///< Of a launch.

/// The first axis of each tensor is the sequences.
struct Step {
  DeltaRound::Inputs inputs;
  DeltaActivations activations;
  View out;
  DeltaRound::States states;
  int first_sequence;
  int group;
  int key_dim;
  int value_dim;
  float scale;
  bool normalises;
};

/// What a warp's keys add to the sums over all keys.
struct Shares {
  alignas(16) float recalled[2][kWarp];  ///< S^T k and S^T q
  float4 overlaps;                       ///< k k, q q and q k
};

/// Has the compiler work an address out here, and not where it is first used.
template <typename T>
__device__ void settle(T*& address) {
  asm volatile("" : "+l"(address));
}

/// L2 is coherent, so this is safe while an earlier kernel still writes there.
__device__ void prefetch(const void* address) {
  if (address != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// A thread's part of a state in memory: for each of two tiles, four vectors. Neighbouring lanes lie along the axis
/// whose stride is one: the keys if `kValueFirst`, and else the columns.
template <bool kValueFirst>
class StateTiles {
 public:
  using Elements = float[2][4][4];                        ///< [tile][key][column]
  static constexpr int kKeyLanes = kValueFirst ? 3 : 24;  ///< The bits in which the lanes of a column differ.

  // Both count within the warp's 32.
  __device__ static int key(int tile, int i) { return 16 * tile + 4 * (kValueFirst ? lane() % 4 : lane() / 8) + i; }
  __device__ static int column(int j) { return 4 * (kValueFirst ? lane() / 4 : lane() % 8) + j; }

  __device__ StateTiles(const Step& step, const View& states, int sequence)
      : stride_(states.strides[kValueFirst ? 3 : 2]) {
    const int first_key = warp() * kWarp + key(0, 0);
    const int first_column = blockIdx.x * kWarp + column(0);
    first_ = static_cast<float*>(states.data) + sequence * states.strides[0] + blockIdx.y * states.strides[1] +
             (kValueFirst ? first_key + first_column * stride_ : first_key * stride_ + first_column);
    keys_left_ = states.data != nullptr && first_column < step.value_dim ? step.key_dim - first_key : 0;
    settle(first_);
  }

  /// The lanes that share these lines take turns, so that the block asks for each once.
  __device__ void prefetch_line() const {
    const int turn = kValueFirst ? lane() % 4 : lane() % 8;
    if (has(turn / 4)) prefetch(vector(turn / 4, turn % 4));
  }

  __device__ void load(Elements& elements) const {
    for_each_vector(elements, [&](int tile, int i, float& x, float& y, float& z, float& w) {
      const float4 loaded = has(tile) ? *vector(tile, i) : float4{};
      x = loaded.x, y = loaded.y, z = loaded.z, w = loaded.w;
    });
  }
  __device__ void store(Elements& elements) const {
    for_each_vector(elements, [&](int tile, int i, float x, float y, float z, float w) {
      if (has(tile)) *vector(tile, i) = {x, y, z, w};
    });
  }

 private:
  __device__ bool has(int tile) const { return 16 * tile < keys_left_; }
  __device__ float4* vector(int tile, int i) const {
    return reinterpret_cast<float4*>(first_ + (kValueFirst ? i * stride_ + 16 * tile : (16 * tile + i) * stride_));
  }

  template <typename Visit>
  __device__ static void for_each_vector(Elements& elements, Visit visit) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = n % 4;
      auto& tile = elements[n / 4];
      if constexpr (kValueFirst) {
        visit(n / 4, i, tile[0][i], tile[1][i], tile[2][i], tile[3][i]);
      } else {
        visit(n / 4, i, tile[i][0], tile[i][1], tile[i][2], tile[i][3]);
      }
    }
  }

  std::int64_t stride_;  ///< Between vectors.
  float* first_;
  int keys_left_;  ///< From the thread's first on; none if it has no part of the state.
};

template <bool kValueFirst>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 3) take_step(const __grid_constant__ Step step) {
  using Tiles = StateTiles<kValueFirst>;
  __shared__ Shares shares[kMaxWarps];
  const int sequence = step.first_sequence + blockIdx.z;
  const int head = blockIdx.y;
  const int key_head = quotient(head, step.group);
  const int own_key = threadIdx.x;
  const int own_column = blockIdx.x * kWarp + lane();
  const auto address = [&](const View& view, int of_head, int place, int size) {
    FloatAddress found(view, sequence * view.strides[0] + of_head * view.strides[2] + place * view.strides[3],
                       place < size);
    settle(found.halves);
    return found;
  };

  let_later_kernels_start();
  const Tiles source(step, step.states.source, sequence);
  source.prefetch_line();
  const FloatAddress inputs[] = {address(step.inputs.q, key_head, own_key, step.key_dim),
                                 address(step.inputs.k, key_head, own_key, step.key_dim),
                                 address(step.inputs.v, head, own_column, step.value_dim),
                                 address(step.inputs.g, head, 0, 1), address(step.inputs.beta, head, 0, 1)};
#pragma unroll
  for (const FloatAddress& input : inputs) prefetch(input.halves);
  const Tiles target(step, step.states.target, sequence);
  const FloatAddress out = address(step.out, head, own_column, warp() == 0 ? step.value_dim : 0);
  wait_for_earlier_kernels();

  const PendingFloat pending_q(inputs[0]), pending_k(inputs[1]), pending_v(inputs[2]);
  const PendingFloat pending_g(inputs[3]), pending_beta(inputs[4]);
  typename Tiles::Elements state;
  source.load(state);
  const HeadActivations activations(step.activations, head);

  const float own_q = pending_q.get();
  const float own_k = pending_k.get();
  const float decay = expf(activations.log_decay(pending_g.get()));
  const float strength = activations.strength(pending_beta.get());
  Shares& share = shares[warp()];
  const float4 overlaps{warp_sum(own_k * own_k), warp_sum(own_q * own_q), warp_sum(own_q * own_k)};
  if (lane() == 0) share.overlaps = overlaps;

  float keys[2][4];
  float recalled[2][4]{};
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    keys[n / 4][n % 4] = __shfl_sync(kAllLanes, own_k, Tiles::key(n / 4, n % 4));
    const float query = __shfl_sync(kAllLanes, own_q, Tiles::key(n / 4, n % 4));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      recalled[0][j] += keys[n / 4][n % 4] * state[n / 4][n % 4][j];
      recalled[1][j] += query * state[n / 4][n % 4][j];
    }
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const float sum = sum_across<Tiles::kKeyLanes>(recalled[n / 4][n % 4]);
    if ((lane() & Tiles::kKeyLanes) == 0) share.recalled[n / 4][Tiles::column(n % 4)] = sum;
  }
  __syncthreads();

  // Here a lane has one column.
  float by_k = 0, by_q = 0, kk = 0, qq = 0, qk = 0;
#pragma unroll 4
  for (int w = 0; w < blockDim.x / kWarp; ++w) {
    by_k += shares[w].recalled[0][lane()];
    by_q += shares[w].recalled[1][lane()];
    kk += shares[w].overlaps.x, qq += shares[w].overlaps.y, qk += shares[w].overlaps.z;
  }
  const auto norm = [&](float squares) { return step.normalises ? rsqrtf(squares + core::DeltaCall::kNormFloor) : 1; };
  const float update = norm(kk) * strength * (pending_v.get() - decay * norm(kk) * by_k);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float of_column = __shfl_sync(kAllLanes, update, Tiles::column(j));
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      float& element = state[n / 4][n % 4][j];
      element = decay * element + keys[n / 4][n % 4] * of_column;
    }
  }
  target.store(state);
  if (out.halves != nullptr)
    store_element(out.halves, out.dtype, 0, step.scale * norm(qq) * (decay * by_q + qk * update));
}

/// Whether four neighbours along `axis` are an aligned vector.
bool has_vectors(const View& states, int axis) {
  if (states.data == nullptr) return true;
  bool is_aligned = reinterpret_cast<std::uintptr_t>(states.data) % sizeof(float4) == 0;
  for (int other = 0; other < 4; ++other) {
    is_aligned = is_aligned && (other == axis ? states.strides[other] == 1 : states.strides[other] % 4 == 0);
  }
  return is_aligned;
}

}  // namespace

bool try_step(Call& call, const DeltaRound& whole) {
  const DeltaRound::States& states = whole.states[kForward];
  const auto lie_along = [&](int axis) { return has_vectors(states.source, axis) && has_vectors(states.target, axis); };
  if (whole.key_dim % 4 != 0 || whole.value_dim % 4 != 0 || !(lie_along(2) || lie_along(3))) return false;

  Step step{whole.inputs, whole.activations, whole.out,       states,      0,
            whole.group,  whole.key_dim,     whole.value_dim, whole.scale, whole.normalises};
  auto& [q, k, v, g, beta] = step.inputs;
  for (View* view : {&q, &k, &v, &g, &beta, &step.out}) view->strides[0] = view->strides[whole.is_packed ? 1 : 0];
  for (; step.first_sequence < whole.sequences; step.first_sequence += kMaxSequences) {
    const dim3 blocks(core::ceil_div(whole.value_dim, kWarp), whole.heads,
                      std::min(whole.sequences - step.first_sequence, kMaxSequences));
    const Launch shape{blocks, core::round_up(whole.key_dim, kWarp), 0, true};
    call.launch(lie_along(3) ? take_step<false> : take_step<true>, shape, step);
  }
  return true;
}

}  // namespace longfold::cuda
