// One call into the back end: it holds the GPU, places tensors, tables and working memory, and launches kernels.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/runtime/current_gpu.h"
#include "backends/cuda/runtime/view.h"

namespace longfold::cuda {

class Context;
class Graph;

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
  explicit Call(Context& context, Graph* graph = nullptr);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const cudaDeviceProp& properties() const;
  cudaStream_t stream() const;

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

  Context& context_;
  Graph* graph_;
  std::scoped_lock<std::mutex> lock_;
  CurrentGpu current_;
  std::size_t arena_used_ = 0;
  std::vector<std::span<std::byte>> allocations_;
  std::vector<std::pair<Tensor, const std::byte*>> host_outputs_;
};

}  // namespace longfold::cuda
