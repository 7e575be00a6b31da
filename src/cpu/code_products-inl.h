// The matrix product of attention over codes. Levels go from the page to 16-bit multiply-adds without leaving the
// registers, and the queries or weights on the other side are rounded to 16-bit integers.
#if defined(LONGFOLD_CPU_CODE_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#undef LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#else
#define LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#endif

#include <algorithm>
#include <limits>

#include "core/quad_layout.h"
#include "cpu/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<std::int16_t> kShorts;
constexpr hn::ScalableTag<std::uint16_t> kFields;
using Shorts = hn::Vec<decltype(kShorts)>;
using Fields = hn::Vec<decltype(kFields)>;

/// A row of floats as `step` times integers. One byte for each would be too coarse for real queries, and would drop
/// the small weights beside a large one.
struct Rounding {
  float step;
  float sum;  ///< Of the integers.
};

/// No sum of products with levels overflows.
constexpr int kLargestInteger = std::numeric_limits<std::int32_t>::max() / (256 * core::kMaxDim);

/// Added before rounding, so that a long run of equal small weights rounds right on average and not all one way.
HWY_ALIGN constexpr float kDither[16] = {-15 / 32.0F, 1 / 32.0F,  -7 / 32.0F,  9 / 32.0F, -11 / 32.0F, 5 / 32.0F,
                                         -3 / 32.0F,  13 / 32.0F, -13 / 32.0F, 3 / 32.0F, -5 / 32.0F,  11 / 32.0F,
                                         -9 / 32.0F,  7 / 32.0F,  -1 / 32.0F,  15 / 32.0F};

/// Rounds a row that holds zeros from `count` up to a whole vector; no magnitude is above the lanes of `largest`.
/// Four integers (a, b, c, d) become the words (a, c), (b, d) and two that are not used, to match the even and the odd
/// bytes of a quad.
HWY_INLINE Rounding round_to_pairs(const float* row, int count, Floats largest, std::int32_t* pairs) {
  const Floats step = hn::Mul(hn::MaxOfLanes(kFloats, hn::Max(largest, splat(1e-30F))), splat(1.0F / kLargestInteger));
  const Floats gain = hn::Div(splat(1), step);
  const Floats shift = splat(0x1.8p23F);  // Adding it leaves the nearest integer in the low bits.
  Ints sum = hn::Zero(kInts);
  for (int j = 0; j < count; j += kLanes) {
    const Shorts whole = hn::BitCast(kShorts, hn::Add(hn::MulAdd(load(row + j), gain, load(kDither + j % 16)), shift));
    hn::StoreU(hn::BitCast(kInts, hn::OddEven(hn::ShiftRightBytes<6>(kShorts, whole), whole)), kInts, pairs + j);
    sum = hn::Add(sum, hn::PromoteEvenTo(kInts, whole));
  }
  return {hn::GetLane(step), static_cast<float>(hn::ReduceSum(kInts, sum))};
}

/// One stage of one side of a page, in `core::QuadLayout`.
class CodeMatrix {
 public:
  /// The distance between two rows of products, which has room for a last tile that overhangs.
  static constexpr int kStride = core::kMaxDim;

  CodeMatrix() = default;
  CodeMatrix(const core::QuadLayout& layout, int stage, const core::Grid& grid)
      : parts_(layout.stages[stage]),
        slices_(layout.slices),
        columns_(layout.columns),
        bits_(grid.bits),
        is_uniform_(grid.uniform) {
    if (bits_ > 4) return;
    std::ranges::copy(grid.levels, tables_[0]);
    for (int code = 0; code < 1 << bits_ && bits_ < 4; ++code)
      tables_[1][code % 4 * 4 + code / 4 * 2] = grid.levels[code];
  }

  /// Sets [kRows][kStride] `products` to the rows of `pairs` times the levels of the page at `head`.
  template <int kRows>
  void multiply(Rows<std::int32_t> pairs, const std::byte* head, Lookahead& ahead, std::int32_t* products) const {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(head);
    if (bits_ == 8) return multiply_as<kRows, 8, false>(pairs, bytes, ahead, products);
    if (bits_ == 4 && is_uniform_) return multiply_as<kRows, 4, false>(pairs, bytes, ahead, products);
    if (bits_ == 4) return multiply_as<kRows, 4, true>(pairs, bytes, ahead, products);
    if (bits_ == 3) return multiply_as<kRows, 3, true>(pairs, bytes, ahead, products);
    if (bits_ == 2) return multiply_as<kRows, 2, true>(pairs, bytes, ahead, products);
    multiply_as<kRows, 1, false>(pairs, bytes, ahead, products);
  }

 private:
  static constexpr int kVectors = 2;
  static_assert(kStride % (kVectors * kLanes) == 0);

  static HWY_INLINE Fields field(const std::uint8_t* at, int shift, int mask) {
    const Fields words = hn::BitCast(kFields, hn::LoadU(kBytes, at));
    const Fields moved = shift < 0 ? hn::ShiftLeftSame(words, -shift) : hn::ShiftRightSame(words, shift);
    return hn::And(moved, hn::Set(kFields, mask));
  }

  /// The levels of bytes 0 and 2 of a vector of quads, or of bytes 1 and 3. Once the loops are unrolled, all but the
  /// addresses is constant.
  template <int kBits, bool kHasTable>
  HWY_INLINE Shorts levels(const std::uint8_t* low, const std::uint8_t* high, int slice, int byte) const {
    if constexpr (!kHasTable) return hn::BitCast(kShorts, field(low, slice * kBits % 8 + 8 * byte, (1 << kBits) - 1));
    // Two-bit fields stay where they are in their nibble, with a table for each place. A third bit joins them there.
    const int place = kBits == 4 ? 0 : slice % 2;
    Fields codes = kBits == 4 ? field(low, slice % 2 * 4, 0x0F0F) : field(low, slice / 2 % 2 * 4, 0x0303 << 2 * place);
    if constexpr (kBits == 3) codes = hn::Or(codes, field(high, slice - 2 + place, 0x0404 >> place));
    const Bytes table = hn::LoadDup128(kBytes, tables_[place]);
    const Fields both = hn::BitCast(kFields, hn::TableLookupBytes(table, hn::BitCast(kBytes, codes)));
    return hn::BitCast(kShorts, byte == 0 ? hn::And(both, hn::Set(kFields, 0xFF)) : hn::ShiftRight<8>(both));
  }

  /// Arm sums a product's halves apart.
  struct Sum {
    Ints first;
    Ints second;

    HWY_INLINE void add_product(Shorts a, Shorts b) {
      first = hn::ReorderWidenMulAccumulate(kInts, a, b, first, second);
#if HWY_ARCH_X86 && HWY_COMPILER_GCC
      asm("" : "+v"(first.raw));  // Or else the compiler regroups the sums, and runs out of registers.
#endif
    }
  };

  template <int kRows, int kBits, bool kHasTable>
  HWY_NOINLINE void multiply_as(Rows<std::int32_t> pairs, const std::uint8_t* head, Lookahead& lookahead,
                                std::int32_t* products) const {
    constexpr int kLowBits = kBits == 3 ? 2 : kBits;
    constexpr int kPeriod = kBits % 2 == 1 ? 8 : std::max(8 / kBits, 2);  // Slices that take whole rows of each plane.
    constexpr int kBytesOfTwo = kVectors * kLanes * kBits;                // Slices always come in twos.
    const std::ptrdiff_t row_bytes = 4 * columns_;
    Lookahead ahead = lookahead;
    const int distance = ahead.pace<kBytesOfTwo>();
    for (int column = 0; column < columns_; column += kVectors * kLanes) {
      Sum sums[kRows][kVectors];
      for (auto& row : sums) std::fill_n(row, kVectors, Sum{hn::Zero(kInts), hn::Zero(kInts)});
      const std::uint8_t* low = head + parts_.low.offset + 4 * column;
      const std::uint8_t* high = head + parts_.high.offset + 4 * column;
      const std::int32_t* quad = pairs.data;
      for (const std::int32_t* end = quad + 4 * slices_; quad != end; high += kBits == 3 ? row_bytes : 0) {
#pragma GCC unroll 8
        for (int slice = 0; slice < kPeriod; ++slice, quad += 4) {
          if (slice % 2 == 0 && slice > 0 && quad == end) break;
          if (slice % 2 == 0) ahead.fetch<kBytesOfTwo>(distance);
#pragma GCC unroll 2
          for (int byte = 0; byte < 2; ++byte) {
            Shorts right[kVectors];
            for (int v = 0; v < kVectors; ++v) {
              right[v] = levels<kBits, kHasTable>(low + 4 * v * kLanes, high + 4 * v * kLanes, slice, byte);
            }
            for (int r = 0; r < kRows; ++r) {
              const Shorts left = hn::BitCast(kShorts, hn::Set(kInts, quad[r * pairs.stride + byte]));
              for (int v = 0; v < kVectors; ++v) sums[r][v].add_product(left, right[v]);
            }
          }
          if ((slice + 1) * kLowBits % 8 == 0) low += row_bytes;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows * kVectors; ++i) {
        const Sum& sum = sums[i / kVectors][i % kVectors];
        hn::Store(hn::RearrangeToOddPlusEven(sum.first, sum.second), kInts,
                  products + i / kVectors * kStride + column + i % kVectors * kLanes);
      }
    }
    lookahead = ahead;
  }

  alignas(16) std::uint8_t tables_[2][16] = {};
  core::QuadLayout::StageParts parts_;
  int slices_ = 0;
  int columns_ = 0;
  int bits_ = 0;
  bool is_uniform_ = false;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
