// Working memory that a thread keeps from call to call.
#pragma once

#include <cstddef>
#include <memory>

#include "ops/host_backend.h"

namespace longfold::cpu {

template <typename T>
class Scratch {
 public:
  /// At least `count` elements, aligned for any vector and with room for one more after them. Contents are unset.
  T* get(std::size_t count) {
    if (count > capacity_ || !buffer_) {
      buffer_ = core::allocate_on_host(count * sizeof(T), core::Lifetime::kLong);
      capacity_ = count;
    }
    return reinterpret_cast<T*>(buffer_->host());
  }

 private:
  std::unique_ptr<core::Buffer> buffer_;
  std::size_t capacity_ = 0;
};

}  // namespace longfold::cpu
