// Picks a method for a call of the delta rule, and cuts the call into rounds that fit a bounded workspace.
#include "backends/cuda/delta/delta_rule.h"

#include <algorithm>
#include <vector>

#include "backends/cuda/delta/delta_round.h"
#include "common/numbers.h"
#include "common/text.h"
#include "longfold/error.h"

namespace longfold::cuda {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{512} << 20;
constexpr std::int64_t kMaxChunks = 1 << 20;  ///< Of a round, so that its tokens and its blocks count in 31 bits.
/// Below this, one launch of the recurrence beats the two of the chunked forward pass. It also rounds no state.
constexpr std::int64_t kFewestTiledTokens = 16;

struct Method {
  int chunk_tokens;
  int (*record_bytes)(const DeltaRound&);
  void (*scan)(Call&, const DeltaRound&);
  void (*find_gradients)(Call&, const DeltaRound&);
};

constexpr Method kPlain{plain::kTokens, plain::record_bytes, plain::scan, plain::find_gradients};
constexpr Method kTiled{tiled::kTokens, tiled::record_bytes, tiled::scan, tiled::find_gradients};

/// The states of the sequences from `first` on.
View states_from(View states, std::size_t first) {
  if (states.data) states.data = static_cast<float*>(states.data) + first * states.strides[0];
  return states;
}

View input_if_any(Call& call, const std::optional<Tensor>& tensor) { return tensor ? call.input(*tensor) : View{}; }
View output_if_any(Call& call, const std::optional<Tensor>& tensor) { return tensor ? call.output(*tensor) : View{}; }

class Rounds {
 public:
  Rounds(Call& call, const core::DeltaCall& delta) : call_(call), delta_(delta) {
    const DeltaInputs& inputs = delta.inputs;
    round_.inputs = {call.input(inputs.q), call.input(inputs.k), call.input(inputs.v), call.input(inputs.g),
                     call.input(inputs.beta)};
    states_[kForward].source = input_if_any(call, inputs.initial_state);
    round_.heads = delta.heads();
    round_.group = delta.group();
    round_.key_dim = delta.key_dim();
    round_.value_dim = delta.value_dim();
    round_.scale = delta.scale;
    round_.normalises = delta.normalises;
    round_.is_packed = inputs.q.shape()[0] == 1;
  }

  void forward(const DeltaOutputs& outputs, std::size_t max_buffer_bytes) {
    round_.pass = DeltaPass::kOutputs;
    round_.out = call_.output(outputs.out);
    states_[kForward].target = output_if_any(call_, outputs.final_state);
    run(max_buffer_bytes);
  }

  void backward(const DeltaOutputs& upstream, const DeltaInputs& gradients, std::size_t max_buffer_bytes) {
    round_.pass = DeltaPass::kGradients;
    round_.out = call_.input(upstream.out);
    round_.gradients = {call_.output(gradients.q), call_.output(gradients.k), call_.output(gradients.v),
                        call_.output(gradients.g), call_.output(gradients.beta)};
    states_[kReverse] = {input_if_any(call_, upstream.final_state), output_if_any(call_, gradients.initial_state)};
    run(max_buffer_bytes);
  }

 private:
  void run(std::size_t max_buffer_bytes) {
    const std::size_t budget = std::min(kWorkspaceBytes, max_buffer_bytes);
    if (suits_tensor_cores()) {
      // bf16 has the range of f32, and a NaN reaches the gradients of earlier tokens in the recurrence too.
      if (round_.pass == DeltaPass::kOutputs || round_.inputs.v.dtype == DType::kF16)
        marks_ = call_.scratch<int>(delta_.sequences.size());
      const DeltaRound given = round_;
      call_.reusing_memory([&] {
        align_rows();
        run_with(kTiled, budget);
      });
      if (marks_ == nullptr) return;
      round_ = given;
    }
    run_with(kPlain, budget);
  }

  void run_with(const Method& method, std::size_t budget) {
    method_ = method;
    take_workspace(budget);
    for (std::size_t next = 0; next < delta_.sequences.size();) {
      begin_round(delta_.sequences[next], 0);
      round_.marks = marks_ == nullptr ? nullptr : marks_ + next;
      round_.clears_marks = marks_ != nullptr;
      for (const int direction : {kForward, kReverse}) {
        round_.states.at(direction) = {states_from(states_.at(direction).source, next),
                                       states_from(states_.at(direction).target, next)};
      }
      while (next < delta_.sequences.size() && add_to_round(delta_.sequences[next].count)) ++next;
      if (round_.sequences > 0) {
        launch();
      } else {
        run_in_pieces(delta_.sequences[next++]);
      }
    }
  }

  std::int64_t longest() const { return std::ranges::max(delta_.sequences, {}, &core::DeltaSequence::count).count; }

  bool suits_tensor_cores() const {
    const DType dtype = round_.inputs.v.dtype;
    const bool is_step = round_.pass == DeltaPass::kOutputs && longest() < kFewestTiledTokens;
    return !is_step && round_.out.dtype == dtype && tiled::takes(dtype, round_.key_dim, round_.value_dim);
  }

  void align_rows() {
    DeltaRound::Inputs& inputs = round_.inputs;
    for (View* keys : {&inputs.q, &inputs.k}) {
      *keys = tiled::with_aligned_rows(call_, *keys, delta_.inputs.k.shape());
    }
    for (View* values : {&inputs.v, &round_.out}) {
      *values = tiled::with_aligned_rows(call_, *values, delta_.inputs.v.shape());
    }
  }

  void take_workspace(std::size_t budget) {
    max_chunks_ = kMaxChunks;
    round_.record_bytes = method_.record_bytes(round_);
    const auto chunk_bytes = static_cast<std::size_t>(round_.record_bytes) * round_.heads;
    if (chunk_bytes > 0) {
      if (chunk_bytes > budget && budget < kWorkspaceBytes) {
        throw OutOfMemory(core::text("gated_delta_rule: ", method_.chunk_tokens, " tokens of all heads need ",
                                     chunk_bytes, " bytes of working memory, but a buffer may have only ", budget));
      }
      max_chunks_ = std::clamp<std::int64_t>(static_cast<std::int64_t>(budget / chunk_bytes), 1, kMaxChunks);
      std::int64_t chunks = 0;
      for (const core::DeltaSequence& sequence : delta_.sequences) chunks += chunks_of(sequence.count);
      round_.records = call_.workspace(std::min(chunks, max_chunks_) * chunk_bytes);
    }
    const std::int64_t pieces = core::ceil_div(chunks_of(longest()), max_chunks_);
    if (pieces <= 1) return;
    const std::int64_t head_size = std::int64_t{round_.key_dim} * round_.value_dim;
    const std::int64_t count = round_.pass == DeltaPass::kGradients ? pieces : 1;
    carried_ = {call_.scratch<float>(count * round_.heads * head_size),
                DType::kF32,
                {round_.heads * head_size, head_size, round_.value_dim, 1}};
  }

  /// The backward pass first finds the state before each piece, and then takes the pieces from the last to the first.
  void run_in_pieces(const core::DeltaSequence& sequence) {
    const std::array<DeltaRound::States, 2> ends = round_.states;
    const std::int64_t length = max_chunks_ * method_.chunk_tokens;
    const std::int64_t last = (sequence.count - 1) / length;
    const auto run_piece = [&](std::int64_t piece, DeltaPass pass, const std::array<DeltaRound::States, 2>& states) {
      begin_round(sequence, piece * length);
      add_to_round(std::min(length, sequence.count - piece * length));
      round_.pass = pass;
      round_.states = states;
      launch();
    };
    if (round_.pass == DeltaPass::kOutputs) {
      for (std::int64_t piece = 0; piece <= last; ++piece) {
        run_piece(
            piece, DeltaPass::kOutputs,
            {{{piece == 0 ? ends[kForward].source : carried_, piece == last ? ends[kForward].target : carried_}}});
      }
      return;
    }
    const auto before = [&](std::int64_t piece) {
      return piece == 0 ? ends[kForward].source : states_from(carried_, piece);
    };
    for (std::int64_t piece = 0; piece < last; ++piece) {
      run_piece(piece, DeltaPass::kStates, {{{before(piece), before(piece + 1)}}});
    }
    for (std::int64_t piece = last; piece >= 0; --piece) {
      const DeltaRound::States gradients{piece == last ? ends[kReverse].source : carried_,
                                         piece == 0 ? ends[kReverse].target : carried_};
      run_piece(piece, DeltaPass::kGradients, {{{before(piece), {}}, gradients}});
    }
  }

  std::int64_t chunks_of(std::int64_t tokens) const { return core::ceil_div(tokens, method_.chunk_tokens); }

  void begin_round(const core::DeltaSequence& sequence, std::int64_t skipped_tokens) {
    round_.first_row = sequence.row;
    round_.first_token = sequence.first + skipped_tokens;
    round_.sequences = 0;
  }

  /// Returns whether the sequence fitted.
  bool add_to_round(std::int64_t tokens) {
    const int index = round_.sequences;
    if (index == DeltaRound::kMaxSequences || round_.chunks() + chunks_of(tokens) > max_chunks_) return false;
    round_.tokens_before.at(index + 1) = round_.tokens_before.at(index) + static_cast<int>(tokens);
    round_.chunks_before.at(index + 1) = round_.chunks() + static_cast<int>(chunks_of(tokens));
    ++round_.sequences;
    return true;
  }

  void launch() {
    method_.scan(call_, round_);
    round_.clears_marks = false;  // The later pieces of a sequence keep the marks of the earlier ones.
    if (round_.pass == DeltaPass::kGradients && round_.chunks() > 0) method_.find_gradients(call_, round_);
  }

  Call& call_;
  const core::DeltaCall& delta_;
  Method method_ = kPlain;
  DeltaRound round_{};
  std::array<DeltaRound::States, 2> states_{};  ///< Of all sequences.
  int* marks_ = nullptr;                        ///< Likewise.
  std::int64_t max_chunks_ = kMaxChunks;
  /// The first passes from piece to piece. In the backward pass, each later one is the state before its piece.
  View carried_;
};

}  // namespace

void delta_forward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& outputs,
                   std::size_t max_buffer_bytes) {
  Rounds(call, delta).forward(outputs, max_buffer_bytes);
}

void delta_backward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& upstream,
                    const DeltaInputs& gradients, std::size_t max_buffer_bytes) {
  Rounds(call, delta).backward(upstream, gradients, max_buffer_bytes);
}

}  // namespace longfold::cuda
