// The matrix product of attention over codes: their levels times queries or weights, rounded to 16-bit integers.
#if defined(LONGFOLD_CPU_CODE_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#undef LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#else
#define LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#endif

#include <limits>

#include "backends/cpu/attention/block_lanes-inl.h"
#include "backends/cpu/attention/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// A row of floats as `step` times integers. One byte for each would be too coarse for real queries, and would drop
/// the small weights beside a large one.
struct Rounding {
  float step;
  float sum;  ///< Of the integers.
};

/// No sum of products with levels overflows.
constexpr int kLargestInteger = std::numeric_limits<std::int32_t>::max() / (256 * core::kMaxDim);

/// A row whose elements are all smaller is rounded as if one were this large.
constexpr float kLeastRounded = 1e-30F;

/// Added before rounding, so that a long run of equal small weights rounds right on average and not all one way.
HWY_ALIGN constexpr float kDither[16] = {-15 / 32.0F, 1 / 32.0F,  -7 / 32.0F,  9 / 32.0F, -11 / 32.0F, 5 / 32.0F,
                                         -3 / 32.0F,  13 / 32.0F, -13 / 32.0F, 3 / 32.0F, -5 / 32.0F,  11 / 32.0F,
                                         -9 / 32.0F,  7 / 32.0F,  -1 / 32.0F,  15 / 32.0F};

/// Adding it leaves the nearest integer in the low bits. A low byte that counts as signed lacks 256 from 128 up, so the
/// offset carries that into the high byte.
constexpr float kRounder = 0x1.8p23F + (kMultipliesBytes ? 128 : 0);

/// Four integers (a, b, c, d), each plus `kRounder`, become a pair of words and two that are not used. The pair is
/// (a, c) and (b, d), to match the parts of a quad; or for products of bytes, the four low ones and the four high ones.
HWY_INLINE Ints to_pairs(Floats rounded) {
  if constexpr (kMultipliesBytes) {
    const Bytes order = hn::Dup128VecFromValues(kBytes, 0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
    const Ints digits = hn::Xor(hn::BitCast(kInts, rounded), hn::Set(kInts, 128));
    return hn::BitCast(kInts, hn::TableLookupBytes(hn::BitCast(kBytes, digits), order));
  }
  const Shorts whole = hn::BitCast(kShorts, rounded);
  return hn::BitCast(kInts, hn::OddEven(hn::ShiftRightBytes<6>(kShorts, whole), whole));
}

/// Rounds rows that hold zeros from `count` up to a whole vector; no magnitude is above the lanes of a row's `largest`.
/// Their pairs lie as far apart as they do.
template <int kRows>
HWY_INLINE void round_to_pairs(Rows<float> rows, int count, const Floats* largest, std::int32_t* pairs,
                               Rounding* roundings) {
  const Floats peaks = join_lanes<kRows>(largest, [](Floats a, Floats b) HWY_ATTR { return hn::Max(a, b); });
  const Floats step = hn::Mul(hn::Max(peaks, splat(kLeastRounded)), splat(1.0F / kLargestInteger));
  const BlockFloats steps(step);
  const BlockFloats gains(hn::Div(splat(1), step));
  const Floats rounder = splat(kRounder);
  Floats sums[kRows];
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    const Floats gain = splat(gains[r]);
    Ints sum = hn::Zero(kInts);
    for (int j = 0; j < count; j += kLanes) {
      const Floats whole =
          hn::Add(hn::MulAdd(load(rows.data + r * rows.stride + j), gain, load(kDither + j % 16)), rounder);
      hn::StoreU(to_pairs(whole), kInts, pairs + r * rows.stride + j);
      sum = hn::Add(sum, hn::BitCast(kInts, whole));  // It may wrap around.
    }
    const Ints excess = hn::Mul(hn::BitCast(kInts, rounder), hn::Set(kInts, core::ceil_div(count, kLanes)));
    sums[r] = hn::ConvertTo(kFloats, hn::Sub(sum, excess));
  }
  const BlockFloats totals(add_lanes<kRows>(sums));  // They are below 2^24, and so exact.
  for (int r = 0; r < kRows; ++r) roundings[r] = {steps[r], totals[r]};
}

/// The distance between two rows of products, which has room for a last strip that overhangs.
constexpr int kProductStride = core::kMaxDim;
static_assert(kProductStride % kStripColumns == 0);

/// Products of bytes are summed apart for the low and the high ones, and Arm sums the halves of a vector apart.
struct ProductSum {
  Ints first;
  Ints second;

  HWY_INLINE Ints total() const {
    return kMultipliesBytes ? hn::Add(first, hn::ShiftLeft<8>(second)) : hn::RearrangeToOddPlusEven(first, second);
  }
};

/// Adds the products of a quad's low bytes and of its high ones to the sums of a strip.
HWY_INLINE void add_byte_products(const std::int32_t* pair, const StripLevels& levels, ProductSum* sums) {
  const hn::ScalableTag<std::int8_t> digits;
  const auto low = hn::BitCast(digits, hn::Set(kInts, pair[0]));
  const auto high = hn::BitCast(digits, hn::Set(kInts, pair[1]));
  for (int v = 0; v < kStripVectors; ++v) {
    const Bytes right = hn::BitCast(kBytes, levels.vectors[v]);
    sums[v].first = hn::SumOfMulQuadAccumulate(kInts, right, low, sums[v].first);
    sums[v].second = hn::SumOfMulQuadAccumulate(kInts, right, high, sums[v].second);
    keep_in_register(sums[v].first);
    keep_in_register(sums[v].second);
  }
}

/// Adds the products of two 16-bit integers to the sums of a strip.
HWY_INLINE void add_short_products(const std::int32_t& word, const StripLevels& levels, ProductSum* sums) {
#if HWY_TARGET == HWY_AVX2 && HWY_COMPILER_GCC
  // Sixteen registers are just enough, but left to itself the compiler keeps some of the sums in memory.
  Ints a;
  Ints b;
  asm volatile("vbroadcastss %6, %2\n vpmaddwd %4, %2, %3\n vpmaddwd %5, %2, %2\n vpaddd %3, %0, %0\n vpaddd %2, %1, %1"
               : "+x"(sums[0].first.raw), "+x"(sums[1].first.raw), "=&x"(a.raw), "=&x"(b.raw)
               : "x"(levels.vectors[0].raw), "x"(levels.vectors[1].raw), "m"(word));
#else
  const Shorts left = hn::BitCast(kShorts, hn::Set(kInts, word));
  for (int v = 0; v < kStripVectors; ++v) {
    const Shorts right = hn::BitCast(kShorts, levels.vectors[v]);
    sums[v].first = hn::ReorderWidenMulAccumulate(kInts, left, right, sums[v].first, sums[v].second);
    keep_in_register(sums[v].first);  // Or else the sums are regrouped, and no longer fit.
  }
#endif
}

/// Sets [kRows][kProductStride] `products` to the rows of `pairs` times `levels`.
template <int kRows, typename Levels>
HWY_NOINLINE void multiply_levels(Rows<std::int32_t> pairs, Levels levels, Lookahead& lookahead,
                                  std::int32_t* products) {
  Lookahead ahead = lookahead;
  for (int column = 0; column < levels.shape.columns; column += kStripColumns) {
    ProductSum sums[kRows][kStripVectors];
    for (auto& row : sums) std::fill_n(row, kStripVectors, ProductSum{hn::Zero(kInts), hn::Zero(kInts)});
    levels.walk(column, ahead, [&](std::ptrdiff_t index, StripLevels right) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const std::int32_t* left = pairs.data + r * pairs.stride + index;
        if constexpr (kMultipliesBytes) {
          add_byte_products(left, right, sums[r]);
        } else {
          add_short_products(*left, right, sums[r]);
        }
      }
    });
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kStripVectors; ++i) {
      hn::Store(sums[i / kStripVectors][i % kStripVectors].total(), kInts,
                products + i / kStripVectors * kProductStride + column + i % kStripVectors * kLanes);
    }
  }
  lookahead = ahead;
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
