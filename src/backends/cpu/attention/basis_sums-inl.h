// The basis's share of a sum of values, which is the sum over its rows of each row times the weight of its tokens.
#if defined(LONGFOLD_CPU_BASIS_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_BASIS_SUMS_INL_H
#undef LONGFOLD_CPU_BASIS_SUMS_INL_H
#else
#define LONGFOLD_CPU_BASIS_SUMS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/attention/products-inl.h"
#include "backends/cpu/runtime/scratch.h"
#include "ops/backend.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// A token adds its weights to the bin of its row of the basis, which has one for each row of a block. Neighbouring
/// tokens often share a row and would wait for each other, so in a small task they take turns with copies of the bins.
class BasisSums {
 public:
  BasisSums(const core::BasisRows& basis, const AttendTask& task, int dim, Scratch<float>& scratch)
      : basis_(reinterpret_cast<const hwy::bfloat16_t*>(basis.head(task.kv_head, dim).host())),
        basis_rows_(basis.rows),
        copy_stride_(kBlockRows * core::round_up(basis.rows, 16)),
        copies_(task.rows <= 2 * kBlockRows ? kMaxCopies : 1),
        bin_stride_(copies_ * copy_stride_ / kBlockRows),
        rows_(task.rows),
        dim_(dim),
        stride_(Partial::stride(dim)) {
    const int rows = core::round_up(rows_, kBlockRows);
    bins_ = scratch.get(rows * (bin_stride_ + stride_));
    sums_ = bins_ + rows * bin_stride_;
    std::fill_n(bins_, rows * (bin_stride_ + stride_), 0.0F);
    std::fill_n(keep_, rows, 1.0F);
  }

  /// For the `count` rows from `first`: shrinks what came before by `keep`, and adds [kBlockRows][token] weights.
  HWY_NOINLINE void add(int first, int count, const float* keep, const float* weights, const std::uint8_t* tail) {
    float* bins = bins_ + first * bin_stride_;
    if (std::any_of(keep, keep + count, [](float factor) { return factor != 1; })) {
      HWY_ALIGN float factors[kBlockRows] = {};
      std::copy_n(keep, count, factors);
      for (int r = 0; r < count; ++r) keep_[first + r] *= keep[r];
      const Floats factor = hn::LoadDup128(kFloats, factors);
      for (int i = 0; i < kBlockRows * bin_stride_; i += kLanes) store(hn::Mul(load(bins + i), factor), bins + i);
    }
    HWY_ALIGN float by_token[core::kPageTokens][kBlockRows];
    for (int slot = 0; slot < core::kPageTokens; slot += kLanes) {
      const auto row = [&](int r) HWY_ATTR { return load(weights + r * core::kPageTokens + slot); };
      hn::StoreInterleaved4(row(0), row(1), row(2), row(3), kFloats, by_token[slot]);
    }
    const hn::FixedTag<float, kBlockRows> block;
    const int copy_stride = copies_ == 1 ? 0 : copy_stride_;
    for (int slot = 0; slot < core::kPageTokens; slot += kMaxCopies) {
      float* targets[kMaxCopies];
      for (int i = 0; i < kMaxCopies; ++i) targets[i] = bins + i * copy_stride + kBlockRows * tail[slot + i];
      for (int i = 0; i < kMaxCopies; ++i) {
        hn::Store(hn::Add(hn::Load(block, targets[i]), hn::Load(block, by_token[slot + i])), block, targets[i]);
      }
    }
  }

  void end_page() {
    if (++pages_ % kPagesPerBin == 0) empty_bins();
  }

  /// `sums` is [rows][stride].
  void add_to(float* sums) {
    empty_bins();
    for (int i = 0; i < rows_ * stride_; i += kLanes) store(hn::Add(load(sums + i), load(sums_ + i)), sums + i);
  }

 private:
  /// A bin that took many more tokens would round their weights away.
  static constexpr int kPagesPerBin = 64;
  static constexpr int kMaxCopies = 4;

  HWY_NOINLINE void empty_bins() {
    for (int first = 0; first < rows_; first += kBlockRows) {
      float* bins = bins_ + first * bin_stride_;
      for (int copy = 1; copy < copies_; ++copy) {
        for (int i = 0; i < copy_stride_; i += kLanes)
          store(hn::Add(load(bins + i), load(bins + copy * copy_stride_ + i)), bins + i);
      }
      HWY_ALIGN float weights[kBlockRows][core::kMaxBasisRows];
      for (int row = 0; row < basis_rows_; ++row) {
        for (int r = 0; r < kBlockRows; ++r) weights[r][row] = bins[kBlockRows * row + r];
      }
      Lookahead ahead{reinterpret_cast<std::uintptr_t>(basis_)};
      multiply_floats<kBlockRows>({weights[0], core::kMaxBasisRows}, Panels<const hwy::bfloat16_t>{basis_, dim_},
                                  basis_rows_, 0, dim_, ahead, [this, first](int r, int j, Floats sum) HWY_ATTR {
                                    float* at = sums_ + (first + r) * stride_ + j;
                                    store(hn::MulAdd(load(at), splat(keep_[first + r]), sum), at);
                                  });
      std::fill_n(bins, kBlockRows * bin_stride_, 0.0F);
      std::fill_n(keep_ + first, kBlockRows, 1.0F);
    }
  }

  const hwy::bfloat16_t* basis_;
  int basis_rows_;
  int copy_stride_;
  int copies_;
  int bin_stride_;
  int rows_;
  int dim_;
  int stride_;
  int pages_ = 0;
  float* bins_;                            ///< [block][copy][row of the basis][kBlockRows]
  float* sums_;                            ///< [rows][stride], of the bins that have been emptied.
  float keep_[AttendTask::kMaxRows] = {};  ///< By how much those have to shrink.
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
