#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "longfold/tensor.h"

namespace longfold {

/// Each may have any float type. Head h reads key head h / (heads / key_heads). key_dim <= 256 and value_dim <= 512.
struct DeltaInputs {
  Tensor q;     ///< [batch, tokens, key_heads, key_dim]
  Tensor k;     ///< [batch, tokens, key_heads, key_dim]
  Tensor v;     ///< [batch, tokens, heads, value_dim]
  Tensor g;     ///< [batch, tokens, heads]: the logarithm of each token's decay.
  Tensor beta;  ///< [batch, tokens, heads]
  /// f32 [sequences, heads, key_dim, value_dim]; zeros if unset.
  std::optional<Tensor> initial_state{};
};

/// With these, g is the input of a gate, and the logarithm of the decay is -exp(a_log) softplus(g + dt_bias).
struct DeltaGate {
  Tensor a_log;                     ///< [heads]
  std::optional<Tensor> dt_bias{};  ///< [heads]; zeros if unset.
};

struct DeltaOptions {
  std::optional<float> scale{};  ///< 1 / sqrt(key_dim) if unset.
  /// Whether `gated_delta_rule` returns the state after each sequence's last token.
  bool output_final_state = false;
  /// Each row x of q and k first becomes x / sqrt(sum(x * x) + 1e-6).
  bool use_qk_l2norm = false;
  /// For a batch of one that packs several sequences: where each begins, and where the last one ends. Any tokens after
  /// that get outputs and gradients of zero.
  std::optional<std::vector<std::int64_t>> cu_seqlens{};
  /// If unset, the GPU that holds any of the tensors, or else the CPU.
  std::optional<Device> device{};
  /// In place of `cu_seqlens`: the same numbers in int32. If they and q lie on a CUDA GPU, only the GPU reads them, so
  /// the call waits for nothing, and numbers that are not valid make the results NaN.
  std::optional<Tensor> cu_seqlens_tensor{};
  std::optional<DeltaGate> gate{};
  bool use_beta_sigmoid = false;  ///< Whether beta first becomes sigmoid(beta).
  bool allow_neg_eigval = false;  ///< Whether that sigmoid is doubled.
  bool state_v_first = false;     ///< Whether all states are [sequences, heads, value_dim, key_dim].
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
/// The results lie where q lies, and `out` has the type of v. Sequences of one token each take a fused decoding step.
DeltaOutputs gated_delta_rule(const DeltaInputs& inputs, const DeltaOptions& options = {});

/// The gradient of each input, from those of the outputs; one of the final state that is unset counts as zeros.
/// Nothing need be kept from the forward call. The gradients lie where q lies. Those of q, k and v have their type, the
/// others are f32, and the initial state has one only if it was given. `gate_gradients` receives those of
/// `options.gate`.
DeltaInputs gated_delta_rule_backward(const DeltaInputs& inputs, const DeltaOutputs& gradients,
                                      const DeltaOptions& options = {}, DeltaGate* gate_gradients = nullptr);

}  // namespace longfold
