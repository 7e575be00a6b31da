// The buffers of pages that one dispatch binds.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/backend.h"

namespace longfold::webgpu {

class SlabList {
 public:
  explicit SlabList(std::size_t capacity) : capacity_(capacity) {}

  bool can_take(const core::Buffer* slab) const {
    return slabs_.size() < capacity_ || std::ranges::count(slabs_, slab) != 0;
  }
  /// The index by which a kernel names the slab.
  std::uint32_t take(const core::Buffer* slab) {
    const auto index = static_cast<std::uint32_t>(std::ranges::find(slabs_, slab) - slabs_.begin());
    if (index == slabs_.size()) slabs_.push_back(slab);
    return index;
  }
  const std::vector<const core::Buffer*>& slabs() const { return slabs_; }

 private:
  std::size_t capacity_;
  std::vector<const core::Buffer*> slabs_;
};

}  // namespace longfold::webgpu
