// The CUDA graph that this thread is capturing, and the memory that must live as long as it can be replayed.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/runtime/context.h"

namespace longfold::cuda {

class Graph {
 public:
  /// The driver owns the result, which is valid until the capture ends. The context's mutex must not be held.
  static Graph& of_capture(std::shared_ptr<Context> context);
  /// Frees what the driver has let go of. Its callback may make no call of CUDA's, so it only puts them on a list.
  static void free_finished();

  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  cudaStream_t stream() const { return stream_; }
  void keep(std::shared_ptr<core::Buffer> buffer) { buffers_.push_back(std::move(buffer)); }
  /// With the context's mutex held.
  std::byte* allocate(std::size_t bytes);

 private:
  explicit Graph(std::shared_ptr<Context> context);

  std::shared_ptr<Context> context_;
  cudaStream_t stream_;
  std::vector<std::shared_ptr<core::Buffer>> buffers_;
  std::vector<std::span<std::byte>> allocations_;
  Graph* next_finished_ = nullptr;
};

}  // namespace longfold::cuda
