// The runtime sends a thread's work to its current GPU, which belongs to the caller.
#pragma once

namespace longfold::cuda {

/// Makes a GPU the current one for a while. A failure shows in the work that follows.
class CurrentGpu {
 public:
  explicit CurrentGpu(int ordinal);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

 private:
  bool has_switched_ = false;
  void* context_before_ = nullptr;  ///< The driver's; null if the thread had none.
};

}  // namespace longfold::cuda
