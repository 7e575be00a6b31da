// Flash attention for one task. A page's keys give the scores of all its rows, in blocks of up to four; then its values
// take their weights. Decode and prefill differ only in the number of blocks.
#include "backends/cpu/attention/attend_task.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/scratch.h"
#include "ops/strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention/attend_task.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention/basis_scores-inl.h"
#include "backends/cpu/attention/basis_sums-inl.h"
#include "backends/cpu/attention/rotation-inl.h"
#include "backends/cpu/attention/side_tile-inl.h"
#include "backends/cpu/attention/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

using core::kMaxStages;
using core::kPageTokens;

struct Workspace {
  Scratch<float> queries;
  Scratch<float> rotated_queries;
  Scratch<float> second_stage;  ///< The queries of a second stage, then its sums of values.
  Scratch<float> strip;
  Scratch<std::int32_t> query_pairs;
  Scratch<float> scores;
  Scratch<float> tile;
  Scratch<float> basis_scores;
  Scratch<float> basis_sums;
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
        state_(partial, task.rows, value_dim_),
        softmax_(call, task, state_.tops) {}

  void run() {
    std::fill_n(state_.sums, task_.rows * value_stride_, 0.0F);
    const int scores = core::round_up(task_.rows, kBlockRows) * kPageTokens;
    scores_ = workspace_.scores.get(scores);
    std::fill_n(scores_, scores, 0.0F);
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
    for (int row = 0; row < task_.rows; ++row) state_.totals[row] = softmax_.total(row);
  }

 private:
  void load_queries() {
    const Tensor& source = task_.item->queries;
    const core::Channels& channels = call_.channels;
    queries_ = workspace_.queries.get(task_.rows * key_stride_);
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

  void enter_rotated_space(const core::PageFormat& format) {
    const int floats = task_.rows * key_stride_;
    strip_ = workspace_.strip.get(std::max(key_stride_, value_stride_) * kLanes);
    rotated_queries_ = workspace_.rotated_queries.get(floats);
    second_stage_ = workspace_.second_stage.get(task_.rows * std::max(key_stride_, value_stride_));
    query_pairs_ = workspace_.query_pairs.get(kMaxStages * floats);
    for (int stage = 0; stage < std::ssize(format.keys.stages()); ++stage) {
      float* rotated = stage == 0 ? rotated_queries_ : second_stage_;
      std::copy_n(stage == 0 ? queries_ : rotated_queries_, floats, rotated);
      rotate_rows(format.keys.stages()[stage].rotation, Direction::kApply, rotated, task_.rows, key_stride_, strip_);
      for (int row = 0; row < task_.rows; ++row) round_query(stage, row, rotated + row * key_stride_);
    }
    if (format.values.stages().size() > 1) std::fill_n(second_stage_, task_.rows * value_stride_, 0.0F);
  }

  void round_query(int stage, int row, const float* query) {
    Floats largest = hn::Zero(kFloats);
    Floats nan_if_any = hn::Zero(kFloats);
    for (int j = 0; j < key_dim_; j += kLanes) {
      largest = hn::Max(largest, hn::Abs(load(query + j)));
      nan_if_any = hn::MulAdd(load(query + j), hn::Zero(kFloats), nan_if_any);
    }
    query_roundings_[stage][row] = round_to_pairs(query, key_dim_, largest, pairs_of(stage, row));
    query_roundings_[stage][row].step += hn::ReduceSum(kFloats, nan_if_any);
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

  std::int32_t* pairs_of(int stage, int row) const { return query_pairs_ + (stage * task_.rows + row) * key_stride_; }
  float* scores_of(int row) const { return scores_ + row * kPageTokens; }
  float* sums_of(int stage, int row) const { return (stage == 0 ? state_.sums : second_stage_) + row * value_stride_; }

  std::span<const core::Span> own_spans(const core::Run& run) const {
    const auto starting_at = [&](std::int64_t position) {
      return std::ranges::partition_point(run.spans, [&](const core::Span& span) { return span.position < position; });
    };
    const auto first = starting_at(task_.pages.begin);
    return core::overlapping({first, std::max(first, starting_at(task_.pages.end))},
                             softmax_.visible(0, task_.rows - 1));
  }

  void attend_run(const core::Run& run) {
    const std::span<const core::Span> spans = own_spans(run);
    if (spans.empty()) return;
    const int blocks = core::ceil_div(task_.rows, kBlockRows);
    // The sides take turns with one tile, which then stays in the L1 cache.
    float* tile = workspace_.tile.get(SideTile::scratch_floats(std::max(key_dim_, value_dim_)));
    SideTile keys(run.format->keys, blocks, tile);
    SideTile values(run.format->values, blocks, tile);
    for (const core::Span& span : spans) {
      const core::Span& next = &span == &spans.back() ? span : *(&span + 1);
      keys.open(span, next, task_.kv_head);
      if (basis_scores_ && keys.format.basis) basis_scores_->open(keys.basis_rows(), span.position);
      for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { weigh<kRows>(first, span, slots, keys); });
      values.open(span, next, task_.kv_head);
      for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { sum<kRows>(first, slots, values); });
      if (basis_sums_ && values.format.basis) basis_sums_->end_page();
    }
  }

  /// Calls body<rows>(first row, slots) for each block that sees some slots of the page.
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

  template <int kRows>
  HWY_NOINLINE void weigh(int first, const core::Span& span, Slots slots, SideTile& keys) {
    if (keys.stages.empty()) {
      score_exact<kRows>(first, slots, keys);
    } else {
      if (keys.format.basis && basis_scores_) basis_scores_->score<kRows>(first, keys.ahead, scores_of(first));
      score_codes<kRows>(first, keys);
    }
    softmax_.to_weights(first, kRows, span, scores_of(first), keep_ + first);
  }

  template <int kRows>
  HWY_NOINLINE void sum(int first, Slots slots, SideTile& values) {
    if (!values.is_finite) {
      for (int row = first; row < first + kRows; ++row) sum_visible(row, slots, values);
    } else if (values.stages.empty()) {
      sum_exact<kRows>(first, slots, values);
    } else {
      sum_quantized<kRows>(first, values);
      if (basis_sums_ && values.format.basis) {
        basis_sums_->add(first, kRows, keep_ + first, scores_of(first), values.basis_rows());
      }
    }
  }

  template <int kRows>
  void score_exact(int first, Slots slots, SideTile& keys) {
    float* scores = scores_of(first);
    const float* offsets = score_offsets_ + first;
    keys.with_panels([&](const auto panels) HWY_ATTR {
      multiply_floats<kRows>({queries_ + first * key_stride_, key_stride_}, panels, key_dim_,
                             slots.begin / kPanelColumns * kPanelColumns, slots.end, keys.ahead,
                             [=](int r, int slot, Floats score) HWY_ATTR {
                               store(hn::Add(score, splat(offsets[r])), scores + r * kPageTokens + slot);
                             });
    });
  }

  template <int kRows>
  HWY_INLINE void score_mean(int first, const SideTile& keys, Floats* scores) const {
    const hwy::bfloat16_t* mean = keys.mean();
    const float* queries = rotated_queries_ + first * key_stride_;
    Floats products[kRows];
    for (Floats& product : products) product = hn::Zero(kFloats);
    for (int j = 0; j < key_dim_; j += kLanes) {
      const Floats part = kLanes <= 8 ? load(mean + j) : load_first(mean + j, key_dim_ - j);
      for (int r = 0; r < kRows; ++r) products[r] = hn::MulAdd(part, load(queries + r * key_stride_ + j), products[r]);
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) scores[r] = hn::SumOfLanes(kFloats, products[r]);
  }

  /// The scores of the basis, which are there already, or that of the mean; plus for each stage
  /// scale * (q . levels - centre * sum of q).
  template <int kRows>
  void score_codes(int first, SideTile& keys) {
    float* scores = scores_of(first);
    Floats of_mean[kRows];
    if (!keys.format.basis) score_mean<kRows>(first, keys, of_mean);
    for (int stage = 0; stage < std::ssize(keys.stages); ++stage) {
      keys.multiply_codes<kRows>(stage, {pairs_of(stage, first), key_stride_}, products_[0]);
      const hwy::bfloat16_t* scales = keys.scales(stage);
      const float centre = keys.stages[stage].grid.centre();
      const auto add_to = [&](const auto& earlier) HWY_ATTR {
        Floats scale[kPageTokens / kLanes];
        for (int v = 0; v < kPageTokens / kLanes; ++v) scale[v] = load(scales + v * kLanes);
        for (int r = 0; r < kRows; ++r) {
          const Rounding query = query_roundings_[stage][first + r];
          const Floats step = splat(query.step);
          const Floats offset = splat(query.sum * query.step * centre);
          for (int slot = 0; slot < kPageTokens; slot += kLanes) {
            float* score = scores + r * kPageTokens + slot;
            store(hn::MulAdd(hn::MulSub(product(r, slot), step, offset), scale[slot / kLanes], earlier(r, score)),
                  score);
          }
        }
      };
      if (stage == 0 && !keys.format.basis) {
        add_to([&](int r, const float*) HWY_ATTR { return of_mean[r]; });
      } else {
        add_to([](int, const float* score) HWY_ATTR { return load(score); });
      }
    }
  }

  HWY_INLINE Floats product(int r, int column) const {
    return hn::ConvertTo(kFloats, hn::Load(kInts, products_[r] + column));
  }

  /// For values that hold NaN or inf, which a weight of zero would not hide.
  HWY_NOINLINE void sum_visible(int row, Slots slots, const SideTile& values) {
    const float* weights = scores_of(row);
    for (int j = 0; j < value_dim_; j += kLanes) {
      Floats sum = hn::Mul(load(sums_of(0, row) + j), splat(keep_[row]));
      for (int slot = slots.begin; slot < slots.end; ++slot) {
        if (weights[slot] != 0) sum = hn::MulAdd(splat(weights[slot]), load(values.copy().at(slot, j)), sum);
      }
      store(sum, sums_of(0, row) + j);
    }
  }

  template <int kRows>
  void sum_exact(int first, Slots slots, SideTile& values) {
    const float* keep = keep_ + first;
    float* sums = sums_of(0, first);
    const int stride = value_stride_;
    values.with_panels([&](const auto panels) HWY_ATTR {
      multiply_floats<kRows>({scores_of(first) + slots.begin, kPageTokens}, panels.from(slots.begin),
                             slots.end - slots.begin, 0, value_dim_, values.ahead,
                             [=](int r, int j, Floats sum) HWY_ATTR {
                               float* at = sums + r * stride + j;
                               store(hn::MulAdd(load(at), splat(keep[r]), sum), at);
                             });
    });
  }

  /// A weight that is NaN rounds to anything, but has already made its row's total NaN.
  template <int kRows>
  void sum_quantized(int first, SideTile& values) {
    const float* weights = scores_of(first);
    for (int stage = 0; stage < std::ssize(values.stages); ++stage) {
      const hwy::bfloat16_t* scales = values.scales(stage);
      HWY_ALIGN float scaled[kRows][kPageTokens];
      Floats largest[kRows];
      std::fill_n(largest, kRows, hn::Zero(kFloats));
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        const Floats scale = load(scales + slot);
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = hn::Mul(load(weights + r * kPageTokens + slot), scale);
          store(weight, scaled[r] + slot);
          largest[r] = hn::Max(largest[r], weight);
        }
      }
      HWY_ALIGN std::int32_t pairs[kRows][kPageTokens];
      Rounding roundings[kRows];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) roundings[r] = round_to_pairs(scaled[r], kPageTokens, largest[r], pairs[r]);
      values.multiply_codes<kRows>(stage, {pairs[0], kPageTokens}, products_[0]);

      Floats offsets[kRows];
      Floats steps[kRows];
      Floats factors[kRows];
      float* sums[kRows];
      for (int r = 0; r < kRows; ++r) {
        offsets[r] = splat(roundings[r].sum * roundings[r].step * values.stages[stage].grid.centre());
        steps[r] = splat(roundings[r].step);
        factors[r] = splat(keep_[first + r]);
        sums[r] = sums_of(stage, first + r);
      }
      for (int j = 0, dim = value_dim_; j < dim; j += kLanes) {
        for (int r = 0; r < kRows; ++r) {
          store(hn::MulAdd(load(sums[r] + j), factors[r], hn::MulSub(product(r, j), steps[r], offsets[r])),
                sums[r] + j);
        }
      }
    }
  }

  HWY_ALIGN std::int32_t products_[kBlockRows][kProductStride];
  const core::AttendCall& call_;
  const AttendTask& task_;
  Workspace& workspace_;
  int key_dim_;
  int value_dim_;
  int key_stride_;
  int value_stride_;
  Partial state_;
  Softmax softmax_;
  float* scores_ = nullptr;                         ///< [rows][token] of the open page; then their weights.
  float keep_[AttendTask::kMaxRows] = {};           ///< By how much the sums of earlier pages shrink.
  float score_offsets_[AttendTask::kMaxRows] = {};  ///< From the bias of the keys.
  float* queries_ = nullptr;                        ///< [rows][key_stride], scaled so that scores are in base 2.

  float* rotated_queries_ = nullptr;
  float* second_stage_ = nullptr;
  float* strip_ = nullptr;
  std::int32_t* query_pairs_ = nullptr;  ///< [stage][rows][key_stride]
  Rounding query_roundings_[kMaxStages][AttendTask::kMaxRows];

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
