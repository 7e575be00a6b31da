// The queries of a task as the products over codes take them: rotated, with a page's gains, and rounded.
#if defined(LONGFOLD_CPU_CODE_QUERIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_CODE_QUERIES_INL_H
#undef LONGFOLD_CPU_CODE_QUERIES_INL_H
#else
#define LONGFOLD_CPU_CODE_QUERIES_INL_H
#endif

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/attention/code_products-inl.h"
#include "backends/cpu/attention/rotation-inl.h"
#include "backends/cpu/runtime/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// The queries of one stage, from some row on. Their rows lie as far apart as those of the task's own.
struct StageQueries {
  float* rotated;
  std::int32_t* pairs;
  Rounding* roundings;
};

/// The gains of one head of a page, as what each adds to its channel: the channel times g - 1.
struct PageGains {
  PageGains(const core::SideFormat& keys, const std::byte* list) {
    constexpr std::array kRoots{1.0F, std::numbers::sqrt2_v<float>};
    for (const int slots = core::gain_slots(keys.dim); count < slots; ++count) {
      const auto gain = core::read_as<core::Gain>(list + count * sizeof(core::Gain));
      if (!gain.is_used()) break;
      channels[count] = std::min(gain.channel(), keys.dim - 1);
      excesses[count] = static_cast<float>(1U << gain.steps() / 2) * kRoots[gain.steps() % 2] - 1;
    }
  }

  int count = 0;
  int channels[core::kMaxGainSlots];
  float excesses[core::kMaxGainSlots];
};

/// Rotating is linear, so a page's gains need no new rotation: R G q = R q + the sum of (g - 1) q_c R e_c over the
/// channels c that have one. A few rows take that sum themselves. For many, each column R e_c is one more query, whose
/// scores they share.
class CodeQueries {
 public:
  CodeQueries(const core::SideFormat& keys, Rows<float> queries, int rows, float* strip, Scratch<float>& floats,
              Scratch<std::int32_t>& words)
      : format_(keys),
        queries_(queries),
        rows_(rows),
        stage_floats_((rows + core::kMaxGainSlots) * queries.stride),
        rotated_(floats.get(core::kMaxStages * stage_floats_)),
        pairs_(words.get(core::kMaxStages * stage_floats_)) {
    for (int stage = 0; stage < std::ssize(keys.stages()); ++stage) {
      float* rotated = at(stage, 0).rotated;
      std::copy_n(stage == 0 ? queries.data : rotated_, rows * queries.stride, rotated);
      rotate_rows(keys.stages()[stage].rotation, Direction::kApply, rotated, rows, queries.stride, strip);
      for (int row = 0; row < rows; ++row) round<1>(at(stage, row));
    }
  }

  /// `take_gains` and `take_columns` fill the rows from this one on.
  int spare_row() const { return rows_; }

  /// The block from `first`, with these gains.
  template <int kRows>
  HWY_NOINLINE void take_gains(int first, const PageGains& gains) {
    const int dim = format_.dim;
    Weights<kRows> weights;
    weigh(first, gains, weights);
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      constexpr int kVectors = kSumRegisters / kBlockRows;
      const float* from = at(stage, first).rotated;
      float* to = at(stage, rows_).rotated;
      const float* table = columns(stage);
      int j = 0;
      for (; j + kVectors * kLanes <= dim; j += kVectors * kLanes) {
        add_columns<kRows, kVectors>(gains, weights, table + j, kLanes, from + j, to + j);
      }
      for (; j < dim; j += kLanes) add_columns<kRows, 1>(gains, weights, table + j, dim - j, from + j, to + j);
      round<kRows>(at(stage, rows_));
    }
  }

  /// The column of each gain, up to a whole block.
  HWY_NOINLINE void take_columns(const PageGains& gains) {
    const int dim = format_.dim;
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      for (int i = 0; i < core::round_up(gains.count, kBlockRows); ++i) {
        const float* column = columns(stage) + gains.channels[std::min(i, gains.count - 1)] * dim;
        for (int j = 0; j < dim; j += kLanes) store(load_first(column + j, dim - j), at(stage, rows_ + i).rotated + j);
      }
      for (int i = 0; i < gains.count; i += kBlockRows) round<kBlockRows>(at(stage, rows_ + i));
    }
  }

  template <int kRows>
  using Weights = float[kRows][core::kMaxGainSlots];

  /// (g - 1) q_c, for the block from `first`.
  template <int kRows>
  HWY_INLINE void weigh(int first, const PageGains& gains, Weights<kRows>& weights) const {
    const float* queries = queries_.data + first * queries_.stride;
    for (int i = 0; i < gains.count; ++i) {
      for (int r = 0; r < kRows; ++r)
        weights[r][i] = gains.excesses[i] * queries[r * queries_.stride + gains.channels[i]];
    }
  }

  StageQueries at(int stage, int row) {
    const int offset = stage * stage_floats_ + row * queries_.stride;
    return {rotated_ + offset, pairs_ + offset, roundings_[stage] + row};
  }

 private:
  const float* columns(int stage) {
    if (columns_ == nullptr) columns_ = format_.quantizer->columns().data();
    return columns_ + stage * format_.dim * format_.dim;
  }

  /// Of a single vector, only the first `lanes` are in the columns.
  template <int kRows, int kVectors>
  HWY_INLINE void add_columns(const PageGains& gains, const Weights<kRows>& weights, const float* table, int lanes,
                              const float* from, float* to) const {
    const std::ptrdiff_t stride = queries_.stride;
    Floats sums[kRows * kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load(from + i / kVectors * stride + i % kVectors * kLanes);
    for (int term = 0; term < gains.count; ++term) {
      const float* column = table + gains.channels[term] * format_.dim;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = kVectors == 1 ? load_first(column, lanes) : load(column + v * kLanes);
        for (int r = 0; r < kRows; ++r) {
          sums[r * kVectors + v] = hn::MulAdd(splat(weights[r][term]), part, sums[r * kVectors + v]);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) store(sums[i], to + i / kVectors * stride + i % kVectors * kLanes);
  }

  template <int kRows>
  HWY_INLINE void round(StageQueries queries) const {
    const int dim = format_.dim;
    const int stride = queries_.stride;
    Floats largest[kRows];
    Floats nan_if_any[kRows];
    for (int r = 0; r < kRows; ++r) largest[r] = nan_if_any[r] = hn::Zero(kFloats);
    for (int j = 0; j < dim; j += kLanes) {
      for (int r = 0; r < kRows; ++r) {
        const Floats part = load(queries.rotated + r * stride + j);
        largest[r] = hn::Max(largest[r], hn::Abs(part));
        nan_if_any[r] = hn::MulAdd(part, hn::Zero(kFloats), nan_if_any[r]);
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const float* row = queries.rotated + r * stride;
      std::int32_t* pairs = queries.pairs + r * stride;
      const bool is_tiny = hn::AllTrue(kFloats, hn::Lt(largest[r], splat(kLeastRounded)));
      queries.roundings[r] = is_tiny ? round_tiny(row, largest[r], pairs) : round_to_pairs(row, dim, largest[r], pairs);
      if (!hn::AllFalse(kFloats, hn::IsNaN(nan_if_any[r]))) queries.roundings[r].step = NAN;
    }
  }

  /// For a query that goes with huge keys. Its step has no inverse in f32.
  HWY_NOINLINE Rounding round_tiny(const float* row, Floats largest, std::int32_t* pairs) const {
    const float peak = hn::ReduceMax(kFloats, largest);
    const float step = peak / kLargestInteger + std::numeric_limits<float>::denorm_min();
    HWY_ALIGN float steps[core::kMaxDim];
    for (int j = 0; j < format_.dim; j += kLanes) store(hn::Div(load(row + j), splat(step)), steps + j);
    return {peak == 0 ? 0 : step, round_to_pairs(steps, format_.dim, splat(kLargestInteger), pairs).sum};
  }

  const core::SideFormat& format_;
  Rows<float> queries_;
  int rows_;
  int stage_floats_;  ///< After the task's rows, a stage has the spare ones.
  float* rotated_;
  std::int32_t* pairs_;
  Rounding roundings_[core::kMaxStages][AttendTask::kMaxRows + core::kMaxGainSlots];
  const float* columns_ = nullptr;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
