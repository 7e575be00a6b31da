#pragma once

#include <optional>
#include <vector>

#include "longfold/tensor.h"

namespace longfold {

/// How scores become weights, and what is returned.
struct ScoreOptions {
  std::optional<float> scale{};    ///< 1 / sqrt(head_dim) if unset.
  std::optional<float> softcap{};  ///< score = softcap * tanh(score / softcap).
  /// One logit for each query head that takes part in the softmax and has no value.
  std::vector<float> sink_logits{};
  bool return_lse = false;
};

/// Both tensors lie where the query lies. A query that sees no key gets zeros, and a log-sum-exp of -inf.
struct Attention {
  Tensor out;  ///< [queries, heads, value_dim], of the query's type.
  Tensor lse;  ///< [queries, heads] f32, sink logits included; empty unless asked for.
};

}  // namespace longfold
