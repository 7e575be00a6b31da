#include "backends/webgpu/delta/delta_plan.h"

#include <algorithm>
#include <utility>

#include "backends/webgpu/runtime/tables.h"
#include "common/numbers.h"

namespace longfold::webgpu {
namespace {

/// More sequences in a group fill more of a GPU, but a state is stored between any two rounds of each.
constexpr std::int64_t kChunksWorthARound = 4;

std::int64_t chunks_of(const core::DeltaSequence& tokens) { return core::ceil_div(tokens.count, kChunkTokens); }

/// Takes a round from what the sequences have `left`. Those that need fewer chunks than their share leave the rest.
Round take_round(Round& left, std::int64_t capacity) {
  Round round = left;
  for (core::DeltaSequence& piece : round) piece.count = 0;
  while (capacity > 0) {
    const auto waiting = std::ranges::count_if(left, [](const core::DeltaSequence& rest) { return rest.count > 0; });
    if (waiting == 0) break;
    const std::int64_t share = std::max<std::int64_t>(capacity / waiting, 1);
    for (std::size_t i = 0; i < left.size(); ++i) {
      const std::int64_t chunks = std::min({share, capacity, chunks_of(left[i])});
      const std::int64_t tokens = std::min(chunks * kChunkTokens, left[i].count);
      round[i].count += tokens;
      left[i].first += tokens;
      left[i].count -= tokens;
      capacity -= chunks;
    }
  }
  return round;
}

}  // namespace

DeltaWorkspace::DeltaWorkspace(const core::DeltaCall& call, std::int64_t chunks, bool is_backward)
    : slots(word(chunks * kChunkTokens)),
      key_quads(core::round_up(call.key_dim(), 32) / 4),
      value_quads(core::round_up(call.value_dim(), 32) / 4) {
  const auto take = [&](std::uint32_t quads) { return std::exchange(end, end + quads); };
  const std::uint32_t key_slots = call.key_heads() * slots;
  const std::uint32_t head_slots = call.heads() * slots;
  queries = take(key_slots * key_quads);
  keys = take(key_slots * key_quads);
  norms = take(key_slots);
  gates = take(head_slots);
  values = take(head_slots * value_quads);
  if (!is_backward) return;
  const std::uint32_t row_quads = word(chunks * call.heads()) * key_quads;
  d_out = take(head_slots * value_quads);
  d_update = take(head_slots * value_quads);
  states = take(4 * row_quads * value_quads);
  d_states = take(4 * row_quads * value_quads);
  products = take(3 * head_slots * key_quads);
  ends = take(row_quads);
  d_gates = take(head_slots);
}

SequenceGroup plan_group(std::span<const core::DeltaSequence> sequences, std::int64_t first, std::int64_t capacity) {
  Round left;
  std::int64_t claimed = 0;
  for (const core::DeltaSequence& sequence : sequences.subspan(first)) {
    claimed += std::clamp<std::int64_t>(chunks_of(sequence), 1, kChunksWorthARound);
    if (claimed > capacity && !left.empty()) break;
    left.push_back(sequence);
  }
  SequenceGroup group{first, std::ssize(left), {}};
  while (group.rounds.empty() || chunks_of(left) > 0) group.rounds.push_back(take_round(left, capacity));
  return group;
}

std::int64_t chunks_of(const Round& round) {
  std::int64_t chunks = 0;
  for (const core::DeltaSequence& piece : round) chunks += chunks_of(piece);
  return chunks;
}

}  // namespace longfold::webgpu
