// What the stateless calls share: where they run, and tensors for their results.
#pragma once

#include <optional>
#include <span>

#include "common/numbers.h"

namespace longfold::core {

/// Host tensors stay on the CPU unless a device is named: sending them to a GPU takes longer than reading them once.
inline Device choose_device(const std::optional<Device>& named, std::span<const Tensor* const> tensors) {
  if (named) return *named;
  for (const Tensor* tensor : tensors) {
    if (const std::optional<Device>& device = tensor->device()) return *device;
  }
  return Device("cpu");
}

/// Row-major, but for one spare element after each odd row on WebGPU, where a thread writes whole words.
inline Tensor empty_output(DType dtype, const Shape& shape, const std::optional<Device>& device) {
  Shape padded = shape;
  if (device && device->info().backend == "webgpu") padded.back() = round_up(shape.back(), 2);
  const Tensor storage = Tensor::empty(dtype, padded, device);
  return storage.as_strided(shape, storage.strides());
}

}  // namespace longfold::core
