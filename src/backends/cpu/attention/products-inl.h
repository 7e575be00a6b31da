// The matrix product of attention in f32. It multiplies a few rows by one side of a page, and serves for keys and
// values alike: scores = queries x [dim][token], and sums = weights x [token][dim].
#if defined(LONGFOLD_CPU_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_PRODUCTS_INL_H
#undef LONGFOLD_CPU_PRODUCTS_INL_H
#else
#define LONGFOLD_CPU_PRODUCTS_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>

#include "backends/cpu/runtime/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// The sums of a tile take half of the registers.
constexpr int kSumRegisters = HWY_REGISTERS / 2;
constexpr int kLineBytes = 64;
constexpr int kPanelColumns = 16;

/// The page that is needed next. A product fetches it at the pace at which it reads its own, so that memory is never
/// idle and never asked for a burst.
struct Lookahead {
  std::uintptr_t next = 0;
  int passes = 1;  ///< Over the open page, which share the fetching.

  /// The distance between two fetches, in a loop that reads kBytes at each turn.
  template <int kBytes>
  int pace() const {
    return core::ceil_div(std::min(kBytes, kLineBytes), passes);
  }

  template <int kBytes>
  HWY_INLINE void fetch(int distance) {
    for (int i = 0; i < kBytes; i += kLineBytes, next += distance) {
      hwy::Prefetch(reinterpret_cast<const std::byte*>(next));  // NOLINT(performance-no-int-to-ptr): may lie outside.
    }
  }
};

/// A row-major matrix; the stride counts elements.
template <typename T>
struct Rows {
  const T* data;
  int stride;
};

/// A matrix that is cut into panels of `kPanelColumns`. By default they lie side by side, which makes it row-major.
template <typename T>
struct Panels {
  T* data;
  int row_stride;
  int panel_stride = kPanelColumns;

  T* at(int row, unsigned column) const {
    return data + row * row_stride + column / kPanelColumns * panel_stride + column % kPanelColumns;
  }
  Panels from(int row) const { return {at(row, 0), row_stride, panel_stride}; }
};

template <int kRows, int kVectors, typename T, typename Finish>
HWY_INLINE void float_tile(Rows<float> a, Panels<T> b, int depth, int column, Lookahead& ahead, const Finish& finish) {
  constexpr int kRowBytes = kVectors * kLanes * sizeof(T);
  const int distance = ahead.pace<kRowBytes>();
  Floats sums[kRows][kVectors];
  for (auto& row : sums) std::fill_n(row, kVectors, hn::Zero(kFloats));
  b.data = b.at(0, column);
#pragma GCC unroll 4
  for (const float* end = a.data + depth; a.data != end; ++a.data, b.data += b.row_stride) {
    ahead.fetch<kRowBytes>(distance);
    Floats left[kRows];
    for (int r = 0; r < kRows; ++r) left[r] = splat(a.data[r * a.stride]);
    for (int v = 0; v < kVectors; ++v) {
      const Floats right = load(b.at(0, v * kLanes));
      for (int r = 0; r < kRows; ++r) sums[r][v] = hn::MulAdd(left[r], right, sums[r][v]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    finish(i / kVectors, column + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

/// Calls finish(row, column, vector) for columns [begin, end) of a x b, where a is [kRows][depth]. `begin` is a whole
/// number of panels, and the last vector may reach beyond `end`.
template <int kRows, typename T, typename Finish>
HWY_INLINE void multiply_floats(Rows<float> a, Panels<T> b, int depth, int begin, int end, Lookahead& lookahead,
                                const Finish& finish) {
  constexpr int kVectors = kRows * 4 + kRows < HWY_REGISTERS ? 4 : 2;
  Lookahead ahead = lookahead;  // A local copy stays in registers.
  for (; begin + (kVectors - 1) * kLanes < end; begin += kVectors * kLanes) {
    float_tile<kRows, kVectors>(a, b, depth, begin, ahead, finish);
  }
  for (; begin < end; begin += kLanes) float_tile<kRows, 1>(a, b, depth, begin, ahead, finish);
  lookahead = ahead;
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
