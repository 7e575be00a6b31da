// Flash attention for one task over pages. A page's keys give the scores of all its rows, in blocks of up to four; then
// its values take their weights. Decode and prefill differ only in the number of blocks.
#include "backends/cpu/attention/attend_task.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/scratch.h"
#include "formats/latent.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention/attend_task.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention/basis_scores-inl.h"
#include "backends/cpu/attention/basis_sums-inl.h"
#include "backends/cpu/attention/code_queries-inl.h"
#include "backends/cpu/attention/latent_tile-inl.h"
#include "backends/cpu/attention/side_tile-inl.h"
#include "backends/cpu/attention/task_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

using core::kPageTokens;

struct Workspace {
  RowScratch rows;
  Scratch<float> rotated_queries;
  Scratch<float> second_stage;  ///< Its sums of values.
  Scratch<std::int32_t> query_pairs;
  Scratch<float> tile;
  Scratch<float> basis_scores;
  Scratch<float> basis_sums;
};

class TaskRunner : TaskRows {
 public:
  TaskRunner(const core::AttendCall& call, const AttendTask& task, float* partial, Workspace& workspace)
      : TaskRows(call, task, partial, workspace.rows), workspace_(workspace) {}

  void run() {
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
    store_totals();
  }

 private:
  void enter_rotated_space(const core::PageFormat& format) {
    if (format.keys.is_quantized()) {
      code_queries_.emplace(format.keys, queries_from(0), task_.rows, workspace_.rotated_queries,
                            workspace_.query_pairs);
    }
    if (format.values.stages().size() < 2) return;
    second_stage_ = workspace_.second_stage.get(task_.rows * value_stride_);
    std::fill_n(second_stage_, task_.rows * value_stride_, 0.0F);
  }

  void leave_rotated_space(const core::SideFormat& values) {
    for (int stage = static_cast<int>(values.stages().size()) - 1; stage >= 0; --stage) {
      rotate_rows(values.stages()[stage].rotation, Direction::kUndo, sums_of(stage, 0), task_.rows, value_stride_);
      if (stage == 0) break;
      for (int i = 0; i < task_.rows * value_stride_; ++i) state_.sums[i] += second_stage_[i];
    }
  }

  void open_bases(const core::Run& run) {
    if (run.format->keys.basis) {
      basis_scores_.emplace(run, task_, queries_from(0), workspace_.basis_scores);
    }
    if (run.format->values.basis) {
      basis_sums_.emplace(run.basis(core::Side::kValues), task_, value_dim_, workspace_.basis_sums);
    }
  }

  float* sums_of(int stage, int row) const { return (stage == 0 ? state_.sums : second_stage_) + row * value_stride_; }

  void attend_run(const core::Run& run) {
    const std::span<const core::Span> spans = own_spans(run);
    if (spans.empty()) return;
    const int blocks = core::ceil_div(task_.rows, kBlockRows);
    // The sides take turns with one tile, which then stays in the L1 cache.
    float* tile = workspace_.tile.get(SideTile::scratch_floats(std::max(key_dim_, value_dim_)));
    SideTile keys(run.format->keys, blocks, tile);
    SideTile values(run.format->values, blocks, tile);
    std::optional<LatentTile> latent;
    if (core::is_latent(*run.format)) latent.emplace(run.format->keys, tile);
    for (const core::Span& span : spans) {
      if (!softmax_.open(span)) continue;
      const core::Span& next = &span == &spans.back() ? span : *(&span + 1);
      keys.open(span, next, task_.kv_head);
      if (basis_scores_ && keys.format.basis) basis_scores_->open(keys.basis_rows(), span.position);
      if (code_queries_ && !keys.stages.empty()) code_queries_->open(keys.gains());
      for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { weigh<kRows>(first, span, slots, keys); });
      if (latent) {
        sum_latent(span, latent->open(span, task_.kv_head));
        continue;
      }
      values.open(span, next, task_.kv_head);
      for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { sum<kRows>(first, slots, values); });
      if (basis_sums_ && values.format.basis) basis_sums_->end_page();
    }
  }

  HWY_NOINLINE void sum_latent(const core::Span& span, Panels<float> rows) {
    for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR {
      Lookahead none{reinterpret_cast<std::uintptr_t>(rows.data)};
      sum_exact<kRows>(first, slots, rows, none);
    });
  }

  template <int kRows>
  HWY_NOINLINE void weigh(int first, const core::Span& span, Slots slots, SideTile& keys) {
    if (keys.stages.empty() || !code_queries_) {
      keys.with_panels([&](auto panels) HWY_ATTR { score_exact<kRows>(first, slots, panels, keys.ahead); });
    } else {
      if (keys.format.basis && basis_scores_) basis_scores_->score<kRows>(first, keys.ahead, scores_of(first));
      score_codes<kRows>(*code_queries_, first, keys, scores_of(first));
    }
    softmax_.to_weights(first, kRows, span, scores_of(first), keep_ + first);
  }

  template <int kRows>
  HWY_NOINLINE void sum(int first, Slots slots, SideTile& values) {
    if (values.stages.empty()) {
      values.with_panels([&](auto panels) HWY_ATTR { sum_exact<kRows>(first, slots, panels, values.ahead); });
    } else {
      sum_quantized<kRows>(first, values);
      if (basis_sums_ && values.format.basis) {
        basis_sums_->add(first, kRows, keep_ + first, scores_of(first), values.basis_rows());
      }
    }
  }

  template <int kRows>
  HWY_INLINE void score_mean(const float* queries, const SideTile& keys, Floats* scores) const {
    const hwy::bfloat16_t* mean = keys.mean();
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
  HWY_NOINLINE void score_codes(CodeQueries& code_queries, int row, SideTile& keys, float* scores) {
    Floats of_mean[kRows];
    if (!keys.format.basis) score_mean<kRows>(code_queries.at(0, row).rotated, keys, of_mean);
    for (int stage = 0; stage < std::ssize(keys.stages); ++stage) {
      const StageQueries queries = code_queries.at(stage, row);
      keys.multiply_codes<kRows>(stage, {queries.pairs, key_stride_}, products_[0]);
      const hwy::bfloat16_t* scales = keys.scales(stage);
      const float centre = keys.stages[stage].grid.centre();
      const auto add_to = [&](const auto& earlier) HWY_ATTR {
        Floats scale[kPageTokens / kLanes];
        for (int v = 0; v < kPageTokens / kLanes; ++v) scale[v] = load(scales + v * kLanes);
        for (int r = 0; r < kRows; ++r) {
          const Rounding query = queries.roundings[r];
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
  Workspace& workspace_;
  float* second_stage_ = nullptr;

  std::optional<CodeQueries> code_queries_;
  std::optional<BasisScores> basis_scores_;
  std::optional<BasisSums> basis_sums_;
};

void attend_pages(const core::AttendCall& call, const AttendTask& task, float* partial) {
  thread_local Workspace workspace;
  TaskRunner(call, task, partial, workspace).run();
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(attend_pages);

void attend_pages(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t /*stride*/) {
  HWY_DYNAMIC_DISPATCH(attend_pages)(call, task, partials);
}

}  // namespace longfold::cpu
#endif
