// The matrix product of attention over codes: their levels times queries or weights, rounded to 16-bit integers.
#if defined(LONGFOLD_CPU_CODE_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#undef LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#else
#define LONGFOLD_CPU_CODE_PRODUCTS_INL_H
#endif

#include <limits>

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

/// Rounds a row that holds zeros from `count` up to a whole vector; no magnitude is above the lanes of `largest`.
/// Four integers (a, b, c, d) become the words (a, c), (b, d) and two that are not used, to match the even and the odd
/// bytes of a quad.
HWY_INLINE Rounding round_to_pairs(const float* row, int count, Floats largest, std::int32_t* pairs) {
  const Floats step =
      hn::Mul(hn::MaxOfLanes(kFloats, hn::Max(largest, splat(kLeastRounded))), splat(1.0F / kLargestInteger));
  const Floats gain = hn::Div(splat(1), step);
  const Floats shift = splat(0x1.8p23F);  // Adding it leaves the nearest integer in the low bits.
  Ints sum = hn::Zero(kInts);
  for (int j = 0; j < count; j += kLanes) {
    const Shorts whole = hn::BitCast(kShorts, hn::Add(hn::MulAdd(load(row + j), gain, load(kDither + j % 16)), shift));
    hn::StoreU(hn::BitCast(kInts, hn::OddEven(hn::ShiftRightBytes<6>(kShorts, whole), whole)), kInts, pairs + j);
    sum = hn::Add(sum, hn::Sub(hn::BitCast(kInts, whole), hn::BitCast(kInts, shift)));
  }
  return {hn::GetLane(step), static_cast<float>(hn::ReduceSum(kInts, sum))};
}

/// The distance between two rows of products, which has room for a last strip that overhangs.
constexpr int kProductStride = core::kMaxDim;
static_assert(kProductStride % kStripColumns == 0);

/// Arm sums the halves of a product apart.
struct ProductSum {
  Ints first;
  Ints second;
};

/// Adds the products of one pair of integers to the sums of a strip.
HWY_INLINE void add_products(const std::int32_t& pair, const LevelPairs& levels, ProductSum* sums) {
#if HWY_TARGET == HWY_AVX2 && HWY_COMPILER_GCC
  // Sixteen registers are just enough, but left to itself the compiler keeps some of the sums in memory.
  Ints a;
  Ints b;
  asm volatile("vbroadcastss %6, %2\n vpmaddwd %4, %2, %3\n vpmaddwd %5, %2, %2\n vpaddd %3, %0, %0\n vpaddd %2, %1, %1"
               : "+x"(sums[0].first.raw), "+x"(sums[1].first.raw), "=&x"(a.raw), "=&x"(b.raw)
               : "x"(levels.vectors[0].raw), "x"(levels.vectors[1].raw), "m"(pair));
#else
  const Shorts left = hn::BitCast(kShorts, hn::Set(kInts, pair));
  for (int v = 0; v < kStripVectors; ++v) {
    sums[v].first = hn::ReorderWidenMulAccumulate(kInts, left, levels.vectors[v], sums[v].first, sums[v].second);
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
    levels.walk(column, ahead, [&](std::ptrdiff_t index, LevelPairs right) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) add_products((pairs.data + r * pairs.stride)[index], right, sums[r]);
    });
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kStripVectors; ++i) {
      const ProductSum& sum = sums[i / kStripVectors][i % kStripVectors];
      hn::Store(hn::RearrangeToOddPlusEven(sum.first, sum.second), kInts,
                products + i / kStripVectors * kProductStride + column + i % kStripVectors * kLanes);
    }
  }
  lookahead = ahead;
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
