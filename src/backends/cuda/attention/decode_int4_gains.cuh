// How a warp that reads int4 gives its queries the gains G of a page, where they are not those of the split's first, F.
//
// Gains mostly come and go in the same few channels. The warp keeps the rotation's column R e for each of those, and
// takes R G q = R F q + the sum of (G - F) q R e over them. Once they are too many, it rotates G q afresh.
#pragma once

#include "backends/cuda/attention/decode_readers.cuh"
#include "backends/cuda/attention/integer_products.cuh"
#include "backends/cuda/attention/rotation.cuh"

namespace longfold::cuda::integers {

constexpr int kMostColumns = 8;

/// What the warps of a block share.
template <int kDim>
struct Int4Queries {
  const float (*unrotated)[kDim + 1];
  const float (*rotated)[kDim];  ///< R F q.
  const float* scales;
  const unsigned* first_gains;  ///< The codes of F.
};

/// The eight lanes that have a row's operands look after four dimensions of each 32.
__device__ inline int own_dimension(int group) { return 32 * group + 8 * place_in_quad() + quad() % 2 * 4; }

/// It lies in shared memory, one for each warp. Lane l has word l of any codes of gains, with channels 8 l to 8 l + 7.
struct KeptColumns {
  __device__ void clear() {
    known[lane()] = 0;
    if (lane() == 0) count = 0;
  }

  unsigned known[kWarp];  ///< The lowest bit of the code of each channel that has a column.
  int channels[kMostColumns];
  int count;
};

/// For 4 kTiles rows of kDim floats, of which the first `dim` count.
template <int kDim, int kTiles>
struct Regaining {
  /// Leaves R G q in `result`.
  __device__ void run(unsigned gains) const {
    if (add_missing_columns(gains)) {
      add_columns(gains);
    } else {
      rotate_afresh(gains);
    }
    __syncwarp();
  }

  const StageCodec& stage;
  int dim;
  Int4Queries<kDim> queries;
  KeptColumns& kept;
  float (*columns)[kDim];
  int room;  ///< For so many columns.
  float* result;

 private:
  static constexpr int kPerLane = kDim / kWarp;

  __device__ static float gain_of(unsigned gains, int channel) {
    constexpr core::GainTable kTable = core::kFineGains;
    return gain_in(kTable, gains, channel);
  }

  /// Returns false, and adds none, if there is no room for all.
  __device__ bool add_missing_columns(unsigned gains) const {
    static_assert(core::kFineGains.bits == 4);
    unsigned missing = gains ^ queries.first_gains[lane()];
    missing = (missing | missing >> 1 | missing >> 2 | missing >> 3) & 0x11111111U & ~kept.known[lane()];
    const int first = uniform(kept.count);
    const int end = first + __reduce_add_sync(kAllLanes, __popc(missing));
    if (end > room) return false;
    if (end == first) return true;
    kept.known[lane()] |= missing;
#pragma unroll 1
    for (int slot = first; slot < end; ++slot) {
      const int channel = __reduce_min_sync(kAllLanes, missing != 0 ? 8 * lane() + (__ffs(missing) - 1) / 4 : kDim);
      if (lane() == channel / 8) missing &= missing - 1;
      float column[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) column[i] = i * kWarp + lane() == channel ? 1 : 0;
      rotate(stage, column, dim, columns[slot]);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) columns[slot][i * kWarp + lane()] = column[i];
      if (lane() == 0) kept.channels[slot] = channel;
    }
    if (lane() == 0) kept.count = end;
    __syncwarp();
    return true;
  }

  __device__ void add_columns(unsigned gains) const {
    const bool has_column = lane() < kept.count;
    const int channel = has_column ? kept.channels[lane()] : 0;
    const float change = gain_of(gains, channel) - gain_of(queries.first_gains[lane()], channel);
    const unsigned changed = __ballot_sync(kAllLanes, has_column && change != 0);
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = operand_row(tile);
      const auto own = [](const float* vector, int group) {
        return *reinterpret_cast<const float4*>(vector + own_dimension(group));
      };
      float4 q[kPerLane];
#pragma unroll
      for (int group = 0; group < kPerLane; ++group) q[group] = own(queries.rotated[row], group);
#pragma unroll 1
      for (unsigned left = changed; left != 0; left &= left - 1) {
        const int slot = __ffs(left) - 1;
        const float amount = __shfl_sync(kAllLanes, change, slot) * queries.unrotated[row][kept.channels[slot]];
#pragma unroll
        for (int group = 0; group < kPerLane; ++group) {
          const float4 x = own(columns[slot], group);
          float4& sum = q[group];
          sum = {fmaf(amount, x.x, sum.x), fmaf(amount, x.y, sum.y), fmaf(amount, x.z, sum.z),
                 fmaf(amount, x.w, sum.w)};
        }
      }
#pragma unroll
      for (int group = 0; group < kPerLane; ++group) {
        *reinterpret_cast<float4*>(result + row * kDim + own_dimension(group)) = q[group];
      }
    }
  }

  __device__ void rotate_afresh(unsigned gains) const {
#pragma unroll 1
    for (int first = 0; first < 4 * kTiles; first += 4) {
      float q[4 * kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const float gain = gain_of(gains, i * kWarp + lane());
#pragma unroll
        for (int row = 0; row < 4; ++row)
          q[row * kPerLane + i] = gain * queries.unrotated[first + row][i * kWarp + lane()];
      }
      rotate<4>(stage, q, dim, result + first * kDim);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * kPerLane; ++i) result[first * kDim + i * kWarp + lane()] = q[i];
    }
  }
};

}  // namespace longfold::cuda::integers
