#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "longfold/tensor.h"

namespace longfold {

/// The first three have one type. Head h reads key head h / (heads / key_heads). Both sizes are at most 256.
struct DeltaInputs {
  Tensor q;     ///< [batch, tokens, key_heads, key_dim]
  Tensor k;     ///< [batch, tokens, key_heads, key_dim]
  Tensor v;     ///< [batch, tokens, heads, value_dim]
  Tensor g;     ///< [batch, tokens, heads]: the logarithm of each token's decay.
  Tensor beta;  ///< [batch, tokens, heads]
  /// f32 [sequences, heads, key_dim, value_dim]; zeros if unset.
  std::optional<Tensor> initial_state{};
};

struct DeltaOptions {
  std::optional<float> scale{};  ///< 1 / sqrt(key_dim) if unset.
  /// Whether `gated_delta_rule` returns the state after each sequence's last token.
  bool output_final_state = false;
  /// Each row x of q and k first becomes x / sqrt(sum(x * x) + 1e-6).
  bool use_qk_l2norm = false;
  /// For a batch of one that packs several sequences: where each begins, and last the number of tokens.
  std::optional<std::vector<std::int64_t>> cu_seqlens{};
  /// If unset, the GPU that holds any of the tensors, or else the CPU.
  std::optional<Device> device{};
};

/// What `gated_delta_rule` returns, or the gradients of a loss with respect to that.
struct DeltaOutputs {
  Tensor out;                           ///< The shape of v.
  std::optional<Tensor> final_state{};  ///< f32, with the shape of the initial state.
};

/// For each head and token in turn, with a state S of key_dim x value_dim:
///
///     S = exp(g) S;    S += beta k (v - S^T k)^T;    out = scale S^T q
///
/// The results lie where q lies, and `out` has its type. Sequences of one token each take a fused decoding step.
DeltaOutputs gated_delta_rule(const DeltaInputs& inputs, const DeltaOptions& options = {});

/// The gradient of each input, from those of the outputs; one of the final state that is unset counts as zeros.
/// Nothing need be kept from the forward call. The gradients lie where q lies. Those of q, k and v have their type, the
/// others are f32, and the initial state has one only if it was given.
DeltaInputs gated_delta_rule_backward(const DeltaInputs& inputs, const DeltaOutputs& gradients,
                                      const DeltaOptions& options = {});

}  // namespace longfold
