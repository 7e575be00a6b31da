#include "delta_problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace longfold::test {
namespace {

bool is_gate(const std::string& name) { return name == "g" || name == "beta" || name == "a_log" || name == "dt_bias"; }

DType result_type(const DeltaSpec& spec, const std::string& name) {
  if (name == "q" || name == "k") return (name == "q" ? spec.q_dtype : spec.k_dtype).value_or(spec.dtype);
  return is_state(name) || is_gate(name) ? DType::kF32 : spec.dtype;
}

DType argument_type(const DeltaSpec& spec, const std::string& name) {
  if (name == "out") return spec.gradient_dtype.value_or(spec.dtype);
  return is_gate(name) ? spec.gate_dtype : result_type(spec, name);
}

std::int64_t entry_size(const Shape& shape, std::size_t axis) {
  return std::accumulate(shape.begin() + axis + 1, shape.end(), std::int64_t{1}, std::multiplies<>());
}

/// Of the difference, if there is something to subtract.
double length(const Values& values, const Values* subtracted = nullptr) {
  double sum = 0;
  for (std::size_t i = 0; i < values.elements.size(); ++i) {
    const double element = double{values.elements[i]} - (subtracted ? subtracted->elements[i] : 0);
    sum += element * element;
  }
  return std::sqrt(sum);
}

struct Call {
  Tensor tensor(const std::string& name) const {
    const Tensor held =
        problem.arguments.at(name).tensor(argument_type(problem.spec, name), holding.storage, home(name));
    Shape strides = held.strides();
    if (holding.broadcast_axes.contains(name)) strides[holding.broadcast_axes.at(name)] = 0;
    return held.as_strided(held.shape(), strides);
  }
  std::optional<Tensor> if_any(const std::string& name) const {
    return problem.arguments.contains(name) ? std::optional(tensor(name)) : std::nullopt;
  }
  std::optional<Device> home(const std::string& name) const {
    return holding.left_on_host.contains(name) ? std::nullopt : holding.home;
  }

  DeltaInputs inputs() const {
    return {tensor("q"), tensor("k"), tensor("v"), tensor("g"), tensor("beta"), if_any("initial_state")};
  }
  DeltaOptions options() const {
    const DeltaSpec& spec = problem.spec;
    DeltaOptions options{spec.scale, spec.has_final_state, spec.normalises, spec.cu_seqlens, device};
    if (spec.has_gate) options.gate = {tensor("a_log"), if_any("dt_bias")};
    options.use_beta_sigmoid = spec.beta_limit > 0;
    options.allow_neg_eigval = spec.beta_limit == 2;
    options.state_v_first = spec.state_v_first;
    if (holding.has_bounds_in_tensor && spec.cu_seqlens) {
      const std::vector<std::int32_t> bounds(spec.cu_seqlens->begin(), spec.cu_seqlens->end());
      const Tensor view = Tensor::view(bounds.data(), DType::kI32, {std::ssize(bounds)});
      options.cu_seqlens_tensor = holding.home ? view.to(*holding.home) : view.to_host();
      options.cu_seqlens.reset();
    }
    return options;
  }

  DeltaValues read(const std::map<std::string, std::optional<Tensor>>& results) const {
    DeltaValues values;
    for (const auto& [name, result] : results) {
      if (!result) continue;
      EXPECT_EQ(result->dtype(), result_type(problem.spec, name)) << name;
      EXPECT_EQ(result->device().has_value(), home("q").has_value()) << name;
      values.emplace(name, Values(*result));
    }
    return values;
  }

  const DeltaProblem& problem;
  const Device& device;
  const Holding& holding;
};

}  // namespace

DeltaProblem::DeltaProblem(const DeltaSpec& specification) : spec(specification) {
  if (spec.cu_seqlens) spec.tokens = spec.cu_seqlens->back() + spec.unused_tokens;
  const int heads = spec.key_heads * spec.group;
  const Shape keys{spec.batch, spec.tokens, spec.key_heads, spec.key_dim};
  const Shape values{spec.batch, spec.tokens, heads, spec.value_dim};
  const Shape gates{spec.batch, spec.tokens, heads};
  Shape states{spec.cu_seqlens ? std::ssize(*spec.cu_seqlens) - 1 : spec.batch, heads, spec.key_dim, spec.value_dim};
  if (spec.state_v_first) std::swap(states[2], states[3]);
  unsigned seed = 0;
  const auto draw = [&](const std::string& name, const Shape& shape, const std::function<float(float)>& from_normal) {
    Values drawn = Values::normal(shape, ++seed);
    std::ranges::transform(drawn.elements, drawn.elements.begin(), from_normal);
    const DType dtype = argument_type(spec, name);
    arguments.emplace(name, dtype == DType::kF32 ? drawn : Values(drawn.tensor(dtype)));
  };
  const auto times = [](float factor) { return [factor](float x) { return factor * x; }; };
  const float unit = 1 / std::sqrt(static_cast<float>(spec.key_dim));
  draw("q", keys, times(1));
  draw("k", keys, times(spec.normalises ? 1 : 0.7F * unit));  // With longer keys the state would grow without end.
  draw("v", values, times(1));
  draw("g", gates, [&](float x) { return spec.has_gate ? 3 * x : -spec.decay * std::abs(x); });
  draw("beta", gates, [&](float x) { return spec.beta_limit > 0 ? x : 1 / (1 + std::exp(-x)); });
  draw("out", values, times(1));
  // Of such sizes that neither the states nor the tokens drown the other's share of a result.
  if (spec.has_initial_state) draw("initial_state", states, times(0.5F));
  if (spec.has_final_gradient) draw("final_state", states, times(spec.normalises ? unit * unit : unit));
  if (spec.has_gate) draw("a_log", {heads}, [&](float x) { return std::log(spec.decay) + x / 2; });
  if (spec.has_gate && spec.has_dt_bias) draw("dt_bias", {heads}, times(1));
  if (spec.unused_tokens == 0) return;
  for (const char* name : {"q", "k", "v", "g", "beta", "out"}) {
    Values& argument = arguments.at(name);
    const std::int64_t first = spec.tokens - spec.unused_tokens;
    paste(argument, 1, first, Values(slice(argument, 1, first, spec.unused_tokens).shape, NAN));
  }
}

DeltaValues DeltaProblem::forward(const Device& device, const Holding& holding) const {
  const Call call{*this, device, holding};
  const DeltaOutputs outputs = gated_delta_rule(call.inputs(), call.options());
  EXPECT_EQ(outputs.final_state.has_value(), spec.has_final_state);
  return call.read({{"out", outputs.out}, {"final_state", outputs.final_state}});
}

DeltaValues DeltaProblem::backward(const Device& device, const Holding& holding) const {
  const Call call{*this, device, holding};
  DeltaGate gate;
  const auto [q, k, v, g, beta, state] =
      gated_delta_rule_backward(call.inputs(), {call.tensor("out"), call.if_any("final_state")}, call.options(), &gate);
  EXPECT_EQ(state.has_value(), arguments.contains("initial_state"));
  EXPECT_EQ(gate.dt_bias.has_value(), arguments.contains("dt_bias"));
  return call.read({{"q", q},
                    {"k", k},
                    {"v", v},
                    {"g", g},
                    {"beta", beta},
                    {"initial_state", state},
                    {"a_log", spec.has_gate ? std::optional(gate.a_log) : std::nullopt},
                    {"dt_bias", gate.dt_bias}});
}

DeltaValues DeltaProblem::run(const Device& device, const Holding& holding) const {
  DeltaValues results = forward(device, holding);
  results.merge(backward(device, holding));
  return results;
}

DeltaValues DeltaProblem::expected() const {
  DeltaProblem wide = *this;
  wide.spec.q_dtype = wide.spec.k_dtype = std::nullopt;
  wide.spec.gradient_dtype = wide.spec.gate_dtype = wide.spec.dtype = DType::kF32;
  return wide.run(shared_device("reference"));
}

::testing::AssertionResult DeltaProblem::agree(const DeltaValues& got, const DeltaValues& want,
                                               bool some_vanish) const {
  ::testing::Message faults;
  if (got.size() != want.size()) faults << "\n  " << got.size() << " results, not " << want.size();
  for (const auto& [name, wanted] : want) {
    const std::string label = (is_output(name) ? "\n  " : "\n  the gradient of ") + name;
    if (!got.contains(name) || got.at(name).shape != wanted.shape) {
      faults << label << " is missing or has another shape";
      continue;
    }
    const double floor = some_vanish && !is_output(name) ? 1e-6 * length(arguments.at("out")) : 0;
    const DType precision = spec.on_tensor_cores ? spec.dtype : result_type(spec, name);
    const double allowed = std::max(spec.bound.value_or(kernel_bound(precision, false)) * length(wanted), floor);
    const double error = length(got.at(name), &wanted);
    if (error <= allowed) continue;
    faults << label << " is off by " << error << " of " << length(wanted) << "; allowed is " << allowed;
  }
  return faults.GetString().empty() ? ::testing::AssertionSuccess() : ::testing::AssertionFailure(faults);
}

Values slice(const Values& whole, std::size_t axis, std::int64_t first, std::int64_t count) {
  Shape shape = whole.shape;
  shape[axis] = count;
  Values part(shape);
  const std::int64_t entry = entry_size(shape, axis);
  for (std::int64_t i = 0; i * count * entry < std::ssize(part.elements); ++i) {
    std::copy_n(&whole.elements[(i * whole.shape[axis] + first) * entry], count * entry,
                &part.elements[i * count * entry]);
  }
  return part;
}

void paste(Values& whole, std::size_t axis, std::int64_t first, const Values& part) {
  const std::int64_t entry = entry_size(part.shape, axis);
  const std::int64_t run = part.shape[axis] * entry;
  for (std::int64_t i = 0; i * run < std::ssize(part.elements); ++i) {
    std::copy_n(&part.elements[i * run], run, &whole.elements[(i * whole.shape[axis] + first) * entry]);
  }
}

std::vector<std::int64_t> starts_of(const std::vector<std::int64_t>& lengths) {
  std::vector<std::int64_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

}  // namespace longfold::test
