// The gated delta rule on CUDA.
#pragma once

#include "backends/cuda/runtime/call.h"
#include "ops/delta_call.h"

namespace longfold::cuda {

/// The workspace is one buffer.
void delta_forward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& outputs, std::size_t max_buffer_bytes);
void delta_backward(Call& call, const core::DeltaCall& delta, const DeltaOutputs& upstream,
                    const DeltaInputs& gradients, std::size_t max_buffer_bytes);

}  // namespace longfold::cuda
