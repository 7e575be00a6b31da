// Reads the codes of a page as levels of one or two bytes, the operands of the products over codes.
#if defined(LONGFOLD_CPU_LEVELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_LEVELS_INL_H
#undef LONGFOLD_CPU_LEVELS_INL_H
#else
#define LONGFOLD_CPU_LEVELS_INL_H
#endif

#include <algorithm>
#include <utility>

#include "backends/cpu/attention/products-inl.h"
#include "formats/quad_layout.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<std::int16_t> kShorts;
constexpr hn::ScalableTag<std::uint16_t> kFields;
using Shorts = hn::Vec<decltype(kShorts)>;
using Fields = hn::Vec<decltype(kFields)>;

/// Levels are read a strip of columns at a time. A last strip may overhang, at most into the scales.
constexpr int kStripVectors = 2;
constexpr int kStripColumns = kStripVectors * kLanes;

/// VNNI multiplies a quad of bytes as it lies. Elsewhere a quad is read in two parts, as 16-bit levels: those of bytes
/// 0 and 2, and then those of bytes 1 and 3.
constexpr bool kMultipliesBytes = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
constexpr int kQuadParts = kMultipliesBytes ? 1 : 2;

/// One part of a quad for each column of a strip.
struct StripLevels {
  Fields vectors[kStripVectors];
};

/// One stage of one side of the pages of a format, in `core::QuadLayout`.
struct CodeShape {
  CodeShape() = default;
  CodeShape(const core::QuadLayout& layout, int stage, const core::Grid& grid)
      : parts(layout.stages[stage]),
        depth(4 * layout.slices),
        columns(layout.columns),
        bits(parts.low.pitch + parts.high.pitch),
        is_uniform(grid.uniform && bits == grid.bits) {
    for (int field = 0; field < 16; ++field)
      tables[0][field] = grid.levels[(field >> parts.low.first_bit) % (1 << grid.bits)];
    for (int code = 0; bits < 4 && code < 1 << bits; ++code) tables[1][code % 4 * 4 + code / 4 * 2] = grid.levels[code];
  }

  /// Two-bit fields stay where they are in their nibble, with a table for each place. A third bit joins them there.
  alignas(16) std::uint8_t tables[2][16] = {};
  core::QuadLayout::StageParts parts;
  int depth = 0;  ///< A multiple of 8.
  int columns = 0;
  int bits = 0;  ///< That are read for each code, which may include those of the other stage.
  bool is_uniform = false;
};

/// The codes where they lie.
template <int kBits, bool kHasTable>
struct PackedLevels {
  const CodeShape& shape;
  const std::uint8_t* head;

  /// Calls visit(index, levels) down the strip at `column`. The index is that of the part's first code in its column.
  template <typename Visit>
  HWY_INLINE void walk(int column, Lookahead& ahead, const Visit& visit) const {
    constexpr int kLowBits = kBits == 3 ? 2 : kBits;
    constexpr int kPeriod = kBits % 2 == 1 ? 8 : std::max(8 / kBits, 2);  // Slices that take whole rows of each plane.
    const int distance = ahead.pace<kStripColumns * kBits>();
    const std::ptrdiff_t row_bytes = 4 * shape.columns;
    const std::ptrdiff_t depth = shape.depth;
    const std::uint8_t* low = head + shape.parts.low.offset + 4 * column;
    const std::uint8_t* high = head + shape.parts.high.offset + 4 * column;
    for (std::ptrdiff_t index = 0; index != depth; high += kBits == 3 ? row_bytes : 0) {
#pragma GCC unroll 8
      for (int slice = 0; slice < kPeriod; ++slice, index += 4) {
        if (slice % 2 == 0 && slice > 0 && index == depth) return;
        if (slice % 2 == 0) ahead.fetch<kStripColumns * kBits, Into::kL2>(distance);
#pragma GCC unroll 2
        for (int part = 0; part < kQuadParts; ++part) {
          visit(index + part, StripLevels{{levels(low, high, slice, part),
                                           levels(low + 4 * kLanes, high + 4 * kLanes, slice, part)}});
        }
        if ((slice + 1) * kLowBits % 8 == 0) low += row_bytes;
      }
    }
  }

  static HWY_INLINE Fields field(const std::uint8_t* at, int shift, int mask) {
    const Bytes bytes = hn::LoadU(kBytes, at);
    if (kMultipliesBytes && shift == 4 && mask == 0x0F0F) {
      return hn::BitCast(kFields, hn::ShiftRight<4>(bytes));  // These CPUs do it in one instruction.
    }
    const Fields words = hn::BitCast(kFields, bytes);
    const Fields moved = shift < 0 ? hn::ShiftLeftSame(words, -shift) : hn::ShiftRightSame(words, shift);
    return mask == 0xFFFF >> std::max(shift, 0) ? moved : hn::And(moved, hn::Set(kFields, mask));
  }

  /// Once the loops are unrolled, all but the addresses is constant.
  HWY_INLINE Fields levels(const std::uint8_t* low, const std::uint8_t* high, int slice, int part) const {
    if constexpr (!kHasTable) {
      return field(low, slice * kBits % 8 + 8 * part, ((1 << kBits) - 1) * (kMultipliesBytes ? 0x0101 : 1));
    }
    const int place = kBits == 4 ? 0 : slice % 2;
    Fields codes = kBits == 4 ? field(low, slice % 2 * 4, 0x0F0F) : field(low, slice / 2 % 2 * 4, 0x0303 << 2 * place);
    if constexpr (kBits == 3) codes = hn::Or(codes, field(high, slice - 2 + place, 0x0404 >> place));
    const Bytes table = hn::LoadDup128(kBytes, shape.tables[place]);
    const Fields both = hn::BitCast(kFields, hn::TableLookupBytes(table, hn::BitCast(kBytes, codes)));
    if constexpr (kMultipliesBytes) return both;
    return part == 0 ? hn::And(both, hn::Set(kFields, 0xFF)) : hn::ShiftRight<8>(both);
  }
};

/// Calls body(levels) with the `PackedLevels` of the page at `head`.
template <typename Body>
HWY_INLINE void with_packed_levels(const CodeShape& shape, const std::uint8_t* head, const Body& body) {
  if (shape.bits == 8) return body(PackedLevels<8, false>{shape, head});
  if (shape.bits == 4 && shape.is_uniform) return body(PackedLevels<4, false>{shape, head});
  if (shape.bits == 4) return body(PackedLevels<4, true>{shape, head});
  if (shape.bits == 3) return body(PackedLevels<3, true>{shape, head});
  if (shape.bits == 2) return body(PackedLevels<2, true>{shape, head});
  body(PackedLevels<1, false>{shape, head});
}

/// Levels that were stored as they came, for a page that is read more than once.
struct UnpackedLevels {
  const CodeShape& shape;
  std::uint16_t* tile;  ///< [strip][quad][part][column of the strip][2]

  template <typename Packed>
  HWY_NOINLINE void fill(Packed packed, Lookahead& lookahead) const {
    Lookahead ahead = lookahead;
    std::uint16_t* to = tile;
    for (int column = 0; column < shape.columns; column += kStripColumns) {
      packed.walk(column, ahead, [&](std::ptrdiff_t, StripLevels levels) HWY_ATTR {
        for (const Fields vector : levels.vectors) hn::Store(vector, kFields, std::exchange(to, to + 2 * kLanes));
      });
    }
    lookahead = ahead;
  }

  template <typename Visit>
  HWY_INLINE void walk(int column, Lookahead& ahead, const Visit& visit) const {
    const int distance = core::ceil_div(ahead.pace<kStripColumns * 8>() * shape.bits, 8);
    const std::ptrdiff_t depth = shape.depth;
    const std::uint16_t* from = tile + column * depth * kQuadParts / 2;
    for (std::ptrdiff_t index = 0; index != depth; index += 8) {
      ahead.fetch<kStripColumns * 8, Into::kL2>(distance);
#pragma GCC unroll 4
      for (int i = 0; i < 2 * kQuadParts; ++i, from += 2 * kStripColumns) {
        visit(index + i / kQuadParts * 4 + i % kQuadParts,
              StripLevels{{hn::Load(kFields, from), hn::Load(kFields, from + 2 * kLanes)}});
      }
    }
  }
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
