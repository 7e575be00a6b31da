// The running softmax of the rows of a task, a page at a time, with all that hides or bends a score.
#if defined(LONGFOLD_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_SOFTMAX_INL_H
#undef LONGFOLD_CPU_SOFTMAX_INL_H
#else
#define LONGFOLD_CPU_SOFTMAX_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/attention/products-inl.h"
#include "ops/strided.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// The slots [begin, end) of a page.
struct Slots {
  int begin;
  int end;

  bool operator==(const Slots&) const = default;
};

class Softmax {
 public:
  Softmax(const core::AttendCall& call, const AttendTask& task, float* tops)
      : mask_(task.item->mask ? &*task.item->mask : nullptr),
        rows_(task.rows),
        cap_(call.softcap * kLog2E),
        tops_(tops) {
    for (int row = 0; row < task.rows; ++row) {
      const auto [query, head] = task.query_and_head(row, call.group());
      visible_[row] = call.visible(task.item->position + query, task.item->position + query);
      mask_rows_[row] = mask_ != nullptr ? core::row_of(*mask_, query, head) : nullptr;
      tops_[row] = -INFINITY;
      store(hn::Zero(kFloats), totals_[row]);
    }
  }

  /// Comes before the other calls about a page. Returns false if the mask hides all of it from all the rows.
  bool open(const core::Span& span) { return mask_ == nullptr || scan_mask(span); }

  /// What any of the rows [first, last] sees.
  core::KeyRange visible(int first, int last) const { return {visible_[first].begin, visible_[last].end}; }
  Slots visible_slots(int first, int last, const core::Span& span) const {
    const auto slot = [&](std::int64_t position) {
      return static_cast<int>(std::clamp<std::int64_t>(position - span.position, 0, span.count));
    };
    const Slots slots{slot(visible_[first].begin), slot(visible_[last].end)};
    if (mask_ == nullptr) return slots;
    Slots unmasked = kNoSlots;
    for (int row = first; row <= last; ++row) {
      unmasked = {std::min(unmasked.begin, masked_[row].slots.begin), std::max(unmasked.end, masked_[row].slots.end)};
    }
    return {std::max(slots.begin, unmasked.begin), std::min(slots.end, unmasked.end)};
  }

  /// Whether each of the rows from `first` is known to see all of `slots`, and no other.
  bool all_see(int first, int rows, const core::Span& span, Slots slots) const {
    for (int row = first; row < first + rows; ++row) {
      if (visible_slots(row, row, span) != slots || (mask_ != nullptr && !masked_[row].is_plain)) return false;
    }
    return true;
  }

  /// Turns the scores of the rows from `first` into weights. Their earlier sums must shrink by the factors in `keep`.
  HWY_NOINLINE void to_weights(int first, int rows, const core::Span& span, float* scores, float* keep) {
    const bool sees_all = span.count == core::kPageTokens && visible_[first + rows - 1].begin <= span.position &&
                          visible_[first].end >= span.end();
    for (int r = 0; r < rows; ++r) {
      float* row = scores + r * core::kPageTokens;
      if (cap_ > 0) apply_softcap(row);
      const Masked masked = mask_ != nullptr ? masked_[first + r] : Masked{kAllSlots, true};
      if (!masked.is_plain) apply_mask(first + r, span, row);
      if (!sees_all || masked.slots != kAllSlots) hide_all_but(visible_slots(first + r, first + r, span), row);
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
  static constexpr Slots kAllSlots{0, core::kPageTokens};
  static constexpr Slots kNoSlots{core::kPageTokens, 0};

  /// What the mask does to a row in the open page.
  struct Masked {
    Slots slots;    ///< It hides all the others,
    bool is_plain;  ///< and, if this is set, leaves these as they are.
  };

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

  /// Calls visit(slot, what is added to the scores, which are hidden) for the vectors of a row of the mask.
  template <typename Visit>
  HWY_INLINE void read_mask(int row, const core::Span& span, const Visit& visit) const {
    const std::int64_t step = core::byte_stride(*mask_, 2);
    HWY_ALIGN float entries[core::kPageTokens];
    read_row(mask_->dtype(), mask_rows_[row] + span.position * step, step, span.count, entries);
    const bool is_bool = mask_->dtype() == DType::kBool;
    for (int slot = 0; slot < span.count; slot += kLanes) {
      const Floats entry = load(entries + slot);
      visit(slot, is_bool ? hn::Zero(kFloats) : entry,
            is_bool ? hn::Eq(entry, splat(0)) : hn::Le(entry, splat(core::AttendCall::kHidden)));
    }
  }

  HWY_NOINLINE bool scan_mask(const core::Span& span) {
    const std::int64_t step = core::byte_stride(*mask_, 2);
    bool any_seen = false;
    for (int row = 0; row < rows_; ++row) {
      if (row > 0 && mask_rows_[row] == mask_rows_[row - 1]) {
        masked_[row] = masked_[row - 1];
        continue;
      }
      Lookahead{reinterpret_cast<std::uintptr_t>(mask_rows_[row] + span.position * step) + span.count * step}
          .fetch<2 * kLineBytes>(kLineBytes);
      std::uint64_t seen = 0;  // A bit for each slot.
      std::uint64_t bent = 0;
      read_mask(row, span, [&](int slot, Floats added, auto hidden) HWY_ATTR {
        seen |= hn::BitsFromMask(kFloats, hn::Not(hidden)) << slot;
        bent |= hn::BitsFromMask(kFloats, hn::Not(hn::Eq(added, splat(0)))) << slot;
      });
      seen &= ~std::uint64_t{0} >> (core::kPageTokens - span.count);
      const Slots slots{std::countr_zero(seen), core::kPageTokens - std::countl_zero(seen)};
      masked_[row] = {slots, (seen & bent) == 0 && std::popcount(seen) >= slots.end - slots.begin};
      any_seen = any_seen || seen != 0;
    }
    return any_seen;
  }

  HWY_NOINLINE void apply_mask(int row, const core::Span& span, float* scores) const {
    read_mask(row, span, [scores](int slot, Floats added, auto hidden) HWY_ATTR {
      const Floats score = hn::MulAdd(added, splat(kLog2E), load(scores + slot));
      store(hn::IfThenElse(hidden, splat(-INFINITY), score), scores + slot);
    });
  }

  HWY_ALIGN float totals_[AttendTask::kMaxRows][kLanes];  ///< Their lanes are added up only at the end.
  core::KeyRange visible_[AttendTask::kMaxRows];
  std::byte* mask_rows_[AttendTask::kMaxRows];
  Masked masked_[AttendTask::kMaxRows];
  const Tensor* mask_;
  int rows_;
  float cap_;
  float* tops_;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
