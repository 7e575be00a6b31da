// The sliced kernel's loop over pages of int4, on integer tensor cores. A unit is a whole page, and integer_products.cuh
// has the operands. A piece of scores is tokens g, 8 + g, 16 + g and 24 + g of half the page.
#pragma once

#include "backends/cuda/attention/integer_products.cuh"
#include "backends/cuda/attention/sliced_block.cuh"

namespace longfold::cuda::integers {

/// A lane's bundles of one side of a page.
class SliceBundles {
 public:
  __device__ SliceBundles(int dim, bool is_keys) : dim_(dim) {
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const Bundle bundle{0, kSliceGroups * warp() + group, lane(), dim, 4, is_keys};
      offsets_[group] = bundle.exists() ? 4 * bundle.first_word() : -1;
    }
  }

  __device__ void load(const std::byte* head, unsigned (&words)[2][kSliceGroups][4]) const {
    if (has_planes(dim_)) {
      // From 128 dimensions on, the halves of a page lie in different sets of four bundles.
      const int half_bytes = dim_ == kSliceDim ? 8 : 4 * dim_;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        unsigned both[kSliceGroups] = {};
        load_once<2>(both, head + offsets_[0] + i / 4 * half_bytes + i % 4 * 8 * dim_, offsets_[0] >= 0);
        for (int group = 0; group < kSliceGroups; ++group) words[i / 4][group][i % 4] = both[group];
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kSliceGroups; ++i) {
      load_once(words[i / 2][i % 2], head + offsets_[i % 2] + i / 2 * 16 * dim_, offsets_[i % 2] >= 0);
    }
  }

 private:
  int dim_;
  int offsets_[kSliceGroups];
};

template <int kRows, bool kIsLatent>
class SlicedInt4 {
 public:
  __device__ SlicedInt4(const Task& task, SlicedMemory<kRows>& shared)
      : task_(task), shared_(shared), key_bundles_(task.p.key_dim, true), value_bundles_(task.p.value_dim, false) {}

  /// Like `SlicedFloats::run`.
  __device__ int run(Range pages) {
    const int visits = pages.end - pages.begin;
    int visit = 0;
    load(shared_.pages[0]);
    digitise_queries();
    const GainCodes gains = keys_.gains;
    while (visit < visits && gains.equals(keys_.gains)) {
      multiply_keys();
      Rest now = rest_;
      if constexpr (kIsLatent) transpose_keys(now.words);
      const Page& page = shared_.pages[visit % kWarp];
      const Range tokens{page.position, page.position + page.count};
      if (++visit < visits) load(shared_.pages[visit % kWarp]);
      __syncthreads();
      shared_.renew_pages(task_, kQuantizedList, pages, visit);
#pragma unroll 1
      for (int row = threadIdx.x / kPieces; row < kRows; row += blockDim.x / kPieces) weigh(row, tokens, now);
      __syncthreads();
      add_values(now);
    }
#pragma unroll
    for (int i = 0; i < kTiles * kSliceGroups; ++i) {
      const float* own = sums_[i / 2][i % 2];
      *reinterpret_cast<float4*>(shared_.sums(result_row(i / 2)) + first_of_group(i % 2) + 4 * quad()) = {
          own[0], own[1], own[2], own[3]};
    }
    return pages.begin + visit;
  }

 private:
  using Words = unsigned[2][kSliceGroups][4];  ///< By half of the page.
  using T = __nv_bfloat16;
  static constexpr int kTiles = kRows / 4;
  static constexpr int kPieces = kPageTokens / 4;

  /// What step 1 needs of a page,
  struct Keys {
    Words words = {};
    unsigned mean[kSliceGroups][4] = {};  ///< In the order of one key.
    GainCodes gains;
  };
  /// and what the others need. All is loaded at once, a whole page ahead.
  struct Rest {
    Words words = {};
    unsigned scales[2][4] = {};           ///< By side: those of the lane's piece, and of its neighbour's.
    unsigned mean[kSliceGroups][2] = {};  ///< Of latents, in the order of the sums.
  };

  /// Rows that a warp writes together keep a piece in different banks.
  __device__ static int place_of(int row, int piece) { return piece ^ row % 4 * 2; }

  __device__ void load(const Page& page) {
    const Attend& p = task_.p;
    const std::byte* mean = page.keys + p.codecs[0].tail_offset;
    const int own_scales = lane() % 8 / 2 * 32 + lane() % kPieces / 8 * 16;
    keys_.gains.load(p.codecs[0], page.keys);
    key_bundles_.load(page.keys, keys_.words);
    load_once(rest_.scales[0], page.keys + 32 * p.key_dim + own_scales);
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const int of_key = first_of_group(group) + 8 * place_in_quad();
      const int of_sums = first_of_group(group) + 4 * quad();
      load_once(keys_.mean[group], mean + 2 * of_key, of_key < p.key_dim);
      if constexpr (kIsLatent) load_once<2>(rest_.mean[group], mean + 2 * of_sums, of_sums < p.key_dim);
    }
    if constexpr (!kIsLatent) {
      value_bundles_.load(page.values, rest_.words);
      load_once(rest_.scales[1], page.values + 32 * p.value_dim + own_scales);
    }
  }

  __device__ const uint4* queries_of(int step) const {
    return shared_.queries() + (kSliceDim / 16 * warp() + step) * kRows * 4;
  }

  /// Each slice of a query gets a step of its own.
  __device__ void digitise_queries() {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float2 q[kSliceGroups][4];
      float largest = kLeastQuery;
#pragma unroll
      for (int i = 0; i < 4 * kSliceGroups; ++i) {
        const uint4& four = queries_of(i / 2)[4 * operand_row(tile) + place_in_quad()];
        const float2 rounded = unpack_pair<T>(i % 2 == 0 ? four.x : four.z);
        const float2 left_over = unpack_pair<T>(i % 2 == 0 ? four.y : four.w);
        const float2 both = q[i / 4][i % 4] = {rounded.x + left_over.x, rounded.y + left_over.y};
        largest = fmaxf(largest, fmaxf(fabsf(both.x), fabsf(both.y)));
      }
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      const float per_step = __fdividef(kLargestQuery, largest);
      query_steps_[tile] = to_results(largest) * (1 / (kLargestQuery * kLevelsPerCode));
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        const float2* own = q[group];
        const uint2 even = signed_bytes_of({own[0].x, own[1].x, own[2].x, own[3].x}, per_step);
        const uint2 odd = signed_bytes_of({own[0].y, own[1].y, own[2].y, own[3].y}, per_step);
        digits_[tile][group][0] = has_low_bytes() ? even.x : even.y;
        digits_[tile][group][1] = has_low_bytes() ? odd.x : odd.y;
      }
    }
  }

  __device__ void multiply_keys() const {
#pragma unroll
    for (int first = 0; first < kRows; first += 8) {  // On 16-bit tensor cores, as eight keys that are all alike.
      float with_mean[4] = {};
#pragma unroll
      for (int step = 0; step < kSliceDim / 16; ++step) {
        const uint4 q = queries_of(step)[4 * first + lane()];
        const unsigned* mean = keys_.mean[step / 2] + step % 2 * 2;
        multiply_add<T>(with_mean, {q.x, q.y, q.z, q.w}, mean[0], mean[1]);
      }
      if (place_in_quad() == 0) shared_.offsets[first + quad()][warp()] = with_mean[0] + with_mean[2];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int products[kTiles][2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kSliceGroups; ++i) {
        const unsigned* words = keys_.words[half][i / 2] + i % 2 * 2;
        unsigned levels[4];
        levels_of(words[0], words[1], levels);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          multiply_add_bytes<std::int8_t>(products[tile][i % 2], levels, digits_[tile][i / 2]);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto score = [&](int i) {
          return query_steps_[tile] * joined(products[tile][i / 2][i % 2 * 2], products[tile][i / 2][i % 2 * 2 + 1]);
        };
        const int row = result_row(tile);
        shared_.scores()[(warp() * kRows + row) * kPieces + place_of(row, 8 * half + quad())] = {score(0), score(1),
                                                                                                 score(2), score(3)};
      }
    }
  }

  /// Word 2 e + s gets a byte for each token 8 b + 2 t + e, with dimensions 4 g + 2 s and the next.
  __device__ void transpose_keys(Words& words) const {
#pragma unroll
    for (int i = 0; i < 2 * kSliceGroups; ++i) {
      unsigned of_eights[4];  // Each has four dimensions of two tokens.
      for (int b = 0; b < 4; ++b) of_eights[b] = transpose_corner(keys_.words[i / 2][i % 2][b]);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const unsigned first = __byte_perm(of_eights[0], of_eights[1], e == 0 ? 0x5140 : 0x7362);
        const unsigned second = __byte_perm(of_eights[2], of_eights[3], e == 0 ? 0x5140 : 0x7362);
        words[i / 2][i % 2][2 * e] = __byte_perm(first, second, 0x5410);
        words[i / 2][i % 2][2 * e + 1] = __byte_perm(first, second, 0x7632);
      }
    }
  }

  __device__ void weigh(int row, Range tokens, const Rest& page) const {
    using Softmax = RowSoftmax<kRows, kPieces>;
    const int piece = lane() % kPieces;
    Softmax softmax{task_, shared_, row};
    softmax.add_slices(place_of(row, piece));
    const float offset = Softmax::over_row(piece < slice_count() ? shared_.offsets[row][piece] : 0, std::plus());
    for (int i = 0; i < 4; ++i) softmax.x[i] = fmaf(softmax.x[i], scale_of(page.scales[0][i], piece % 2), offset);
    softmax.weigh([&](int i) { return tokens.begin + piece / 8 * 32 + piece % 8 + 8 * i; }, tokens.end);
    for (int i = 0; i < 4; ++i) softmax.scale_weight(i, scale_of(page.scales[kIsLatent ? 0 : 1][i], piece % 2));

    const float largest = Softmax::largest_of(softmax.x, kLeastWeight);
    const float per_step = __fdividef(kLargestWeight, largest);
    const uint2 bytes = unsigned_bytes_of({softmax.x[0], softmax.x[1], softmax.x[2], softmax.x[3]}, per_step);
    // [row][high or low][place in a quad][half][even or odd tokens]
    unsigned* own = reinterpret_cast<unsigned*>(shared_.weights + 8 * row + piece % 8 / 2) + piece / 8 * 2 + piece % 2;
    own[0] = bytes.y;
    own[16] = bytes.x;
    if (piece == 0) shared_.steps[row] = step_of_sums(largest, per_step);
  }

  __device__ void add_values(const Rest& page) {
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      unsigned levels[2][2][4];  // By half, and by pair of dimensions.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned* words = page.words[i / 2][group];
        unsigned(&own)[4] = levels[i / 2][i % 2];
        if constexpr (kIsLatent) {
          levels_of(words[i % 2], words[2 + i % 2], own);
          std::swap(own[1], own[2]);
        } else {
          levels_of(words[i % 2 * 2], words[i % 2 * 2 + 1], own);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 weights = shared_.weights[kWarp * tile + lane()];
        const int row = result_row(tile);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          int products[4] = {};
          multiply_add_bytes<std::uint8_t>(products, levels[0][pair], {weights.x, weights.y});
          multiply_add_bytes<std::uint8_t>(products, levels[1][pair], {weights.z, weights.w});
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float& sum = sums_[tile][group][2 * pair + i];
            sum = fmaf(joined(products[2 * i], products[2 * i + 1]), shared_.steps[row], sum * shared_.factors[row]);
            if constexpr (kIsLatent) sum = fmaf(scale_of(page.mean[group][pair], i), shared_.shares[row], sum);
          }
        }
      }
    }
  }

  const Task& task_;
  SlicedMemory<kRows>& shared_;
  SliceBundles key_bundles_;
  SliceBundles value_bundles_;
  Keys keys_;
  Rest rest_;
  unsigned digits_[kTiles][kSliceGroups][2];
  float query_steps_[kTiles];
  float sums_[kTiles][kSliceGroups][4] = {};
};

}  // namespace longfold::cuda::integers
