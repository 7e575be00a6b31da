// The gated delta rule for C.
#include "longfold/delta_rule.h"

#include <array>
#include <cstddef>

#include "api/c/boundary.h"

using namespace longfold;
using namespace longfold::c;

namespace {

DeltaInputs inputs_of(const longfold_delta_tensors* inputs) {
  const auto& [q, k, v, g, beta, initial_state] = *given(inputs, "inputs");
  return {given(q, "q")->value, given(k, "k")->value,       given(v, "v")->value,
          given(g, "g")->value, given(beta, "beta")->value, value_if_given(initial_state)};
}

longfold_delta_options given_or_default(const longfold_delta_options* options) {
  return options_or<longfold_delta_options>(options, LONGFOLD_DELTA_OPTIONS_INIT,
                                            offsetof(longfold_delta_options, use_beta_sigmoid));
}

DeltaOptions options_of(const longfold_delta_options& options, bool wants_final_state) {
  DeltaOptions native{.scale = unless_zero(options.scale),
                      .output_final_state = wants_final_state,
                      .use_qk_l2norm = options.use_qk_l2norm,
                      .device = value_if_given(options.device),
                      .cu_seqlens_tensor = value_if_given(options.cu_seqlens_tensor),
                      .use_beta_sigmoid = options.use_beta_sigmoid,
                      .allow_neg_eigval = options.allow_neg_eigval,
                      .state_v_first = options.state_v_first};
  if (options.cu_seqlen_count > 0)
    native.cu_seqlens = vector_of(options.cu_seqlens, options.cu_seqlen_count, "cu_seqlens");
  if (options.a_log != nullptr || options.dt_bias != nullptr)
    native.gate = {given(options.a_log, "a_log")->value, value_if_given(options.dt_bias)};
  return native;
}

}  // namespace

longfold_status longfold_gated_delta_rule(const longfold_delta_tensors* inputs, const longfold_delta_options* options,
                                          longfold_tensor** out, longfold_tensor** final_state) {
  return guarded([&] {
    Result first(given(out, "out"));
    Result second(final_state);
    DeltaOutputs outputs =
        gated_delta_rule(inputs_of(inputs), options_of(given_or_default(options), final_state != nullptr));
    first.give(std::move(outputs.out));
    if (outputs.final_state) second.give(std::move(*outputs.final_state));
  });
}

longfold_status longfold_gated_delta_rule_backward(const longfold_delta_tensors* inputs,
                                                   const longfold_delta_options* options,
                                                   const longfold_tensor* out_gradient,
                                                   const longfold_tensor* final_state_gradient,
                                                   longfold_delta_tensors* gradients) {
  return guarded([&] {
    auto& [q, k, v, g, beta, initial_state] = *given(gradients, "gradients");
    std::array results{Result(&q), Result(&k), Result(&v), Result(&g), Result(&beta), Result(&initial_state)};
    const DeltaOutputs upstream{given(out_gradient, "out_gradient")->value, value_if_given(final_state_gradient)};
    const longfold_delta_options chosen = given_or_default(options);
    Result of_a_log(chosen.a_log != nullptr ? chosen.a_log_gradient : nullptr);
    Result of_dt_bias(chosen.dt_bias_gradient);
    DeltaGate of_gate;
    DeltaInputs found = gated_delta_rule_backward(inputs_of(inputs), upstream, options_of(chosen, false), &of_gate);
    of_a_log.give(std::move(of_gate.a_log));
    if (of_gate.dt_bias) of_dt_bias.give(std::move(*of_gate.dt_bias));
    const std::array tensors{&found.q, &found.k, &found.v, &found.g, &found.beta};
    for (std::size_t i = 0; i < tensors.size(); ++i) results.at(i).give(std::move(*tensors.at(i)));
    initial_state = nullptr;
    if (found.initial_state) results.back().give(std::move(*found.initial_state));
  });
}
