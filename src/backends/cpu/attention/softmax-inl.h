// The running softmax of the rows of a task, a page at a time, with all that hides or bends a score.
#if defined(LONGFOLD_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_SOFTMAX_INL_H
#undef LONGFOLD_CPU_SOFTMAX_INL_H
#else
#define LONGFOLD_CPU_SOFTMAX_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/runtime/vectors-inl.h"
#include "ops/strided.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// The slots [begin, end) of a page.
struct Slots {
  int begin;
  int end;
};

class Softmax {
 public:
  Softmax(const core::AttendCall& call, const AttendTask& task, float* tops)
      : mask_(task.item->mask ? &*task.item->mask : nullptr), cap_(call.softcap * kLog2E), tops_(tops) {
    for (int row = 0; row < task.rows; ++row) {
      const auto [query, head] = task.query_and_head(row, call.group());
      visible_[row] = call.visible(task.item->position + query, task.item->position + query);
      mask_rows_[row] = mask_ != nullptr ? core::row_of(*mask_, query, head) : nullptr;
      tops_[row] = -INFINITY;
      store(hn::Zero(kFloats), totals_[row]);
    }
  }

  /// What any of the rows [first, last] sees.
  core::KeyRange visible(int first, int last) const { return {visible_[first].begin, visible_[last].end}; }
  Slots visible_slots(int first, int last, const core::Span& span) const {
    const auto slot = [&](std::int64_t position) {
      return static_cast<int>(std::clamp<std::int64_t>(position - span.position, 0, span.count));
    };
    return {slot(visible_[first].begin), slot(visible_[last].end)};
  }

  /// Turns the scores of the rows from `first` into weights. Their earlier sums must shrink by the factors in `keep`.
  HWY_NOINLINE void to_weights(int first, int rows, const core::Span& span, float* scores, float* keep) {
    const bool sees_all = span.count == core::kPageTokens && visible_[first + rows - 1].begin <= span.position &&
                          visible_[first].end >= span.end();
    for (int r = 0; r < rows; ++r) {
      float* row = scores + r * core::kPageTokens;
      if (cap_ > 0) apply_softcap(row);
      if (mask_ != nullptr) apply_mask(first + r, span, row);
      if (!sees_all) hide_all_but(visible_slots(first + r, first + r, span), row);
      keep[r] = raise_top(tops_[first + r], row);
    }
    for (int r = 0; r < rows; ++r, scores += core::kPageTokens) {
      const float top = tops_[first + r];
      const Floats reference = splat(top == -INFINITY ? 0 : top);
      Floats total = hn::Zero(kFloats);
      for (int slot = 0; slot < core::kPageTokens; slot += kLanes) {
        const Floats weight = exp2(hn::Sub(load(scores + slot), reference));
        store(weight, scores + slot);
        total = hn::Add(total, weight);
      }
      store(hn::MulAdd(load(totals_[first + r]), splat(keep[r]), total), totals_[first + r]);
    }
  }

  float total(int row) const { return hn::ReduceSum(kFloats, load(totals_[row])); }

 private:
  /// A top is set this far above the scores so far, so that later ones seldom raise it.
  static constexpr float kHeadroom = 4;

  static HWY_INLINE float raise_top(float& top, const float* scores) {
    Floats largest = load(scores);
    for (int slot = kLanes; slot < core::kPageTokens; slot += kLanes) largest = hn::Max(largest, load(scores + slot));
    if (hn::AllFalse(kFloats, hn::Gt(largest, splat(top)))) return 1;
    const float old_top = std::exchange(top, hn::ReduceMax(kFloats, largest) + kHeadroom);
    return hn::GetLane(exp2(splat(old_top - top)));
  }

  static HWY_INLINE void hide_all_but(Slots slots, float* scores) {
    for (int slot = 0; slot < core::kPageTokens; slot += kLanes) {
      const Ints index = hn::Iota(kInts, slot);
      const auto seen =
          hn::AndNot(hn::Lt(index, hn::Set(kInts, slots.begin)), hn::Lt(index, hn::Set(kInts, slots.end)));
      store(hn::IfThenElse(hn::RebindMask(kFloats, seen), load(scores + slot), splat(-INFINITY)), scores + slot);
    }
  }

  HWY_NOINLINE void apply_softcap(float* scores) const {
    for (int slot = 0; slot < core::kPageTokens; slot += kLanes) {
      const Floats score = load(scores + slot);
      const Floats capped = hn::Mul(hn::Tanh(kFloats, hn::Mul(score, splat(1 / cap_))), splat(cap_));
      store(hn::IfThenElse(hn::IsNaN(score), score, capped), scores + slot);
    }
  }

  HWY_NOINLINE void apply_mask(int row, const core::Span& span, float* scores) const {
    const std::int64_t step = core::byte_stride(*mask_, 2);
    HWY_ALIGN float entries[core::kPageTokens];
    read_row(mask_->dtype(), mask_rows_[row] + span.position * step, step, span.count, entries);
    const bool is_bool = mask_->dtype() == DType::kBool;
    for (int slot = 0; slot < span.count; slot += kLanes) {
      const Floats entry = load(entries + slot);
      const auto hidden = is_bool ? hn::Eq(entry, splat(0)) : hn::Le(entry, splat(core::AttendCall::kHidden));
      const Floats score = hn::MulAdd(entry, splat(is_bool ? 0 : kLog2E), load(scores + slot));
      store(hn::IfThenElse(hidden, splat(-INFINITY), score), scores + slot);
    }
  }

  HWY_ALIGN float totals_[AttendTask::kMaxRows][kLanes];  ///< Their lanes are added up only at the end.
  core::KeyRange visible_[AttendTask::kMaxRows];
  std::byte* mask_rows_[AttendTask::kMaxRows];
  const Tensor* mask_;
  float cap_;
  float* tops_;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
