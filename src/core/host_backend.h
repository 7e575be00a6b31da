// The memory half of a back end that computes in the host's own memory.
#pragma once

#include "core/backend.h"

namespace longfold::core {

/// Results are made and freed at every step, and memory that is mapped afresh costs a fault for each of its pages.
enum class Lifetime : std::uint8_t { kShort, kLong };

/// Aligned to a cache line, with one more line after its end that vector loads may stray into. Throws `OutOfMemory`.
std::unique_ptr<Buffer> allocate_on_host(std::size_t bytes, Lifetime lifetime);

class HostBackend : public Backend {
 public:
  using Backend::Backend;

  bool uses_host_memory() const final { return true; }
  void upload(std::span<const std::byte> bytes, Location target) final;
  void download(std::span<const Location> sources, std::size_t bytes_each, std::byte* target) final;
  void copy(Location source, Location target, std::size_t bytes) final;
  double time(const std::function<void()>& work) final;

 protected:
  std::size_t device_buffer_limit() const final;
  std::unique_ptr<Buffer> allocate_buffer(std::size_t bytes) final { return allocate_on_host(bytes, Lifetime::kLong); }
};

}  // namespace longfold::core
