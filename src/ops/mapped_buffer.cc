#include "ops/mapped_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::core {

MappedBuffer::MappedBuffer(std::size_t bytes) : bytes_(bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw OutOfMemory(text("out of memory: the host refused ", bytes, " bytes"));
  host_ = static_cast<std::byte*>(memory);
  use_huge_pages();
}

MappedBuffer::~MappedBuffer() { munmap(host_, bytes_); }

void MappedBuffer::discard(std::size_t offset, std::size_t bytes) noexcept {
  const auto unit = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t begin = round_up(offset, unit);
  const std::size_t end = (offset + bytes) / unit * unit;
  if (begin >= end) return;
  advise_huge_pages(false);
  madvise(host_ + begin, end - begin, MADV_DONTNEED);
}

void MappedBuffer::advise_huge_pages(bool are_wanted) noexcept {
  if (std::exchange(has_huge_pages_, are_wanted) == are_wanted) return;
#ifdef MADV_HUGEPAGE
  madvise(host_, bytes_, are_wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

}  // namespace longfold::core
