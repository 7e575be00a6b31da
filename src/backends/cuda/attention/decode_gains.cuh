// How the decode kernel gives its queries the gains G of a page: it rotates G q afresh whenever they change, unless
// they are those of the split's first page. That takes no load, and as long for many gains as for one.
#pragma once

#include "backends/cuda/attention/decode_queries.cuh"
#include "backends/cuda/attention/decode_readers.cuh"

namespace longfold::cuda {

/// For first operands of 16 bits. Four rows are rotated at a time, each by eight lanes: lane (g, t) has row g % 4, and
/// dimensions 8 t to 8 t + 7 of each 32 in half g / 4 of the head.
template <int kDim>
class GainedQueries {
 public:
  /// A lane's first operands, by step. They are seldom needed, and `volatile` keeps them out of the registers.
  using Operands = volatile unsigned[kDim / 16][4];

  /// Lane l has word l of the gains' codes. `queries` are those of the tile's `rows`, before their rotation.
  __device__ static void make(const SideCodec& codec, unsigned codes, const float (*queries)[kDim + 1], int rows,
                              Operands& operands) {
#pragma unroll 1
    for (int first = 0; first < kDecodeWarps; first += kRowsAtOnce) {
      float x[kGroups][8] = {};
      if (first < rows) {
        take_gains(codec, codes, queries[first + quad() % kRowsAtOnce], x);
#pragma unroll 1
        for (int round = 0; round < core::Rotation::kRounds; ++round) run_round(codec.stages[0].flips[round], x);
      }
      // The lanes of these rows keep their own half, and fetch the other.
      const bool keeps = half() == first / kRowsAtOnce;
      const int own_half = first / kRowsAtOnce * (kDim / 32);
#pragma unroll
      for (int pair = 0; pair < 4 * kGroups; ++pair) {
        const uint2 own = in_two_parts<__nv_bfloat16>(x[pair / 4][pair % 4 * 2], x[pair / 4][pair % 4 * 2 + 1]);
        const uint2 other{__shfl_xor_sync(kAllLanes, own.x, kWarp / 2), __shfl_xor_sync(kAllLanes, own.y, kWarp / 2)};
        if (!keeps) continue;
        volatile unsigned* near = operands[own_half + pair / 2] + pair % 2 * 2;
        volatile unsigned* far = operands[kDim / 32 - own_half + pair / 2] + pair % 2 * 2;
        near[0] = own.x;
        near[1] = own.y;
        far[0] = other.x;
        far[1] = other.y;
      }
    }
  }

 private:
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kGroups = kDim / 64;  ///< Of 32 dimensions, in a half.

  __device__ static int half() { return quad() / kRowsAtOnce; }
  __device__ static int first_dimension(int group) { return 32 * (half() * kGroups + group) + 8 * place_in_quad(); }

  /// With the factor that all three rounds need to keep the norm.
  __device__ static void take_gains(const SideCodec& codec, unsigned codes, const float* query,
                                    float (&x)[kGroups][8]) {
    static_assert(core::Rotation::kRounds == 3);
    const float norm = rsqrtf(kDim) / kDim;
    const core::GainTable& table = codec.gain_table;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int bit = first_dimension(group) * table.bits;
      const unsigned own = __shfl_sync(kAllLanes, codes, bit / 32) >> bit % 32;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        x[group][i] = query[first_dimension(group) + i] * norm * power_of_two(table.exponent(own >> i * table.bits));
      }
    }
  }

  __device__ static void run_round(const std::uint32_t* flips, float (&x)[kGroups][8]) {
    constexpr int kOwn = 8 * kGroups;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const unsigned own = (half() == 0 ? flips[group] : flips[kGroups + group]) >> 8 * place_in_quad();
#pragma unroll
      for (int i = 0; i < 8; ++i) x[group][i] = (own >> i & 1) != 0 ? -x[group][i] : x[group][i];
    }
#pragma unroll
    for (int gap = 1; gap < kOwn; gap *= 2) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if ((i & gap) == 0) butterfly(x[i / 8][i % 8], x[(i + gap) / 8][(i + gap) % 8]);
      }
    }
#pragma unroll
    for (const int gap : {1, 2, kWarp / 2}) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) butterfly_across_lanes(x[i / 8][i % 8], gap);
    }
  }
};

}  // namespace longfold::cuda
