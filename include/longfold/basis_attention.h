#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "longfold/attention.h"
#include "longfold/rope.h"

namespace longfold {

/// Keys before RoPE, or values. Each is a row of `basis` plus a row of `residuals` times its scale.
struct BasisVectors {
  Tensor basis;                    ///< [basis rows, kv_heads, dim] floats.
  Tensor residuals;                ///< [residual rows, kv_heads, dim] int8.
  std::optional<Tensor> scales{};  ///< [residual rows, kv_heads] floats; 1 / 127 if unset.
};

/// The same rows serve a token's key and its value.
struct BasisToken {
  std::int64_t basis_row;
  std::int64_t residual_row;
  std::int64_t position;
};

struct BasisAttentionOptions : ScoreOptions {
  /// Turns each key to its token's position. The queries arrive turned.
  std::optional<Rope> rope{};
  /// The position of the first query. If unset, the last query is at the highest position of the index.
  std::optional<std::int64_t> query_position{};
  /// A query sees no token with a higher position than its own.
  bool causal = true;
  /// A query sees no token whose position lies this far before its own, or further.
  std::optional<std::int64_t> window{};
  /// If unset, the GPU that holds any of the tensors, or else the CPU.
  std::optional<Device> device{};
};

/// Attention of `queries`, [queries, heads, dim], over the tokens of `index`, which may have gaps and repeats, in any
/// order. The device expands one block of tokens at a time, so this is slower than a `Cache` with a basis format.
Attention basis_attention(const Tensor& queries, const BasisVectors& keys, const BasisVectors& values,
                          std::span<const BasisToken> index, const BasisAttentionOptions& options = {});

}  // namespace longfold
