#include "delta_rule.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <utility>

#include "arrays.h"
#include "longfold/delta_rule.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

/// `_DeltaOptions` in _core.pyi.
using OptionTuple = std::tuple<std::optional<float>, bool, bool, bool, bool, bool,
                               std::optional<std::vector<std::int64_t>>, std::optional<Device>>;

/// The arrays of one call by name, whose views last as long as this does.
class NamedArrays {
 public:
  explicit NamedArrays(nb::dict arrays) : arrays_(std::move(arrays)) {}

  Tensor take(const char* name) { return *arguments_.emplace_back(name, arrays_[name]); }

  std::optional<Tensor> take_if_given(const char* name) {
    return arrays_.contains(name) ? std::optional(take(name)) : std::nullopt;
  }

  /// A state may be absent. One in 16 bits is widened.
  std::optional<Tensor> take_state(const char* name) {
    const std::optional<Tensor> state = take_if_given(name);
    return state && size_of(state->dtype()) == 2 ? state->to_host(DType::kF32) : state;
  }

  DeltaOptions take_options(const OptionTuple& given) {
    DeltaOptions options{.cu_seqlens_tensor = take_if_given("cu_seqlens")};
    std::tie(options.scale, options.output_final_state, options.use_qk_l2norm, options.use_beta_sigmoid,
             options.allow_neg_eigval, options.state_v_first, options.cu_seqlens, options.device) = given;
    if (arrays_.contains("A_log")) options.gate = {take("A_log"), take_if_given("dt_bias")};
    return options;
  }

  DeltaInputs take_inputs() {
    return {take("q"), take("k"), take("v"), take("g"), take("beta"), take_state("initial_state")};
  }

 private:
  nb::dict arrays_;
  std::deque<Argument> arguments_;
};

}  // namespace

void bind_delta_rule(nb::module_& module) {
  module.def("gated_delta_rule", [](const nb::dict& named, const OptionTuple& given) {
    NamedArrays arrays(named);
    const DeltaInputs inputs = arrays.take_inputs();
    const DeltaOptions options = arrays.take_options(given);
    const nb::gil_scoped_release release;
    const auto [out, final_state] = gated_delta_rule(inputs, options);
    return std::tuple(out, final_state);
  });
  module.def("gated_delta_rule_backward", [](const nb::dict& named, const OptionTuple& given) {
    NamedArrays arrays(named);
    const DeltaInputs inputs = arrays.take_inputs();
    const DeltaOutputs gradients{arrays.take("grad_out"), arrays.take_state("grad_final_state")};
    const DeltaOptions options = arrays.take_options(given);
    const nb::gil_scoped_release release;
    DeltaGate gate;
    const auto [q, k, v, g, beta, initial_state] = gated_delta_rule_backward(inputs, gradients, options, &gate);
    std::vector<std::optional<Tensor>> results{q, k, v, g, beta, initial_state};
    if (options.gate) results.insert(results.end(), {gate.a_log, gate.dt_bias});
    return results;
  });
}

}  // namespace longfold::python
