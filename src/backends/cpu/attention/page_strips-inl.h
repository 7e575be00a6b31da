// A page's tokens on their way to the encoder, and what is taken out of keys first: their gains and their mean.
#if defined(LONGFOLD_CPU_PAGE_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_PAGE_STRIPS_INL_H
#undef LONGFOLD_CPU_PAGE_STRIPS_INL_H
#else
#define LONGFOLD_CPU_PAGE_STRIPS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backends/cpu/attention/products-inl.h"
#include "backends/cpu/runtime/scratch.h"
#include "formats/format.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

constexpr int kStrips = core::kPageTokens / kLanes;

/// One head of a page, as [strip][dim][lane] with a token in each lane.
class PageStrips {
 public:
  explicit PageStrips(int dim) : dim_(dim) {
    thread_local Scratch<float> scratch;
    strips_ = scratch.get(core::kPageTokens * dim + kLanes * kLanes);
  }

  /// They must be filled in order, since one may overhang the next.
  float* strip(int s) const { return strips_ + s * dim_ * kLanes; }
  Floats coordinate(int s, int j) const { return load(strip(s) + j * kLanes); }
  bool is_bad(int token) const { return goodness_[token] == 0; }

  /// Turns each key of NaN into zeros, and returns whether there was one. All of such a key is NaN.
  bool clear_bad_keys() {
    bool found = false;
    for (int s = 0; s < kStrips; ++s) {
      const auto is_nan = hn::IsNaN(coordinate(s, 0));
      store(hn::IfThenZeroElse(is_nan, splat(1)), goodness_ + s * kLanes);
      if (hn::AllFalse(kFloats, is_nan)) continue;
      found = true;
      for (int j = 0; j < dim_; ++j) store(hn::IfThenZeroElse(is_nan, coordinate(s, j)), strip(s) + j * kLanes);
    }
    return found;
  }

  /// For tokens that may reach the top of f32's range. Scales by powers of two, which change no code, so that neither a
  /// rotation nor a sum of squares overflows.
  void make_room() {
    Floats peaks[kStrips];
    std::fill_n(peaks, kStrips, splat(1));
    for (int j = 0; j < dim_; ++j) {
      for (int s = 0; s < kStrips; ++s) peaks[s] = hn::Max(peaks[s], hn::Abs(coordinate(s, j)));
    }
    for (int s = 1; s < kStrips; ++s) peaks[0] = hn::Max(peaks[0], peaks[s]);
    const float peak = hn::ReduceMax(kFloats, peaks[0]);
    if (peak > 0x1p100F) {
      unit_ = 0x1p24F;
      for (float* x = strips_; x < strip(kStrips); x += kLanes) store(hn::Mul(load(x), splat(1 / unit_)), x);
    }
    before_squaring_ = std::ldexp(1.0F, std::min(48 - std::ilogb(peak / unit_), 0));
  }

  /// Stores the gains of the keys, and divides them by those.
  void take_gains(bool is_centred, std::byte* list) const {
    Floats weights[kStrips];
    weigh_good_keys(weights);
    HWY_ALIGN float means[core::kMaxDim];
    HWY_ALIGN float variances[core::kMaxDim];
    if (is_centred) {
      find_means(weights, means);
    } else {
      std::fill_n(means, core::round_up(dim_, kLanes), 0.0F);
    }
    const Floats factor = splat(before_squaring_);
    for (int j = 0; j < dim_; j += kLanes) store(hn::Mul(load(means + j), factor), means + j);
    sum_over_tokens(variances, [&](int s, int j, Floats sum) HWY_ATTR {
      const Floats difference = hn::MulSub(coordinate(s, j), factor, splat(means[j]));
      return hn::MulAdd(hn::Mul(difference, weights[s]), difference, sum);
    });
    for (int j = 0; j < dim_; j += kLanes) {
      store(hn::MulAdd(hn::Mul(load(means + j), splat(core::kMeanRounding)), load(means + j), load(variances + j)),
            variances + j);
    }

    std::array<core::Gain, core::kMaxGainSlots> storage{};
    const std::span gains(storage.data(), core::gain_slots(dim_));
    if (has_large_channel(variances)) {
      double wide[core::kMaxDim];
      core::choose_gains({wide, std::copy_n(variances, dim_, wide)}, gains);
    }
    std::memcpy(list, gains.data(), gains.size_bytes());
    for (const core::Gain gain : gains) {
      if (!gain.is_used()) break;
      const Floats inverse = splat(static_cast<float>(1 / gain.factor()));
      for (int s = 0; s < kStrips; ++s) {
        store(hn::Mul(coordinate(s, gain.channel()), inverse), strip(s) + gain.channel() * kLanes);
      }
    }
  }

  /// Stores the mean of the keys that are not outliers, and takes it from them all.
  void centre(hwy::bfloat16_t* stored) const {
    Floats weights[kStrips];
    weigh_good_keys(weights);
    HWY_ALIGN float means[core::kMaxDim];
    find_means(weights, means);
    Floats distances[kStrips];
    std::fill_n(distances, kStrips, hn::Zero(kFloats));
    for (int j = 0; j < dim_; ++j) {
      const Floats mean = splat(means[j] * before_squaring_);
      for (int s = 0; s < kStrips; ++s) {
        const Floats difference = hn::MulSub(coordinate(s, j), splat(before_squaring_), mean);
        distances[s] = hn::MulAdd(difference, difference, distances[s]);
      }
    }
    float limit = 0;
    for (int s = 0; s < kStrips; ++s)
      limit += hn::ReduceSum(kFloats, hn::Mul(distances[s], weights[s])) * core::kOutlierDistance;
    float kept = 0;
    for (int s = 0; s < kStrips; ++s) {
      weights[s] = hn::IfThenZeroElse(hn::Gt(distances[s], splat(limit)), load(goodness_ + s * kLanes));
      kept += hn::ReduceSum(kFloats, weights[s]);
    }
    find_means(weights, means);
    for (int j = 0; j < dim_; j += kLanes) {
      const int count = std::min(dim_ - j, kLanes);
      store(store_rounded(hn::Div(load(means + j), splat(std::max(kept, 1.0F))), stored + j, count), means + j);
    }
    for (int j = 0; j < dim_; ++j) {
      for (int s = 0; s < kStrips; ++s) store(hn::Sub(coordinate(s, j), splat(means[j])), strip(s) + j * kLanes);
    }
  }

  /// Stores the nearest finite bf16 of numbers in the strips' unit, and returns those in that unit again.
  Floats store_rounded(Floats numbers, hwy::bfloat16_t* to, int count) const {
    const Floats largest = splat(core::kLargestBf16);
    store_first(hn::Clamp(hn::Mul(numbers, splat(unit_)), hn::Neg(largest), largest), to, count);
    return hn::Mul(load_first(to, count), splat(1 / unit_));
  }

 private:
  void weigh_good_keys(Floats* weights) const {
    const float good = std::max(std::reduce(goodness_, goodness_ + core::kPageTokens), 1.0F);
    for (int s = 0; s < kStrips; ++s) weights[s] = hn::Div(load(goodness_ + s * kLanes), splat(good));
  }

  /// Sets a sum for each channel, to which add(strip, channel, sum) adds a strip. The last one repeats up to a vector.
  template <typename Add>
  HWY_INLINE void sum_over_tokens(float* sums, const Add& add) const {
    for (int first = 0; first < dim_; first += kLanes) {
      Floats lanes[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        Floats sum = hn::Zero(kFloats);
        for (int s = 0; s < kStrips; ++s) sum = add(s, std::min(first + i, dim_ - 1), sum);
        lanes[i] = sum;
      }
      store(add_neighbours<kLanes>(lanes), sums + first);
    }
  }

  void find_means(const Floats* weights, float* means) const {
    sum_over_tokens(means,
                    [&](int s, int j, Floats sum) HWY_ATTR { return hn::MulAdd(coordinate(s, j), weights[s], sum); });
  }

  /// Spares ordinary keys the ranking: none has a gain unless it is that far above the median.
  bool has_large_channel(const float* variances) const {
    Floats largest = hn::Zero(kFloats);
    for (int j = 0; j < dim_; j += kLanes) largest = hn::Max(largest, load(variances + j));
    const float least = hn::ReduceMax(kFloats, largest) / (core::kGainLevel * core::kGainThreshold);
    return std::count_if(variances, variances + dim_, [least](float variance) { return variance >= least; }) <=
           dim_ / 2;
  }

  int dim_;
  float* strips_;
  float unit_ = 1;                                    ///< What a one in the strips stands for.
  float before_squaring_ = 1;                         ///< A factor that keeps the sums of squares of a page finite.
  HWY_ALIGN float goodness_[core::kPageTokens] = {};  ///< Of the keys: zero for NaN, and otherwise one.
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
