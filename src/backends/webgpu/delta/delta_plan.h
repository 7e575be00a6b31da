// Cuts a call of the gated delta rule into rounds, so that its workspace and its dispatches do not grow with it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/delta_call.h"

namespace longfold::webgpu {

/// `CHUNK` in delta/workspace.wgsl.
constexpr std::int64_t kChunkTokens = 64;

/// `Workspace` in delta/workspace.wgsl.
struct DeltaWorkspace {
  DeltaWorkspace(const core::DeltaCall& call, std::int64_t chunks, bool is_backward);

  std::size_t bytes() const { return std::size_t{16} * end; }

  std::uint32_t slots, key_quads, value_quads;
  std::uint32_t queries, keys, norms, gates, values;
  std::uint32_t d_out = 0, d_update = 0, states = 0, d_states = 0, products = 0, ends = 0, d_gates = 0;
  std::uint32_t end = 0;
};

/// The next tokens of each sequence of a group: whole chunks, or all that it has left, which may be none.
using Round = std::vector<core::DeltaSequence>;

/// Consecutive sequences that go through their rounds side by side.
struct SequenceGroup {
  std::int64_t first;
  std::int64_t count;
  std::vector<Round> rounds;  ///< At least one.
};

/// The group that begins with sequence `first`. No round has more than `capacity` chunks, or sequences.
SequenceGroup plan_group(std::span<const core::DeltaSequence> sequences, std::int64_t first, std::int64_t capacity);

std::int64_t chunks_of(const Round& round);

}  // namespace longfold::webgpu
