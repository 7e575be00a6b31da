// A large buffer on the host. It bypasses the heap, so that huge pages can spare the TLB, and so that the process
// shrinks when all or part of it is given up.
#pragma once

#include <cstddef>

#include "ops/backend.h"

namespace longfold::core {

class MappedBuffer final : public Buffer {
 public:
  /// Throws `OutOfMemory`.
  explicit MappedBuffer(std::size_t bytes);
  ~MappedBuffer() override;

  /// Gives the system the memory behind a range, whose contents are lost. The next write there takes new memory.
  void discard(std::size_t offset, std::size_t bytes) noexcept;
  /// A discard ends this, since the system would fill the gaps again to make huge pages.
  void use_huge_pages() noexcept { advise_huge_pages(true); }

 private:
  void advise_huge_pages(bool are_wanted) noexcept;

  std::size_t bytes_;
  bool has_huge_pages_ = false;
};

}  // namespace longfold::core
