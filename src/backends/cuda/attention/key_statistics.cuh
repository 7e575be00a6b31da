// The gains and the mean of a page of keys, by the rule of formats/key_gains.cc. Every warp of the block ends with all
// of both.
#pragma once

#include "backends/cuda/attention/block_tokens.cuh"

namespace longfold::cuda::writing {

/// Over the `dim` channels of a vector.
template <int kPerLane, typename Term>
__device__ float mean_over_channels(float (&x)[kPerLane], int dim, Term term) {
  float sum = 0;
  for_each_own(x, dim, [&](float own, int) { sum += term(own); });
  return warp_sum(sum) / static_cast<float>(dim);
}

/// The bits of the least and the largest. Numbers that are not negative have the order of their bits.
template <int kPerLane>
__device__ uint2 extremes_of(float (&x)[kPerLane], int dim, unsigned up_to = ~0U) {
  uint2 own{~0U, 0};
  for_each_own(x, dim, [&](float each, int) {
    const unsigned bits = __float_as_uint(each);
    if (bits <= up_to) own = {min(own.x, bits), max(own.y, bits)};
  });
  return {__reduce_min_sync(kAllLanes, own.x), __reduce_max_sync(kAllLanes, own.y)};
}

/// The number that so many others lie below, by bisection.
template <int kPerLane>
__device__ float of_rank(float (&x)[kPerLane], int dim, int rank) {
  auto [low, high] = extremes_of(x, dim);
  while (low < high) {
    const unsigned middle = low + (high - low) / 2;
    int count = 0;
    for_each_own(x, dim, [&](float own, int) { count += __float_as_uint(own) <= middle ? 1 : 0; });
    count = __reduce_add_sync(kAllLanes, count);
    if (count > rank) high = middle;
    if (count <= rank + 1) low = middle + 1;
  }
  return __uint_as_float(extremes_of(x, dim, high).y);
}

/// Divides variances by their lower median, and returns their level.
template <int kPerLane>
__device__ float turn_into_ratios(float (&variances)[kPerLane], int dim) {
  const float median = of_rank(variances, dim, dim / 2 - 1);
  for (float& own : variances) own = own > 0 && median > 0 ? fminf(fmaxf(own / median, 0x1p-60F), 0x1p60F) : 1;
  return of_rank(variances, dim, core::rank_of_level(dim));
}

__device__ inline int octaves_of(float x) { return (__float_as_int(x) >> kMantissaBits) - kExponentBias; }

/// Leaves in `indices` those of each channel's gain. The variances are of all keys and of the near ones, and are lost.
template <int kPerLane>
__device__ void choose_gains(const core::GainTable& table, float (&of_all)[kPerLane], float (&near)[kPerLane],
                             bool has_outliers, bool is_huge, int dim, int (&indices)[kPerLane]) {
  const uint2 extremes = extremes_of(of_all, dim);
  if (!has_outliers && __uint_as_float(extremes.y) <= core::kLargeRatio * __uint_as_float(extremes.x)) return;
  float level = turn_into_ratios(of_all, dim);
  if (has_outliers) level = fminf(level, turn_into_ratios(near, dim));
  float ratios[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    ratios[i] = has_outliers ? fminf(fmaxf(1, fminf(of_all[i], near[i])), fmaxf(of_all[i], near[i])) : of_all[i];
  }
  const auto is_large = [&](float x) { return x > core::kLargeRatio * level; };
  const auto counted = [&](float x) {
    return is_large(x) ? 1 : fminf(fmaxf(x, core::kSmallRatio), core::kMostCountedRatio);
  };
  const float inverse = fmaxf(mean_over_channels(ratios, dim, [&](float x) { return __fdividef(1, counted(x)); }), 1);
  const bool serves_all = mean_over_channels(ratios, dim, counted) * inverse * inverse * inverse > core::kWidestSpread;
  const float least_ratio = core::least_excess(table.step) * level;
  const float most_ratio = core::kOutlierRatio * level;

  // Channels beyond the last have ratios of one, as the median has, and so change neither extreme.
  int least = 0;
  int most = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    float excess = ratios[i];
    if (!serves_all && excess >= core::kSmallRatio) excess = excess > least_ratio ? excess / level : 1;
    const int octaves = max(octaves_of(excess), octaves_of(of_all[i] / most_ratio) + table.step) + table.step;
    indices[i] = __float2int_rd(__fdividef(octaves + 0.5F, 2 * table.step));
    least = min(least, indices[i]);
    most = max(most, indices[i]);
  }
  const int lowest = is_huge ? 0 : table.lowest;
  const int shift =
      max(__reduce_max_sync(kAllLanes, most) - table.highest(), min(__reduce_min_sync(kAllLanes, least) - lowest, 0));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) indices[i] = i * kWarp + lane() < dim ? max(indices[i] - shift, lowest) : 0;
}

/// By one warp, with the padding.
template <int kPerLane>
__device__ void write_gains(const SideCodec& codec, const int (&indices)[kPerLane], std::byte* head) {
  const core::GainTable& table = codec.gain_table;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int bit = (i * kWarp + lane()) * table.bits;
    unsigned word = static_cast<unsigned>(indices[i] & table.mask()) << bit % 32;
    for (int gap = 1; gap * table.bits < 32; gap *= 2) word |= __shfl_xor_sync(kAllLanes, word, gap);
    if (bit % 32 == 0 && bit / 32 < codec.gain_words)
      reinterpret_cast<unsigned*>(head + codec.gains_offset)[bit / 32] = word;
  }
}

/// Divides `factors`, by which tokens are multiplied, by the gains. `mean` becomes that of the near keys so multiplied,
/// or stays zeros if the page stores none. A rotation changes no distance, so all this is found before the tokens are
/// rotated. `buffers` is a vector for each warp.
template <int kPerLane>
__device__ void find_gains_and_mean(const Tokens<kPerLane>& tokens, const SideCodec& codec, int dim, float* buffers,
                                    float (&factors)[kPerLane], float (&mean)[kPerLane]) {
  // A token's largest magnitude, and later its squared distance from the mean. Negative for a key that is left out.
  __shared__ float sizes[kPageTokens];
  enum Pass { kAverage, kMeasure, kAverageNear, kMeasureNear, kDone };
  std::uint64_t left_out = 0;
  float unit = 1;  // Squares are taken of multiples of this, lest they overflow.
  bool is_huge = false;
  bool has_outliers = false;
  float of_all[kPerLane] = {};
  float sums[kPerLane];
#pragma unroll 1
  for (int pass = kAverage; pass < (has_outliers ? kDone : kAverageNear); ++pass) {
    const bool measures = pass == kMeasure || pass == kMeasureNear;
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (int token = uniform(warp()); token < kPageTokens; token += kWarps) {
      float x[kPerLane] = {};
      float size = -1;
      if ((left_out >> token & 1) == 0 && !tokens.load(token, x)) {
        size = 0;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          const float term = measures ? square(fmaf(x[i], factors[i], -mean[i]) * unit) : x[i] * factors[i];
          sums[i] += term;
          size = measures ? size + term : fmaxf(size, fabsf(term));
        }
        size = measures ? warp_sum(size) : warp_max_of_positive(size);
      }
      if (lane() == 0) sizes[token] = size;
    }
    for_each_own(sums, dim, [&](float own, int j) { buffers[warp() * dim + j] = own; });
    __syncthreads();
    const float2 own_sizes{sizes[lane()], sizes[kWarp + lane()]};
    const auto those = [&](auto holds) {
      return std::uint64_t{__ballot_sync(kAllLanes, holds(own_sizes.y))} << kWarp |
             __ballot_sync(kAllLanes, holds(own_sizes.x));
    };
    left_out |= those([](float size) { return size < 0; });
    const float share = 1.0F / max(kPageTokens - __popcll(left_out), 1);
    for_each_own(sums, dim, [&](float& own, int j) {
      own = 0;
      for (int other = 0; other < kWarps; ++other) own += share * buffers[other * dim + j];
    });
    __syncthreads();

    if (!measures) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) mean[i] = codec.is_centred ? sums[i] : 0;
      const float largest = warp_max_of_positive(fmaxf(fmaxf(own_sizes.x, own_sizes.y), 0));
      unit = inverse_power_of_two(largest);
      is_huge = is_huge || largest >= core::kHugeElement * factors[0];
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sums[i] += core::kMeanRounding * square(mean[i] * unit);
    if (pass == kMeasureNear) break;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) of_all[i] = sums[i];
    const float limit = core::kOutlierDistance * share * warp_sum(fmaxf(own_sizes.x, 0) + fmaxf(own_sizes.y, 0));
    const std::uint64_t far = those([&](float distance) { return distance > limit; });
    left_out |= far;
    has_outliers = far != 0;
  }

  int indices[kPerLane] = {};
  choose_gains(codec.gain_table, of_all, sums, has_outliers, is_huge, dim, indices);
  if (uniform(warp()) == 0) write_gains(codec, indices, tokens.head);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float inverse = power_of_two(-codec.gain_table.step * indices[i]);
    factors[i] *= inverse;
    mean[i] *= inverse;
  }
}

}  // namespace longfold::cuda::writing
