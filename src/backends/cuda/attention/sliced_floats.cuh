// The sliced kernel's loop over exact pages, and over codes of any grid, on 16-bit tensor cores.
//
// A unit is 32 tokens. Queries and weights enter as two 16-bit numbers each. Of the scores a lane gets row g, and of
// the sums rows 2 t and 2 t + 1. Piece 2 t + k of the scores is tokens 16 k + 2 t, + 1, + 8 and + 9.
#pragma once

#include "backends/cuda/attention/decode_queries.cuh"
#include "backends/cuda/attention/sliced_readers.cuh"

namespace longfold::cuda {

template <int kRows, bool kIsLatent, typename Reader>
class SlicedFloats {
 public:
  __device__ SlicedFloats(const Task& task, SlicedMemory<kRows>& shared, Reader reader)
      : task_(task), shared_(shared), reader_(reader) {}

  /// The first 32 pages must be listed. Reads until the gains change, and leaves the sums in shared memory. Returns the
  /// first page that it has not read.
  __device__ int run(int list, Range pages) {
    const int visits = pages.end - pages.begin;
    int visit = 0;
    Unit unit{shared_.pages[0], 0};
    reader_.load_keys(unit);
    reader_.load_values(unit);
    GainCodes gains;
    if constexpr (Reader::kIsQuantized) gains = reader_.gains;
    while (visit < visits) {
      typename Reader::Later later;
      if constexpr (Reader::kIsQuantized) {
        if (!gains.equals(reader_.gains)) break;
        later = reader_.later;
      }
      const Range tokens{unit.page.position + unit.first, unit.page.position + unit.page.count};
      GroupPairs keys[kSliceGroups];
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) reader_.take_keys(group, keys[group]);
      multiply_keys(keys);
      unit.first += kUnitTokens;
      if (unit.first >= unit.page.count) unit = {shared_.pages[++visit % kWarp], 0};
      if (visit < visits) reader_.load_keys(unit);
      __syncthreads();
      if (unit.first == 0) shared_.renew_pages(task_, list, pages, visit);
#pragma unroll 1
      for (int row = threadIdx.x / kPieces; row < kRows; row += blockDim.x / kPieces) weigh(row, tokens, later);
      __syncthreads();
      add_values(keys, later);
      if (visit < visits) reader_.load_values(unit);
    }
    publish();
    return pages.begin + visit;
  }

 private:
  using T = typename Reader::Element;
  static constexpr int kTiles = kRows / 8;
  static constexpr int kPieces = RowSoftmax<kRows>::kPieces;

  /// Neighbouring rows keep a piece in different banks.
  __device__ static int place_of(int row, int piece) { return piece ^ row % 2; }

  __device__ void multiply_keys(const GroupPairs (&keys)[kSliceGroups]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float products[4][4] = {};
      float with_mean[4] = {};  // The mean is eight more keys, all alike.
#pragma unroll
      for (int step = 0; step < kSliceDim / 16; ++step) {
        const uint4 own = shared_.queries()[((kSliceDim / 16 * warp() + step) * kTiles + tile) * kWarp + lane()];
        const unsigned q[4] = {own.x, own.y, own.z, own.w};
        const int p = step % 2 * 2;
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply_add<T>(products[i], q, keys[step / 2][i][p], keys[step / 2][i][p + 1]);
        if constexpr (Reader::kIsQuantized) {
          multiply_add<T>(with_mean, q, reader_.later.mean[step / 2][p], reader_.later.mean[step / 2][p + 1]);
        }
      }
      float2 scores[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[i] = {products[i][0] + products[i][2], products[i][1] + products[i][3]};
        if constexpr (Reader::kIsQuantized) {
          const float2 own = unpack_pair<T>(reader_.key_scales[i]);
          const float offset = with_mean[0] + with_mean[2];
          scores[i] = {fmaf(scores[i].x, own.x, offset), fmaf(scores[i].y, own.y, offset)};
        }
      }
      const int row = 8 * tile + quad();
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        shared_.scores()[(warp() * kRows + row) * kPieces + place_of(row, 2 * place_in_quad() + k)] = {
            scores[2 * k].x, scores[2 * k].y, scores[2 * k + 1].x, scores[2 * k + 1].y};
      }
    }
  }

  /// `tokens` are the positions from the unit's first to the end of its page.
  __device__ void weigh(int row, Range tokens, const typename Reader::Later& later) const {
    const int piece = lane() % kPieces;
    RowSoftmax<kRows> softmax{task_, shared_, row};
    softmax.add_slices(place_of(row, piece));
    softmax.weigh([&](int i) { return tokens.begin + piece % 2 * 16 + piece / 2 * 2 + i / 2 * 8 + i % 2; }, tokens.end);
    uint2 parts[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (Reader::kIsQuantized) {
        const float2 own = unpack_pair<T>(later.value_scales[i]);
        softmax.scale_weight(2 * i, own.x);
        softmax.scale_weight(2 * i + 1, own.y);
      }
      parts[i] = in_two_parts<T>(softmax.x[2 * i], softmax.x[2 * i + 1]);
    }
    auto* own = reinterpret_cast<uint2*>(shared_.weights) + row * kPieces + piece;  // [part][row][piece]
    own[0] = {parts[0].x, parts[1].x};
    own[kRows * kPieces] = {parts[0].y, parts[1].y};
  }

  __device__ void add_values(const GroupPairs (&keys)[kSliceGroups], const typename Reader::Later& later) {
    uint4 weights[kTiles][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 factors = reinterpret_cast<const float2*>(shared_.factors)[4 * tile + place_in_quad()];
#pragma unroll
      for (int i = 0; i < 16; ++i) sums_[tile][i / 4][i % 4] *= i % 2 == 0 ? factors.x : factors.y;
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        weights[tile][part] = shared_.weights[(part * kTiles + tile) * kWarp + lane()];
      }
    }
    if constexpr (kIsLatent && Reader::kIsQuantized) {
#pragma unroll
      for (int i = 0; i < 4 * kSliceGroups; ++i) {
        const float own = unpack_pair<T>(transpose_corner(later.mean[i / 4][i % 4])).x;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const float2 shares = reinterpret_cast<const float2*>(shared_.shares)[4 * tile + place_in_quad()];
          sums_[tile][i / 2][i % 2 * 2] += own * shares.x;
          sums_[tile][i / 2][i % 2 * 2 + 1] += own * shares.y;
        }
      }
    }
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      GroupPairs values;
      reader_.take_values(group, keys[group], values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int p = i % 2 * 2;
        const int eight = i / 2 * 2;
        const unsigned operand[4] = {values[p][eight], values[p + 1][eight], values[p][eight + 1],
                                     values[p + 1][eight + 1]};
#pragma unroll
        for (int k = 0; k < 2 * kTiles; ++k) {
          const uint4& w = weights[k % kTiles][k / kTiles];
          multiply_add<T>(sums_[k % kTiles][2 * group + p / 2], operand, eight == 0 ? w.x : w.z,
                          eight == 0 ? w.y : w.w);
        }
      }
    }
  }

  __device__ void publish() const {
#pragma unroll
    for (int i = 0; i < 16 * kTiles; ++i) {
      const int step = i / 4 % 4;
      const int j = first_of_group(step / 2) + Reader::value_dimension(step % 2 * 2 + i / 2 % 2);
      shared_.sums(i / 16 * 8 + 2 * place_in_quad() + i % 2)[j] = sums_[i / 16][step][i % 4];
    }
  }

  const Task& task_;
  SlicedMemory<kRows>& shared_;
  Reader reader_;
  float sums_[kTiles][kSliceDim / 16][4] = {};
};

}  // namespace longfold::cuda
