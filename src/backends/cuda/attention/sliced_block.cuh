// What the warps of the sliced kernel do together. For each unit of tokens:
//
//   1. Warp w multiplies its slice of the keys with that of all queries, and leaves these partial scores for all.
//   2. Some lanes for each row add them up and take the softmax, four tokens each.
//   3. Warp w multiplies its slice of the values with all weights.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/decode_readers.cuh"

namespace longfold::cuda {

constexpr int kSliceDim = 64;
constexpr int kSliceGroups = kSliceDim / 32;
constexpr int kMostSlices = core::kMaxDim / kSliceDim;

__device__ inline int slice_count() { return blockDim.x / kWarp; }
__device__ inline int first_of_group(int group) { return kSliceDim * warp() + 32 * group; }

/// All of a page of int4 but its codes. From `key_scales` on it lies as in the page, so the gains follow the mean.
struct Int4Tail {
  static constexpr int kScaleQuads = 2 * kPageTokens / sizeof(uint4);

  uint4 value_scales[kScaleQuads];
  uint4 key_scales[kScaleQuads];
  uint4 mean_and_gains[(2 * core::kMaxDim + core::kFineGains.code_bytes(core::kMaxDim)) / sizeof(uint4)];
};

/// Its arrays of no fixed size follow it.
template <int kRows>
struct alignas(16) SlicedMemory {
  static constexpr int kPadding = 4;  ///< Of a row of `sums`.

  static constexpr int bytes(int slices) {
    const int width = kSliceDim * slices;
    const int floats = kRows * (width + kPadding) + slices * std::max(kRows * kPageTokens, width);
    return sizeof(SlicedMemory) + floats * sizeof(float);
  }

  __device__ static int width() { return kSliceDim * slice_count(); }
  /// As `place_query` leaves them.
  __device__ uint4* queries() { return reinterpret_cast<uint4*>(this + 1); }
  /// Of the run of pages that has just ended, in the place of the queries.
  __device__ float* sums(int row) { return reinterpret_cast<float*>(this + 1) + row * (width() + kPadding); }
  /// [slice][row][piece of four tokens]
  __device__ float4* scores() { return reinterpret_cast<float4*>(sums(kRows)); }
  /// For a rotation, in the place of the scores.
  __device__ float* buffer() { return sums(kRows) + warp() * width(); }

  __device__ void list_page(const Task& task, int list, Range run, int visit) {
    const int index = run.begin + visit;
    pages[visit % kWarp] = index < run.end ? page_of(task.p, task.item, list, task.kv_head, index) : Page{};
  }

  /// The block calls this at each new page. Half of the list is renewed at a time, away from where it is read.
  __device__ void renew_pages(const Task& task, int list, Range run, int visit) {
    constexpr int kHalf = kWarp / 2;
    const int rank = blockDim.x - 1 - threadIdx.x;
    if (visit % kHalf == 0 && rank < kHalf) list_page(task, list, run, visit + kHalf + rank);
  }

  Page pages[kWarp];         ///< The next of the run, round and round.
  uint4 weights[kRows * 8];  ///< As second operands: a lane loads one of each 32.
  Int4Tail tails[3];         ///< Of the page at hand and the next two, round and round.
  Weights totals[kRows];
  Range visible[kRows];
  float scales[kRows];
  float offsets[kRows][kMostSlices];  ///< For integers: the product of each slice with the page's mean.
  float factors[kRows];               ///< For the sums before the unit at hand,
  float shares[kRows];                ///< the sum of that unit's weights,
  float steps[kRows];                 ///< and for integers what one of its sums is worth.
  float folded_reference[kRows];      ///< Of the sums of all earlier runs.
  int next_block;
};

/// The codes of a page's gains, of which lane l has words 4 l to 4 l + 3.
struct GainCodes {
  __device__ void load(const SideCodec& codec, const std::byte* head, bool is_wanted = true) {
    load_once(words, head + codec.gains_offset + 16 * lane(), is_wanted && 4 * lane() < codec.gain_words);
  }
  __device__ bool equals(const GainCodes& other) const {
    unsigned difference = 0;
    for (int i = 0; i < 4; ++i) difference |= words[i] ^ other.words[i];
    return __all_sync(kAllLanes, difference == 0);
  }

  unsigned words[4] = {};
};

/// Step 2, in one of the kPieces lanes of a row.
template <int kRows, int kPieces>
struct RowSoftmax {
  template <typename Join>
  __device__ static float over_row(float x, Join join) {
#pragma unroll
    for (int gap = 1; gap < kPieces; gap *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, gap));
    return x;
  }
  __device__ static float largest_of(const float (&x)[4], float least) {
    return over_row(fmaxf(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])), least),
                    [](float a, float b) { return fmaxf(a, b); });
  }

  /// `place` is that of the lane's piece among the row's.
  __device__ void add_slices(int place) {
#pragma unroll
    for (int slice = 0; slice < kMostSlices; ++slice) {
      const float4 part = slice < slice_count() ? shared.scores()[(slice * kRows + row) * kPieces + place] : float4{};
      x[0] += part.x;
      x[1] += part.y;
      x[2] += part.z;
      x[3] += part.w;
    }
  }

  /// Turns products into weights. Token i is at `position(i)`, and exists before `end`.
  template <typename Position>
  __device__ void weigh(Position position, int end) {
    // The reference lies this far below the largest score, so that f16 keeps a long tail of small weights.
    constexpr float kHeadroom = 8;
    const Weights before = shared.totals[row];
    const Range visible = shared.visible[row];
    for (float& score : x) score *= shared.scales[row];
    if (task.p.softcap > 0) {
      for (float& score : x) score = task.capped(score);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (position(i) < visible.begin || position(i) >= min(visible.end, end)) x[i] = -INFINITY;
    }
    if (task.p.mask.data != nullptr) {
      const std::int64_t offset = task.offset(task.p.mask, min(task.first_row + row, task.end_row - 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (x[i] != -INFINITY) x[i] = task.masked(x[i], offset, position(i));
      }
    }
    const float reference = fmaxf(before.reference, largest_of(x, -INFINITY) - kHeadroom);
    for (float& score : x) score = fast_exp2(score - reference);
    const float share = over_row(x[0] + x[1] + (x[2] + x[3]), std::plus());
    const float factor = fast_exp2(before.reference - reference);
    __syncwarp();
    if (lane() % kPieces > 0) return;
    shared.totals[row] = {reference, fmaf(before.total, factor, share)};
    shared.factors[row] = factor;
    shared.shares[row] = share;
  }

  /// The scale of a bad latent is NaN, which must not reach the rows that do not see it.
  __device__ void scale_weight(int i, float scale) { x[i] = x[i] == 0 ? 0 : x[i] * scale; }

  const Task& task;
  SlicedMemory<kRows>& shared;
  int row;
  float x[4] = {};
};

}  // namespace longfold::cuda
