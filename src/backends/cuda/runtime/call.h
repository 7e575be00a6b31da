// One call into the back end: it holds the GPU, places tensors, tables and working memory, and launches kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/runtime/allocation.h"
#include "backends/cuda/runtime/current_gpu.h"
#include "backends/cuda/runtime/view.h"

namespace longfold::cuda {

class Context;

struct Launch {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;  ///< Dynamic; any amount up to `properties().sharedMemPerBlockOptin`.
  /// The kernel calls `wait_for_earlier_kernels` before it touches global memory, so it may start while they end.
  bool starts_early = false;
};

/// Whatever it returns is valid until it ends, or as long as the graph that captures it. Nothing here waits for the
/// GPU, unless a tensor lies on the host.
class Call {
 public:
  explicit Call(const std::shared_ptr<Context>& context);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const cudaDeviceProp& properties() const;
  cudaStream_t stream() const { return stream_; }
  bool is_captured() const { return is_captured_; }
  /// For work that a graph cannot repeat.
  void refuse_capture(const char* work) const;
  /// Memory that may outlive the call, with its owner, which takes the context's mutex when it goes.
  std::pair<std::byte*, std::shared_ptr<void>> allocate(std::size_t bytes);

  /// Uninitialised, and aligned to 256 bytes.
  template <typename T>
  T* scratch(std::size_t count) {
    return reinterpret_cast<T*>(take(count * sizeof(T)));
  }
  /// Scratch of a bounded size, for which no later call has to ask the driver again.
  std::byte* workspace(std::size_t bytes);
  /// Runs `work`, after which the memory that it took is free for later kernels.
  template <typename Work>
  void reusing_memory(Work work) {
    const std::size_t used = arena_used_;
    const std::size_t allocations = allocations_.size();
    work();
    arena_used_ = used;
    release_from(allocations);
  }
  /// A copy on the GPU of some plain structs. It costs a small launch, so what fits a kernel's parameters goes there.
  template <typename T>
  const T* table(std::span<const T> entries) {
    return reinterpret_cast<const T*>(send(std::as_bytes(entries)));
  }
  /// The same for bytes that depend on `key` alone. They are made once, and stay on the GPU until it is closed.
  const std::byte* constant(std::span<const std::byte> key, const std::function<std::vector<std::byte>()>& make);

  /// A tensor of up to four axes. One on the host is sent row-major, with each broadcast axis once.
  View input(const Tensor& tensor);
  /// A tensor to fill. One on the host is written row-major, and brought back by `finish`.
  View output(const Tensor& tensor);
  void finish();

  /// A kernel takes one struct.
  template <typename Params>
  void launch(void (*kernel)(Params), const Launch& shape, const Params& params) {
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, &params);
  }

 private:
  std::byte* take(std::size_t bytes);
  void release_from(std::size_t allocation) noexcept;
  std::byte* send(std::span<const std::byte> bytes);
  void launch_untyped(const void* kernel, const Launch& shape, const void* params);

  const std::shared_ptr<Context>& context_;
  std::scoped_lock<std::mutex> lock_;
  CurrentGpu current_;
  cudaStream_t stream_;
  bool is_captured_;
  std::size_t arena_used_ = 0;
  std::vector<Allocation> allocations_;
  std::vector<std::pair<Tensor, const std::byte*>> host_outputs_;
};

}  // namespace longfold::cuda
