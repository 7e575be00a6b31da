// The columns R e of the keys' rotation, as second operands of integer tensor cores. The product of a token's levels
// with a channel's column is that channel of the token, before its gain.
#pragma once

#include "backends/cuda/attention/attend_params.h"

namespace longfold::cuda {

/// A column is 16 bits with a step of its own, in this order: [slice of 64][high or low bytes][t][group][even or odd],
/// as `place_digits` leaves a query. The 16 bytes that follow begin with a float, which is that step.
constexpr int column_pieces(int dim) { return (dim + 63) / 64 * 8 + 1; }

/// Sets `params.columns` for a launch of the sliced kernel, if that will read int4.
void send_columns(Call& call, Attend& params, const core::SideFormat& keys);

}  // namespace longfold::cuda
