// The checksum of saved files: XXH3 with 64 bits and no seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace longfold::file {

/// It takes a few hundred bytes, but only from `add` to `finish`.
class Checksum {
 public:
  Checksum();
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  /// Of all that was added since the last time, and then `last`.
  std::uint64_t finish(std::span<const std::byte> last = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace longfold::file
