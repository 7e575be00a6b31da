// The matrix product of attention in f32. It multiplies a few rows by one side of a page, and serves for keys and
// values alike: scores = queries x [dim][token], and sums = weights x [token][dim].
#if defined(LONGFOLD_CPU_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_PRODUCTS_INL_H
#undef LONGFOLD_CPU_PRODUCTS_INL_H
#else
#define LONGFOLD_CPU_PRODUCTS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/runtime/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// The sums of a tile take half of the registers.
constexpr int kSumRegisters = HWY_REGISTERS / 2;
constexpr int kLineBytes = 64;
constexpr int kPanelColumns = 16;

/// The cache that a prefetch fills. A core can have more lines on their way to its L2 than to its L1.
enum class Into : std::uint8_t { kL2 = 2, kL1 = 3 };

/// The address may lie outside any buffer.
template <Into kCache>
HWY_INLINE void prefetch(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(kCache));
}

/// The page that is needed next. A product fetches it at the pace at which it reads its own, so that memory is never
/// idle and never asked for a burst.
struct Lookahead {
  std::uintptr_t next = 0;
  int passes = 1;          ///< Over the open page, which share the fetching.
  int share = kLineBytes;  ///< For each line that they read, they fetch this many bytes.

  /// The distance between two fetches, in a loop that reads kBytes at each turn.
  template <int kBytes>
  int pace() const {
    return core::ceil_div(kBytes * share, core::round_up(kBytes, kLineBytes) * passes);
  }

  template <int kBytes, Into kCache = Into::kL1>
  HWY_INLINE void fetch(int distance) {
    for (int i = 0; i < kBytes; i += kLineBytes, next += distance) prefetch<kCache>(next);
  }

  /// For the work between two products.
  HWY_INLINE void fetch_at_once(int bytes) {
    const std::uintptr_t end = next + bytes;
    for (std::uintptr_t at = next; at < end; at += kLineBytes) prefetch<Into::kL2>(at);
    next = end;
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

  // What a product asks of its right factor. It walks down a strip of `kWidth` columns, and reads vectors of each row.
  static constexpr int bytes_of(int columns) { return columns * static_cast<int>(sizeof(T)); }
  Panels from(int row) const { return {at(row, 0), row_stride, panel_stride}; }
  template <int kWidth>
  HWY_INLINE Panels strip(int column) const {
    return {at(0, column), row_stride, panel_stride};
  }
  HWY_INLINE Floats vector(int column) const { return load(at(0, column)); }
  HWY_INLINE void next_row() { data += row_stride; }
};

template <int kRows, int kVectors, typename Matrix, typename Finish>
HWY_INLINE void float_tile(Rows<float> a, Matrix b, int depth, int column, Lookahead& ahead, const Finish& finish) {
  constexpr int kRowBytes = Matrix::bytes_of(kVectors * kLanes);
  const int distance = ahead.pace<kRowBytes>();
  Floats sums[kRows][kVectors];
  for (auto& row : sums) std::fill_n(row, kVectors, hn::Zero(kFloats));
  b = b.template strip<kVectors * kLanes>(column);
#pragma GCC unroll 4
  for (const float* end = a.data + depth; a.data != end; ++a.data, b.next_row()) {
    ahead.fetch<kRowBytes>(distance);
    Floats left[kRows];
    for (int r = 0; r < kRows; ++r) left[r] = splat(a.data[r * a.stride]);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Floats right = b.vector(v * kLanes);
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
template <int kRows, typename Matrix, typename Finish>
HWY_INLINE void multiply_floats(Rows<float> a, Matrix b, int depth, int begin, int end, Lookahead& lookahead,
                                const Finish& finish) {
  constexpr int kVectors = kRows * 4 + kRows < HWY_REGISTERS ? 4 : 2;
  Lookahead ahead = lookahead;  // A local copy stays in registers.
  for (; begin + (kVectors - 1) * kLanes < end; begin += kVectors * kLanes) {
    float_tile<kRows, kVectors>(a, b, depth, begin, ahead, finish);
  }
  for (; begin < end; begin += kLanes) float_tile<kRows, 1>(a, b, depth, begin, ahead, finish);
  lookahead = ahead;
}

/// Adds up neighbouring lanes of `kCount` vectors until they fit one, in their order.
template <int kCount>
HWY_INLINE Floats add_neighbours(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Floats low = add_neighbours<kCount / 2>(vectors);
    const Floats high = add_neighbours<kCount / 2>(vectors + kCount / 2);
    return hn::Add(hn::ConcatEven(kFloats, high, low), hn::ConcatOdd(kFloats, high, low));
  }
}

/// The same for a x the transpose of b, whose rows [begin, end) give the columns. `begin` is a whole number of vectors,
/// and `depth` of b's blocks.
template <int kRows, template <typename> typename Matrix, typename Codec, typename Finish>
HWY_NOINLINE void multiply_transposed(Rows<float> a, Matrix<Codec> b, int depth, int begin, int end,
                                      Lookahead& lookahead, const Finish& finish) {
  constexpr int kTokens = kSumRegisters / 4;
  Lookahead ahead = lookahead;
  const int distance = ahead.pace<kTokens * Codec::kBytes>();
  for (; begin < end; begin += kLanes) {
    Floats parts[kRows][kLanes / kTokens];
    for (int part = 0; part < kLanes / kTokens; ++part) {
      const std::byte* rows[kTokens];
      std::copy_n(b.rows + begin + part * kTokens, kTokens, rows);
      Floats sums[kRows][kTokens];
      for (auto& row : sums) std::fill_n(row, kTokens, hn::Zero(kFloats));
      std::ptrdiff_t offset = 0;
      for (const float* left = a.data; left != a.data + depth; left += Codec::kColumns, offset += Codec::kBytes) {
        ahead.fetch<kTokens * Codec::kBytes>(distance);
#pragma GCC unroll 8
        for (int column = 0; column < Codec::kColumns; column += kLanes) {
          Floats right[kTokens];
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t) right[t] = Codec::vector(rows[t] + offset, column);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) {
            Floats query = load(left + r * a.stride + column);
            keep_in_register(query);
            for (int t = 0; t < kTokens; ++t) sums[r][t] = hn::MulAdd(query, right[t], sums[r][t]);
          }
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) parts[r][part] = add_neighbours<kTokens>(sums[r]);
    }
    for (int r = 0; r < kRows; ++r) finish(r, begin, add_neighbours<kLanes / kTokens>(parts[r]));
  }
  lookahead = ahead;
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
