// The kernels of `core::Backend` that concern attention.
#pragma once

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/call.h"
#include "ops/backend.h"

namespace longfold::cuda {

/// What the kernels of `write` make of a `core::WriteJob`. One without tokens does nothing.
struct Job {
  std::byte* target;
  const std::byte* source;  ///< Its first token.
  int slot;
  int count;
};

void write(Call& call, const core::WriteCall& write);
/// Runs `count` jobs that will lie in the GPU's memory, in place of the call's own. Their source is on the GPU.
void write_listed(Call& call, const core::WriteCall& write, const Job* jobs, std::size_t count);
void subtract_basis(Call& call, const core::BasisCall& basis);
void attend(Call& call, const core::AttendCall& attend);
void merge(Call& call, const core::MergeCall& merge);
void expand(Call& call, const core::ExpandCall& expand);

inline Turning turning_of(Call& call, const core::Rotary& rotary) {
  std::vector<std::uint64_t> rates(rotary.pairs());
  for (int pair = 0; pair < rotary.pairs(); ++pair) rates[pair] = rotary.phase(pair, 1);
  return {call.table<std::uint64_t>(rates), rotary.split_pairs()};
}

}  // namespace longfold::cuda
