#include "ops/host_backend.h"

#include <chrono>
#include <cstring>
#include <limits>
#include <new>

#include "common/text.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace longfold::core {
namespace {

[[noreturn]] void throw_out_of_memory(std::size_t bytes) {
  throw OutOfMemory(text("out of memory: the host refused ", bytes, " bytes"));
}

class HeapBuffer final : public Buffer {
 public:
  explicit HeapBuffer(std::size_t bytes) {
    host_ = static_cast<std::byte*>(::operator new(bytes, std::align_val_t{kCacheLineBytes}, std::nothrow));
    if (host_ == nullptr) throw_out_of_memory(bytes);
  }
  ~HeapBuffer() override { ::operator delete(host_, std::align_val_t{kCacheLineBytes}); }
};

#ifdef __linux__
/// A large buffer bypasses the heap, so that freeing it shrinks the process and huge pages can spare the TLB.
class MappedBuffer final : public Buffer {
 public:
  explicit MappedBuffer(std::size_t bytes) : bytes_(bytes) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw_out_of_memory(bytes);
    madvise(memory, bytes, MADV_HUGEPAGE);
    host_ = static_cast<std::byte*>(memory);
  }
  ~MappedBuffer() override { munmap(host_, bytes_); }

 private:
  std::size_t bytes_;
};
#endif

}  // namespace

std::unique_ptr<Buffer> allocate_on_host(std::size_t bytes, [[maybe_unused]] Lifetime lifetime) {
#ifdef __linux__
  const std::size_t large = lifetime == Lifetime::kLong ? std::size_t{256} << 10 : std::size_t{16} << 20;
  if (bytes >= large) return std::make_unique<MappedBuffer>(bytes + kCacheLineBytes);
#endif
  return std::make_unique<HeapBuffer>(bytes + kCacheLineBytes);
}

void HostBackend::upload(std::span<const std::byte> bytes, Location target) {
  std::memcpy(target.host(), bytes.data(), bytes.size());
}

void HostBackend::download(std::span<const Location> sources, std::size_t bytes_each, std::byte* target) {
  for (const Location& source : sources) {
    std::memcpy(target, source.host(), bytes_each);
    target += bytes_each;
  }
}

void HostBackend::copy(Location source, Location target, std::size_t bytes) {
  std::memcpy(target.host(), source.host(), bytes);
}

double HostBackend::time(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::size_t HostBackend::device_buffer_limit() const { return std::numeric_limits<std::size_t>::max() / 2; }

}  // namespace longfold::core
