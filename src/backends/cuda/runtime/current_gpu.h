// The runtime sends a thread's work to its current GPU, which belongs to the caller.
#pragma once

#include <cuda_runtime_api.h>

namespace longfold::cuda {

/// Makes a GPU the current one for a while. A failure shows in the work that follows.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal) : ordinal_(ordinal) {
    cudaGetDevice(&before_);
    if (before_ != ordinal_) cudaSetDevice(ordinal_);
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() {
    if (before_ != ordinal_) cudaSetDevice(before_);
  }

 private:
  int ordinal_;
  int before_ = 0;
};

}  // namespace longfold::cuda
