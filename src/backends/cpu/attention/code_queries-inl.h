// The queries of a task as the products over codes take them: rotated, with a page's gains, and rounded.
#if defined(LONGFOLD_CPU_CODE_QUERIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_CODE_QUERIES_INL_H
#undef LONGFOLD_CPU_CODE_QUERIES_INL_H
#else
#define LONGFOLD_CPU_CODE_QUERIES_INL_H
#endif

#include <algorithm>
#include <limits>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/attention/code_products-inl.h"
#include "backends/cpu/attention/page_gains.h"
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

/// Holds the task's rows twice: as they are, and with the gains of the last page that had any.
class CodeQueries {
 public:
  CodeQueries(const core::SideFormat& keys, Rows<float> queries, int rows, Scratch<float>& floats,
              Scratch<std::int32_t>& words)
      : format_(keys),
        gains_(keys),
        queries_(queries),
        rows_(rows),
        stage_floats_(2 * rows * queries.stride),
        rotated_(floats.get(core::kMaxStages * stage_floats_)),
        pairs_(words.get(core::kMaxStages * stage_floats_)) {
    std::copy_n(queries.data, rows * queries.stride, rotated_);
    rotate(0, rows);
  }

  /// Makes `at` serve a page whose gains have these codes.
  HWY_INLINE void open(const std::byte* codes) {
    first_row_ = gains_.has_any(codes) ? rows_ : 0;
    if (first_row_ != 0) take_gains(codes);
  }

  StageQueries at(int stage, int row) { return held(stage, first_row_ + row); }

 private:
  StageQueries held(int stage, int row) {
    const int offset = stage * stage_floats_ + row * queries_.stride;
    return {rotated_ + offset, pairs_ + offset, roundings_[stage] + row};
  }

  /// Takes rows from the first stage's place, where they lie unrotated, through all stages.
  HWY_NOINLINE void rotate(int first, int count) {
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      float* rotated = held(stage, first).rotated;
      if (stage > 0) std::copy_n(held(stage - 1, first).rotated, count * queries_.stride, rotated);
      rotate_rows(format_.stages()[stage].rotation, Direction::kApply, rotated, count, queries_.stride);
      int row = 0;
      for (; row + kBlockRows <= count; row += kBlockRows) round<kBlockRows>(held(stage, first + row));
      for (; row < count; ++row) round<1>(held(stage, first + row));
    }
  }

  HWY_NOINLINE void take_gains(const std::byte* codes) {
    if (!gains_.take(codes)) return;
    if (gains_.is_listed()) {
      int row = 0;
      for (; row + kBlockRows <= rows_; row += kBlockRows) add_listed_gains<kBlockRows>(row);
      for (; row < rows_; ++row) add_listed_gains<1>(row);
      return;
    }
    for (int first = 0; first < rows_; first += kBlockRows) {
      const int count = std::min(rows_ - first, kBlockRows);
      for (int row = first; row < first + count; ++row) {
        const float* from = queries_.data + row * queries_.stride;
        float* to = held(0, rows_ + row).rotated;
        for (int j = 0; j < format_.dim; j += kLanes) store(hn::Mul(load(from + j), load(&gains_.factors[j])), to + j);
      }
      rotate(rows_ + first, count);
    }
  }

  template <int kRows>
  HWY_INLINE void add_listed_gains(int first) {
    const int dim = format_.dim;
    const int stride = queries_.stride;
    if (columns_ == nullptr) columns_ = format_.quantizer->columns().data();
    float weights[kRows][kMostListedGains];
    for (int i = 0; i < gains_.count; ++i) {
      for (int r = 0; r < kRows; ++r) {
        weights[r][i] = gains_.excesses[i] * queries_.data[(first + r) * stride + gains_.channels[i]];
      }
    }
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      constexpr int kVectors = kSumRegisters / kBlockRows;
      const float* from = held(stage, first).rotated;
      float* to = held(stage, rows_ + first).rotated;
      const float* table = columns_ + stage * dim * dim;
      int j = 0;
      for (; j + kVectors * kLanes <= dim; j += kVectors * kLanes) {
        add_columns<kRows, kVectors>(weights, table + j, kLanes, from + j, to + j);
      }
      for (; j < dim; j += kLanes) add_columns<kRows, 1>(weights, table + j, dim - j, from + j, to + j);
      round<kRows>(held(stage, rows_ + first));
    }
  }

  /// Of a single vector, only the first `lanes` are in the columns.
  template <int kRows, int kVectors>
  HWY_INLINE void add_columns(const float (&weights)[kRows][kMostListedGains], const float* table, int lanes,
                              const float* from, float* to) const {
    const std::ptrdiff_t stride = queries_.stride;
    Floats sums[kRows * kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load(from + i / kVectors * stride + i % kVectors * kLanes);
    for (int term = 0; term < gains_.count; ++term) {
      const float* column = table + gains_.channels[term] * format_.dim;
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
    round_to_pairs<kRows>({queries.rotated, stride}, dim, largest, queries.pairs, queries.roundings);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      if (hn::AllTrue(kFloats, hn::Lt(largest[r], splat(kLeastRounded)))) {
        queries.roundings[r] = round_tiny(queries.rotated + r * stride, largest[r], queries.pairs + r * stride);
      }
      if (!hn::AllFalse(kFloats, hn::IsNaN(nan_if_any[r]))) queries.roundings[r].step = NAN;
    }
  }

  /// For a query that goes with huge keys. Its step has no inverse in f32.
  HWY_NOINLINE Rounding round_tiny(const float* row, Floats largest, std::int32_t* pairs) const {
    const float peak = hn::ReduceMax(kFloats, largest);
    const float step = peak / kLargestInteger + std::numeric_limits<float>::denorm_min();
    HWY_ALIGN float steps[core::kMaxDim];
    for (int j = 0; j < format_.dim; j += kLanes) store(hn::Div(load(row + j), splat(step)), steps + j);
    const Floats most_steps = splat(kLargestInteger);
    Rounding of_steps{};
    round_to_pairs<1>({steps, 0}, format_.dim, &most_steps, pairs, &of_steps);
    return {peak == 0 ? 0 : step, of_steps.sum};
  }

  const core::SideFormat& format_;
  PageGains gains_;
  Rows<float> queries_;
  int rows_;
  int first_row_ = 0;  ///< Of those that serve the open page.
  int stage_floats_;
  float* rotated_;
  std::int32_t* pairs_;
  Rounding roundings_[core::kMaxStages][2 * AttendTask::kMaxRows];
  const float* columns_ = nullptr;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
