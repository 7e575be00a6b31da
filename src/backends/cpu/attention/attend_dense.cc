// Flash attention for one task over the caller's own tensors, which hold a row for each token.
#include <deque>
#include <vector>

#include "backends/cpu/attention/attend_task.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention/attend_dense.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention/dense_side-inl.h"
#include "backends/cpu/attention/task_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

DenseSide side_of(const AttendTask& task, core::Side side, float* tile) {
  const core::SideFormat& format = task.item->runs[0].format->side(side);
  return {format, format.dense.value_or(core::Strides{}), task, tile};
}

/// The rows of one KV head.
class HeadRunner : public TaskRows {
 public:
  /// The sides take turns with `tile`, which then stays in the L1 cache.
  HeadRunner(const core::AttendCall& call, const AttendTask& task, float* partial, RowScratch& scratch, float* tile)
      : TaskRows(call, task, partial, scratch),
        keys_(side_of(task, core::Side::kKeys, tile)),
        values_(side_of(task, core::Side::kValues, tile)) {}

  void attend_page(const core::Span& span, const core::Span& next) {
    if (!softmax_.open(span)) return;
    int readers = 0;
    for_each_block(span, [&]<int kRows>(int, Slots) { ++readers; });
    if (readers == 0) return;
    keys_.open(span, next, readers);
    for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { weigh<kRows>(first, span, slots); });
    values_.open(span, next, readers);
    for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { sum<kRows>(first, span, slots); });
  }

 private:
  template <int kRows>
  HWY_NOINLINE void weigh(int first, const core::Span& span, Slots slots) {
    if (keys_.is_in_place) {
      keys_.with_rows([&](auto rows) HWY_ATTR {
        multiply_transposed<kRows>(queries_from(first), rows, key_dim_, slots.begin / kLanes * kLanes, slots.end,
                                   keys_.ahead, score_store(first));
      });
    } else {
      score_exact<kRows>(first, slots, keys_.copy(), keys_.ahead);
    }
    softmax_.to_weights(first, kRows, span, scores_of(first), keep_ + first);
  }

  /// A hidden value may be NaN or inf, which a weight of zero would not hide. Only a copy is searched for those.
  template <int kRows>
  HWY_NOINLINE void sum(int first, const core::Span& span, Slots slots) {
    if (values_.is_in_place && softmax_.all_see(first, kRows, span, slots)) {
      values_.with_rows([&](auto rows) HWY_ATTR { sum_exact<kRows>(first, slots, rows, values_.ahead); });
      return;
    }
    const Panels<float> values = values_.copy();
    if (values_.is_finite) return sum_exact<kRows>(first, slots, values, values_.ahead);
    for (int row = first; row < first + kRows; ++row) sum_visible(row, slots, values);
  }

  HWY_NOINLINE void sum_visible(int row, Slots slots, Panels<float> values) {
    const float* weights = scores_of(row);
    float* sums = state_.sums + row * value_stride_;
    for (int j = 0; j < value_dim_; j += kLanes) {
      Floats sum = hn::Mul(load(sums + j), splat(keep_[row]));
      for (int slot = slots.begin; slot < slots.end; ++slot) {
        if (weights[slot] != 0) sum = hn::MulAdd(splat(weights[slot]), load(values.at(slot, j)), sum);
      }
      store(sum, sums + j);
    }
  }

  DenseSide keys_;
  DenseSide values_;
};

void attend_dense(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t stride) {
  thread_local std::vector<RowScratch> row_scratch;
  thread_local Scratch<float> tile_scratch;
  row_scratch.resize(std::max<std::size_t>(row_scratch.size(), task.heads));
  float* tile = tile_scratch.get(DenseSide::scratch_floats(std::max(call.key_dim(), call.value_dim())));
  std::deque<HeadRunner> heads;
  for (int i = 0; i < task.heads; ++i)
    heads.emplace_back(call, task.head(i), partials + i * stride, row_scratch[i], tile);

  const std::span<const core::Span> spans = heads[0].own_spans(task.item->runs[0]);
  for (const core::Span& span : spans) {
    for (HeadRunner& head : heads) head.attend_page(span, &span == &spans.back() ? span : *(&span + 1));
  }
  for (const HeadRunner& head : heads) head.store_totals();
}

const char* instruction_set() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(attend_dense);
HWY_EXPORT(instruction_set);

void attend_dense(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t stride) {
  HWY_DYNAMIC_DISPATCH(attend_dense)(call, task, partials, stride);
}

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(instruction_set)(); }

}  // namespace longfold::cpu
#endif
