// The kernels of `core::Backend` that concern attention.
#pragma once

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/call.h"
#include "ops/backend.h"
#include "ops/device_tables.h"
#include "ops/paged_call.h"

namespace longfold::cuda {

void write(Call& call, const core::WriteCall& write);
void subtract_basis(Call& call, const core::BasisCall& basis);
void attend(Call& call, const core::AttendCall& attend);
void merge(Call& call, const core::MergeCall& merge);
void expand(Call& call, const core::ExpandCall& expand);
void step(Call& call, const core::StepCall& step);

std::size_t paged_workspace_bytes(const cudaDeviceProp& gpu, const core::PagedFormat& format,
                                  const PagedCapacity& capacity);
void store_paged(Call& call, const core::PagedCall& paged, const Tensor& keys, const Tensor& values);
void encode_paged(Call& call, const core::PagedCall& paged);
void attend_paged(Call& call, const core::PagedAttendCall& paged);

inline Turning turning_of(Call& call, const core::Rotary& rotary) {
  std::vector<std::uint64_t> rates(rotary.pairs());
  for (int pair = 0; pair < rotary.pairs(); ++pair) rates[pair] = rotary.phase(pair, 1);
  return {call.table<std::uint64_t>(rates), rotary.split_pairs()};
}

}  // namespace longfold::cuda
