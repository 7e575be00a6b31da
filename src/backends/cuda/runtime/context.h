// One GPU: the stream that orders its work, and its memory.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/framework.h"
#include "backends/cuda/runtime/allocation.h"
#include "ops/backend.h"

namespace longfold::cuda {

/// While any stream is captured, the runtime refuses this thread calls that it cannot prove to be harmless. One of
/// these lifts that.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&other_); }

 private:
  cudaStreamCaptureMode other_ = cudaStreamCaptureModeRelaxed;
};

/// Also true of the default stream, while one that it would wait for is captured.
bool is_captured(cudaStream_t stream) noexcept;

/// Its members are used with `mutex` held and the GPU current, which a `Call` sees to.
class Context {
 public:
  static constexpr std::size_t kArenaBytes = std::size_t{16} << 20;

  struct Kernel {
    int shared_bytes = 0;       ///< The most that it may ask for.
    bool starts_early = false;  ///< It was compiled for a GPU that can launch it under the tail of the one before.
  };

  explicit Context(int index);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// By ordinal.
  static std::map<int, cudaStream_t>& streams_of_thread();
  /// Null while there is none.
  static std::atomic<const Framework*>& framework();

  cudaStream_t stream_of_thread() const noexcept;
  /// Later work goes to a stream that is not being captured, after all earlier work.
  void move_to(cudaStream_t stream);
  /// For work on this thread's stream. Memory is taken and given back in the streams' order, so neither waits for the
  /// GPU. Under a capture, memory of the own pool is ready at once, and must be held as long as the graph.
  Allocation allocate(std::size_t bytes, bool is_for_graph);
  /// After all work so far, and after what its own stream holds. If that needs a stream that is being captured, it is
  /// put off until the next call.
  void release(Allocation allocation) noexcept;
  /// Done when it returns, and leaves no trace in a capture.
  cudaError_t clear_aside(std::byte* target, std::size_t bytes) noexcept;
  /// From now on the pool also keeps this much unused, for a workspace that comes back call after call.
  void keep_spare(std::size_t bytes);
  /// Working memory that every call outside a capture may overwrite.
  std::byte* arena() const { return arena_.address; }
  /// See `Call::constant`. Like `clear_aside`, it leaves no trace in a capture.
  const std::byte* constant(std::string_view key, const std::function<std::vector<std::byte>()>& make);
  /// Allows a kernel its dynamic shared memory.
  const Kernel& prepare(const void* kernel, int shared_bytes);

  const int ordinal;
  const cudaDeviceProp properties;
  std::mutex mutex;

 private:
  /// Orders the later work of `waiter` after what `other` holds now.
  cudaError_t order(cudaStream_t other, cudaStream_t waiter) noexcept;
  Allocation allocate_from_pool(std::size_t bytes, bool is_aside);
  void set_reserve() noexcept;

  cudaStream_t stream_ = nullptr;  ///< That of the last call outside a capture.
  cudaStream_t aside_ = nullptr;
  std::vector<Allocation> put_off_;
  cudaEvent_t handover_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::size_t used_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
  std::size_t reserve_bytes_ = 0;
  Allocation arena_;
  std::map<std::string, const std::byte*, std::less<>> constants_;
  std::map<const void*, Kernel> kernels_;
};

/// Every buffer of this back end is one.
class GpuBuffer : public core::Buffer {
 public:
  explicit GpuBuffer(void* address, std::shared_ptr<void> owner = nullptr, bool is_framework_tensor = false)
      : address_(static_cast<std::byte*>(address)),
        owner_(std::move(owner)),
        is_framework_tensor_(is_framework_tensor) {}

  std::byte* address() const { return address_; }
  void* framework_owner() const { return is_framework_tensor_ ? owner_.get() : nullptr; }

 private:
  std::byte* address_;
  std::shared_ptr<void> owner_;  ///< Null for the caller's memory.
  bool is_framework_tensor_;
};

inline const GpuBuffer& gpu_buffer(const core::Buffer& buffer) {
  return static_cast<const GpuBuffer&>(buffer);  // NOLINT(cppcoreguidelines-pro-type-static-cast-downcast)
}

inline std::byte* address_of(core::Location location) {
  return gpu_buffer(*location.buffer).address() + location.offset;
}

/// The first element of a tensor on the GPU.
inline std::byte* address_of(const Tensor& tensor) {
  return address_of(core::Location{tensor.buffer().get()} + tensor.buffer_offset() * size_of(tensor.dtype()));
}

}  // namespace longfold::cuda
