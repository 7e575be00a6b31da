#include "backends/webgpu/delta/delta_activations.h"

#include <algorithm>
#include <array>
#include <vector>

#include "backends/webgpu/runtime/operands.h"
#include "common/numbers.h"

namespace longfold::webgpu {
namespace {

constexpr std::int64_t kThreads = 256;  ///< `THREADS` in delta/activations.wgsl.
constexpr std::int64_t kMaxWorkgroups = 4096;

/// `Params` in delta/activations.wgsl.
struct Params {
  std::array<TableEntry, 4> inputs;
  TableEntry starts;
  std::uint32_t heads, row_tokens, tokens;
  float beta_limit;
};

/// Runs a shader that reads g, beta, a_log and dt_bias, and writes `targets`, each of which fills its own buffer.
void dispatch(Context& context, const core::DeltaCall& call, const char* file, const std::vector<WGPUBuffer>& targets,
              std::int64_t workgroups) {
  const DeltaGate* gate = call.activations.gate;
  std::array<Views, 4> views{Views{call.inputs.g}, Views{call.inputs.beta}};
  if (gate != nullptr) views[2] = {gate->a_log};
  if (gate != nullptr && gate->dt_bias) views[3] = {*gate->dt_bias};
  const std::vector<Operand> inputs = place_inputs(context, views);

  Params params{{},
                {},
                word(call.heads()),
                word(call.inputs.g.shape()[1]),
                word(call.used_tokens()),
                call.activations.beta_limit};
  std::vector<WGPUBuffer> buffers;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto [first, second, third] = inputs[i].three_strides();
    const int dtype = views.at(i).empty() ? 0 : static_cast<int>(views.at(i)[0].dtype());
    params.inputs.at(i) = i < 2 ? to_entry(first, second, third, dtype) : to_entry(0, 0, first, dtype);
    params.starts[i] = inputs[i].start();
    buffers.push_back(inputs[i].buffer);
  }
  buffers.insert(buffers.end(), targets.begin(), targets.end());
  const Pipeline& pipeline = context.pipelines.get(ShaderKey(file), [&] {
    return Shader(file, 4, static_cast<int>(targets.size())).without_tables().include("delta/activations.wgsl");
  });
  context.stream.begin_dispatch(0, call.inputs.g.size());
  context.stream.dispatch(params, {pipeline, buffers, {word(workgroups), 1}});
}

WGPUBuffer buffer_of(const Tensor& tensor) { return handle_of(tensor.buffer().get()); }

}  // namespace

core::DeltaCall activate(Context& context, const core::DeltaCall& call) {
  if (!call.activations.any()) return call;
  dispatch(context, call, "delta/activate.wgsl", {buffer_of(call.activated->g), buffer_of(call.activated->beta)},
           std::min(core::ceil_div(call.inputs.g.size(), kThreads), kMaxWorkgroups));
  return {*call.activated, call.sequences, call.scale, call.normalises, call.state_v_first};
}

void differentiate_activations(Context& context, const core::DeltaCall& call, const DeltaInputs& gradients) {
  if (!call.activations.any()) return;
  const DeltaGate* gate = call.activations.gate_gradients;
  // Each binding needs a buffer of its own, wanted or not.
  const auto spare = [&](std::size_t index) { return context.stream.reserve(context.results.at(index), 0); };
  dispatch(context, call, "delta/activation_gradients.wgsl",
           {buffer_of(gradients.g), buffer_of(gradients.beta), gate != nullptr ? buffer_of(gate->a_log) : spare(0),
            gate != nullptr && gate->dt_bias ? buffer_of(*gate->dt_bias) : spare(1)},
           call.heads());
}

}  // namespace longfold::webgpu
