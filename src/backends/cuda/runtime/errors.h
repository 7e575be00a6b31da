// The runtime's error codes as exceptions.
#pragma once

#include <cuda_runtime_api.h>

namespace longfold::cuda {

/// Throws `OutOfMemory` or `DeviceError`. `doing` completes "cuda failed while ...".
void check(cudaError_t status, const char* doing);

}  // namespace longfold::cuda
