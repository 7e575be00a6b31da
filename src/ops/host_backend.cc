#include "ops/host_backend.h"

#include <chrono>
#include <cstring>
#include <limits>
#include <new>

#include "common/text.h"
#include "ops/mapped_buffer.h"

namespace longfold::core {
namespace {

class HeapBuffer final : public Buffer {
 public:
  explicit HeapBuffer(std::size_t bytes) {
    host_ = static_cast<std::byte*>(::operator new(bytes, std::align_val_t{kCacheLineBytes}, std::nothrow));
    if (host_ == nullptr) throw OutOfMemory(text("out of memory: the host refused ", bytes, " bytes"));
  }
  ~HeapBuffer() override { ::operator delete(host_, std::align_val_t{kCacheLineBytes}); }
};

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
