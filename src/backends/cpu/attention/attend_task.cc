// Flash attention for one task over pages. A page's keys give the scores of all a head's rows, in blocks of up to four;
// then its values take their weights. Decode and prefill differ only in the number of blocks.
#include "backends/cpu/attention/attend_task.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>
#include <vector>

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
  Scratch<float> basis_scores;
  Scratch<float> basis_sums;
};

/// What reads the pages of one run. The sides and the heads take turns with `tile`, which then stays in the L1 cache.
struct RunTiles {
  RunTiles(const core::PageFormat& format, int blocks, float* tile)
      : keys(format.keys, blocks, tile), values(format.values, blocks, tile) {
    if (core::is_latent(format)) latent.emplace(format.keys, tile);
  }

  SideTile keys;
  SideTile values;
  std::optional<LatentTile> latent;
};

/// The rows of one KV head.
class HeadRunner : public TaskRows {
 public:
  HeadRunner(const core::AttendCall& call, const AttendTask& task, float* partial, Workspace& workspace)
      : TaskRows(call, task, partial, workspace.rows), workspace_(workspace) {}

  void enter_rotated_space(const core::Run& run) {
    const core::PageFormat& format = *run.format;
    if (format.keys.is_quantized()) {
      code_queries_.emplace(format.keys, queries_from(0), task_.rows, workspace_.rotated_queries,
                            workspace_.query_pairs);
    }
    if (format.keys.basis) basis_scores_.emplace(run, task_, queries_from(0), workspace_.basis_scores);
    if (format.values.basis) {
      basis_sums_.emplace(run.basis(core::Side::kValues), task_, value_dim_, workspace_.basis_sums);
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
    if (basis_sums_) basis_sums_->add_to(state_.sums);
  }

  void attend_page(const core::Span& span, PageHead later, RunTiles& tiles) {
    if (!softmax_.open(span)) return;
    SideTile& keys = tiles.keys;
    SideTile& values = tiles.values;
    keys.open({&span, task_.kv_head}, later);
    if (basis_scores_ && keys.format.basis) basis_scores_->open(keys.basis_rows(), span.position);
    if (code_queries_ && !keys.stages.empty()) code_queries_->open(keys.gains());
    for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { weigh<kRows>(first, span, slots, keys); });
    if (tiles.latent) return sum_latent(span, tiles.latent->open(span, task_.kv_head));
    values.open({&span, task_.kv_head}, later);
    for_each_block(span, [&]<int kRows>(int first, Slots slots) HWY_ATTR { sum<kRows>(first, slots, values); });
    if (basis_sums_ && values.format.basis) basis_sums_->end_page();
  }

 private:
  /// [row][column]
  using Products = std::int32_t[kBlockRows][kProductStride];

  float* sums_of(int stage, int row) const { return (stage == 0 ? state_.sums : second_stage_) + row * value_stride_; }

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
      const Floats part = kLanes <= 8 || j + kLanes <= key_dim_ ? load(mean + j) : load_first(mean + j, key_dim_ - j);
      for (int r = 0; r < kRows; ++r) products[r] = hn::MulAdd(part, load(queries + r * key_stride_ + j), products[r]);
    }
    const BlockFloats totals(add_lanes<kRows>(products));
    for (int r = 0; r < kRows; ++r) scores[r] = splat(totals[r]);
  }

  /// The scores of the basis, which are there already, or that of the mean; plus for each stage
  /// scale * (q . levels - centre * sum of q).
  template <int kRows>
  HWY_NOINLINE void score_codes(CodeQueries& code_queries, int row, SideTile& keys, float* scores) {
    Floats of_mean[kRows];
    HWY_ALIGN Products products;
    for (int stage = 0; stage < std::ssize(keys.stages); ++stage) {
      const StageQueries queries = code_queries.at(stage, row);
      keys.fetch_in_pause();
      if (stage == 0 && !keys.format.basis) score_mean<kRows>(queries.rotated, keys, of_mean);
      keys.multiply_codes<kRows>(stage, {queries.pairs, key_stride_}, products[0]);
      keys.fetch_in_pause();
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
            store(hn::MulAdd(hn::MulSub(to_floats(products[r] + slot), step, offset), scale[slot / kLanes],
                             earlier(r, score)),
                  score);
          }
        }
      };
      if (stage == 0 && !keys.format.basis) {
        add_to([&](int r, const float*) HWY_ATTR { return of_mean[r]; });
      } else {
        add_to([](int, const float* score) HWY_ATTR { return load(score); });
      }
      keys.fetch_in_pause();
    }
  }

  static HWY_INLINE Floats to_floats(const std::int32_t* products) {
    return hn::ConvertTo(kFloats, hn::Load(kInts, products));
  }

  /// A weight that is NaN rounds to anything, but has already made its row's total NaN.
  template <int kRows>
  void sum_quantized(int first, SideTile& values) {
    const float* weights = scores_of(first);
    for (int stage = 0; stage < std::ssize(values.stages); ++stage) {
      values.fetch_in_pause();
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
      values.fetch_in_pause();
      HWY_ALIGN std::int32_t pairs[kRows][kPageTokens];
      Rounding roundings[kRows];
      round_to_pairs<kRows>({scaled[0], kPageTokens}, kPageTokens, largest, pairs[0], roundings);
      HWY_ALIGN Products products;
      values.multiply_codes<kRows>(stage, {pairs[0], kPageTokens}, products[0]);
      values.fetch_in_pause();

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
          store(hn::MulAdd(load(sums[r] + j), factors[r], hn::MulSub(to_floats(products[r] + j), steps[r], offsets[r])),
                sums[r] + j);
        }
      }
    }
  }

  Workspace& workspace_;
  float* second_stage_ = nullptr;

  std::optional<CodeQueries> code_queries_;
  std::optional<BasisScores> basis_scores_;
  std::optional<BasisSums> basis_sums_;
};

/// Takes the heads of each page in turn.
void attend_run(const core::Run& run, const AttendTask& task, std::deque<HeadRunner>& heads, float* tile) {
  const std::span<const core::Span> spans = heads[0].own_spans(run);
  if (spans.empty()) return;
  RunTiles tiles(*run.format, core::ceil_div(task.rows, kBlockRows), tile);
  PageHead later{spans.data(), task.kv_head};
  const auto look_further = [&] {
    if (later.kv_head + 1 < task.kv_head + task.heads) {
      ++later.kv_head;
    } else if (later.span != &spans.back()) {
      later = {later.span + 1, task.kv_head};
    }
  };
  // A head of codes is so short that the next but one is fetched.
  if (run.format->keys.is_quantized() && run.format->values.is_quantized()) look_further();
  for (const core::Span& span : spans) {
    for (HeadRunner& head : heads) {
      look_further();
      head.attend_page(span, later, tiles);
    }
  }
}

void attend_pages(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t stride) {
  thread_local std::vector<Workspace> workspaces;
  thread_local Scratch<float> tile_scratch;
  workspaces.resize(std::max<std::size_t>(workspaces.size(), task.heads));
  float* tile = tile_scratch.get(SideTile::scratch_floats(std::max(call.key_dim(), call.value_dim())));
  std::deque<HeadRunner> heads;
  for (int i = 0; i < task.heads; ++i) heads.emplace_back(call, task.head(i), partials + i * stride, workspaces[i]);

  // Quantized values are summed in their rotated space. They go first, so that the sums are rotated back just once.
  const std::vector<core::Run>& runs = task.item->runs;
  const auto first_quantized = std::ranges::find_if(
      runs, [&](const core::Run& run) { return run.format->is_quantized() && !heads[0].own_spans(run).empty(); });
  if (first_quantized != runs.end()) {
    for (HeadRunner& head : heads) head.enter_rotated_space(*first_quantized);
    for (const core::Run& run : runs) {
      if (run.format->is_quantized()) attend_run(run, task, heads, tile);
    }
    for (HeadRunner& head : heads) head.leave_rotated_space(first_quantized->format->values);
  }
  for (const core::Run& run : runs) {
    if (!run.format->is_quantized()) attend_run(run, task, heads, tile);
  }
  for (const HeadRunner& head : heads) head.store_totals();
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(attend_pages);

void attend_pages(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t stride) {
  HWY_DYNAMIC_DISPATCH(attend_pages)(call, task, partials, stride);
}

}  // namespace longfold::cpu
#endif
