// The gated delta rule on CUDA.
#pragma once

#include "core/delta_call.h"
#include "cuda/call.h"

namespace longfold::cuda {

void delta_forward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& outputs);
void delta_backward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& upstream,
                    const DeltaInputs& gradients);

}  // namespace longfold::cuda
