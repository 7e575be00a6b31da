// Flash attention for one task. A page is unpacked once, into the L1 cache; then each block of up to four rows takes
// its scores, its softmax and its sum of values from it. Decode and prefill differ only in the number of blocks.
#include "cpu/attend_task.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "core/strided.h"
#include "cpu/backend.h"
#include "cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attend_task.cc"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "cpu/basis_scores-inl.h"
#include "cpu/basis_sums-inl.h"
#include "cpu/rotation-inl.h"
#include "cpu/side_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

using core::kMaxStages;
using core::kPageTokens;

constexpr float kLog2E = std::numbers::log2e_v<float>;

struct Workspace {
  Scratch<float> queries;
  Scratch<float> rotated_queries;
  Scratch<float> second_stage;  ///< The queries of a second stage, then its sums of values.
  Scratch<float> strip;
  Scratch<std::int8_t> query_digits;
  Scratch<std::byte> tiles;
  Scratch<float> basis_scores;
  Scratch<float> basis_sums;
};

/// The slots [begin, end) of a page.
struct Slots {
  int begin;
  int end;
};

class TaskRunner {
 public:
  TaskRunner(const core::AttendCall& call, const AttendTask& task, float* partial, Workspace& workspace)
      : call_(call),
        task_(task),
        workspace_(workspace),
        key_dim_(call.key_dim()),
        value_dim_(call.value_dim()),
        key_stride_(Partial::stride(key_dim_)),
        value_stride_(Partial::stride(value_dim_)),
        state_(partial, task.rows, value_dim_) {}

  void run() {
    std::fill_n(state_.sums, task_.rows * value_stride_, 0.0F);
    std::fill_n(state_.tops, task_.rows, -INFINITY);
    std::fill_n(state_.totals, task_.rows, 0.0F);
    load_queries();

    // Quantized values are summed in their rotated space. They go first, so that the sums are rotated back just once.
    const core::PageFormat* quantized = nullptr;
    for (const core::Run& run : task_.item->runs) {
      if (!run.format->is_quantized() || own_spans(run).empty()) continue;
      if (quantized == nullptr) {
        enter_rotated_space(*run.format);
        open_bases(run);
      }
      quantized = run.format;
      attend_run(run);
    }
    if (quantized != nullptr) leave_rotated_space(quantized->values);
    if (basis_sums_) basis_sums_->add_to(state_.sums);
    for (const core::Run& run : task_.item->runs) {
      if (!run.format->is_quantized()) attend_run(run);
    }
  }

 private:
  void load_queries() {
    const Tensor& source = task_.item->queries;
    const core::Channels& channels = call_.channels;
    const std::optional<Tensor>& mask = task_.item->mask;
    const int group = call_.group();
    queries_ = workspace_.queries.get(task_.rows * key_stride_);
    for (int row = 0; row < task_.rows; ++row) {
      const std::int64_t query = (task_.first_row + row) / group;
      const std::int64_t head = task_.kv_head * group + (task_.first_row + row) % group;
      visible_[row] = call_.visible(task_.item->position + query, task_.item->position + query);
      mask_rows_[row] = mask ? core::row_of(*mask, query, head) : nullptr;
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

  void enter_rotated_space(const core::PageFormat& format) {
    const int floats = task_.rows * key_stride_;
    strip_ = workspace_.strip.get(std::max(key_dim_, value_dim_) * kLanes);
    rotated_queries_ = workspace_.rotated_queries.get(floats);
    second_stage_ = workspace_.second_stage.get(task_.rows * std::max(key_stride_, value_stride_));
    query_digits_ = workspace_.query_digits.get(kMaxStages * 2 * floats);
    for (int stage = 0; stage < std::ssize(format.keys.stages()); ++stage) {
      float* rotated = stage == 0 ? rotated_queries_ : second_stage_;
      std::copy_n(stage == 0 ? queries_ : rotated_queries_, floats, rotated);
      rotate_rows(format.keys.stages()[stage].rotation, Direction::kApply, rotated, task_.rows, key_stride_, strip_);
      for (int row = 0; row < task_.rows; ++row) {
        query_steps_[stage][row] = to_digits(rotated + row * key_stride_, key_dim_, digits_of(stage, row), key_stride_);
      }
    }
    if (format.values.stages().size() > 1) std::fill_n(second_stage_, task_.rows * value_stride_, 0.0F);
  }

  void leave_rotated_space(const core::SideFormat& values) {
    for (int stage = static_cast<int>(values.stages().size()) - 1; stage >= 0; --stage) {
      rotate_rows(values.stages()[stage].rotation, Direction::kUndo, sums_of(stage, 0), task_.rows, value_stride_,
                  strip_);
      if (stage == 0) break;
      for (int i = 0; i < task_.rows * value_stride_; ++i) state_.sums[i] += second_stage_[i];
    }
  }

  void open_bases(const core::Run& run) {
    if (run.format->keys.basis) {
      basis_scores_.emplace(run, task_, Rows<float>{queries_, key_stride_}, workspace_.basis_scores);
    }
    if (run.format->values.basis) {
      basis_sums_.emplace(run.basis(core::Side::kValues), task_, value_dim_, workspace_.basis_sums);
    }
  }

  std::int8_t* digits_of(int stage, int row) const {
    return query_digits_ + (stage * task_.rows + row) * 2 * key_stride_;
  }
  float* sums_of(int stage, int row) const { return (stage == 0 ? state_.sums : second_stage_) + row * value_stride_; }

  std::span<const core::Span> own_spans(const core::Run& run) const {
    const auto starting_at = [&](std::int64_t position) {
      return std::ranges::partition_point(run.spans, [&](const core::Span& span) { return span.position < position; });
    };
    const auto first = starting_at(task_.pages.begin);
    return core::overlapping({first, std::max(first, starting_at(task_.pages.end))},
                             {visible_[0].begin, visible_[task_.rows - 1].end});
  }

  void attend_run(const core::Run& run) {
    const std::span<const core::Span> spans = own_spans(run);
    if (spans.empty()) return;
    const std::size_t key_scratch = SideTile::scratch_bytes(run.format->keys);
    std::byte* scratch = workspace_.tiles.get(key_scratch + SideTile::scratch_bytes(run.format->values));
    SideTile keys(run.format->keys, scratch);
    SideTile values(run.format->values, scratch + key_scratch);
    for (const core::Span& span : spans) {
      const core::Span* next = &span == &spans.back() ? nullptr : &span + 1;
      keys.open(span, next, task_.kv_head);
      values.open(span, next, task_.kv_head);
      if (basis_scores_ && keys.format.basis) basis_scores_->open(keys.basis_rows(), span.position);
      int row = 0;
      for (; row + kBlockRows <= task_.rows; row += kBlockRows) attend_block<kBlockRows>(row, span, keys, values);
      if (task_.rows - row == 3) attend_block<3>(row, span, keys, values);
      if (task_.rows - row == 2) attend_block<2>(row, span, keys, values);
      if (task_.rows - row == 1) attend_block<1>(row, span, keys, values);
      if (basis_sums_ && values.format.basis) basis_sums_->end_page();
    }
  }

  Slots visible_slots(int row, const core::Span& span) const {
    const auto slot = [&](std::int64_t position) {
      return static_cast<int>(std::clamp<std::int64_t>(position - span.position, 0, span.count));
    };
    return {slot(visible_[row].begin), slot(visible_[row].end)};
  }

  template <int kRows>
  HWY_NOINLINE void attend_block(int first, const core::Span& span, SideTile& keys, SideTile& values) {
    const Slots slots{visible_slots(first, span).begin, visible_slots(first + kRows - 1, span).end};
    if (slots.begin >= slots.end) return;
    if (keys.stages.empty()) {
      score_exact<kRows>(first, slots, keys);
    } else {
      if (basis_scores_ && keys.format.basis) {
        basis_scores_->score<kRows>(first, keys.ahead, scores_[0]);
      } else {
        score_mean<kRows>(first, keys);
      }
      add_code_scores<kRows>(first, slots, keys);
    }
    float keep[kRows];
    for (int r = 0; r < kRows; ++r) keep[r] = to_weights(first + r, span, scores_[r]);
    if (!values.is_finite) {
      for (int r = 0; r < kRows; ++r) sum_visible(first + r, slots, scores_[r], keep[r], values);
    } else if (values.stages.empty()) {
      sum_exact<kRows>(first, slots, keep, values);
    } else {
      sum_quantized<kRows>(first, keep, values);
      if (basis_sums_ && values.format.basis) basis_sums_->add(first, kRows, keep, scores_[0], values.basis_rows());
    }
  }

  template <int kRows>
  void score_exact(int first, Slots slots, SideTile& keys) {
    with_elements(keys.dtype, keys.head, [&]<typename T>(const T* elements) HWY_ATTR {
      multiply_floats<kRows>({queries_ + first * key_stride_, key_stride_}, Rows<T>{elements, kPageTokens}, key_dim_,
                             slots.begin / kLanes * kLanes, slots.end, keys.ahead,
                             [this, first](int r, int slot, Floats score) HWY_ATTR {
                               store(hn::Add(score, splat(score_offsets_[first + r])), scores_[r] + slot);
                             });
    });
  }

  template <int kRows>
  void score_mean(int first, const SideTile& keys) {
    const hwy::bfloat16_t* mean = keys.bf16_at(keys.layout.tail_offset);
    Floats products[kRows];
    std::fill_n(products, kRows, hn::Zero(kFloats));
    for (int j = 0; j < key_dim_; j += kLanes) {
      const Floats part = j + kLanes <= key_dim_ ? load(mean + j) : load_first(mean + j, key_dim_ - j);
      for (int r = 0; r < kRows; ++r) {
        products[r] = hn::MulAdd(part, load(rotated_queries_ + (first + r) * key_stride_ + j), products[r]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      const Floats offset = hn::SumOfLanes(kFloats, products[r]);
      for (int slot = 0; slot < kPageTokens; slot += kLanes) store(offset, scores_[r] + slot);
    }
  }

  /// The sum over stages of scale * (q . levels - centre * sum of q).
  template <int kRows>
  void add_code_scores(int first, Slots slots, SideTile& keys) {
    for (int stage = 0; stage < std::ssize(keys.stages); ++stage) {
      const Digits* query = query_steps_[stage] + first;
      const hwy::bfloat16_t* scales = keys.scales(stage);
      const float centre = keys.stages[stage].grid.centre();
      multiply_bytes<kRows>({digits_of(stage, first), key_stride_}, keys.level_rows(stage), keys.layout.slices,
                            slots.begin / kLanes * kLanes, slots.end, keys.ahead,
                            [=, this](int r, int slot, Floats product) HWY_ATTR {
                              const Floats centred = hn::Sub(product, splat(centre * query[r].sum));
                              const Floats scale = hn::Mul(load(scales + slot), splat(query[r].step));
                              store(hn::MulAdd(centred, scale, load(scores_[r] + slot)), scores_[r] + slot);
                            });
    }
  }

  /// Turns a row's scores into weights, and returns the factor by which its earlier sums shrink.
  HWY_INLINE float to_weights(int row, const core::Span& span, float* scores) {
    const Slots slots = visible_slots(row, span);
    if (call_.softcap > 0) apply_softcap(scores);
    if (const std::optional<Tensor>& mask = task_.item->mask) apply_mask(*mask, row, span, scores);
    if (slots.end - slots.begin < kPageTokens) {
      std::fill(scores, scores + slots.begin, -INFINITY);
      std::fill(scores + slots.end, scores + kPageTokens, -INFINITY);
    }
    Floats largest = load(scores);
    for (int slot = kLanes; slot < kPageTokens; slot += kLanes) largest = hn::Max(largest, load(scores + slot));
    float& top = state_.tops[row];
    float keep = 1;
    if (!hn::AllFalse(kFloats, hn::Gt(largest, splat(top)))) {
      const float new_top = hn::ReduceMax(kFloats, largest);
      keep = hn::GetLane(exp2(splat(top - new_top)));
      top = new_top;
    }
    const Floats reference = splat(top == -INFINITY ? 0 : top);
    Floats total = hn::Zero(kFloats);
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      const Floats weight = exp2(hn::Sub(load(scores + slot), reference));
      store(weight, scores + slot);
      total = hn::Add(total, weight);
    }
    state_.totals[row] = state_.totals[row] * keep + hn::ReduceSum(kFloats, total);
    return keep;
  }

  HWY_NOINLINE void apply_softcap(float* scores) const {
    const float cap = call_.softcap * kLog2E;
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      const Floats score = load(scores + slot);
      const Floats capped = hn::Mul(hn::Tanh(kFloats, hn::Mul(score, splat(1 / cap))), splat(cap));
      store(hn::IfThenElse(hn::IsNaN(score), score, capped), scores + slot);
    }
  }

  HWY_NOINLINE void apply_mask(const Tensor& mask, int row, const core::Span& span, float* scores) const {
    const std::int64_t step = core::byte_stride(mask, 2);
    HWY_ALIGN float entries[kPageTokens];
    read_row(mask.dtype(), mask_rows_[row] + span.position * step, step, span.count, entries);
    const bool is_bool = mask.dtype() == DType::kBool;
    for (int slot = 0; slot < span.count; slot += kLanes) {
      const Floats entry = load(entries + slot);
      const auto hidden = is_bool ? hn::Eq(entry, splat(0)) : hn::Le(entry, splat(core::AttendCall::kHidden));
      const Floats score = hn::MulAdd(entry, splat(is_bool ? 0 : kLog2E), load(scores + slot));
      store(hn::IfThenElse(hidden, splat(-INFINITY), score), scores + slot);
    }
  }

  /// For values that hold NaN or inf, which a weight of zero would not hide.
  HWY_NOINLINE void sum_visible(int row, Slots slots, const float* weights, float keep, const SideTile& values) {
    const auto* elements = reinterpret_cast<const float*>(values.head);
    for (int j = 0; j < value_dim_; j += kLanes) {
      Floats sum = hn::Mul(load(sums_of(0, row) + j), splat(keep));
      for (int slot = slots.begin; slot < slots.end; ++slot) {
        if (weights[slot] != 0)
          sum = hn::MulAdd(splat(weights[slot]), load(elements + slot * values.row_stride + j), sum);
      }
      store(sum, sums_of(0, row) + j);
    }
  }

  template <int kRows>
  void sum_exact(int first, Slots slots, const float* keep, SideTile& values) {
    float* sums = sums_of(0, first);
    const int stride = value_stride_;
    with_elements(values.dtype, values.head, [&]<typename T>(const T* elements) HWY_ATTR {
      multiply_floats<kRows>({scores_[0] + slots.begin, kPageTokens},
                             Rows<T>{elements + slots.begin * values.row_stride, values.row_stride},
                             slots.end - slots.begin, 0, value_dim_, values.ahead,
                             [=](int r, int j, Floats sum) HWY_ATTR {
                               float* at = sums + r * stride + j;
                               store(hn::MulAdd(load(at), splat(keep[r]), sum), at);
                             });
    });
  }

  template <int kRows>
  void sum_quantized(int first, const float* keep, SideTile& values) {
    for (int stage = 0; stage < std::ssize(values.stages); ++stage) {
      HWY_ALIGN std::int8_t digits[kRows][2][kPageTokens];
      float steps[kRows];
      float offsets[kRows];
      for (int r = 0; r < kRows; ++r) {
        HWY_ALIGN float scaled[kPageTokens];
        for (int slot = 0; slot < kPageTokens; slot += kLanes) {
          store(hn::Mul(load(scores_[r] + slot), load(values.scales(stage) + slot)), scaled + slot);
        }
        const Digits weights = to_digits(scaled, kPageTokens, digits[r][0], kPageTokens);
        steps[r] = weights.step;
        offsets[r] = weights.sum * values.stages[stage].grid.centre();
      }
      float* sums = sums_of(stage, first);
      const int stride = value_stride_;
      multiply_bytes<kRows>({digits[0][0], kPageTokens}, values.level_rows(stage), values.layout.slices, 0, value_dim_,
                            values.ahead, [&, sums, stride, keep](int r, int j, Floats product) HWY_ATTR {
                              float* at = sums + r * stride + j;
                              const Floats kept = hn::Mul(load(at), splat(keep[r]));
                              store(hn::MulAdd(hn::Sub(product, splat(offsets[r])), splat(steps[r]), kept), at);
                            });
    }
  }

  HWY_ALIGN float scores_[kBlockRows][kPageTokens] = {};  ///< Of the current block; then its weights.
  const core::AttendCall& call_;
  const AttendTask& task_;
  Workspace& workspace_;
  int key_dim_;
  int value_dim_;
  int key_stride_;
  int value_stride_;
  Partial state_;
  core::KeyRange visible_[AttendTask::kMaxRows] = {};
  std::byte* mask_rows_[AttendTask::kMaxRows] = {};
  float score_offsets_[AttendTask::kMaxRows] = {};  ///< From the bias of the keys.
  float* queries_ = nullptr;                        ///< [rows][key_stride], scaled so that scores are in base 2.

  float* rotated_queries_ = nullptr;
  float* second_stage_ = nullptr;
  float* strip_ = nullptr;
  std::int8_t* query_digits_ = nullptr;  ///< [stage][rows][high, low][key_stride]
  Digits query_steps_[kMaxStages][AttendTask::kMaxRows] = {};

  std::optional<BasisScores> basis_scores_;
  std::optional<BasisSums> basis_sums_;
};

void attend_task(const core::AttendCall& call, const AttendTask& task, float* partial) {
  thread_local Workspace workspace;
  TaskRunner(call, task, partial, workspace).run();
}

const char* instruction_set() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(attend_task);

HWY_EXPORT(instruction_set);

void attend_task(const core::AttendCall& call, const AttendTask& task, float* partial) {
  HWY_DYNAMIC_DISPATCH(attend_task)(call, task, partial);
}

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(instruction_set)(); }

}  // namespace longfold::cpu
#endif
