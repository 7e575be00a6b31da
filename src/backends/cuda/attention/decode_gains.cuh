// How the decode kernel gives its queries the gains of a page. A rotation R is linear, so with gains G
//
//   R G q = R q + the sum over the listed channels c of (g_c - 1) q_c R e_c.
//
// Tensor cores add this up, four channels at a time, and leave it in the layout of their own first operand. In these
// products rows 0 to 7 are the first eight dimensions of a step, and rows 8 to 15 the other eight.
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda {

template <typename T>
__device__ uint2 in_two_parts(float x, float y) {
  const unsigned rounded = pack_pair<T>(x, y);
  const float2 kept = unpack_pair<T>(rounded);
  return {rounded, pack_pair<T>(x - kept.x, y - kept.y)};
}

template <int kDim>
class PageGains {
 public:
  static constexpr int kSlots = core::gain_slots(kDim);

  /// Lane l has entry l % kSlots of the page's list. `query` is that of row `quad()`, before its rotation.
  __device__ PageGains(unsigned entry, const float* query, const float* columns)
      : columns_(reinterpret_cast<const uint4*>(columns + kDim * kDim) + quad()) {
    rounds_ = (__popc(__ballot_sync(kAllLanes, entry != 0) % (1U << kSlots)) + 3) / 4;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round >= rounds_) break;
      const core::Gain gain{static_cast<std::uint16_t>(__shfl_sync(kAllLanes, entry, 4 * round + place_in_quad()))};
      const int channel = gain.channel() % kDim;
      const float weight = (fast_exp2(0.5F * gain.steps()) - 1) * query[channel];
      weights_[round] = in_two_parts<T>(weight, weight);
      firsts_[round] = channel * (kDim / 4);
    }
  }

  /// Changes the operands of steps 2 `pair` and 2 `pair` + 1.
  __device__ void apply(int pair, unsigned (&q)[2][4]) const {
    constexpr unsigned kOne = 0x3F80;  // In bf16.
    const unsigned identity = quad() / 2 == place_in_quad() ? kOne << quad() % 2 * 16 : 0;
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) multiply_add<T>(sums[i], {q[i][0], q[i][2], q[i][1], q[i][3]}, identity, identity);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round >= rounds_) break;
      const uint4 column = __ldg(columns_ + firsts_[round] + 8 * pair);
      for (const unsigned part : {weights_[round].x, weights_[round].y}) {
        multiply_add<T>(sums[0], {part, 0, 0, part}, column.x, column.y);
        multiply_add<T>(sums[1], {part, 0, 0, part}, column.z, column.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 parts = in_two_parts<T>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
      q[i / 2][i % 2 * 2] = parts.x;
      q[i / 2][i % 2 * 2 + 1] = parts.y;
    }
  }

 private:
  using T = __nv_bfloat16;
  static constexpr int kRounds = kSlots / 4;

  const uint4* columns_;
  int rounds_;
  uint2 weights_[kRounds] = {};  ///< Of channel `place_in_quad()` of each round, in two parts.
  int firsts_[kRounds] = {};
};

/// For a page that has none.
struct NoGains {
  __device__ void apply(int /*pair*/, unsigned (& /*q*/)[2][4]) const {}
};

}  // namespace longfold::cuda
