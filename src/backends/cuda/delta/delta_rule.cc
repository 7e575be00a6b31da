// Picks a method for a call of the delta rule, and cuts the call into rounds that fit a bounded workspace.
#include "backends/cuda/delta/delta_rule.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "backends/cuda/delta/delta_packing.h"
#include "backends/cuda/delta/delta_round.h"
#include "common/numbers.h"
#include "common/text.h"
#include "longfold/error.h"

namespace longfold::cuda {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{512} << 20;
constexpr std::int64_t kMaxChunks = 1 << 15;  ///< Of a round, so that its spans fit the second axis of a grid.
/// Below this, one launch of the recurrence beats the two of the chunked forward pass. It also rounds no state.
constexpr std::int64_t kFewestTiledTokens = 16;
/// Sequences whose lengths only the GPU knows are taken to be that short if they have at most this many on average.
constexpr std::int64_t kTokensOfSteps = 4;

struct Method {
  int chunk_tokens;
  int (*record_bytes)(const DeltaRound&);
  int (*piece_chunks)(const DeltaRound&, int, int, int);  ///< Null if it takes each round in one piece.
  void (*scan)(Call&, const DeltaRound&);
  void (*find_gradients)(Call&, const DeltaRound&);
};

constexpr Method kPlain{plain::kTokens, plain::record_bytes, nullptr, plain::scan, plain::find_gradients};
constexpr Method kTiled{tiled::kTokens, tiled::record_bytes, tiled::piece_chunks, tiled::scan, tiled::find_gradients};

View input_if_any(Call& call, const std::optional<Tensor>& tensor) { return tensor ? call.input(*tensor) : View{}; }
View output_if_any(Call& call, const std::optional<Tensor>& tensor) { return tensor ? call.output(*tensor) : View{}; }

/// A call with its tensors on the GPU, as one round of no particular method.
struct PlacedCall {
  PlacedCall(Call& call, const core::DeltaCall& given) : delta(given) {
    const DeltaInputs& inputs = delta.inputs;
    whole.inputs = {call.input(inputs.q), call.input(inputs.k), call.input(inputs.v), call.input(inputs.g),
                    call.input(inputs.beta)};
    whole.activations.beta_limit = delta.activations.beta_limit;
    if (const DeltaGate* gate = delta.activations.gate) {
      whole.activations.a_log = call.input(gate->a_log);
      whole.activations.dt_bias = input_if_any(call, gate->dt_bias);
    }
    whole.states[kForward].source = input_if_any(call, inputs.initial_state);
    whole.heads = delta.heads();
    whole.group = delta.group();
    whole.key_dim = delta.key_dim();
    whole.value_dim = delta.value_dim();
    whole.scale = delta.scale;
    whole.normalises = delta.normalises;
    whole.is_packed = inputs.q.shape()[0] == 1;
    place_bounds(call);
  }

  /// At least as many as there are.
  std::int64_t chunks(int chunk_tokens) const {
    if (delta.device_bounds != nullptr) {
      return std::min(bounds.tokens,
                      (bounds.tokens + std::int64_t{whole.sequences} * (chunk_tokens - 1)) / chunk_tokens);
    }
    std::int64_t count = 0;
    for (const core::DeltaSequence& sequence : delta.sequences) count += core::ceil_div(sequence.count, chunk_tokens);
    return count;
  }

  bool suits_tensor_cores() const {
    const bool is_short = longest < kFewestTiledTokens ||
                          (delta.device_bounds != nullptr && bounds.tokens <= kTokensOfSteps * whole.sequences);
    const DType dtype = whole.inputs.v.dtype;
    const bool has_one_type =
        whole.inputs.q.dtype == dtype && whole.inputs.k.dtype == dtype && whole.out.dtype == dtype;
    return !(is_short && whole.pass == DeltaPass::kOutputs) && has_one_type &&
           tiled::takes(dtype, whole.key_dim, whole.value_dim);
  }

  const core::DeltaCall& delta;
  DeltaRound whole{};
  DeltaBounds bounds{};
  std::int64_t longest = 0;  ///< No sequence has more tokens.

 private:
  void place_bounds(Call& call) {
    bounds.tokens = delta.inputs.q.shape()[0] * delta.inputs.q.shape()[1];
    if (delta.device_bounds != nullptr) {
      const View starts = call.input(*delta.device_bounds);
      whole.sequences = static_cast<int>(delta.device_bounds->size() - 1);
      longest = bounds.tokens;
      return use_starts(call, static_cast<const int*>(starts.data), starts.strides[0]);
    }
    const auto [shortest, most] = std::ranges::minmax(delta.sequences, {}, &core::DeltaSequence::count);
    whole.sequences = static_cast<int>(delta.sequences.size());
    longest = most.count;
    if (shortest.count == longest) {
      whole.tokens_each = longest;
      bounds.used = delta.used_tokens();
      return;
    }
    std::vector<int> starts{0};
    for (const auto& [row, first, count] : delta.sequences) starts.push_back(static_cast<int>(first + count));
    use_starts(call, call.table<int>(starts), 1);
  }

  void use_starts(Call& call, const int* starts, std::int64_t stride) {
    constexpr int kMaxTokens = std::numeric_limits<int>::max() / 2;
    core::require(bounds.tokens <= kMaxTokens, "gated_delta_rule: on CUDA, cu_seqlens may cut at most ", kMaxTokens,
                  " tokens, not ", bounds.tokens);
    bounds.starts = starts;
    bounds.stride = stride;
    bounds.end = call.scratch<int>(1);
  }
};

/// Takes a call through its rounds by one method.
class Rounds {
 public:
  Rounds(Call& call, const PlacedCall& placed, const DeltaRound& whole, const Method& method, std::size_t budget)
      : call_(call), round_(whole), method_(method), longest_(chunks_of(placed.longest)) {
    round_.chunks_each = chunks_of(whole.tokens_each);
    round_.clears_marks = whole.marks != nullptr;
    round_.record_bytes = method.record_bytes(whole);
    const auto chunk_bytes = static_cast<std::size_t>(round_.record_bytes) * whole.heads;
    cut_into_rounds(static_cast<int>(placed.chunks(method.chunk_tokens)), most_chunks(chunk_bytes, budget));
    if (chunk_bytes > 0) round_.records = call.workspace(std::min(list_.chunks, list_.round_chunks) * chunk_bytes);
    if (placed.bounds.starts != nullptr) list_chunks(call, placed.bounds, whole.sequences, list_);
    if (list_.rounds <= 1 || has_whole_sequences_) return;
    const std::int64_t head_size = std::int64_t{whole.key_dim} * whole.value_dim;
    const int count = kTakingTurns + (whole.pass == DeltaPass::kGradients ? list_.rounds : 0);
    edges_ = {call.scratch<float>(count * head_size * whole.heads),
              DType::kF32,
              {whole.heads * head_size, head_size, whole.value_dim, 1}};
  }

  /// The backward pass first finds the state before each round, and then takes the rounds from the last to the first.
  void run() {
    if (round_.pass == DeltaPass::kOutputs) {
      for (int r = 0; r < list_.rounds; ++r) launch(r, DeltaPass::kOutputs, {passing(r), passing(r + 1)}, {});
      return;
    }
    for (int r = 0; r + 1 < list_.rounds && !has_whole_sequences_; ++r) {
      launch(r, DeltaPass::kStates, {kept(r), kept(r + 1)}, {});
    }
    for (int r = list_.rounds - 1; r >= 0; --r) {
      launch(r, DeltaPass::kGradients, {kept(r), {}}, {passing(r + 1), passing(r)});
      method_.find_gradients(call_, round_);
    }
  }

 private:
  static constexpr int kTakingTurns = 2;

  int chunks_of(std::int64_t tokens) const { return static_cast<int>(core::ceil_div(tokens, method_.chunk_tokens)); }

  int most_chunks(std::size_t chunk_bytes, std::size_t budget) const {
    if (chunk_bytes == 0) return kMaxChunks;
    if (chunk_bytes > budget && budget < kWorkspaceBytes) {
      throw OutOfMemory(core::text("gated_delta_rule: ", method_.chunk_tokens, " tokens of all heads need ",
                                   chunk_bytes, " bytes of working memory, but a buffer may have only ", budget));
    }
    return static_cast<int>(std::clamp<std::size_t>(budget / chunk_bytes, 1, kMaxChunks));
  }

  /// Into rounds of equal size, and between sequences if their one length allows it.
  void cut_into_rounds(int chunks, int most) {
    has_whole_sequences_ = round_.chunks_each > 0 && round_.chunks_each <= most;
    const int unit = has_whole_sequences_ ? round_.chunks_each : 1;
    const int units = std::max(chunks / unit, 1);
    const int round_chunks = unit * core::ceil_div(units, core::ceil_div(units, most / unit));
    list_ = {.chunk_tokens = method_.chunk_tokens,
             .chunks = chunks,
             .round_chunks = round_chunks,
             .rounds = core::ceil_div(chunks, round_chunks),
             .entering = std::min(round_.sequences, round_chunks),
             .places = nullptr,
             .starts = nullptr};
  }

  // The state at the edge before a round: one that only the next launch needs, and one that is kept.
  View passing(int round) const { return edge(round % kTakingTurns); }
  View kept(int round) const { return edge(kTakingTurns + round); }
  View edge(int index) const {
    View state = edges_;
    if (state.data != nullptr) state.data = static_cast<float*>(state.data) + index * state.strides[0];
    return state;
  }

  void launch(int round, DeltaPass pass, const DeltaRound::States& forward, const DeltaRound::States& reverse) {
    round_.pass = pass;
    round_.edges = {forward, reverse};
    round_.first_chunk = round * list_.round_chunks;
    round_.chunks = std::min(list_.round_chunks, list_.chunks - round_.first_chunk);
    if (list_.places != nullptr) {
      round_.places = list_.places + round_.first_chunk;
      round_.starts = list_.starts + std::int64_t{round} * list_.entering;
      round_.entering = list_.entering;
    } else {
      round_.entering = core::ceil_div(round_.first_chunk % round_.chunks_each + round_.chunks, round_.chunks_each);
    }
    round_.piece_chunks =
        method_.piece_chunks == nullptr
            ? round_.chunks
            : method_.piece_chunks(round_, call_.properties().multiProcessorCount, round_.chunks, longest_);
    round_.pieces = core::ceil_div(round_.chunks, round_.piece_chunks);
    method_.scan(call_, round_);
    round_.clears_marks = false;
  }

  Call& call_;
  DeltaRound round_;
  const Method& method_;
  int longest_;  ///< In chunks.
  ChunkList list_{};
  bool has_whole_sequences_ = false;
  View edges_;
};

DeltaRound with_aligned_rows(Call& call, const PlacedCall& placed) {
  DeltaRound whole = placed.whole;
  for (View* keys : {&whole.inputs.q, &whole.inputs.k}) {
    *keys = tiled::with_aligned_rows(call, *keys, placed.delta.inputs.k.shape());
  }
  for (View* values : {&whole.inputs.v, &whole.out}) {
    *values = tiled::with_aligned_rows(call, *values, placed.delta.inputs.v.shape());
  }
  return whole;
}

void run_rounds(Call& call, PlacedCall& placed, std::size_t max_buffer_bytes) {
  const std::size_t budget = std::min(kWorkspaceBytes, max_buffer_bytes);
  DeltaRound& whole = placed.whole;
  if (placed.longest > 0 && placed.suits_tensor_cores()) {
    // bf16 has the range of f32, and a NaN reaches the gradients of earlier tokens in the recurrence too.
    if (whole.pass == DeltaPass::kOutputs || whole.inputs.v.dtype == DType::kF16)
      whole.marks = call.scratch<int>(whole.sequences);
    call.reusing_memory([&] { Rounds(call, placed, with_aligned_rows(call, placed), kTiled, budget).run(); });
    if (whole.marks == nullptr) return;
  }
  Rounds(call, placed, whole, kPlain, budget).run();
}

}  // namespace

void delta_forward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& outputs,
                   std::size_t max_buffer_bytes) {
  PlacedCall placed(call, delta);
  DeltaRound& whole = placed.whole;
  whole.pass = DeltaPass::kOutputs;
  whole.out = call.output(outputs.out);
  whole.states[kForward].target = output_if_any(call, outputs.final_state);
  if (whole.tokens_each != 1 || !try_step(call, whole)) run_rounds(call, placed, max_buffer_bytes);
  fill_the_rest(call, placed.bounds, whole);
}

void delta_backward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& upstream,
                    const DeltaInputs& gradients, std::size_t max_buffer_bytes) {
  PlacedCall placed(call, delta);
  DeltaRound& whole = placed.whole;
  whole.pass = DeltaPass::kGradients;
  whole.out = call.input(upstream.out);
  whole.gradients = {call.output(gradients.q), call.output(gradients.k), call.output(gradients.v),
                     call.output(gradients.g), call.output(gradients.beta)};
  whole.states[kReverse] = {input_if_any(call, upstream.final_state), output_if_any(call, gradients.initial_state)};
  run_rounds(call, placed, max_buffer_bytes);
  fill_the_rest(call, placed.bounds, whole);
  if (!delta.activations.any()) return;
  const DeltaGate* gate = delta.activations.gate_gradients;
  differentiate_activations(call, placed.bounds, delta.inputs.q.shape()[1], whole,
                            gate != nullptr ? call.output(gate->a_log) : View{},
                            gate != nullptr ? output_if_any(call, gate->dt_bias) : View{});
}

}  // namespace longfold::cuda
