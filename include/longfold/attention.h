#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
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
  /// The sink logits as [heads] floats, in place of the list. A CUDA device reads them where they lie.
  std::optional<Tensor> sinks{};
};

/// Both tensors lie where the query lies. A query that sees no key gets zeros, and a log-sum-exp of -inf.
struct Attention {
  Tensor out;  ///< The query's shape and type, with the values' head size.
  Tensor lse;  ///< f32, without the last axis; sink logits included. Empty unless asked for.
};

struct AttentionOptions : ScoreOptions {
  /// The axes of the queries, keys, values and results: batch (which may be left out), heads and sequence in any
  /// order, then the dimension. For example "bhsd", "bshd" or "shd".
  std::string layout = "bhsd";
  /// The last query lines up with the last live key.
  bool causal = false;
  /// A query sees no key that lies this far before it, or further.
  std::optional<std::int64_t> window{};
  /// Broadcasts to [batch, heads, queries, keys]. Either bool, where true means visible, or floats that are added to
  /// the scores after the softcap. An entry of -1e29 or less hides its key, whatever that key and its value hold.
  std::optional<Tensor> mask{};
  /// For each batch row, how many of its keys are live. The rest are never read.
  std::optional<std::vector<std::int64_t>> kv_lengths{};

  /// Attention sees q + q_bias, k * k_scale + k_bias and v * v_scale + v_bias. Each is a host tensor that broadcasts
  /// to [heads, dim], or is flat. int8 keys and values must have their scales.
  std::optional<Tensor> q_bias{};
  std::optional<Tensor> k_bias{};
  std::optional<Tensor> v_bias{};
  std::optional<Tensor> k_scale{};
  std::optional<Tensor> v_scale{};

  /// If unset, the GPU that holds any of the tensors, or else the CPU.
  std::optional<Device> device{};
};

/// softmax(q k^T * scale) v on the caller's own tensors, of any strides, with head sizes up to 576. Query head h reads
/// KV head h / (heads / kv_heads). A NaN or +inf score of a visible key makes its row NaN; a softcap
/// makes an infinite score finite first.
Attention attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                    const AttentionOptions& options = {});

/// Attention over the union of some disjoint sets of keys, from its results over each. The parts have one shape and
/// type. A part with a log-sum-exp of -inf is left out, whatever its output holds. Give sink logits to one part only.
Attention merge(std::span<const Attention> parts, const std::optional<Device>& device = std::nullopt);

}  // namespace longfold
