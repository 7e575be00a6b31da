// The kernels of `core::Backend` that concern attention.
#pragma once

#include "core/backend.h"
#include "cuda/call.h"
#include "cuda/page_layout.h"

namespace longfold::cuda {

void write(Call& call, const core::WriteCall& write);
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
