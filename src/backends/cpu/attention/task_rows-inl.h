// What every task of attention has, whatever holds its keys: its rows' queries, scores and running sums.
#if defined(LONGFOLD_CPU_TASK_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_TASK_ROWS_INL_H
#undef LONGFOLD_CPU_TASK_ROWS_INL_H
#else
#define LONGFOLD_CPU_TASK_ROWS_INL_H
#endif

#include <algorithm>
#include <numeric>
#include <span>

#include "backends/cpu/attention/products-inl.h"
#include "backends/cpu/attention/softmax-inl.h"
#include "backends/cpu/runtime/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

struct RowScratch {
  Scratch<float> queries;
  Scratch<float> scores;
};

class TaskRows {
 public:
  TaskRows(const core::AttendCall& call, const AttendTask& task, float* partial, RowScratch& scratch)
      : call_(call),
        task_(task),
        key_dim_(call.key_dim()),
        value_dim_(call.value_dim()),
        key_stride_(Partial::stride(key_dim_)),
        value_stride_(Partial::stride(value_dim_)),
        state_(partial, task.rows, value_dim_),
        softmax_(call, task, state_.tops),
        scores_(scratch.scores.get(core::round_up(task.rows, kBlockRows) * core::kPageTokens)),
        queries_(scratch.queries.get(task.rows * key_stride_)) {
    std::fill_n(state_.sums, task.rows * value_stride_, 0.0F);
    std::fill_n(scores_, core::round_up(task.rows, kBlockRows) * core::kPageTokens, 0.0F);
    load_queries();
  }

  std::span<const core::Span> own_spans(const core::Run& run) const {
    const auto starting_at = [&](std::int64_t position) {
      return std::ranges::partition_point(run.spans, [&](const core::Span& span) { return span.position < position; });
    };
    const auto first = starting_at(task_.pages.begin);
    return core::overlapping({first, std::max(first, starting_at(task_.pages.end))},
                             softmax_.visible(0, task_.rows - 1));
  }

  void store_totals() const {
    for (int row = 0; row < task_.rows; ++row) state_.totals[row] = softmax_.total(row);
  }

 protected:
  float* scores_of(int row) const { return scores_ + row * core::kPageTokens; }
  Rows<float> queries_from(int row) const { return {queries_ + row * key_stride_, key_stride_}; }

  /// Calls body<rows>(first row, slots) for each block that sees some slots of the open page.
  template <typename Body>
  HWY_INLINE void for_each_block(const core::Span& span, const Body& body) const {
    for (int first = 0; first < task_.rows; first += kBlockRows) {
      const int rows = std::min(task_.rows - first, kBlockRows);
      const Slots slots = softmax_.visible_slots(first, first + rows - 1, span);
      if (slots.begin >= slots.end) continue;
      if (rows == 4) body.template operator()<4>(first, slots);
      if (rows == 3) body.template operator()<3>(first, slots);
      if (rows == 2) body.template operator()<2>(first, slots);
      if (rows == 1) body.template operator()<1>(first, slots);
    }
  }

  /// What ends a product of exact keys with the rows from `first`.
  HWY_INLINE auto score_store(int first) const {
    return [scores = scores_of(first), offsets = score_offsets_ + first](int r, int slot, Floats score)
               HWY_ATTR { store(hn::Add(score, splat(offsets[r])), scores + r * core::kPageTokens + slot); };
  }

  /// `keys` is [dim][token].
  template <int kRows, typename T>
  HWY_INLINE void score_exact(int first, Slots slots, Panels<T> keys, Lookahead& ahead) const {
    multiply_floats<kRows>(queries_from(first), keys, key_dim_, slots.begin / kPanelColumns * kPanelColumns, slots.end,
                           ahead, score_store(first));
  }

  /// `values` is [token][dim].
  template <int kRows, typename Matrix>
  HWY_INLINE void sum_exact(int first, Slots slots, Matrix values, Lookahead& ahead) const {
    const float* keep = keep_ + first;
    float* sums = state_.sums + first * value_stride_;
    const int stride = value_stride_;
    multiply_floats<kRows>({scores_of(first) + slots.begin, core::kPageTokens}, values.from(slots.begin),
                           slots.end - slots.begin, 0, value_dim_, ahead, [=](int r, int j, Floats sum) HWY_ATTR {
                             float* at = sums + r * stride + j;
                             store(hn::MulAdd(load(at), splat(keep[r]), sum), at);
                           });
  }

  const core::AttendCall& call_;
  AttendTask task_;
  int key_dim_;
  int value_dim_;
  int key_stride_;
  int value_stride_;
  Partial state_;
  Softmax softmax_;
  float* scores_;                          ///< [rows][token] of the open page; then their weights.
  float* queries_;                         ///< [rows][key_stride], scaled so that scores are in base 2.
  float keep_[AttendTask::kMaxRows] = {};  ///< By how much the sums of earlier pages shrink.

 private:
  void load_queries() {
    const Tensor& source = task_.item->queries;
    const core::Channels& channels = call_.channels;
    for (int row = 0; row < task_.rows; ++row) {
      const auto [query, head] = task_.query_and_head(row, call_.group());
      float* q = queries_ + row * key_stride_;
      read_row(source.dtype(), core::row_of(source, query, head), core::byte_stride(source, 2), key_dim_, q);
      for (int j = 0; j < key_dim_ && !channels.query_bias.empty(); ++j)
        q[j] += channels.query_bias[head * key_dim_ + j];
      for (int j = 0; j < key_dim_; j += kLanes) store(hn::Mul(load(q + j), splat(call_.scale * kLog2E)), q + j);
      const int first_channel = task_.kv_head * key_dim_;
      score_offsets_[row] =
          channels.key_bias.empty() ? 0 : std::inner_product(q, q + key_dim_, &channels.key_bias[first_channel], 0.0F);
      for (int j = 0; j < key_dim_ && !channels.key_scale.empty(); ++j) q[j] *= channels.key_scale[first_channel + j];
    }
  }

  float score_offsets_[AttendTask::kMaxRows] = {};  ///< From the bias of the keys.
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
