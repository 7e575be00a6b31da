// Takes a call of the gated delta rule through its rounds, and carries the states from one to the next.
#include <algorithm>
#include <deque>

#include "backends/webgpu/delta/delta_activations.h"
#include "backends/webgpu/delta/delta_kernels.h"
#include "common/text.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{256} << 20;
/// Host tensors also pass through memory for staging and reading back, and wait for the bus rather than the kernels.
constexpr std::size_t kWorkspaceBytesFromHost = std::size_t{64} << 20;
constexpr std::int64_t kMaxChunks = 4096;

class Runner {
 public:
  Runner(Context& context, const core::DeltaCall& call) : context_(context), call_(call), kernels_(context, call) {}

  void steps(const DeltaOutputs& outputs) {
    const auto count = std::ssize(call_.sequences);
    // Inputs from the host share one buffer.
    constexpr int kMostFloats =
        2 * core::DeltaCall::kMaxKeyDim + core::DeltaCall::kMaxValueDim + 2;  // Of a head's token.
    const std::size_t token_bytes = sizeof(float) * call_.heads() * kMostFloats;
    const std::int64_t batch = capacity(state_bytes() + token_bytes, 1);
    for (SequenceGroup group{0, 0, {}}; group.first < count; group.first += batch) {
      group.count = std::min(batch, count - group.first);
      // One of the first two axes has a single entry, and the other is the sequences.
      const auto view = [&](const Tensor& tensor) {
        Shape shape(tensor.shape().begin() + 1, tensor.shape().end());
        Shape strides(tensor.strides().begin() + 1, tensor.strides().end());
        if (tensor.shape()[0] > 1) strides[0] = tensor.strides()[0];
        shape[0] = count;
        return Views{core::slice(tensor.as_strided(std::move(shape), std::move(strides)), group.first, group.count)};
      };
      const std::vector<Operand> inputs =
          place_inputs(context_, views_of(call_.inputs, view, states_of(call_.inputs.initial_state, group)));
      Results results(context_, {view(outputs.out), states_to_fill(outputs.final_state, group)});
      kernels_.step(inputs, group.count, results[0], results[1]);
      results.fetch();
    }
  }

  void forward(const DeltaOutputs& outputs) {
    for_each_group(false, [&](const SequenceGroup& group) {
      std::optional<Operand> state;
      for (const Round& round : group.rounds) {
        const bool is_last = &round == &group.rounds.back();
        const Operand source = load_round(group, round, false, nullptr, state).front();
        Results results(
            context_, {tokens_of(outputs.out, round), is_last ? states_to_fill(outputs.final_state, group) : Views()});
        state = is_last ? results[1] : carried(group, round);
        kernels_.scan({&source, 1}, *state, results[0]);
        results.fetch();
      }
    });
  }

  void backward(const DeltaOutputs& upstream, const DeltaInputs& gradients) {
    for_each_group(true, [&](const SequenceGroup& group) {
      // First the state before each round but the first, which has the caller's.
      std::deque<Temporary> buffers;
      std::vector<std::optional<Operand>> states(1);
      for (const Round& round : std::span(group.rounds).first(group.rounds.size() - 1)) {
        const Operand source = load_round(group, round, true, nullptr, states.back()).front();
        const Operand target = as_states(buffers.emplace_back(context_, group.count * state_bytes()).handle());
        kernels_.scan({&source, 1}, target, unwritten());
        states.emplace_back(target);
      }

      std::optional<Operand> d_state;
      for (std::size_t index = group.rounds.size(); index-- > 0;) {
        const Round& round = group.rounds[index];
        const std::array sources = load_round(group, round, true, &upstream, states[index], d_state);
        const auto view = [&](const Tensor& tensor) { return tokens_of(tensor, round); };
        Results results(
            context_, views_of(gradients, view, index == 0 ? states_to_fill(gradients.initial_state, group) : Views()));
        d_state = index == 0 ? results[kExtra] : carried(group, round);
        kernels_.scan(sources, *d_state, unwritten());
        kernels_.products();
        kernels_.gradients(results);
        kernels_.gate_gradients(results);
        results.fetch();
      }
    });
  }

 private:
  /// A buffer that goes once the work that was recorded with it is done.
  class Temporary {
   public:
    Temporary(Context& context, std::size_t bytes)
        : stream_(context.stream), handle_(context.gpu.create_buffer(bytes, kStorageUsage)) {}
    Temporary(const Temporary&) = delete;
    Temporary& operator=(const Temporary&) = delete;
    ~Temporary() { stream_.forget(handle()); }

    WGPUBuffer handle() const { return handle_.get(); }

   private:
    Stream& stream_;
    Handle<WGPUBuffer> handle_;
  };

  template <typename View>
  static std::vector<Views> views_of(const DeltaInputs& tensors, const View& view, Views extra) {
    return {view(tensors.q), view(tensors.k), view(tensors.v), view(tensors.g), view(tensors.beta), std::move(extra)};
  }

  static Views tokens_of(const Tensor& tensor, const Round& round) {
    Views views;
    for (const core::DeltaSequence& piece : round) {
      if (piece.count > 0) views.push_back(core::tokens_of(tensor, piece));
    }
    return views;
  }

  static Views states_of(const std::optional<Tensor>& states, const SequenceGroup& group) {
    return states ? Views{core::slice(*states, group.first, group.count)} : Views();
  }

  /// Row-major, as `Results` takes them.
  Views states_to_fill(const std::optional<Tensor>& states, const SequenceGroup& group) const {
    return states_of(states && call_.state_v_first ? core::transposed(*states) : states, group);
  }

  std::size_t state_bytes() const { return sizeof(float) * call_.heads() * call_.key_dim() * call_.value_dim(); }

  /// How many parts of a call, each of these bytes and tokens, go into one dispatch.
  std::int64_t capacity(std::size_t bytes_each, std::int64_t tokens_each) const {
    const Capabilities& device = context_.gpu.capabilities();
    if (bytes_each > device.max_buffer_bytes) {
      throw OutOfMemory(core::text("gated_delta_rule: ", call_.heads(), " heads of ", call_.key_dim(), " x ",
                                   call_.value_dim(), " need a buffer of ", bytes_each,
                                   " bytes, but this GPU's limit is ", device.max_buffer_bytes,
                                   "; pass fewer heads at a time"));
    }
    const std::size_t bytes = call_.inputs.q.device() ? kWorkspaceBytes : kWorkspaceBytesFromHost;
    const auto fitting = static_cast<std::int64_t>(std::min(bytes, device.max_buffer_bytes) / bytes_each);
    return std::clamp<std::int64_t>(std::min(fitting, device.work_per_submit / kernels_.work(tokens_each)), 1,
                                    kMaxChunks);
  }

  template <typename Run>
  void for_each_group(bool is_backward, const Run& run) const {
    // What a round takes from the host is no larger than this either.
    const std::size_t chunk_bytes = DeltaWorkspace(call_, 1, is_backward).bytes() + (is_backward ? 0 : state_bytes());
    const std::int64_t chunks = capacity(chunk_bytes, kChunkTokens);
    for (std::int64_t first = 0; first < std::ssize(call_.sequences);) {
      const SequenceGroup group = plan_group(call_.sequences, first, chunks);
      run(group);
      first += group.count;
    }
  }

  /// Fills the workspace, and returns the state before the round and the gradient after it. Either is the caller's
  /// unless another round has left one.
  std::array<Operand, 2> load_round(const SequenceGroup& group, const Round& round, bool is_backward,
                                    const DeltaOutputs* upstream, const std::optional<Operand>& state,
                                    const std::optional<Operand>& d_state = std::nullopt) {
    const auto view = [&](const Tensor& tensor) { return tokens_of(tensor, round); };
    std::vector<Views> views = views_of(call_.inputs, view, upstream != nullptr ? view(upstream->out) : Views());
    views.push_back(state ? Views() : states_of(call_.inputs.initial_state, group));
    views.push_back(d_state || upstream == nullptr ? Views() : states_of(upstream->final_state, group));
    const std::vector<Operand> inputs = place_inputs(context_, views);
    kernels_.begin(round, is_backward);
    kernels_.pack(std::span(inputs).first(kExtra + 1), upstream != nullptr ? upstream->out.dtype() : DType::kF32);
    return {state.value_or(inputs[kExtra + 1]), d_state.value_or(inputs[kExtra + 2])};
  }

  Operand as_states(WGPUBuffer buffer) const {
    const int head = call_.key_dim() * call_.value_dim();
    const int between_rows = call_.state_v_first ? 1 : call_.value_dim();
    const int between_columns = call_.state_v_first ? call_.key_dim() : 1;
    return {buffer, to_entry(call_.heads() * head, head, between_rows, between_columns), {0}};
  }

  /// Where a round leaves its states for the next. Rounds take turns with two buffers.
  Operand carried(const SequenceGroup& group, const Round& round) const {
    Scratch& scratch = context_.carried_states[(&round - group.rounds.data()) % 2];
    return as_states(context_.stream.reserve(scratch, group.count * state_bytes()));
  }

  Operand unwritten() const { return {context_.stream.reserve(context_.unused_result, 0), {}, {}}; }

  Context& context_;
  const core::DeltaCall& call_;
  DeltaKernels kernels_;
};

}  // namespace

void delta_forward(Context& context, const core::DeltaCall& call, const DeltaOutputs& outputs) {
  const core::DeltaCall activated = activate(context, call);
  Runner runner(context, activated);
  if (std::ranges::all_of(call.sequences, [](const core::DeltaSequence& tokens) { return tokens.count == 1; })) {
    runner.steps(outputs);
  } else {
    runner.forward(outputs);
  }
}

void delta_backward(Context& context, const core::DeltaCall& call, const DeltaOutputs& upstream,
                    const DeltaInputs& gradients) {
  const core::DeltaCall activated = activate(context, call);
  Runner(context, activated).backward(upstream, gradients);
  differentiate_activations(context, call, gradients);
}

}  // namespace longfold::webgpu
