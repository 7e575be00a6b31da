#include "core/quad_layout.h"

#include <cstring>

#include "core/numbers.h"
#include "core/plain_layout.h"

namespace longfold::core {

QuadLayout::QuadLayout(const SideFormat& format, Packing packing)
    : slices((format.side == Side::kKeys ? format.dim : kPageTokens) / 4),
      columns(format.side == Side::kKeys ? kPageTokens : format.dim) {
  const auto add_plane = [&](int width) {
    const Plane plane{width, ceil_div(slices * width, 8), head_bytes};
    head_bytes += plane.rows * row_bytes();
    return plane;
  };
  const std::size_t count = format.stages().size();
  for (std::size_t stage = 0; stage < count; ++stage) {
    const int bits = format.stages()[stage].grid.bits;
    stages[stage].low = add_plane(bits == 3 ? 2 : bits);
    stages[stage].high = add_plane(bits == 3 ? 1 : 0);
  }
  if (packing == Packing::kNibbles && stages[0].high.width == 1 && stages[1].low.width == 1) {
    stages[0] = {.low = {.width = 3, .rows = slices / 2, .pitch = 4}, .high = {}};
    stages[1] = {.low = {.width = 1, .rows = slices / 2, .pitch = 4, .first_bit = 3}, .high = {}};
  }
  for (std::size_t stage = 0; stage < count; ++stage) {
    stages[stage].scales_offset = head_bytes;
    head_bytes += std::size_t{2} * kPageTokens;
  }
  tail_offset = head_bytes;
  head_bytes += format.tail_bytes();
}

void quads_to_plain(const SideFormat& format, const std::byte* head, std::byte* plain, QuadLayout::Packing packing) {
  const QuadLayout quads(format, packing);
  const PlainLayout rows(format);
  const auto field = [&](const QuadLayout::Plane& plane, int token, int j) -> unsigned {
    if (plane.width == 0) return 0;
    const int summed = format.side == Side::kKeys ? j : token;
    const int column = format.side == Side::kKeys ? token : j;
    const std::byte byte = head[plane.offset + plane.row_of(summed / 4) * quads.row_bytes() + 4 * column + summed % 4];
    return static_cast<unsigned>(byte) >> plane.shift_of(summed / 4) & ((1U << plane.width) - 1);
  };
  std::array<std::uint8_t, kMaxDim> codes{};
  for (int stage = 0; stage < std::ssize(format.stages()); ++stage) {
    const auto& [low, high, scales_offset] = quads.stages[stage];
    for (int token = 0; token < kPageTokens; ++token) {
      for (int j = 0; j < format.dim; ++j) {
        codes[j] = static_cast<std::uint8_t>(field(low, token, j) | field(high, token, j) << low.width);
      }
      rows.put_stage(plain + token * rows.row_bytes(), stage, codes.data(),
                     read_as<std::uint16_t>(head + scales_offset + 2 * token));
    }
  }
  std::memcpy(plain + rows.tail_offset(), head + quads.tail_offset, format.tail_bytes());
}

}  // namespace longfold::core
