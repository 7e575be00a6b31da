// The order of a quantized page on devices that multiply four bytes at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/format.h"

namespace longfold::core {

/// One head of one side of a page, as a matrix of `slices` by `columns` quads. A quad is four codes that attention
/// sums over, one in each byte of a word:
///
///            a quad is     a slice is            a column is
///   keys     4 dimensions  those of all tokens   a token
///   values   4 tokens      all their dimensions  a dimension
///
/// A row of `columns` words holds 8 / width slices, the first in the lowest bits of each byte, so that one shift and
/// one mask yield the operand of an integer dot product. Three-bit codes take two planes of rows: their low two bits,
/// and their high bit. After the codes come each stage's 64 bf16 scales, then the tail of the format.
struct QuadLayout {
  struct Plane {
    int width = 0;  ///< Bits of each code; zero for a plane that is not there.
    int rows = 0;
    std::size_t offset = 0;
    int pitch = width;  ///< Bits from one slice to the next,
    int first_bit = 0;  ///< of which this many belong to an earlier stage.

    int row_of(int slice) const { return slice * pitch / 8; }
    int shift_of(int slice) const { return slice * pitch % 8 + first_bit; }
  };
  struct StageParts {
    Plane low;
    Plane high;
    std::size_t scales_offset = 0;
  };

  /// With `kNibbles`, stages of three bits and of one share the nibbles of one plane, in the same space. That suits a
  /// device that looks a nibble up as fast as it masks a bit.
  enum class Packing : std::uint8_t { kPlanes, kNibbles };

  explicit QuadLayout(const SideFormat& format, Packing packing = Packing::kPlanes);

  std::size_t row_bytes() const { return std::size_t{4} * columns; }

  int slices;
  int columns;
  std::array<StageParts, kMaxStages> stages{};
  std::size_t tail_offset = 0;
  std::size_t head_bytes = 0;
};

/// Reorder one head between the quad layout and the plain one.
void quads_to_plain(const SideFormat& format, const std::byte* head, std::byte* plain,
                    QuadLayout::Packing packing = QuadLayout::Packing::kPlanes);
void plain_to_quads(const SideFormat& format, const std::byte* plain, std::byte* head,
                    QuadLayout::Packing packing = QuadLayout::Packing::kPlanes);

}  // namespace longfold::core
