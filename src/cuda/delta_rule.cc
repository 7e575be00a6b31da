#include "cuda/delta_rule.h"

#include "longfold/error.h"

namespace longfold::cuda {

void delta_forward(Call& /*call*/, const core::DeltaCall& /*delta*/, const DeltaOutputs& /*outputs*/) {
  throw DeviceError("device 'cuda' has no kernels for the gated delta rule");
}

void delta_backward(Call& /*call*/, const core::DeltaCall& /*delta*/, const DeltaOutputs& /*upstream*/,
                    const DeltaInputs& /*gradients*/) {
  throw DeviceError("device 'cuda' has no kernels for the gated delta rule");
}

}  // namespace longfold::cuda
