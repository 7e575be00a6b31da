// A thread that has chosen no GPU reports GPU 0. Going back there by `cudaSetDevice` would make a context on it, which
// takes hundreds of megabytes from whoever owns that GPU. So the driver's context is put back instead, even a null one.
#include "backends/cuda/runtime/current_gpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace longfold::cuda {
namespace {

/// The library does not link to the driver, so that it loads without one.
template <typename Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  constexpr unsigned kVersion = 12000;
  cudaGetDriverEntryPointByVersion(name, &found, kVersion, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &found, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(found);
}

}  // namespace

CurrentGpu::CurrentGpu(int ordinal) {
  int before = 0;
  cudaGetDevice(&before);
  if (before == ordinal) return;
  static auto* const get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  has_switched_ = get_context != nullptr && get_context(&context) == CUDA_SUCCESS;
  context_before_ = context;
  cudaSetDevice(ordinal);
}

CurrentGpu::~CurrentGpu() {
  if (!has_switched_) return;
  static auto* const set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  if (set_context != nullptr) set_context(static_cast<CUcontext>(context_before_));
}

}  // namespace longfold::cuda
