#include "ops/expand_call.h"

#include <array>
#include <cmath>

#include "formats/format.h"
#include "ops/strided.h"

namespace longfold::core {
namespace {

/// With the type as a constant, no branch on it is left in the loop.
template <DType kType>
void add_basis(const std::byte* basis, std::int64_t step, std::span<float> vector) {
  for (std::int64_t j = 0; j < std::ssize(vector); ++j) vector[j] += load_element(kType, basis + j * step);
}

/// In the order of `DType`.
constexpr std::array kAddBasis{add_basis<DType::kF32>, add_basis<DType::kF16>, add_basis<DType::kBF16>};

}  // namespace

void expand_on_host(const ExpandCall& call, std::int64_t token) {
  const auto& [basis, residuals, scales] = call.vectors;
  const auto [basis_row, residual_row, position] = call.tokens[token];
  const int pairs = call.rotary.turning_pairs();
  std::array<std::array<float, 2>, kMaxDim / 2> directions;
  for (int pair = 0; pair < pairs; ++pair) {
    const auto angle = static_cast<float>(call.rotary.angle(pair, position));
    directions[pair] = {call.attention_factor * std::cos(angle), call.attention_factor * std::sin(angle)};
  }
  const std::int64_t code_step = residuals.strides()[2];
  for (std::int64_t head = 0; head < call.out.shape()[1]; ++head) {
    const std::span vector(reinterpret_cast<float*>(row_of(call.out, token, head)), call.out.shape()[2]);
    const float scale =
        scales ? load_element(scales->dtype(), row_of(*scales, residual_row, head)) : ExpandCall::kDefaultScale;
    const auto* codes = reinterpret_cast<const std::int8_t*>(row_of(residuals, residual_row, head));
    for (std::int64_t j = 0; j < std::ssize(vector); ++j) vector[j] = scale * static_cast<float>(codes[j * code_step]);
    kAddBasis[static_cast<std::size_t>(basis.dtype())](row_of(basis, basis_row, head), byte_stride(basis, 2), vector);
    for (int pair = 0; pair < pairs; ++pair) {
      const auto [first, second] = call.rotary.dimensions(pair);
      const auto [cosine, sine] = directions[pair];
      const float x = vector[first];
      const float y = vector[second];
      vector[first] = x * cosine - y * sine;
      vector[second] = x * sine + y * cosine;
    }
  }
}

}  // namespace longfold::core
