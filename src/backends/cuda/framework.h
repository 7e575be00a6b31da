// A framework in the same process, such as PyTorch, whose streams and caching allocator the CUDA back end then shares.
#pragma once

#include <cstddef>
#include <memory>

#include "longfold/tensor.h"

namespace longfold::cuda {

class Framework {
 public:
  /// Memory for work on the stream that was current when it was taken. Letting go of `owner` frees it in that stream's
  /// order.
  struct Memory {
    void* address = nullptr;
    std::shared_ptr<void> owner;
  };

  Framework() = default;
  Framework(const Framework&) = delete;
  Framework& operator=(const Framework&) = delete;
  virtual ~Framework() = default;

  /// This thread's `cudaStream_t`.
  virtual void* current_stream(int ordinal) const noexcept = 0;
  /// For pools and working memory. It is called with locks held, and throws `OutOfMemory`.
  virtual Memory allocate(int ordinal, std::size_t bytes) const = 0;
  /// For a row-major result, which the framework's users may be handed as one of its own tensors.
  virtual Memory allocate_tensor(int ordinal, DType dtype, const Shape& shape) const = 0;
};

/// From now on and for all threads, in place of `use_stream` and Longfold's own memory pool. It must never be
/// destroyed.
void use_framework(const Framework& framework);
/// The owner that `allocate_tensor` gave for a tensor's memory, or null.
void* framework_owner(const Tensor& tensor);

}  // namespace longfold::cuda
