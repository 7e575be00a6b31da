// GPU memory, from the framework or else from a context's own pool.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

namespace longfold::cuda {

struct Allocation {
  std::byte* address = nullptr;
  std::size_t bytes = 0;          ///< Zero for a framework's memory within a graph, which no stream need wait for.
  cudaStream_t stream = nullptr;  ///< Where it was taken.
  std::shared_ptr<void> owner{};  ///< The framework's.
};

}  // namespace longfold::cuda
