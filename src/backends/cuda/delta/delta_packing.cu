#include <algorithm>

#include "backends/cuda/delta/delta_chunk.cuh"
#include "backends/cuda/delta/delta_packing.h"
#include "common/numbers.h"

namespace longfold::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;

__device__ int start_of(const DeltaBounds& bounds, int sequence) { return bounds.starts[sequence * bounds.stride]; }

struct Listing {
  DeltaBounds bounds;
  int sequences;
  ChunkList list;
  int* chunks_before;  ///< [sequences]
  int* taken;          ///< [rounds][2]: how many of a round's starts are filled, from the front and from the back.
};

/// The sum over the threads before this one, and that over all of the block.
__device__ int2 sums_over_block(int own) {
  __shared__ int of_warps[kWarps];
  int running = own;
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, running, gap);
    if (lane() >= gap) running += earlier;
  }
  if (lane() == kWarp - 1) of_warps[warp()] = running;
  __syncthreads();
  return {running - own + __reduce_add_sync(kAllLanes, lane() < warp() ? of_warps[lane()] : 0),
          __reduce_add_sync(kAllLanes, of_warps[lane()])};
}

/// One block. Each thread counts the chunks of some consecutive sequences, and then looks some chunks up.
__global__ void __launch_bounds__(kThreads) make_list(const __grid_constant__ Listing listing) {
  const auto& [bounds, sequences, list, chunks_before, taken] = listing;
  const int each = core::ceil_div(sequences, kThreads);
  const int first = min(static_cast<int>(threadIdx.x) * each, sequences);
  const int last = min(first + each, sequences);
  bool is_valid = start_of(bounds, 0) == 0 && start_of(bounds, sequences) <= bounds.tokens;
  for (int s = first; s < last; ++s) is_valid = is_valid && start_of(bounds, s) <= start_of(bounds, s + 1);
  is_valid = __syncthreads_and(is_valid);
  const int end = is_valid ? start_of(bounds, sequences) : DeltaBounds::kInvalid;
  if (threadIdx.x == 0) *bounds.end = end;

  int own = 0;
  for (int s = first; s < last; ++s) {
    chunks_before[s] = own;
    if (is_valid) own += core::ceil_div<unsigned>(start_of(bounds, s + 1) - start_of(bounds, s), list.chunk_tokens);
  }
  const int2 sums = sums_over_block(own);
  for (int s = first; s < last; ++s) chunks_before[s] += sums.x;
  for (int i = threadIdx.x; i < list.rounds * list.entering; i += kThreads) list.starts[i] = {};
  for (int i = threadIdx.x; i < 2 * list.rounds; i += kThreads) taken[i] = 0;
  __syncthreads();

  for (int index = threadIdx.x; index < list.chunks; index += kThreads) {
    ChunkPlace place{index};
    if (index < sums.y) {
      // The last sequence that begins no later. Those before it with the same count have no tokens.
      for (int beyond = sequences; beyond - place.sequence > 1;) {
        const int middle = (place.sequence + beyond) / 2;
        (chunks_before[middle] <= index ? place.sequence : beyond) = middle;
      }
      place.ordinal = index - chunks_before[place.sequence];
      place.first_token = start_of(bounds, place.sequence) + place.ordinal * list.chunk_tokens;
      place.tokens_left = start_of(bounds, place.sequence + 1) - place.first_token;
    }
    list.places[index] = place;
    if (place.tokens_left == 0 || (place.ordinal > 0 && index % list.round_chunks > 0)) continue;
    // Blocks start in order, and a long sequence that started last would keep the GPU waiting. No result depends on it.
    const int round = index / list.round_chunks;
    const bool is_short = place.tokens_left < end / sequences;
    const int turn = atomicAdd(taken + 2 * round + is_short, 1);
    list.starts[round * list.entering + (is_short ? list.entering - 1 - turn : turn)] = place;
  }
}

struct Filling {
  DeltaBounds bounds;
  DeltaRound whole;
};

__global__ void __launch_bounds__(kThreads) fill_unreached(const __grid_constant__ Filling filling) {
  const auto& [bounds, whole] = filling;
  const std::int64_t used = bounds.starts != nullptr ? *bounds.end : bounds.used;
  const bool is_valid = used != DeltaBounds::kInvalid;
  const float filler = is_valid ? 0 : NAN;
  const auto fill = [&, tokens = bounds.tokens](const View& result) {  // Results are row-major.
    const std::int64_t first = (is_valid ? used : 0) * result.strides[1] + blockIdx.x * kThreads + threadIdx.x;
    for (std::int64_t i = first; i < tokens * result.strides[1]; i += gridDim.x * kThreads) {
      store_element(result.data, result.dtype, i, filler);
    }
  };
  const bool is_backward = whole.pass == DeltaPass::kGradients;
  if (is_backward) {
    const DeltaRound::Inputs& results = whole.gradients;
    fill(results.q), fill(results.k), fill(results.v), fill(results.g), fill(results.beta);
  } else {
    fill(whole.out);
  }

  const DeltaRound::States& states = whole.states[is_backward ? kReverse : kForward];
  if (states.target.data == nullptr) return;
  // A warp takes one head of a state.
  const std::int64_t heads = std::int64_t{whole.sequences} * whole.heads;
  for (std::int64_t i = warp() * gridDim.x + blockIdx.x; i < heads; i += kWarps * gridDim.x) {
    const auto sequence = static_cast<int>(i / whole.heads);
    const auto head = static_cast<int>(i % whole.heads);
    const bool has_tokens =
        bounds.starts != nullptr ? start_of(bounds, sequence) < start_of(bounds, sequence + 1) : whole.tokens_each > 0;
    if (has_tokens && is_valid) continue;
    for (int column = lane(); column < whole.value_dim; column += kWarp) {
      const StateColumn source(state_at(states.source, sequence), head, column, whole.key_dim);
      const StateColumn target(state_at(states.target, sequence), head, column, whole.key_dim);
      for (int first = 0; first < whole.key_dim; first += 16) {
        float elements[16];
#pragma unroll
        for (int key = 0; key < 16; ++key) elements[key] = source.load(first + key);
#pragma unroll
        for (int key = 0; key < 16; ++key) target.store(first + key, is_valid ? elements[key] : filler);
      }
    }
  }
}

struct Differentiation {
  DeltaBounds bounds;
  std::int64_t row_tokens;
  DeltaActivations activations;
  View g, beta;
  float *d_g, *d_beta;  ///< [tokens][heads]
  float2* shares;       ///< [block][head]: of the gradients of a_log and dt_bias.
  int heads;
  int blocks;
  float *d_a_log, *d_dt_bias;
};

/// A block takes as many whole tokens at a time as it has threads for, so that a thread keeps to one head.
__global__ void __launch_bounds__(kThreads) differentiate_tokens(const __grid_constant__ Differentiation job) {
  __shared__ float2 shares[kThreads];
  const int head = threadIdx.x % job.heads;
  const int at_once = kThreads / job.heads;
  const int own_token = threadIdx.x / job.heads;
  std::int64_t used = job.bounds.starts != nullptr ? *job.bounds.end : job.bounds.used;
  if (used == DeltaBounds::kInvalid) used = job.bounds.tokens;  // Their NaN then reaches the sums too.
  const HeadActivations activations(job.activations, head);
  const float limit = job.activations.beta_limit;

  float2 share{};
  for (std::int64_t token = blockIdx.x * at_once + own_token; own_token < at_once && token < used;
       token += gridDim.x * at_once) {
    const std::int64_t row = token / job.row_tokens;
    const auto load = [&](const View& view) {
      const std::int64_t in_row = token - row * job.row_tokens;
      return PendingFloat(view, row * view.strides[0] + in_row * view.strides[1] + head * view.strides[2]);
    };
    const PendingFloat g = load(job.g);
    const PendingFloat beta = load(job.beta);
    const std::int64_t at = token * job.heads + head;
    const float d_g = job.d_g[at];
    const float d_beta = job.d_beta[at];
    if (limit != 0) job.d_beta[at] = d_beta * limit * sigmoid(beta.get()) * sigmoid(-beta.get());
    if (!activations.has_gate()) continue;
    const float input = g.get() + activations.bias();
    const float d_softplus = d_g * activations.factor();
    job.d_g[at] = d_softplus * sigmoid(input);
    share = {share.x + d_softplus * softplus(input), share.y + d_softplus * sigmoid(input)};
  }
  shares[threadIdx.x] = share;
  __syncthreads();
  if (own_token > 0) return;
  for (int other = 1; other < at_once; ++other) {
    share = {share.x + shares[other * job.heads + head].x, share.y + shares[other * job.heads + head].y};
  }
  job.shares[blockIdx.x * job.heads + head] = share;
}

/// A block is one warp, and takes one head. The order of the sums is fixed.
__global__ void add_shares(const __grid_constant__ Differentiation job) {
  float2 sums{};
  for (int block = lane(); block < job.blocks; block += kWarp) {
    const float2 share = job.shares[block * job.heads + blockIdx.x];
    sums = {sums.x + share.x, sums.y + share.y};
  }
  sums = {warp_sum(sums.x), warp_sum(sums.y)};
  if (lane() > 0) return;
  job.d_a_log[blockIdx.x] = sums.x;
  if (job.d_dt_bias != nullptr) job.d_dt_bias[blockIdx.x] = sums.y;
}

}  // namespace

void list_chunks(Call& call, const DeltaBounds& bounds, int sequences, ChunkList& list) {
  list.places = call.scratch<ChunkPlace>(list.chunks);
  list.starts = call.scratch<ChunkPlace>(std::size_t{1} * list.rounds * list.entering);
  const Listing listing{bounds, sequences, list, call.scratch<int>(sequences), call.scratch<int>(2 * list.rounds)};
  call.launch(make_list, {dim3(1), kThreads}, listing);
}

void fill_the_rest(Call& call, const DeltaBounds& bounds, const DeltaRound& whole) {
  if (bounds.starts == nullptr && bounds.used == bounds.tokens && whole.tokens_each > 0) return;
  call.launch(fill_unreached, {dim3(call.properties().multiProcessorCount), kThreads}, Filling{bounds, whole});
}

void differentiate_activations(Call& call, const DeltaBounds& bounds, std::int64_t row_tokens, const DeltaRound& whole,
                               const View& d_a_log, const View& d_dt_bias) {
  const std::int64_t enough = core::ceil_div(bounds.tokens, kThreads / whole.heads);
  const auto blocks = static_cast<int>(std::min<std::int64_t>(enough, call.properties().multiProcessorCount));
  const auto floats = [](const View& view) { return static_cast<float*>(view.data); };
  const Differentiation job{bounds,
                            row_tokens,
                            whole.activations,
                            whole.inputs.g,
                            whole.inputs.beta,
                            floats(whole.gradients.g),
                            floats(whole.gradients.beta),
                            call.scratch<float2>(blocks * whole.heads),
                            whole.heads,
                            blocks,
                            floats(d_a_log),
                            floats(d_dt_bias)};
  call.launch(differentiate_tokens, {dim3(blocks), kThreads}, job);
  if (d_a_log.data != nullptr) call.launch(add_shares, {dim3(whole.heads), kWarp}, job);
}

}  // namespace longfold::cuda
