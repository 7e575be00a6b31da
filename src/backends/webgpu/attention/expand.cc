// The host side of ops/expand.wgsl.
#include "backends/webgpu/runtime/operands.h"
#include "ops/expand_call.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

constexpr std::int64_t kWorkPerElement = 50;
constexpr std::int64_t kEpoch = std::int64_t{1} << 20;  ///< `EPOCH` in the shader.

struct Params {
  RotaryTable rotary;
  TableEntry basis, residuals, scales;
  std::uint32_t tokens, heads, dim, turning_pairs, epoch_phases;
  float attention_factor, default_scale;
};

/// All of a GPU tensor. Of a host tensor only each token's row is sent, so it may be of any size.
Views needed(const Tensor& tensor, std::span<const BasisToken> tokens, std::int64_t BasisToken::* row) {
  if (tensor.device()) return {tensor};
  Views rows;
  rows.reserve(tokens.size());
  for (const BasisToken& token : tokens) rows.push_back(core::slice(tensor, token.*row, 1));
  return rows;
}

std::vector<std::uint32_t> epoch_phases(const core::Rotary& rotary) {
  std::vector<std::uint32_t> phases(rotary.turning_pairs());
  for (int pair = 0; pair < rotary.turning_pairs(); ++pair) phases[pair] = word(rotary.phase(pair, kEpoch) >> 32);
  return phases;
}

}  // namespace

void expand(Context& context, const core::ExpandCall& call) {
  const Pipeline& pipeline = context.pipelines.get(
      ShaderKey("expand"), [] { return Shader("ops/expand.wgsl", 3, 1).include("lib/rope.wgsl"); });
  const auto& [basis, residuals, scales] = call.vectors;
  const std::array views{needed(basis, call.tokens, &BasisToken::basis_row),
                         needed(residuals, call.tokens, &BasisToken::residual_row),
                         scales ? needed(*scales, call.tokens, &BasisToken::residual_row) : Views()};
  const std::vector<Operand> inputs = place_inputs(context, views);

  std::vector<TableEntry> tokens;
  for (const BasisToken& token : call.tokens) {
    const auto start = [&](std::size_t input, std::int64_t row) {
      if (views[input].empty()) return kNone;
      return views[input][0].device() ? inputs[input].at(0, row) : inputs[input].starts[tokens.size()];
    };
    tokens.push_back(to_entry(start(0, token.basis_row), start(1, token.residual_row), start(2, token.residual_row),
                              token.position));
  }
  const auto layout = [&](std::size_t input) {
    const DType dtype = views[input].empty() ? DType::kF32 : views[input][0].dtype();
    return to_entry(inputs[input].strides[1], inputs[input].strides[2], static_cast<int>(dtype), 0);
  };
  const Shape& shape = call.out.shape();
  Tables tables = context.stream.begin_dispatch(tokens.size() + 2 * RotaryTable::kMaxEntries,
                                                std::ssize(tokens) * shape[1] * shape[2] * kWorkPerElement);
  const std::vector<std::uint32_t> phases = epoch_phases(call.rotary);
  const Params params{{tables, &call.rotary},
                      layout(0),
                      layout(1),
                      layout(2),
                      tables.add(tokens),
                      word(shape[1]),
                      word(shape[2]),
                      word(call.rotary.turning_pairs()),
                      tables.add_words(std::as_bytes(std::span(phases))),
                      call.attention_factor,
                      core::ExpandCall::kDefaultScale};
  context.stream.dispatch(params,
                          {pipeline,
                           {inputs[0].buffer, inputs[1].buffer, inputs[2].buffer, handle_of(call.out.buffer().get())},
                           {tokens.size(), 1}});
}

}  // namespace longfold::webgpu
