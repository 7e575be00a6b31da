// Makes the keys or values of `basis_attention`. A block takes one head of one token.
#include <vector>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/turning.cuh"
#include "ops/expand_call.h"
#include "ops/strided.h"

namespace longfold::cuda {
namespace {

constexpr int kThreads = 64;

struct Token {
  std::int64_t basis_row;
  std::int64_t residual_row;
  std::int64_t scale_row;
  std::int64_t position;
};

struct Expand {
  const Token* tokens;
  View basis;
  View residuals;
  View scales;
  float* out;
  int dim;
  Turning turning;
  int turning_pairs;
  float attention_factor;
};

__global__ void expand_tokens(const Expand expand) {
  const Token token = expand.tokens[blockIdx.x];
  const auto element = [&](const View& view, std::int64_t row, int j) {
    return load_element(view.data, view.dtype,
                        row * view.strides[0] + blockIdx.y * view.strides[1] + j * view.strides[2]);
  };
  const float scale =
      expand.scales.data != nullptr ? element(expand.scales, token.scale_row, 0) : core::ExpandCall::kDefaultScale;
  const auto unturned = [&](int j) {
    return element(expand.basis, token.basis_row, j) + scale * element(expand.residuals, token.residual_row, j);
  };
  float* out = expand.out + (std::int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * expand.dim;
  for (int pair = threadIdx.x; pair < expand.turning_pairs; pair += kThreads) {
    const int2 j = dimensions_of(expand.turning, pair);
    const float2 both = turned(expand.turning, pair, token.position, {unturned(j.x), unturned(j.y)});
    out[j.x] = expand.attention_factor * both.x;
    out[j.y] = expand.attention_factor * both.y;
  }
  for (int j = 2 * expand.turning_pairs + threadIdx.x; j < expand.dim; j += kThreads) out[j] = unturned(j);
}

/// Of a host tensor only the rows that the tokens name are sent, and the tokens then name those.
View place_rows(Call& call, const Tensor& tensor, std::vector<Token>& tokens, std::int64_t Token::* row) {
  if (tensor.device()) return call.input(tensor);
  Shape shape = tensor.shape();
  shape[0] = std::ssize(tokens);
  const Tensor packed = Tensor::empty(tensor.dtype(), shape);
  for (std::int64_t i = 0; i < shape[0]; ++i) {
    core::gather(core::entry(tensor, std::exchange(tokens[i].*row, i)), tensor.dtype(), core::row_of(packed, i));
  }
  return call.input(packed);
}

}  // namespace

void expand(Call& call, const core::ExpandCall& expand) {
  std::vector<Token> tokens;
  for (const BasisToken& token : expand.tokens) {
    tokens.push_back({token.basis_row, token.residual_row, token.residual_row, token.position});
  }
  const auto& [basis, residuals, scales] = expand.vectors;
  Expand params{.basis = place_rows(call, basis, tokens, &Token::basis_row),
                .residuals = place_rows(call, residuals, tokens, &Token::residual_row),
                .scales = scales ? place_rows(call, *scales, tokens, &Token::scale_row) : View(),
                .out = static_cast<float*>(call.output(expand.out).data),
                .dim = static_cast<int>(expand.out.shape()[2]),
                .turning = turning_of(call, expand.rotary),
                .turning_pairs = expand.rotary.turning_pairs(),
                .attention_factor = expand.attention_factor};
  params.tokens = call.table<Token>(tokens);
  call.launch(expand_tokens, {.blocks = dim3(tokens.size(), expand.out.shape()[1]), .threads = kThreads}, params);
}

}  // namespace longfold::cuda
