// Small dense f32 matrices: products, triangular systems and transposes. Included once for each instruction set.
#if defined(LONGFOLD_CPU_MATRICES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_MATRICES_INL_H
#undef LONGFOLD_CPU_MATRICES_INL_H
#else
#define LONGFOLD_CPU_MATRICES_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/runtime/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Matrices are padded to multiples of this along both axes, so that no loop has a remainder.
constexpr int kBlock = 16;

struct Matrix {
  float* data = nullptr;
  std::ptrdiff_t stride = 0;

  float* operator[](int row) const { return data + row * stride; }
  Matrix from(int row) const { return {(*this)[row], stride}; }
  Matrix upside_down(int rows) const { return {(*this)[rows - 1], -stride}; }
};

enum class Part : std::uint8_t { kWhole, kLower, kUpper };

/// The left side of a product. It is read an element at a time, so any order will do. A triangle holds zeros on the far
/// side of its diagonal, but only within the blocks that the diagonal crosses.
struct Factor {
  const float* data;
  std::ptrdiff_t row_step;
  std::ptrdiff_t column_step;
  Part part = Part::kWhole;

  const float* at(int row, int column) const { return data + row * row_step + column * column_step; }
};

inline Factor whole(Matrix matrix) { return {matrix.data, matrix.stride, 1}; }
inline Factor transposed(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }
inline Factor lower(Matrix matrix) { return {matrix.data, matrix.stride, 1, Part::kLower}; }
inline Factor lower_transposed(Matrix matrix) { return {matrix.data, 1, matrix.stride, Part::kUpper}; }

/// [rows][depth] times [depth][columns].
struct Extent {
  int rows;
  int depth;
  int columns;
};

/// Rows that are needed next, and lie too far apart for the processor to foresee. A product fetches some at each tile.
class Upcoming {
 public:
  void clear() { next_ = count_ = 0; }
  void add(const std::byte* row, std::size_t bytes) {
    if (count_ < kCapacity) rows_[count_++] = {row, bytes};
  }

  HWY_INLINE void fetch() {
    for (const int end = std::min(next_ + 2, count_); next_ < end; ++next_) {
      const Row& row = rows_[next_];
      for (std::size_t at = 0; at < row.bytes; at += 64) hwy::Prefetch(row.first + at);
      hwy::Prefetch(row.first + row.bytes - 1);
    }
  }

 private:
  static constexpr int kCapacity = 128;

  struct Row {
    const std::byte* first;
    std::size_t bytes;
  };

  Row rows_[kCapacity];
  int next_ = 0;
  int count_ = 0;
};

/// Takes a product as matrix = keep * matrix + gains[row] * product. If `keep` is zero the matrix may be unset.
struct Target {
  Matrix matrix;
  float keep = 0;
  const float* gains = nullptr;  ///< Ones if null.
};

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_panel(Factor a, Matrix b, Extent extent, int column, Target target, Upcoming* upcoming) {
  for (int row = 0; row < extent.rows; row += kRows) {
    if (upcoming != nullptr) upcoming->fetch();
    const int begin = a.part == Part::kUpper ? row : 0;
    const int end = a.part == Part::kLower ? row + kRows : extent.depth;
    Floats sums[kRows][kVectors];
    for (auto& sum : sums) std::fill_n(sum, kVectors, hn::Zero(kFloats));
    for (int k = begin; k < end; ++k) {
      Floats right[kVectors];
      for (int v = 0; v < kVectors; ++v) right[v] = load(b[k] + column + v * kLanes);
      for (int r = 0; r < kRows; ++r) {
        const Floats left = splat(*a.at(row + r, k));
        for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(left, right[v], sums[r][v]);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* to = target.matrix[row + r] + column;
      if (target.gains != nullptr) {
        for (Floats& sum : sums[r]) sum = hn::Mul(sum, splat(target.gains[row + r]));
      }
      if (target.keep != 0) {
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = hn::MulAdd(load(to + v * kLanes), splat(target.keep), sums[r][v]);
      }
      for (int v = 0; v < kVectors; ++v) store(sums[r][v], to + v * kLanes);
    }
  }
}

/// The rows may be half a block.
inline void multiply(const Factor& a, Matrix b, Extent extent, const Target& target, Upcoming* upcoming = nullptr) {
  constexpr bool kHasRoom = HWY_REGISTERS >= 32;
  constexpr int kWide = kHasRoom ? 4 : 3;
  for (int column = 0; column < extent.columns;) {
    const int vectors = (extent.columns - column) / kLanes;
    if (vectors == kWide || vectors > kWide + 1) {
      multiply_panel<4, kWide>(a, b, extent, column, target, upcoming);
      column += kWide * kLanes;
    } else if (vectors > 1) {
      multiply_panel<kHasRoom ? 8 : 4, 2>(a, b, extent, column, target, upcoming);
      column += 2 * kLanes;
    } else {
      multiply_panel<8, 1>(a, b, extent, column, target, upcoming);
      column += kLanes;
    }
  }
}

/// Row by row: x[i] += the sum over j < i of a(i, j) y[j], and then y[i] = gains[i] x[i].
inline void substitute(Factor a, Factor gains, int rows, int columns, Matrix x, Matrix y) {
  constexpr int kRows = 8;
  for (int row = 0; row < rows; row += kRows) {
    if (row > 0) multiply({a.at(row, 0), a.row_step, a.column_step}, y, {kRows, row, columns}, {x.from(row), 1});
    float corner[kRows][kRows];
    for (int i = 0; i < kRows; ++i) {
      for (int j = 0; j < i; ++j) corner[i][j] = *a.at(row + i, row + j);
      corner[i][i] = *gains.at(row + i, 0);
    }
    for (int column = 0; column < columns; column += kLanes) {
      Floats solved[kRows];
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        Floats sum = load(x[row + i] + column);
        for (int j = 0; j < i; ++j) sum = hn::MulAdd(splat(corner[i][j]), solved[j], sum);
        solved[i] = hn::Mul(sum, splat(corner[i][i]));
        store(sum, x[row + i] + column);
        store(solved[i], y[row + i] + column);
      }
    }
  }
}

/// `from` is [rows][columns].
HWY_NOINLINE inline void transpose(Matrix from, int rows, int columns, Matrix to) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      transpose_block([&](int i) HWY_ATTR { return load(from[row + i] + column); }, to[column] + row,
                      static_cast<int>(to.stride));
    }
  }
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
