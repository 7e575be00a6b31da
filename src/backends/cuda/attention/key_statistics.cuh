// The gains and the mean of a page of keys, as formats/key_gains.h and formats/format.h define them. Every warp of the
// block ends with all of both.
#pragma once

#include "backends/cuda/attention/block_tokens.cuh"

namespace longfold::cuda::writing {

/// Writes a head's list of gains, and gives each channel's inverse gain. Returns whether there are any. `buffer` is the
/// warp's own vector.
template <int kPerLane>
__device__ bool choose_gains(float (&variances)[kPerLane], int dim, float* buffer, std::uint16_t* list,
                             float (&inverses)[kPerLane]) {
  const int slots = core::gain_slots(dim);
  float largest = 0;
  for (const float variance : variances) largest = fmaxf(largest, variance);
  const float least_median = warp_max_of_positive(largest) / (core::kGainLevel * core::kGainThreshold);
  unsigned above = 0;
  for_each_own(variances, dim, [&](float own, int) { above += own >= least_median ? 1 : 0; });
  if (__reduce_add_sync(kAllLanes, above) > dim / 2) {  // As on most pages, which then need no ranks.
    if (threadIdx.x < slots) list[threadIdx.x] = 0;
    return false;
  }

  for_each_own(variances, dim, [&](float own, int j) { buffer[j] = own; });
  __syncwarp();
  int ranks[kPerLane] = {};
#pragma unroll 1
  for (int other = 0; other < dim; ++other) {
    const float its = buffer[other];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      ranks[i] += its > variances[i] || (its == variances[i] && other < i * kWarp + lane()) ? 1 : 0;
    }
  }
  __syncwarp();
  const int most = min(slots, dim / 2);
  float level = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {  // Beyond the last channel, variances are zero and ranks are `dim`.
    if (ranks[i] == dim / 2) level = fmaxf(level, core::kGainLevel * variances[i]);
    if (ranks[i] == most) level = fmaxf(level, variances[i]);
  }
  level = warp_max_of_positive(level);
  bool has_any = false;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const bool gains = ranks[i] < most && level > 0 && variances[i] > core::kGainThreshold * level;
    const int steps = gains ? min(__float2int_rn(log2f(variances[i] / level)), core::Gain::kMaxSteps) : 0;
    inverses[i] = exp2f(-0.5F * steps);
    if (warp() == 0 && ranks[i] < slots) list[ranks[i]] = gains ? core::Gain::of(i * kWarp + lane(), steps).bits : 0;
    has_any = has_any || gains;
  }
  return __any_sync(kAllLanes, has_any);
}

/// Divides `factors`, by which tokens are multiplied, by the gains. `mean` becomes that of the tokens so multiplied,
/// without outliers and bad keys, or stays zeros if the page stores none. A rotation changes no distance, so all this
/// is found before the tokens are rotated. `buffers` is a vector for each warp.
template <int kPerLane>
__device__ void find_gains_and_mean(const Tokens<kPerLane>& tokens, const SideCodec& codec, int dim, float* buffers,
                                    float (&factors)[kPerLane], float (&mean)[kPerLane]) {
  // A token's largest magnitude, and later its squared distance from the mean. Negative for a bad key.
  __shared__ float sizes[kPageTokens];
  enum Pass { kAverage, kMeasure, kMeasureWithGains, kAverageNear, kDone };
  std::uint64_t left_out = 0;
  float unit = 1;  // Squares are taken of multiples of this, lest they overflow.
#pragma unroll 1
  for (int pass = kAverage; pass != kDone;) {
    const bool measures = pass == kMeasure || pass == kMeasureWithGains;
    float sums[kPerLane] = {};
#pragma unroll 1
    for (int token = uniform(warp()); token < kPageTokens; token += kWarps) {
      if ((left_out >> token & 1) != 0) continue;
      float x[kPerLane] = {};
      const bool is_bad = tokens.load(token, x);
      float size = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const float term = measures ? square(fmaf(x[i], factors[i], -mean[i]) * unit) : x[i] * factors[i];
        sums[i] += term;
        size = measures ? size + term : fmaxf(size, fabsf(term));
      }
      size = measures ? warp_sum(size) : warp_max_of_positive(size);
      if (lane() == 0) sizes[token] = is_bad ? -1 : size;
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
      unit = inverse_power_of_two(warp_max_of_positive(fmaxf(fmaxf(own_sizes.x, own_sizes.y), 0)));
      pass = pass == kAverage ? kMeasure : kDone;
      continue;
    }
    if (pass == kMeasure) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) sums[i] += core::kMeanRounding * square(mean[i] * unit);
      auto* list = reinterpret_cast<std::uint16_t*>(tokens.head + codec.gains_offset);
      float inverses[kPerLane];
      if (choose_gains(sums, dim, buffers + warp() * dim, list, inverses)) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          factors[i] *= inverses[i];
          mean[i] *= inverses[i];
        }
        pass = codec.is_centred ? kMeasureWithGains : kDone;
        continue;
      }
    }
    const float limit = core::kOutlierDistance * share * warp_sum(fmaxf(own_sizes.x, 0) + fmaxf(own_sizes.y, 0));
    const std::uint64_t far = those([&](float distance) { return distance > limit; });
    left_out |= far;
    pass = codec.is_centred && far != 0 ? kAverageNear : kDone;
  }
}

}  // namespace longfold::cuda::writing
