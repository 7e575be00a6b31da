// A page's tokens on their way to the encoder, and what is taken out of keys first: their gains and their mean.
#if defined(LONGFOLD_CPU_PAGE_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_PAGE_STRIPS_INL_H
#undef LONGFOLD_CPU_PAGE_STRIPS_INL_H
#else
#define LONGFOLD_CPU_PAGE_STRIPS_INL_H
#endif

#include <algorithm>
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
    is_huge_ = peak >= core::kHugeElement;
    if (peak > 0x1p100F) {
      unit_ = 0x1p24F;
      for (float* x = strips_; x < strip(kStrips); x += kLanes) store(hn::Mul(load(x), splat(1 / unit_)), x);
    }
    before_squaring_ = std::ldexp(1.0F, std::min(48 - std::ilogb(peak / unit_), 0));
  }

  /// Finds the near keys, stores the gains, and divides all keys by those.
  void take_gains(const core::SideFormat& format, std::byte* codes) {
    HWY_ALIGN float means[core::kMaxDim];
    HWY_ALIGN float variances[core::kMaxDim];
    std::copy_n(goodness_, core::kPageTokens, nearness_);
    find_moments(format.is_centred(), means, variances);
    const bool has_outliers = leave_out_outliers(means);
    const core::GainTable& table = format.gain_table();
    if (!has_outliers && is_surely_ordinary(variances)) {
      std::memset(codes, 0, format.gains_bytes());
      return;
    }

    double of_all[core::kMaxDim];
    double of_near[core::kMaxDim];
    const std::span<const double> all(of_all, std::copy_n(variances, dim_, of_all));
    if (has_outliers) find_moments(format.is_centred(), means, variances);
    core::choose_gains(table, {all, {of_near, std::copy_n(variances, dim_, of_near)}, is_huge_},
                       {codes, format.gains_bytes()});
    for (int j = 0; j < dim_; ++j) {
      const int exponent = table.exponent_at(codes, j);
      if (exponent == 0) continue;
      const Floats inverse = splat(std::ldexp(1.0F, -exponent));
      for (int s = 0; s < kStrips; ++s) store(hn::Mul(coordinate(s, j), inverse), strip(s) + j * kLanes);
    }
  }

  /// After `take_gains`. Stores the mean of the near keys, and takes it from all keys.
  void centre(hwy::bfloat16_t* stored) const {
    Floats weights[kStrips];
    weigh_near_keys(weights);
    HWY_ALIGN float means[core::kMaxDim];
    find_means(weights, means);
    for (int j = 0; j < dim_; j += kLanes) {
      store(store_rounded(load(means + j), stored + j, std::min(dim_ - j, kLanes)), means + j);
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
  void weigh_near_keys(Floats* weights) const {
    const float count = std::max(std::reduce(nearness_, nearness_ + core::kPageTokens), 1.0F);
    for (int s = 0; s < kStrips; ++s) weights[s] = hn::Div(load(nearness_ + s * kLanes), splat(count));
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

  /// Of the near keys times `before_squaring_`.
  void find_moments(bool is_centred, float* means, float* variances) const {
    Floats weights[kStrips];
    weigh_near_keys(weights);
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
  }

  /// Returns whether there are any. `means` are those of `find_moments`.
  bool leave_out_outliers(const float* means) {
    Floats distances[kStrips];
    std::fill_n(distances, kStrips, hn::Zero(kFloats));
    for (int j = 0; j < dim_; ++j) {
      for (int s = 0; s < kStrips; ++s) {
        const Floats difference = hn::MulSub(coordinate(s, j), splat(before_squaring_), splat(means[j]));
        distances[s] = hn::MulAdd(difference, difference, distances[s]);
      }
    }
    Floats weights[kStrips];
    weigh_near_keys(weights);
    float limit = 0;
    for (int s = 0; s < kStrips; ++s) {
      limit += hn::ReduceSum(kFloats, hn::Mul(distances[s], weights[s])) * core::kOutlierDistance;
    }
    for (int s = 0; s < kStrips; ++s) {
      float* nearness = nearness_ + s * kLanes;
      store(hn::IfThenZeroElse(hn::Gt(distances[s], splat(limit)), load(nearness)), nearness);
    }
    return !std::ranges::equal(nearness_, goodness_);
  }

  /// Spares most pages the search for their median and their level, by counting the channels beyond a few bounds. It
  /// fails for a variance of zero.
  bool is_surely_ordinary(const float* variances) const {
    const auto mean_of = [&](const auto& term) HWY_ATTR {
      Floats sum = hn::Zero(kFloats);
      for (int j = 0; j < dim_; j += kLanes) {
        sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(kFloats, dim_ - j), term(load(variances + j))));
      }
      return hn::ReduceSum(kFloats, sum) / static_cast<float>(dim_);
    };
    const auto share_above = [&](float bound) HWY_ATTR {
      return mean_of([bound](Floats x) HWY_ATTR { return hn::IfThenElseZero(hn::Gt(x, splat(bound)), splat(1)); });
    };
    Floats least = load(variances);
    Floats most = least;
    for (int j = 0; j < dim_; j += kLanes) {
      least = hn::Min(least, load(variances + j));
      most = hn::Max(most, load(variances + j));
    }
    const float harmonic = 1 / mean_of([](Floats x) HWY_ATTR { return hn::Div(splat(1), x); });
    const float largest = hn::ReduceMax(kFloats, most);
    const float mean = mean_of([](Floats x) HWY_ATTR { return x; });
    // A median beyond these would make the least channel stand out, or the spread too wide.
    const float least_median = mean / core::kWidestSpread;
    const float spread = mean / harmonic;
    const float most_median =
        std::min(hn::ReduceMin(kFloats, least) / core::kSmallRatio, harmonic * std::sqrt(core::kWidestSpread / spread));
    return share_above(largest / core::kLargeRatio) > 0.25F && share_above(least_median) > 0.5F &&
           share_above(most_median) < 0.5F;
  }

  int dim_;
  float* strips_;
  float unit_ = 1;             ///< What a one in the strips stands for.
  float before_squaring_ = 1;  ///< A factor that keeps the sums of squares of a page finite.
  bool is_huge_ = false;
  HWY_ALIGN float goodness_[core::kPageTokens] = {};  ///< Of the keys: zero for NaN, and otherwise one.
  HWY_ALIGN float nearness_[core::kPageTokens] = {};  ///< The same, but zero for outliers too, once they are found.
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
