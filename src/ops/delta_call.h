// What a back end is given for the gated delta rule.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "longfold/delta_rule.h"

namespace longfold::core {

/// Tokens [first, first + count) of one batch row. There may be none.
struct DeltaSequence {
  std::int64_t row;
  std::int64_t first;
  std::int64_t count;
};

/// What turns the caller's g and beta into the logarithm of a decay and the strength of an update.
struct DeltaActivations {
  const DeltaGate* gate = nullptr;
  float beta_limit = 0;                       ///< The factor on sigmoid(beta), or zero to take beta as it is.
  const DeltaGate* gate_gradients = nullptr;  ///< To be filled, in a backward pass with a gate.

  bool any() const { return gate != nullptr || beta_limit != 0; }
};

/// Inputs have any strides. Results are to be filled; they are row-major, but for what `empty_output` adds on WebGPU,
/// and for `state_v_first`. States always come as views of [sequences, heads, key_dim, value_dim].
struct DeltaCall {
  static constexpr int kMaxKeyDim = 256;
  static constexpr int kMaxValueDim = 512;
  static constexpr int kMaxHeads = 1024;
  static constexpr float kNormFloor = 1e-6F;  ///< Added to a sum of squares.

  const DeltaInputs& inputs;
  /// At least one, in the order of the states. Only CUDA writes the zeros of the tokens after the last.
  std::span<const DeltaSequence> sequences;
  float scale;
  bool normalises;
  bool state_v_first = false;  ///< Whether the states to be filled are row-major once they are `transposed`.
  /// Only where q lies on a GPU. Otherwise they have been applied to the inputs.
  DeltaActivations activations{};
  /// With activations on WebGPU: the inputs again, but with g and beta to be filled, in f32.
  const DeltaInputs* activated = nullptr;
  /// Only on CUDA, in place of `sequences`: where each begins, and where the last one ends, in int32 on the GPU.
  const Tensor* device_bounds = nullptr;

  int key_heads() const { return static_cast<int>(inputs.k.shape()[2]); }
  int heads() const { return static_cast<int>(inputs.v.shape()[2]); }
  int group() const { return heads() / key_heads(); }
  int key_dim() const { return static_cast<int>(inputs.k.shape()[3]); }
  int value_dim() const { return static_cast<int>(inputs.v.shape()[3]); }
  /// How many tokens belong to one of `sequences`. They are the first of the batch, row after row.
  std::int64_t used_tokens() const {
    return sequences.back().row * inputs.q.shape()[1] + sequences.back().first + sequences.back().count;
  }
};

/// A view of states with their last two axes exchanged.
inline Tensor transposed(const Tensor& states) {
  Shape shape = states.shape();
  Shape strides = states.strides();
  std::swap(shape[2], shape[3]);
  std::swap(strides[2], strides[3]);
  return states.as_strided(std::move(shape), std::move(strides));
}

/// A view of a sequence's tokens in a tensor of [batch, tokens, ...], without the first axis.
inline Tensor tokens_of(const Tensor& tensor, const DeltaSequence& sequence) {
  Shape shape(tensor.shape().begin() + 1, tensor.shape().end());
  shape[0] = sequence.count;
  return tensor.as_strided(std::move(shape), {tensor.strides().begin() + 1, tensor.strides().end()},
                           sequence.row * tensor.strides()[0] + sequence.first * tensor.strides()[1]);
}

}  // namespace longfold::core
