// The activations of the delta rule's g and beta. The other kernels have no bindings left for a gate's parameters, so
// these are dispatches of their own.
#pragma once

#include "backends/webgpu/runtime/context.h"
#include "ops/delta_call.h"

namespace longfold::webgpu {

/// Applies the call's activations, if it has any, and returns the call that is left.
core::DeltaCall activate(Context& context, const core::DeltaCall& call);

/// Turns the gradients of the activated g and beta into those of the call's, in place, and fills those of the gate.
void differentiate_activations(Context& context, const core::DeltaCall& call, const DeltaInputs& gradients);

}  // namespace longfold::webgpu
