// The lists that the host makes for a dispatch: a kernel's `tables`.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "formats/format.h"

namespace longfold::webgpu {

using TableEntry = std::array<std::uint32_t, 4>;

/// `NONE` in lib/common.wgsl.
constexpr std::uint32_t kNone = 0xFFFFFFFF;

constexpr std::uint32_t word(std::integral auto value) { return static_cast<std::uint32_t>(value); }

constexpr TableEntry to_entry(auto a, auto b, auto c, auto d) { return {word(a), word(b), word(c), word(d)}; }

/// A kernel's `params` refer to the lists by what these calls return.
class Tables {
 public:
  static constexpr std::size_t kMaxEntries = 64'000;

  explicit Tables(std::vector<TableEntry>& entries) : entries_(entries) {}

  std::uint32_t add(std::span<const TableEntry> list);
  /// Four to an entry, for `table_word`; `kNone` if there are none.
  std::uint32_t add_words(std::span<const std::byte> words);
  std::uint32_t add_floats(std::span<const float> floats) { return add_words(std::as_bytes(floats)); }

 private:
  std::vector<TableEntry>& entries_;
};

/// The tables of lib/rotation.wgsl.
struct RotationTables {
  static constexpr std::size_t kMaxEntries = core::kMaxDim / 8 + core::kMaxDim / 32 + 1;

  RotationTables() = default;
  RotationTables(Tables& tables, const core::SideFormat& format);

  std::uint32_t flips = 0;
  std::uint32_t hartley = 0;
};

/// `Rotary` in lib/rope.wgsl.
struct RotaryTable {
  static constexpr std::size_t kMaxEntries = core::kMaxDim / 2;

  RotaryTable() = default;
  /// Adds nothing if `rotary` is null.
  RotaryTable(Tables& tables, const core::Rotary* rotary);

  std::uint32_t table = 0;
  std::uint32_t split_pairs = 0;
  std::array<std::uint32_t, 2> unused{};
};

}  // namespace longfold::webgpu
