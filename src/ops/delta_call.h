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

/// Inputs have any strides. Results are to be filled; they are row-major, but for what `empty_output` adds on WebGPU.
struct DeltaCall {
  static constexpr int kMaxDim = 256;
  static constexpr int kMaxHeads = 1024;
  static constexpr float kNormFloor = 1e-6F;  ///< Added to a sum of squares.

  const DeltaInputs& inputs;
  std::span<const DeltaSequence> sequences;  ///< At least one, in the order of the states.
  float scale;
  bool normalises;

  int key_heads() const { return static_cast<int>(inputs.k.shape()[2]); }
  int heads() const { return static_cast<int>(inputs.v.shape()[2]); }
  int group() const { return heads() / key_heads(); }
  int key_dim() const { return static_cast<int>(inputs.k.shape()[3]); }
  int value_dim() const { return static_cast<int>(inputs.v.shape()[3]); }
};

/// A view of a sequence's tokens in a tensor of [batch, tokens, ...], without the first axis.
inline Tensor tokens_of(const Tensor& tensor, const DeltaSequence& sequence) {
  Shape shape(tensor.shape().begin() + 1, tensor.shape().end());
  shape[0] = sequence.count;
  return tensor.as_strided(std::move(shape), {tensor.strides().begin() + 1, tensor.strides().end()},
                           sequence.row * tensor.strides()[0] + sequence.first * tensor.strides()[1]);
}

}  // namespace longfold::core
