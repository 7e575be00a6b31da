// The units of work of the gated delta rule on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/runtime/scratch.h"
#include "ops/delta_call.h"

namespace longfold::cpu {

/// The backward pass holds the states of one segment's chunks at a time.
constexpr int kChunkTokens = 32;
constexpr int kSegmentTokens = 256;

/// Some columns of one head's state in one sequence. No column's recurrence involves another.
struct DeltaSlice {
  std::int64_t sequence;
  int head;
  int first_column;
  int columns;
};

/// The states, or their gradients, where the segments of one sequence meet, for the heads of one key head.
struct Checkpoints {
  float* data;  ///< [slots][group][key_dim][value_dim]
  /// Whether all boundaries take turns in one slot.
  bool is_rolling = false;
};

/// Tokens [index, index + 1) * kSegmentTokens of one sequence, for all the heads of a key head.
struct DeltaSegment {
  std::int64_t sequence;
  int key_head;
  std::int64_t index;
  Checkpoints states;
  Checkpoints d_states;  ///< If they are rolling, a segment leaves what the one before it needs.
};

/// For a sequence of one token. The initial state has a stride of one along the axis that the final one has.
void delta_step(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& outputs);
void delta_outputs(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& outputs,
                   Scratch<float>& scratch);

void save_states(const core::DeltaCall& call, const DeltaSlice& slice, Checkpoints states, Scratch<float>& scratch);
void save_d_states(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& upstream,
                   Checkpoints d_states, Scratch<float>& scratch);
void delta_gradients(const core::DeltaCall& call, const DeltaSegment& segment, const DeltaOutputs& upstream,
                     const DeltaInputs& gradients, Scratch<float>& scratch);

}  // namespace longfold::cpu
