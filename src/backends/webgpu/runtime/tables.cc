#include "backends/webgpu/runtime/tables.h"

#include <bit>
#include <cmath>

#include "common/numbers.h"

namespace longfold::webgpu {

std::uint32_t Tables::add(std::span<const TableEntry> list) {
  const std::size_t start = entries_.size();
  entries_.insert(entries_.end(), list.begin(), list.end());
  return word(start);
}

std::uint32_t Tables::add_words(std::span<const std::byte> words) {
  if (words.empty()) return kNone;
  const std::size_t start = entries_.size();
  entries_.resize(start + core::ceil_div(words.size(), sizeof(TableEntry)));
  std::memcpy(&entries_[start], words.data(), words.size());
  return word(start);
}

RotationTables::RotationTables(Tables& tables, const core::SideFormat& format) {
  if (!format.is_quantized()) return;
  std::vector<TableEntry> masks(format.dim / 8);
  int byte = 0;
  for (const core::Stage& stage : format.stages()) {
    for (int round = 0; round < core::Rotation::kRounds; ++round, ++byte) {
      for (int j = 0; j < format.dim; ++j) {
        masks[j / 8][byte / 4] |= (stage.rotation.flips()[j] >> round & 1U) << (8 * (byte % 4) + j % 8);
      }
    }
  }
  flips = tables.add(masks);
  const std::span<const double> weights = format.stages()[0].rotation.hartley();
  hartley = tables.add_floats(std::vector<float>(weights.begin(), weights.end()));
}

RotaryTable::RotaryTable(Tables& tables, const core::Rotary* rotary) {
  if (rotary == nullptr) return;
  std::vector<TableEntry> entries(rotary->pairs());
  for (int pair = 0; pair < rotary->pairs(); ++pair) {
    const auto phase = [&](int position) { return (rotary->phase(pair, position) + (1U << 31)) >> 32; };
    const auto angle = static_cast<float>(rotary->angle(pair, 1));
    entries[pair] = to_entry(phase(1), phase(1024), std::bit_cast<std::uint32_t>(std::cos(angle)),
                             std::bit_cast<std::uint32_t>(std::sin(angle)));
  }
  table = tables.add(entries);
  split_pairs = rotary->split_pairs();
}

}  // namespace longfold::webgpu
