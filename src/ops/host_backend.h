// The memory half of a back end that computes in the host's own memory.
#pragma once

#include "ops/backend.h"
#include "ops/host_paged.h"

namespace longfold::core {

constexpr std::size_t kCacheLineBytes = 64;

/// Results are made and freed at every step, and memory that is mapped afresh costs a fault for each of its pages.
enum class Lifetime : std::uint8_t { kShort, kLong };

/// Aligned to a cache line, with one more line after its end that vector loads may stray into. Throws `OutOfMemory`.
std::unique_ptr<Buffer> allocate_on_host(std::size_t bytes, Lifetime lifetime);

/// The caller's own memory.
class BorrowedHostBuffer final : public Buffer {
 public:
  explicit BorrowedHostBuffer(std::byte* data) { host_ = data; }
};

class HostBackend : public Backend {
 public:
  using Backend::Backend;

  bool uses_host_memory() const final { return true; }
  void upload(std::span<const std::byte> bytes, Location target) final;
  void download(std::span<const Location> sources, std::size_t bytes_each, std::byte* target) final;
  void copy(Location source, Location target, std::size_t bytes) final;
  PagedBackend& paged() final { return paged_; }
  double time(const std::function<void()>& work) final;

 protected:
  std::size_t device_buffer_limit() const final;
  std::unique_ptr<Buffer> allocate_buffer(std::size_t bytes) final { return allocate_on_host(bytes, Lifetime::kLong); }

 private:
  HostPaged paged_{*this};
};

}  // namespace longfold::core
