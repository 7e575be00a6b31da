// The definition of each kernel: plain loops in float64 over pages in the plain layout.
#pragma once

#include <memory>

#include "ops/backend.h"

namespace longfold::reference {

std::shared_ptr<core::Backend> open(const DeviceOptions& options);

void write(const core::WriteCall& call);
void subtract_basis(const core::BasisCall& call);
void attend(const core::AttendCall& call);
void merge(const core::MergeCall& call);
void expand(const core::ExpandCall& call);
void delta_forward(const core::DeltaCall& call, const DeltaOutputs& outputs);
void delta_backward(const core::DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients);

}  // namespace longfold::reference
