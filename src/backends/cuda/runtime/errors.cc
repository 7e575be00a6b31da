#include "backends/cuda/runtime/errors.h"

#include "common/text.h"

namespace longfold::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that the next call does not report it again.
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(core::text("cuda: out of memory while ", doing));
  throw DeviceError(core::text("cuda failed while ", doing, ": ", cudaGetErrorString(status)));
}

}  // namespace longfold::cuda
