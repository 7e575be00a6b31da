// A step of one token for each sequence, on a device that plans it by itself.
#pragma once

#include "cache/layer_calls.h"

namespace longfold::core {

/// Whether a step that is not being captured, with valid queries, can go this way and loses nothing by it.
bool suits_device_step(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Tensor& keys,
                       const Tensor& values);
/// Refuses a step that cannot be captured.
void require_capturable(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Tensor& keys,
                        const Tensor& values);
/// Fills `result`. `scores` has no items.
void device_step(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Chunk& chunk,
                 const AttendCall& scores, const Attention& result, bool is_captured);

}  // namespace longfold::core
