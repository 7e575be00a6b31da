// The activations of the delta rule's g and beta, on the host.
#pragma once

#include <cstdint>

#include "ops/delta_call.h"

namespace longfold::core {

/// Fills the g and beta of `activated`, which are row-major f32 on the host, from those of `given`.
void activate_on_host(const DeltaActivations& activations, const DeltaInputs& given, const DeltaInputs& activated);

/// Turns the gradients of the activated g and beta into those of the `given` ones, in place, and fills those of the
/// gate. Only the first `tokens` of the batch count.
void differentiate_activations_on_host(const DeltaActivations& activations, const DeltaInputs& given,
                                       std::int64_t tokens, const DeltaInputs& gradients);

}  // namespace longfold::core
