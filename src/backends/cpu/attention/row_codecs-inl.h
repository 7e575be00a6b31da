// The ways in which a token's row of a tensor may be stored. Each turns a block of it into vectors of f32.
#if defined(LONGFOLD_CPU_ROW_CODECS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_ROW_CODECS_INL_H
#undef LONGFOLD_CPU_ROW_CODECS_INL_H
#else
#define LONGFOLD_CPU_ROW_CODECS_INL_H
#endif

#include <cstddef>
#include <cstdint>

#include "backends/cpu/runtime/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

// A codec's block is `kColumns` elements in `kBytes`, and `vector(block, column)` reads those from a column of it.

template <typename T>
struct PlainCodec {
  static constexpr int kColumns = 16;
  static constexpr int kBytes = kColumns * sizeof(T);

  static HWY_INLINE Floats vector(const std::byte* block, int column) {
    return load(reinterpret_cast<const T*>(block) + column);
  }
};

/// The f16 that begins a block of ggml, in every lane.
HWY_INLINE Floats block_scale(const std::byte* block) {
  const hn::Rebind<std::uint16_t, decltype(kFloats)> words;
  return widen(hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kFloats)>(),
                           hn::Set(words, core::read_as<std::uint16_t>(block))));
}

/// A scale, and a signed byte for each element.
struct Q8Codec {
  static constexpr int kColumns = 32;
  static constexpr int kBytes = 2 + kColumns;

  static HWY_INLINE Floats vector(const std::byte* block, int column) {
    return hn::Mul(load(reinterpret_cast<const std::int8_t*>(block) + 2 + column), block_scale(block));
  }
};

/// A scale, and 16 bytes with the first 16 elements in their low halves. An element is its code less 8.
struct Q4Codec {
  static constexpr int kColumns = 32;
  static constexpr int kBytes = 2 + kColumns / 2;

  static HWY_INLINE Floats vector(const std::byte* block, int column) {
    const hn::Rebind<std::uint8_t, decltype(kInts)> narrow;
    const Ints bytes =
        hn::PromoteTo(kInts, hn::LoadU(narrow, reinterpret_cast<const std::uint8_t*>(block) + 2 + column % 16));
    const Ints codes = column < 16 ? hn::And(bytes, hn::Set(kInts, 15)) : hn::ShiftRight<4>(bytes);
    if constexpr (kLanes == 16) {
      return hn::TableLookupLanes(hn::Mul(hn::Iota(kFloats, -8), block_scale(block)),
                                  hn::IndicesFromVec(kFloats, codes));
    }
    return hn::Mul(hn::ConvertTo(kFloats, hn::Sub(codes, hn::Set(kInts, 8))), block_scale(block));
  }
};

/// A matrix for the products, [token][dim], whose rows lie anywhere.
template <typename Codec>
struct CodedRows {
  const std::byte* const* rows;
  std::ptrdiff_t offset = 0;  ///< Of the first block.
  int first = 0;              ///< The first column, within that block.

  static constexpr int bytes_of(int columns) { return core::ceil_div(columns * Codec::kBytes, Codec::kColumns); }
  CodedRows from(int row) const { return {rows + row}; }
  /// `column` is a multiple of `kWidth`.
  template <int kWidth>
  HWY_INLINE CodedRows strip(int column) const {
    return {rows, column / Codec::kColumns * Codec::kBytes, kWidth < Codec::kColumns ? column % Codec::kColumns : 0};
  }
  HWY_INLINE Floats vector(int column) const {
    return Codec::vector(*rows + offset + column / Codec::kColumns * Codec::kBytes, first + column % Codec::kColumns);
  }
  HWY_INLINE void next_row() { ++rows; }
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
