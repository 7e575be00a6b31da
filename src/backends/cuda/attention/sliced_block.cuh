// What the warps of the sliced kernel share. sliced_int4.cuh has the steps for int4. For any other unit of tokens:
//
//   1. Warp w multiplies its slice of the keys with that of all queries, and leaves these partial scores for all.
//   2. Some lanes for each row add them up and take the softmax, four tokens each.
//   3. Warp w multiplies its slice of the values with all weights.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/decode_readers.cuh"

namespace longfold::cuda {

constexpr int kUnitTokens = 32;
constexpr int kSliceDim = 64;
constexpr int kSliceGroups = kSliceDim / 32;
constexpr int kMostSlices = core::kMaxDim / kSliceDim;

__device__ inline int slice_count() { return blockDim.x / kWarp; }
__device__ inline int first_of_group(int group) { return kSliceDim * warp() + 32 * group; }

constexpr int kMostBatchPages = 8;  ///< Their means are the columns of one product.
__device__ inline int batch_pages() { return min(slice_count(), kMostBatchPages); }

/// The most channels whose gains may change within a run of int4. sliced_changes.cuh says how.
constexpr int kMostChanging = 96;

/// A reference lies this far below the largest score, so that f16 keeps a long tail of small weights.
constexpr float kHeadroom = 8;

/// The scale of a bad latent is NaN, which must not reach the rows that do not see it.
__device__ inline float scaled_weight(float weight, float scale) { return weight == 0 ? 0 : weight * scale; }

/// Of one row over one page of int4.
struct alignas(16) PageSummary {
  Weights weights;
  float step;  ///< What one of its sums is worth.
};

/// Of one page, in a channel whose gain changes. Both are zero where the page has the run's gain.
struct alignas(8) Change {
  float worth;  ///< Of a token's product with the channel's column, before its scale.
  float mean;   ///< What the run's gain lacks of the page's mean.
};

/// What the warps know of one page of a batch.
template <int kRows>
struct Int4Page {
  uint4 weights[kRows * 8];  ///< As second operands: [row][high or low bytes][t][half][even or odd tokens].
  PageSummary summaries[kRows];
  float offsets[kMostSlices][kRows];  ///< The product of each slice of a query with the page's mean.
  Change changes[kMostChanging];      ///< By slot.
  bool belongs_to_run;
};

/// Its arrays of no fixed size follow it.
template <int kRows>
struct alignas(16) SlicedMemory {
  static constexpr int kPadding = 4;  ///< Of a row of `sums`.

  static constexpr int bytes(int slices) {
    const int width = kSliceDim * slices;
    const std::size_t work = std::max(slices * std::max(kRows * kUnitTokens, width) * sizeof(float),
                                      std::min(slices, +kMostBatchPages) * sizeof(Int4Page<kRows>));
    return sizeof(SlicedMemory) + kRows * ((width + kPadding) * sizeof(float) + 2 * width) + work;
  }

  __device__ static int width() { return kSliceDim * slice_count(); }
  /// As `place_query` leaves them.
  __device__ uint4* queries() { return reinterpret_cast<uint4*>(this + 1); }
  /// Of the run of pages that has just ended, in the place of the queries.
  __device__ float* sums(int row) { return reinterpret_cast<float*>(this + 1) + row * (width() + kPadding); }
  /// The queries in two bytes each, as `place_digits` leaves them.
  __device__ uint4* digits() { return reinterpret_cast<uint4*>(sums(kRows)); }
  /// [slice][row][piece of four tokens]. The next two take their place.
  __device__ float4* scores() { return reinterpret_cast<float4*>(digits() + 8 * kRows * slice_count()); }
  __device__ Int4Page<kRows>* batch() { return reinterpret_cast<Int4Page<kRows>*>(scores()); }
  /// For a rotation.
  __device__ float* buffer() { return reinterpret_cast<float*>(scores()) + warp() * width(); }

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
  Weights totals[kRows];
  Range visible[kRows];
  float scales[kRows];
  float query_steps[kRows];       ///< For integers: what one of a score's products is worth.
  float factors[kRows];           ///< For the sums before the unit at hand,
  float shares[kRows];            ///< and the sum of that unit's weights.
  float folded_reference[kRows];  ///< Of the sums of all earlier runs.
  float gains[core::kMaxDim];     ///< Of the run of codes at hand; the least, where they change.
  /// For each row and each channel whose gain changes: the scaled query, and after a run of latents what the sum lacks.
  alignas(8) float of_changing[kRows][kMostChanging];
  unsigned changing_bits[core::kMaxDim / kWarp];
  std::uint16_t channels[kMostChanging];  ///< Those channels in order, each in a slot,
  std::uint8_t slots[core::kMaxDim];      ///< and for each channel its slot, or else `kMostChanging`.
  int changing;                           ///< How many they are.
  int next_block;
};

/// The codes of a page's gains, of which lane l has words 4 l to 4 l + 3.
struct GainCodes {
  __device__ void load(const SideCodec& codec, const std::byte* head) {
    load_once(words, head + codec.gains_offset + 16 * lane(), 4 * lane() < codec.gain_words);
  }
  __device__ bool equals(const GainCodes& other) const {
    unsigned difference = 0;
    for (int i = 0; i < 4; ++i) difference |= words[i] ^ other.words[i];
    return __all_sync(kAllLanes, difference == 0);
  }

  unsigned words[4] = {};
};

/// Step 2, in one of the kPieces lanes of a row.
template <int kRows>
struct RowSoftmax {
  static constexpr int kPieces = kUnitTokens / 4;

  template <typename Join>
  __device__ static float over_row(float x, Join join) {
#pragma unroll
    for (int gap = 1; gap < kPieces; gap *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, gap));
    return x;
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
    const float top =
        over_row(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])), [](float a, float b) { return fmaxf(a, b); });
    const float reference = fmaxf(before.reference, top - kHeadroom);
    for (float& score : x) score = fast_exp2(score - reference);
    const float share = over_row(x[0] + x[1] + (x[2] + x[3]), std::plus());
    const float factor = fast_exp2(before.reference - reference);
    __syncwarp();
    if (lane() % kPieces > 0) return;
    shared.totals[row] = {reference, fmaf(before.total, factor, share)};
    shared.factors[row] = factor;
    shared.shares[row] = share;
  }

  __device__ void scale_weight(int i, float scale) { x[i] = scaled_weight(x[i], scale); }

  const Task& task;
  SlicedMemory<kRows>& shared;
  int row;
  float x[4] = {};
};

}  // namespace longfold::cuda
