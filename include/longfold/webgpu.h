// For callers with a WebGPU device, buffers and encoders of their own. These must come from the one wgpu-native that
// Longfold loads, which CMake knows as `longfold::wgpu`.
#pragma once

#include <cstdint>
#include <functional>

#include "longfold/tensor.h"

using WGPUAdapter = struct WGPUAdapterImpl*;
using WGPUBuffer = struct WGPUBufferImpl*;
using WGPUCommandEncoder = struct WGPUCommandEncoderImpl*;
using WGPUDevice = struct WGPUDeviceImpl*;

namespace longfold::webgpu {

/// Works on the caller's device, which came from `adapter`, with the features and limits that it was given.
/// Outside `record`, each call on it submits its own work at once.
Device adopt(WGPUAdapter adapter, WGPUDevice device, const DeviceOptions& options = {});

/// Views a buffer of an adopted device, with the usages Storage and CopySrc. The strides and the offset count elements
/// and are not negative; no strides means row-major.
Tensor view(const Device& device, WGPUBuffer buffer, DType dtype, Shape shape, Shape strides = {},
            std::int64_t offset = 0);

/// The buffer of a tensor on WebGPU, valid as long as the tensor or a command that uses it. A result begins at its
/// start.
WGPUBuffer buffer(const Tensor& tensor);

/// Runs `calls`, whose work on an adopted device goes into `encoder`, with no submit, wait or readback. A call that
/// would need one throws, and so does a call from another thread. The encoder has no open pass before or after.
///
/// Every such encoder must be submitted, in the order of recording, and before any later call outside `record`.
void record(const Device& device, WGPUCommandEncoder encoder, const std::function<void()>& calls);

}  // namespace longfold::webgpu
