// One GPU: the stream that orders its work, and its memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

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

  /// That of the last call.
  cudaStream_t stream() const { return stream_; }
  /// Later work goes to this thread's stream, after all earlier work.
  void move_to_stream_of_thread();
  cudaStream_t stream_of_thread() const noexcept;
  /// Memory is taken and given back in the stream's order, so neither waits for the GPU.
  std::byte* allocate(std::size_t bytes);
  void release(std::byte* address, std::size_t bytes) noexcept;
  /// After what `reader` holds now too. During a capture of either stream, that is put off until the next call.
  void release_after(cudaStream_t reader, std::byte* address, std::size_t bytes) noexcept;
  /// These two are done when they return, and leave no trace in a capture.
  std::byte* allocate_aside(std::size_t bytes);
  cudaError_t upload_aside(std::span<const std::byte> bytes, std::byte* target) noexcept;
  /// From now on the pool also keeps this much unused, for a workspace that comes back call after call.
  void keep_spare(std::size_t bytes);
  /// Working memory that every call may overwrite.
  std::byte* arena() const { return arena_; }
  /// Allows a kernel its dynamic shared memory.
  const Kernel& prepare(const void* kernel, int shared_bytes);

  const int ordinal;
  const cudaDeviceProp properties;
  std::mutex mutex;

 private:
  struct Release {
    cudaStream_t reader;
    std::byte* address;
    std::size_t bytes;
  };

  /// Orders later work after what another stream holds now.
  cudaError_t wait_for(cudaStream_t other) noexcept;
  std::byte* allocate_on(cudaStream_t stream, std::size_t bytes);
  void set_reserve() noexcept;

  cudaStream_t stream_ = nullptr;
  cudaStream_t aside_ = nullptr;
  std::vector<Release> put_off_;
  cudaEvent_t handover_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  std::size_t used_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
  std::size_t reserve_bytes_ = 0;
  std::byte* arena_ = nullptr;
  std::map<const void*, Kernel> kernels_;
};

/// Every buffer of this back end is one.
class GpuBuffer : public core::Buffer {
 public:
  std::byte* address() const { return address_; }

 protected:
  std::byte* address_ = nullptr;
};

inline std::byte* address_of(core::Location location) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast)
  return static_cast<const GpuBuffer*>(location.buffer)->address() + location.offset;
}

/// The first element of a tensor on the GPU.
inline std::byte* address_of(const Tensor& tensor) {
  return address_of(core::Location{tensor.buffer().get()} + tensor.buffer_offset() * size_of(tensor.dtype()));
}

}  // namespace longfold::cuda
