#include "longfold/delta_rule.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/text.h"
#include "ops/backend.h"
#include "ops/delta_activations.h"
#include "ops/delta_call.h"
#include "ops/results.h"
#include "ops/validation.h"

namespace longfold {
namespace {

using core::DeltaCall;
using core::require;

bool is_on_cuda(const Tensor& tensor) { return tensor.device() && tensor.device()->info().backend == "cuda"; }

/// Writes zeros to a new result, from an entry of one of its axes on. The axes before that have one entry.
void clear_from(const Tensor& result, std::size_t axis, std::int64_t first) {
  constexpr std::size_t kUploadBytes = std::size_t{1} << 20;
  const std::size_t entry_bytes = result.strides()[axis] * size_of(result.dtype());
  const std::size_t begin = first * entry_bytes;
  const std::size_t end = result.shape()[axis] * entry_bytes;
  const std::optional<Device>& device = result.device();
  if (!device) {
    std::memset(result.data() + begin, 0, end - begin);
    return;
  }
  const std::vector<std::byte> zeros(std::min(end - begin, kUploadBytes));
  for (std::size_t at = begin; at < end; at += zeros.size()) {
    device->backend()->upload(std::span(zeros).first(std::min(zeros.size(), end - at)),
                              core::Location{result.buffer().get()} + at);
  }
}

/// The arguments of either call, once they have been checked.
class Arguments {
 public:
  Arguments(std::string_view operation, const DeltaInputs& inputs, const DeltaOptions& options)
      : operation_(operation), inputs_(inputs), options_(options) {
    check_vectors();
    list_sequences();
    const Shape gates(inputs.v.shape().begin(), inputs.v.shape().end() - 1);
    expect("g", inputs.g, gates, "the [batch, tokens, heads] of v");
    expect("beta", inputs.beta, gates, "the [batch, tokens, heads] of v");
    expect_state("initial_state", inputs.initial_state);
    require(std::isfinite(options.scale.value_or(1)), operation, ": scale must be finite, not ",
            options.scale.value_or(1));
    require(options.use_beta_sigmoid || !options.allow_neg_eigval, operation,
            ": allow_neg_eigval doubles the sigmoid of beta, so that must be computed in the call too");
    if (!options.gate) return;
    expect("A_log", options.gate->a_log, {gates[2]}, "the heads of v");
    if (options.gate->dt_bias) expect("dt_bias", *options.gate->dt_bias, {gates[2]}, "the heads of v");
  }

  void expect(std::string_view name, const Tensor& tensor, const Shape& shape, std::string_view meaning) {
    core::require_float(operation_, name, tensor);
    require(tensor.shape() == shape, operation_, ": ", name, " has the shape ", tensor.shape(), ", but needs ", shape,
            ", ", meaning);
    names_.push_back(name);
    tensors_.push_back(&tensor);
  }

  void expect_state(std::string_view name, const std::optional<Tensor>& state) {
    if (!state) return;
    require(state->dtype() == DType::kF32, operation_, ": ", name, " must be f32, not ", name_of(state->dtype()));
    expect(name, *state, state_shape(),
           options_.state_v_first ? "which is [sequences, heads, value_dim, key_dim] with state_v_first"
                                  : "which is [sequences, heads, key_dim, value_dim]");
  }

  Device device() const {
    Device chosen = core::choose_device(options_.device, tensors_);
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      core::require_reachable(operation_, names_[i], *tensors_[i], chosen);
    }
    return chosen;
  }

  bool has_sequences() const { return sequence_count_ > 0; }

  /// With the activations applied, unless a GPU has the tensors and applies them itself.
  DeltaCall call(const DeltaGate* gate_gradients = nullptr) {
    const float usual_scale = 1 / std::sqrt(static_cast<float>(inputs_.k.shape()[3]));
    core::DeltaActivations wanted = activations(gate_gradients);
    if (inputs_.g.size() == 0) wanted = {};
    const DeltaInputs* inputs = &inputs_;
    if (options_.state_v_first && inputs_.initial_state) {
      key_first_ = inputs_;
      key_first_->initial_state = key_first(inputs_.initial_state);
      inputs = &*key_first_;
    }
    if (wanted.any() && !is_on_cuda(inputs_.q)) {
      activated_ = {inputs->q, inputs->k, inputs->v, empty_gates(), empty_gates(), inputs->initial_state};
      if (!inputs_.q.device()) {
        core::activate_on_host(std::exchange(wanted, {}), inputs_, *activated_);
        inputs = &*activated_;
      }
    }
    return {*inputs,
            sequences_,
            options_.scale.value_or(usual_scale),
            options_.use_qk_l2norm,
            options_.state_v_first,
            wanted,
            wanted.any() && activated_ ? &*activated_ : nullptr,
            device_bounds_};
  }

  core::DeltaActivations activations(const DeltaGate* gate_gradients) const {
    const float sigmoid_limit = options_.allow_neg_eigval ? 2 : 1;
    return {options_.gate ? &*options_.gate : nullptr, options_.use_beta_sigmoid ? sigmoid_limit : 0, gate_gradients};
  }

  /// A state as a back end sees it.
  std::optional<Tensor> key_first(const std::optional<Tensor>& state) const {
    return state && options_.state_v_first ? core::transposed(*state) : state;
  }

  /// Gives zeros to the tokens after the last sequence.
  void clear_unused_tokens(const Tensor& result) const {
    if (is_on_cuda(result) || sequences_.empty()) return;
    const std::int64_t end = sequences_.back().first + sequences_.back().count;
    if (end < result.shape()[1]) clear_from(result, 1, end);
  }

  Tensor empty_like(const Tensor& vectors) const {
    return core::empty_output(vectors.dtype(), vectors.shape(), inputs_.q.device());
  }
  std::optional<DeltaGate> empty_gate() const {
    if (!options_.gate) return std::nullopt;
    const auto for_heads = [&] {
      Tensor sums = Tensor::empty(DType::kF32, {inputs_.g.shape()[2]}, inputs_.q.device());
      if (inputs_.g.size() == 0) clear_from(sums, 0, 0);
      return sums;
    };
    return DeltaGate{for_heads(), options_.gate->dt_bias ? std::optional(for_heads()) : std::nullopt};
  }
  Tensor empty_gates() const { return Tensor::empty(DType::kF32, inputs_.g.shape(), inputs_.q.device()); }
  std::optional<Tensor> empty_state(bool is_wanted) const {
    if (!is_wanted) return std::nullopt;
    return Tensor::empty(DType::kF32, state_shape(), inputs_.q.device());
  }

 private:
  Shape state_shape() const {
    Shape shape{sequence_count_, inputs_.v.shape()[2], inputs_.k.shape()[3], inputs_.v.shape()[3]};
    if (options_.state_v_first) std::swap(shape[2], shape[3]);
    return shape;
  }

  void check_axes(std::string_view name, const Shape& shape, int max_dim) const {
    require(shape.size() == 4, operation_, ": ", name, " has the shape ", shape,
            ", but needs four axes: [batch, tokens, heads, dim]");
    require(shape[2] > 0 && shape[2] <= DeltaCall::kMaxHeads, operation_, ": ", name, " has the shape ", shape,
            ", but its heads, the third axis, must number from 1 to ", DeltaCall::kMaxHeads);
    require(shape[3] > 0 && shape[3] <= max_dim, operation_, ": ", name, " has the shape ", shape,
            ", but its head size must be from 1 to ", max_dim);
  }

  void check_vectors() {
    const Shape& q = inputs_.q.shape();
    const Shape& v = inputs_.v.shape();
    check_axes("q", q, DeltaCall::kMaxKeyDim);
    check_axes("v", v, DeltaCall::kMaxValueDim);
    expect("q", inputs_.q, q, "");
    expect("k", inputs_.k, q, "that of q");
    expect("v", inputs_.v, {q[0], q[1], v[2], v[3]}, "with the batch and tokens of q");
    require(v[2] % q[2] == 0, operation_, ": v has ", v[2], " heads, which is no multiple of the ", q[2],
            " heads of q and k");
  }

  void list_sequences() {
    const std::int64_t batch = inputs_.q.shape()[0];
    if (!options_.cu_seqlens && !options_.cu_seqlens_tensor) {
      require(batch <= kMaxSequences, operation_, ": the batch has ", batch, " rows; the limit is ", kMaxSequences);
      sequence_count_ = batch;
      sequences_.reserve(batch);
      for (std::int64_t row = 0; row < batch; ++row) sequences_.push_back({row, 0, inputs_.q.shape()[1]});
      return;
    }
    require(batch == 1, operation_, ": cu_seqlens needs a batch of one, but q has the shape ", inputs_.q.shape());
    if (!options_.cu_seqlens_tensor) return list_packed(*options_.cu_seqlens);

    const Tensor& bounds = *options_.cu_seqlens_tensor;
    require(!options_.cu_seqlens, operation_, ": cu_seqlens is given twice, as a list and as a tensor");
    require(bounds.dtype() == DType::kI32 && bounds.shape().size() == 1, operation_,
            ": cu_seqlens must be a vector of int32, not ", name_of(bounds.dtype()), " of the shape ", bounds.shape());
    if (is_on_cuda(bounds) && is_on_cuda(inputs_.q)) {
      count_packed(bounds.size());
      device_bounds_ = &bounds;
      names_.emplace_back("cu_seqlens");
      tensors_.push_back(&bounds);
      return;
    }
    const Tensor on_host = bounds.to_host();
    const std::span starts(reinterpret_cast<const std::int32_t*>(on_host.data()), on_host.size());
    list_packed({starts.begin(), starts.end()});
  }

  void count_packed(std::int64_t entries) {
    require(entries > 1 && entries <= kMaxSequences + 1, operation_, ": cu_seqlens has ", entries,
            " entries, but needs from 2 to ", kMaxSequences + 1);
    sequence_count_ = entries - 1;
  }

  void list_packed(const std::vector<std::int64_t>& starts) {
    count_packed(std::ssize(starts));
    require(starts.front() == 0, operation_, ": cu_seqlens must begin with 0, not ", starts.front());
    sequences_.reserve(starts.size() - 1);
    for (std::size_t i = 1; i < starts.size(); ++i) {
      require(starts[i] >= starts[i - 1], operation_, ": cu_seqlens must not decrease, but entry ", i, " is ",
              starts[i], " after ", starts[i - 1]);
      sequences_.push_back({0, starts[i - 1], starts[i] - starts[i - 1]});
    }
    require(starts.back() <= inputs_.q.shape()[1], operation_, ": cu_seqlens ends with ", starts.back(),
            ", but there are only ", inputs_.q.shape()[1], " tokens");
  }

  static constexpr std::int64_t kMaxSequences = std::int64_t{1} << 24;

  std::string_view operation_;
  const DeltaInputs& inputs_;
  const DeltaOptions& options_;
  std::int64_t sequence_count_ = 0;
  std::vector<core::DeltaSequence> sequences_;  ///< Empty if only the GPU knows them,
  const Tensor* device_bounds_ = nullptr;       ///< from these.
  std::optional<DeltaInputs> key_first_;
  std::optional<DeltaInputs> activated_;
  std::vector<std::string_view> names_;
  std::vector<const Tensor*> tensors_;
};

}  // namespace

DeltaOutputs gated_delta_rule(const DeltaInputs& inputs, const DeltaOptions& options) {
  Arguments arguments("gated_delta_rule", inputs, options);
  const Device device = arguments.device();
  DeltaOutputs outputs{arguments.empty_like(inputs.v), arguments.empty_state(options.output_final_state)};
  if (!arguments.has_sequences()) return outputs;
  device.backend()->delta_forward(arguments.call(), {outputs.out, arguments.key_first(outputs.final_state)});
  arguments.clear_unused_tokens(outputs.out);
  return outputs;
}

DeltaInputs gated_delta_rule_backward(const DeltaInputs& inputs, const DeltaOutputs& gradients,
                                      const DeltaOptions& options, DeltaGate* gate_gradients) {
  Arguments arguments("gated_delta_rule_backward", inputs, options);
  arguments.expect("the gradient of out", gradients.out, inputs.v.shape(), "that of v");
  arguments.expect_state("the gradient of final_state", gradients.final_state);
  const Device device = arguments.device();
  DeltaInputs results{arguments.empty_like(inputs.q), arguments.empty_like(inputs.k),
                      arguments.empty_like(inputs.v), arguments.empty_gates(),
                      arguments.empty_gates(),        arguments.empty_state(inputs.initial_state.has_value())};
  const std::optional<DeltaGate> of_gate = arguments.empty_gate();
  if (arguments.has_sequences()) {
    const DeltaCall call = arguments.call(of_gate ? &*of_gate : nullptr);
    DeltaInputs targets = results;
    targets.initial_state = arguments.key_first(results.initial_state);
    device.backend()->delta_backward(call, {gradients.out, arguments.key_first(gradients.final_state)}, targets);
    if (!inputs.q.device()) {
      core::differentiate_activations_on_host(arguments.activations(of_gate ? &*of_gate : nullptr), inputs,
                                              call.used_tokens(), results);
    }
    for (const Tensor* result : {&results.q, &results.k, &results.v, &results.g, &results.beta}) {
      arguments.clear_unused_tokens(*result);
    }
  }
  if (of_gate && gate_gradients != nullptr) *gate_gradients = *of_gate;
  return results;
}

}  // namespace longfold
