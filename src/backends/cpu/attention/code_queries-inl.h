// The queries of a task as the products over codes take them: rotated, with a page's gains, and rounded.
#if defined(LONGFOLD_CPU_CODE_QUERIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_CODE_QUERIES_INL_H
#undef LONGFOLD_CPU_CODE_QUERIES_INL_H
#else
#define LONGFOLD_CPU_CODE_QUERIES_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>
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

/// Rotating is linear, so a page's gains need no new rotation: R G q = R q + the sum of (g - 1) q_c R e_c over the
/// channels c that have one. That is done for one block at a time, and kept while the block and the gains stay the
/// same.
class CodeQueries {
 public:
  CodeQueries(const core::SideFormat& keys, Rows<float> queries, int rows, float* strip, Scratch<float>& floats,
              Scratch<std::int32_t>& words)
      : format_(keys),
        queries_(queries),
        rows_(rows),
        stage_floats_((rows + kBlockRows) * queries.stride),
        rotated_(floats.get(core::kMaxStages * stage_floats_)),
        pairs_(words.get(core::kMaxStages * stage_floats_)) {
    for (int stage = 0; stage < std::ssize(keys.stages()); ++stage) {
      float* rotated = at(stage, 0).rotated;
      std::copy_n(stage == 0 ? queries.data : rotated_, rows * queries.stride, rotated);
      rotate_rows(keys.stages()[stage].rotation, Direction::kApply, rotated, rows, queries.stride, strip);
      for (int row = 0; row < rows; ++row) round<1>(at(stage, row));
    }
  }

  /// Returns the row to give `at` for the block from `first`, in a page with this list of gains.
  template <int kRows>
  HWY_INLINE int row_for(int first, const std::byte* gains) {
    if (!core::read_as<core::Gain>(gains).is_used()) return first;
    take_gains<kRows>(first, gains);
    return rows_;
  }

  StageQueries at(int stage, int row) {
    const int offset = stage * stage_floats_ + row * queries_.stride;
    return {rotated_ + offset, pairs_ + offset, roundings_[stage] + row};
  }

 private:
  /// 2^(steps / 2) - 1
  static float excess_of(core::Gain gain) {
    return static_cast<float>(1U << gain.steps() / 2) * (gain.steps() % 2 == 0 ? 1 : std::numbers::sqrt2_v<float>)-1;
  }

  template <int kRows>
  HWY_NOINLINE void take_gains(int first, const std::byte* list) {
    const int dim = format_.dim;
    std::array<core::Gain, core::kMaxGainSlots> gains{};
    constexpr std::size_t kHalf = sizeof gains / 2;
    std::memcpy(gains.data(), list, kHalf);
    if (format_.gains_bytes() > kHalf) std::memcpy(&gains[gains.size() / 2], list + kHalf, kHalf);
    if (first == gained_block_ && std::memcmp(&gains, &gains_, sizeof gains) == 0) return;
    gained_block_ = first;
    gains_ = gains;
    if (columns_ == nullptr) columns_ = format_.quantizer->columns().data();

    Terms<kRows> terms;
    for (; terms.count < std::ssize(gains) && gains[terms.count].is_used(); ++terms.count) {
      const int channel = std::min(gains[terms.count].channel(), dim - 1);
      terms.offsets[terms.count] = channel * dim;
      for (int r = 0; r < kRows; ++r) {
        terms.weights[terms.count][r] =
            excess_of(gains[terms.count]) * queries_.data[(first + r) * queries_.stride + channel];
      }
    }
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      constexpr int kVectors = kSumRegisters / kBlockRows;
      const float* columns = columns_ + stage * dim * dim;
      const float* from = at(stage, first).rotated;
      float* to = at(stage, rows_).rotated;
      int j = 0;
      for (; j + kVectors * kLanes <= dim; j += kVectors * kLanes) {
        add_terms<kRows, kVectors>(terms, columns + j, kLanes, from + j, to + j);
      }
      for (; j < dim; j += kLanes) add_terms<kRows, 1>(terms, columns + j, dim - j, from + j, to + j);
      round<kRows>(at(stage, rows_));
    }
  }

  template <int kRows>
  struct Terms {
    int count = 0;
    int offsets[core::kMaxGainSlots];  ///< Of the columns.
    float weights[core::kMaxGainSlots][kRows];
  };

  /// Of a single vector, only the first `lanes` are in the columns.
  template <int kRows, int kVectors>
  HWY_INLINE void add_terms(const Terms<kRows>& terms, const float* columns, int lanes, const float* from,
                            float* to) const {
    const int stride = queries_.stride;
    Floats sums[kRows * kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = load(from + i / kVectors * stride + i % kVectors * kLanes);
    for (int term = 0; term < terms.count; ++term) {
      const float* column = columns + terms.offsets[term];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = kVectors == 1 ? load_first(column, lanes) : load(column + v * kLanes);
        for (int r = 0; r < kRows; ++r) {
          sums[r * kVectors + v] = hn::MulAdd(splat(terms.weights[term][r]), part, sums[r * kVectors + v]);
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
  int stage_floats_;  ///< After the task's rows, a stage has those of one block with gains.
  float* rotated_;
  std::int32_t* pairs_;
  Rounding roundings_[core::kMaxStages][AttendTask::kMaxRows + kBlockRows];

  const float* columns_ = nullptr;
  int gained_block_ = -1;
  std::array<core::Gain, core::kMaxGainSlots> gains_{};
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
