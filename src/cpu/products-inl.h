// The two matrix products of attention, in f32 and in bytes. Each multiplies a few rows by one side of a page, and
// serves for keys and values alike: scores = queries x [dim][token], and sums = weights x [token][dim].
#if defined(LONGFOLD_CPU_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_PRODUCTS_INL_H
#undef LONGFOLD_CPU_PRODUCTS_INL_H
#else
#define LONGFOLD_CPU_PRODUCTS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>

#include "cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// The sums of a tile take half of the registers.
constexpr int kSumRegisters = HWY_REGISTERS / 2;

/// Memory that is needed next. The products fetch it a little at each step, so that loads overlap with arithmetic.
struct Lookahead {
  const std::byte* next = nullptr;
  const std::byte* end = nullptr;

  HWY_INLINE void fetch() {
    if (next >= end) return;
    hwy::Prefetch(next);
    hwy::Prefetch(next + 64);
    next += 128;
  }
};

/// A row-major matrix; the stride counts elements.
template <typename T>
struct Rows {
  const T* data;
  int stride;
};

template <int kRows, int kVectors, typename T, typename Finish>
HWY_INLINE void float_tile(Rows<float> a, Rows<T> b, int depth, int column, Lookahead& ahead, const Finish& finish) {
  Floats sums[kRows][kVectors];
  for (auto& row : sums) std::fill_n(row, kVectors, hn::Zero(kFloats));
  const T* b_row = b.data + column;
  for (int k = 0; k < depth; ++k, b_row += b.stride) {
    ahead.fetch();
    Floats right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = load(b_row + v * kLanes);
    for (int r = 0; r < kRows; ++r) {
      const Floats left = splat(a.data[r * a.stride + k]);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(left, right[v], sums[r][v]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    finish(i / kVectors, column + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

/// Calls finish(row, column, vector) for columns [begin, end) of a x b, where a is [kRows][depth]. `begin` is a whole
/// number of vectors, and the last vector may reach beyond `end`.
template <int kRows, typename T, typename Finish>
HWY_INLINE void multiply_floats(Rows<float> a, Rows<T> b, int depth, int begin, int end, Lookahead& lookahead,
                                const Finish& finish) {
  constexpr int kVectors = kSumRegisters / 4;
  Lookahead ahead = lookahead;  // A local copy stays in registers.
  for (; begin + (kVectors - 1) * kLanes < end; begin += kVectors * kLanes) {
    float_tile<kRows, kVectors>(a, b, depth, begin, ahead, finish);
  }
  for (; begin < end; begin += kLanes) float_tile<kRows, 1>(a, b, depth, begin, ahead, finish);
  lookahead = ahead;
}

/// A row of floats as step * (128 * high + low), with both digits within +-64. One byte is too coarse for real
/// queries, and would drop the small weights beside a large one. Larger digits would saturate `pmaddubsw`.
struct Digits {
  float step;
  float sum;  ///< Of 128 * high + low.
};

/// Added before rounding, so that a long run of equal small weights rounds right on average and not all one way.
HWY_ALIGN constexpr float kDither[16] = {-15 / 32.0F, 1 / 32.0F,  -7 / 32.0F,  9 / 32.0F, -11 / 32.0F, 5 / 32.0F,
                                         -3 / 32.0F,  13 / 32.0F, -13 / 32.0F, 3 / 32.0F, -5 / 32.0F,  11 / 32.0F,
                                         -9 / 32.0F,  7 / 32.0F,  -1 / 32.0F,  15 / 32.0F};

/// Writes `count` high digits, and as many low ones `stride` bytes later. `row` holds zeros up to a whole vector.
HWY_INLINE Digits to_digits(const float* row, int count, std::int8_t* digits, int stride) {
  Floats largest = hn::Zero(kFloats);
  Floats nan_if_any = hn::Zero(kFloats);
  for (int j = 0; j < count; j += kLanes) {
    largest = hn::Max(largest, hn::Abs(load(row + j)));
    nan_if_any = hn::MulAdd(load(row + j), hn::Zero(kFloats), nan_if_any);
  }
  if (!hn::AllFalse(kFloats, hn::IsNaN(nan_if_any))) return {NAN, 0};
  const float step = std::max(hn::ReduceMax(kFloats, largest), 1e-30F) / 8192;
  const hn::Rebind<std::int8_t, decltype(kInts)> narrow;
  Ints sum = hn::Zero(kInts);
  for (int j = 0; j < count; j += kLanes) {
    const Ints whole = hn::NearestInt(hn::MulAdd(load(row + j), splat(1 / step), load(kDither + j % 16)));
    const Ints high = hn::ShiftRight<7>(hn::Add(whole, hn::Set(kInts, 64)));
    hn::StoreU(hn::DemoteTo(narrow, high), narrow, digits + j);
    hn::StoreU(hn::DemoteTo(narrow, hn::Sub(whole, hn::ShiftLeft<7>(high))), narrow, digits + stride + j);
    sum = hn::Add(sum, whole);
  }
  return {step, static_cast<float>(hn::ReduceSum(kInts, sum))};
}

/// Adds to each lane the dot product of its four levels with the four digits at `quad`.
HWY_INLINE Ints add_quad_products(Bytes levels, const std::int8_t* quad, Ints sum) {
  const auto word = core::read_as<std::int32_t>(reinterpret_cast<const std::byte*>(quad));
  const auto digits = hn::BitCast(hn::ScalableTag<std::int8_t>(), hn::Set(kInts, word));
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL  // No VNNI.
  const hn::ScalableTag<std::int16_t> shorts;
  return hn::Add(
      sum, hn::WidenMulPairwiseAdd(kInts, hn::SatWidenMulPairwiseAdd(shorts, levels, digits), hn::Set(shorts, 1)));
#else
  return hn::SumOfMulQuadAccumulate(kInts, levels, digits, sum);
#endif
}

template <int kRows, int kVectors, typename Finish>
HWY_INLINE void byte_tile(Rows<std::int8_t> digits, Rows<std::uint8_t> levels, int slices, int column, Lookahead& ahead,
                          const Finish& finish) {
  Ints sums[2 * kRows][kVectors];
  for (auto& row : sums) std::fill_n(row, kVectors, hn::Zero(kInts));
  const std::uint8_t* slice = levels.data + 4 * column;
  for (int k = 0; k < slices; ++k, slice += levels.stride) {
    ahead.fetch();
    Bytes right[kVectors];
    for (int v = 0; v < kVectors; ++v) right[v] = hn::LoadU(kBytes, slice + v * 4 * kLanes);
    for (int r = 0; r < 2 * kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = add_quad_products(right[v], digits.data + r * digits.stride + 4 * k, sums[r][v]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors;
    const int v = i % kVectors;
    finish(r, column + v * kLanes,
           hn::ConvertTo(kFloats, hn::Add(hn::ShiftLeft<7>(sums[2 * r][v]), sums[2 * r + 1][v])));
  }
}

/// As `multiply_floats`, for rows of digits (each row's high ones, then its low ones) and [slices][column][4] levels.
template <int kRows, typename Finish>
HWY_INLINE void multiply_bytes(Rows<std::int8_t> digits, Rows<std::uint8_t> levels, int slices, int begin, int end,
                               Lookahead& lookahead, const Finish& finish) {
  constexpr int kVectors = kSumRegisters / (kRows > 2 ? 8 : 4);
  Lookahead ahead = lookahead;
  for (; begin + (kVectors - 1) * kLanes < end; begin += kVectors * kLanes) {
    byte_tile<kRows, kVectors>(digits, levels, slices, begin, ahead, finish);
  }
  for (; begin < end; begin += kLanes) byte_tile<kRows, 1>(digits, levels, slices, begin, ahead, finish);
  lookahead = ahead;
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
