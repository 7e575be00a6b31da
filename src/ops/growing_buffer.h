// A buffer that can move to more memory. Every `Location` in it stays valid.
#pragma once

#include <cstddef>
#include <memory>

#include "ops/backend.h"

namespace longfold::core {

class GrowingBuffer : public Buffer {
 public:
  /// Whether kernels read one large buffer so much faster than several that a copy pays.
  virtual bool prefers_to_grow() const = 0;
  /// Copies its first `bytes` to another buffer of its device, frees its own memory, and stands for that one from then
  /// on.
  virtual void move_into(std::shared_ptr<Buffer> larger, std::size_t bytes) = 0;
};

}  // namespace longfold::core
