#include "formats/quad_layout.h"

#include <cstring>
#include <utility>
#include <vector>

#include "common/numbers.h"
#include "formats/plain_layout.h"

namespace longfold::core {
namespace {

using Codes = std::vector<std::uint8_t>;  ///< A byte for each code of one stage of a head.

/// Between [token][dim] and [slice][column][4].
template <Towards kTarget>
Codes reorder_codes(const SideFormat& format, const Codes& codes) {
  Codes result(codes.size());
  const auto copy = [source = codes.data(), target = result.data()](int plain, int quads, std::size_t bytes) {
    std::memcpy(target + (kTarget == Towards::kPlain ? plain : quads),
                source + (kTarget == Towards::kPlain ? quads : plain), bytes);
  };
  const int dim = format.dim;
  if (format.side == Side::kKeys) {
    for (int token = 0; token < kPageTokens; ++token) {
      for (int j = 0; j < dim; j += 4) copy(token * dim + j, j * kPageTokens + 4 * token, 4);
    }
  } else {
    for (int token = 0; token < kPageTokens; token += 4) {
      for (int j = 0; j < dim; ++j) {
        for (int i = 0; i < 4; ++i) copy((token + i) * dim + j, token * dim + 4 * j + i, 1);
      }
    }
  }
  return result;
}

/// Calls `visit(stored, first, shift, mask, place)` for each slice of each plane. The row at byte `stored` of the head
/// has, from bit `shift` of each byte, the bits from `place` up of the codes that begin at `first`.
template <typename Visit>
void for_each_field(const QuadLayout& quads, const QuadLayout::StageParts& parts, Visit visit) {
  for (const auto& [plane, place] : {std::pair(parts.low, 0), std::pair(parts.high, parts.low.width)}) {
    for (int slice = 0; plane.width > 0 && slice < quads.slices; ++slice) {
      visit(plane.offset + plane.row_of(slice) * quads.row_bytes(), slice * quads.row_bytes(), plane.shift_of(slice),
            (1U << plane.width) - 1, place);
    }
  }
}

}  // namespace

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
  for (int stage = 0; stage < std::ssize(format.stages()); ++stage) {
    const QuadLayout::StageParts& parts = quads.stages[stage];
    Codes in_quads(kPageTokens * format.dim);
    for_each_field(quads, parts, [&](std::size_t stored, std::size_t first, int shift, unsigned mask, int place) {
      const auto* source = reinterpret_cast<const std::uint8_t*>(head + stored);
      std::uint8_t* target = &in_quads[first];
      for (std::size_t i = 0, end = quads.row_bytes(); i < end; ++i) target[i] |= (source[i] >> shift & mask) << place;
    });
    const Codes codes = reorder_codes<Towards::kPlain>(format, in_quads);
    for (int token = 0; token < kPageTokens; ++token) {
      rows.put_stage(plain + token * rows.row_bytes(), stage, &codes[token * format.dim],
                     read_as<std::uint16_t>(head + parts.scales_offset + 2 * token));
    }
  }
  std::memcpy(plain + rows.tail_offset(), head + quads.tail_offset, format.tail_bytes());
}

void plain_to_quads(const SideFormat& format, const std::byte* plain, std::byte* head, QuadLayout::Packing packing) {
  const QuadLayout quads(format, packing);
  const PlainLayout rows(format);
  std::memset(head, 0, quads.tail_offset);
  for (int stage = 0; stage < std::ssize(format.stages()); ++stage) {
    const QuadLayout::StageParts& parts = quads.stages[stage];
    Codes codes(kPageTokens * format.dim);
    for (int token = 0; token < kPageTokens; ++token) {
      write_as(head + parts.scales_offset + 2 * token,
               rows.get_stage(plain + token * rows.row_bytes(), stage, &codes[token * format.dim]));
    }
    const Codes in_quads = reorder_codes<Towards::kDevice>(format, codes);
    for_each_field(quads, parts, [&](std::size_t stored, std::size_t first, int shift, unsigned mask, int place) {
      const std::uint8_t* source = &in_quads[first];
      auto* target = reinterpret_cast<std::uint8_t*>(head + stored);
      for (std::size_t i = 0, end = quads.row_bytes(); i < end; ++i) target[i] |= (source[i] >> place & mask) << shift;
    });
  }
  std::memcpy(head + quads.tail_offset, plain + rows.tail_offset(), format.tail_bytes());
}

}  // namespace longfold::core
