#include "cache/file/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <utility>

namespace longfold::file {

struct Checksum::State {
  State() { XXH3_64bits_reset(&hash); }

  XXH3_state_t hash{};
};

Checksum::Checksum() = default;
Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  if (!state_) state_ = std::make_unique<State>();
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
}

std::uint64_t Checksum::finish(std::span<const std::byte> last) {
  if (!state_) return XXH3_64bits(last.data(), last.size());
  add(last);
  return XXH3_64bits_digest(&std::exchange(state_, nullptr)->hash);
}

}  // namespace longfold::file
