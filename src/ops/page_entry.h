// A page of a list that lies in a device's memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace longfold::core {

/// The first `count` tokens of a page. Its values lie at a distance from its keys that is the same for the whole list.
struct alignas(16) PageEntry {
  std::byte* keys;
  std::int32_t position;  ///< Of the first token.
  std::int32_t count;

  bool operator==(const PageEntry&) const = default;
};

}  // namespace longfold::core
