#include "longfold/delta_rule.h"

#include <cmath>

#include "common/text.h"
#include "ops/backend.h"
#include "ops/delta_call.h"
#include "ops/results.h"
#include "ops/validation.h"

namespace longfold {
namespace {

using core::DeltaCall;
using core::require;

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
    expect(name, *state, state_shape(), "which is [sequences, heads, key_dim, value_dim]");
  }

  Device device() const {
    Device chosen = core::choose_device(options_.device, tensors_);
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      core::require_reachable(operation_, names_[i], *tensors_[i], chosen);
    }
    return chosen;
  }

  DeltaCall call() const {
    const float usual_scale = 1 / std::sqrt(static_cast<float>(inputs_.k.shape()[3]));
    return {inputs_, sequences_, options_.scale.value_or(usual_scale), options_.use_qk_l2norm};
  }

  Tensor empty_like(const Tensor& vectors) const {
    return core::empty_output(inputs_.q.dtype(), vectors.shape(), inputs_.q.device());
  }
  Tensor empty_gates() const { return Tensor::empty(DType::kF32, inputs_.g.shape(), inputs_.q.device()); }
  std::optional<Tensor> empty_state(bool is_wanted) const {
    if (!is_wanted) return std::nullopt;
    return Tensor::empty(DType::kF32, state_shape(), inputs_.q.device());
  }

 private:
  Shape state_shape() const {
    return {std::ssize(sequences_), inputs_.v.shape()[2], inputs_.k.shape()[3], inputs_.v.shape()[3]};
  }

  void check_axes(std::string_view name, const Shape& shape) const {
    require(shape.size() == 4, operation_, ": ", name, " has the shape ", shape,
            ", but needs four axes: [batch, tokens, heads, dim]");
    require(shape[2] > 0 && shape[2] <= DeltaCall::kMaxHeads, operation_, ": ", name, " has the shape ", shape,
            ", but its heads, the third axis, must number from 1 to ", DeltaCall::kMaxHeads);
    require(shape[3] > 0 && shape[3] <= DeltaCall::kMaxDim, operation_, ": ", name, " has the shape ", shape,
            ", but its head size must be from 1 to ", DeltaCall::kMaxDim);
  }

  void check_vectors() {
    const Shape& q = inputs_.q.shape();
    const Shape& v = inputs_.v.shape();
    check_axes("q", q);
    check_axes("v", v);
    expect("q", inputs_.q, q, "");
    expect("k", inputs_.k, q, "that of q");
    expect("v", inputs_.v, {q[0], q[1], v[2], v[3]}, "with the batch and tokens of q");
    require(v[2] % q[2] == 0, operation_, ": v has ", v[2], " heads, which is no multiple of the ", q[2],
            " heads of q and k");
    const DType dtype = inputs_.q.dtype();
    require(inputs_.k.dtype() == dtype && inputs_.v.dtype() == dtype, operation_,
            ": q, k and v must have one type, but are ", name_of(dtype), ", ", name_of(inputs_.k.dtype()), " and ",
            name_of(inputs_.v.dtype()));
  }

  void list_sequences() {
    const std::int64_t batch = inputs_.q.shape()[0];
    const std::int64_t tokens = inputs_.q.shape()[1];
    if (!options_.cu_seqlens) {
      require(batch <= kMaxSequences, operation_, ": the batch has ", batch, " rows; the limit is ", kMaxSequences);
      sequences_.reserve(batch);
      for (std::int64_t row = 0; row < batch; ++row) sequences_.push_back({row, 0, tokens});
      return;
    }
    const std::vector<std::int64_t>& starts = *options_.cu_seqlens;
    require(batch == 1, operation_, ": cu_seqlens needs a batch of one, but q has the shape ", inputs_.q.shape());
    require(starts.size() > 1 && std::ssize(starts) <= kMaxSequences + 1, operation_, ": cu_seqlens has ",
            starts.size(), " entries, but needs from 2 to ", kMaxSequences + 1);
    require(starts.front() == 0, operation_, ": cu_seqlens must begin with 0, not ", starts.front());
    sequences_.reserve(starts.size() - 1);
    for (std::size_t i = 1; i < starts.size(); ++i) {
      require(starts[i] >= starts[i - 1], operation_, ": cu_seqlens must not decrease, but entry ", i, " is ",
              starts[i], " after ", starts[i - 1]);
      sequences_.push_back({0, starts[i - 1], starts[i] - starts[i - 1]});
    }
    require(starts.back() == tokens, operation_, ": cu_seqlens must end with the number of tokens, ", tokens, ", not ",
            starts.back());
  }

  static constexpr std::int64_t kMaxSequences = std::int64_t{1} << 24;

  std::string_view operation_;
  const DeltaInputs& inputs_;
  const DeltaOptions& options_;
  std::vector<core::DeltaSequence> sequences_;
  std::vector<std::string_view> names_;
  std::vector<const Tensor*> tensors_;
};

}  // namespace

DeltaOutputs gated_delta_rule(const DeltaInputs& inputs, const DeltaOptions& options) {
  const Arguments arguments("gated_delta_rule", inputs, options);
  const Device device = arguments.device();
  DeltaOutputs outputs{arguments.empty_like(inputs.v), arguments.empty_state(options.output_final_state)};
  const DeltaCall call = arguments.call();
  if (!call.sequences.empty()) device.backend()->delta_forward(call, outputs);
  return outputs;
}

DeltaInputs gated_delta_rule_backward(const DeltaInputs& inputs, const DeltaOutputs& gradients,
                                      const DeltaOptions& options) {
  Arguments arguments("gated_delta_rule_backward", inputs, options);
  arguments.expect("the gradient of out", gradients.out, inputs.v.shape(), "that of v");
  arguments.expect_state("the gradient of final_state", gradients.final_state);
  const Device device = arguments.device();
  DeltaInputs results{arguments.empty_like(inputs.q), arguments.empty_like(inputs.k),
                      arguments.empty_like(inputs.v), arguments.empty_gates(),
                      arguments.empty_gates(),        arguments.empty_state(inputs.initial_state.has_value())};
  const DeltaCall call = arguments.call();
  if (!call.sequences.empty()) device.backend()->delta_backward(call, gradients, results);
  return results;
}

}  // namespace longfold
