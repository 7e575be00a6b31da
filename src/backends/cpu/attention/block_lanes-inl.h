// Reduces a vector for each row of a block to one number. The rows share most of the shuffles.
#if defined(LONGFOLD_CPU_BLOCK_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_BLOCK_LANES_INL_H
#undef LONGFOLD_CPU_BLOCK_LANES_INL_H
#else
#define LONGFOLD_CPU_BLOCK_LANES_INL_H
#endif

#include "backends/cpu/runtime/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Lane r of the result is all the lanes of rows[r], joined two at a time. There are at most four rows.
template <int kRows, typename Vector, typename Join>
HWY_INLINE Vector join_lanes(const Vector* rows, const Join& join) {
  const hn::DFromV<Vector> tag;
  const auto weave = [&](Vector a, Vector b)
                         HWY_ATTR { return join(hn::InterleaveLower(tag, a, b), hn::InterleaveUpper(tag, a, b)); };
  Vector all;
  if constexpr (kRows == 1) {
    all = join(rows[0], hn::Reverse2(tag, rows[0]));
  } else if constexpr (kRows == 2) {
    all = weave(rows[0], rows[1]);
  } else {
    all = weave(weave(rows[0], rows[2]), weave(rows[1], rows[kRows - 1]));
  }
  if constexpr (kRows <= 2) all = join(all, hn::Shuffle1032(all));
  if constexpr (kLanes >= 8) all = join(all, hn::SwapAdjacentBlocks(all));
  if constexpr (kLanes == 16) all = join(all, hn::ConcatLowerUpper(tag, all, all));
  return all;
}

template <int kRows>
HWY_INLINE Floats add_lanes(const Floats* rows) {
  return join_lanes<kRows>(rows, [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); });
}

/// The lanes of such a result, by row.
class BlockFloats {
 public:
  HWY_INLINE explicit BlockFloats(Floats joined) { store(joined, lanes_); }

  HWY_INLINE float operator[](int row) const { return lanes_[row]; }

 private:
  HWY_ALIGN float lanes_[kLanes];
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
