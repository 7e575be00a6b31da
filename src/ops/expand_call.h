// Turns rows of a caller's basis and residuals into plain keys or values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/rotary.h"
#include "longfold/basis_attention.h"

namespace longfold::core {

struct ExpandCall {
  static constexpr std::int64_t kMaxTokens = 4096;
  /// The rows of the tokens, packed, take no more than this many times the bytes of `out`.
  static constexpr std::size_t kInputBytesPerOutputByte = 3;
  static constexpr float kDefaultScale = 1.0F / 127;

  const BasisVectors& vectors;
  std::span<const BasisToken> tokens;
  const Rotary& rotary;
  float attention_factor;  ///< For the pairs that turn.
  /// To be filled: row-major f32 [at least the tokens, kv_heads, dim], in the device's own memory.
  const Tensor& out;
};

/// One token of a call whose tensors are on the host.
void expand_on_host(const ExpandCall& call, std::int64_t token);

}  // namespace longfold::core
