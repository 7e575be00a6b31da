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

using OptionTuple =
    std::tuple<std::optional<float>, bool, bool, std::optional<std::vector<std::int64_t>>, std::optional<Device>>;

/// The arrays of one call by name, whose views last as long as this does.
class NamedArrays {
 public:
  explicit NamedArrays(nb::dict arrays) : arrays_(std::move(arrays)) {}

  Tensor take(const char* name) { return *arguments_.emplace_back(name, arrays_[name]); }

  /// A state may be absent. One in 16 bits is widened.
  std::optional<Tensor> take_state(const char* name) {
    if (!arrays_.contains(name)) return std::nullopt;
    const Tensor state = take(name);
    return size_of(state.dtype()) == 2 ? state.to_host(DType::kF32) : state;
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
  module.def("gated_delta_rule", [](const nb::dict& named, const OptionTuple& options) {
    NamedArrays arrays(named);
    const DeltaInputs inputs = arrays.take_inputs();
    const nb::gil_scoped_release release;
    const auto [out, final_state] = gated_delta_rule(inputs, std::make_from_tuple<DeltaOptions>(options));
    return std::tuple(out, final_state);
  });
  module.def("gated_delta_rule_backward", [](const nb::dict& named, const OptionTuple& options) {
    NamedArrays arrays(named);
    const DeltaInputs inputs = arrays.take_inputs();
    const DeltaOutputs gradients{arrays.take("grad_out"), arrays.take_state("grad_final_state")};
    const nb::gil_scoped_release release;
    const auto [q, k, v, g, beta, initial_state] =
        gated_delta_rule_backward(inputs, gradients, std::make_from_tuple<DeltaOptions>(options));
    return std::tuple(q, k, v, g, beta, initial_state);
  });
}

}  // namespace longfold::python
