// The sliced kernel's loop over pages of int4, on integer tensor cores. A unit is a whole page, and
// integer_products.cuh has the operands. A piece of scores is tokens g, 8 + g, 16 + g and 24 + g of half the page.
//
// Codes are loaded into registers a page ahead, and tails are copied into shared memory two pages ahead. That leaves
// enough registers, which matters: a spilled one comes back only after every load that was issued before it.
#pragma once

#include "backends/cuda/attention/integer_products.cuh"
#include "backends/cuda/attention/sliced_block.cuh"

namespace longfold::cuda::integers {

using Words = unsigned[2][kSliceGroups][4];  ///< By half of the page.

/// A lane's bundles of one side of a page. They stay in the order of their loads until they are needed, since moving a
/// word would wait for it.
class SliceBundles {
 public:
  __device__ SliceBundles(int dim, bool is_keys) : dim_(dim) {
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const Bundle bundle{0, kSliceGroups * warp() + group, lane(), dim, 4, is_keys};
      offsets_[group] = bundle.exists() ? 4 * bundle.first_word() : -1;
    }
  }

  __device__ void load(const std::byte* head) {
    if (has_planes(dim_)) {
      // From 128 dimensions on, the halves of a page lie in different sets of four bundles.
      const int half_bytes = dim_ == kSliceDim ? 8 : 4 * dim_;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        load_once<2>(loaded_[i / 4] + i % 4 * 2, head + offsets_[0] + i / 4 * half_bytes + i % 4 * 8 * dim_,
                     offsets_[0] >= 0);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kSliceGroups; ++i) {
      load_once(loaded_[i / 2] + i % 2 * 4, head + offsets_[i % 2] + i / 2 * 16 * dim_, offsets_[i % 2] >= 0);
    }
  }

  __device__ void take(Words& words) const {
#pragma unroll
    for (int i = 0; i < 8 * kSliceGroups; ++i) {
      const int group = i / 4 % kSliceGroups;
      const unsigned* half = loaded_[i / 8];
      words[i / 8][group][i % 4] = has_planes(dim_) ? half[i % 4 * kSliceGroups + group] : half[i % 8];
    }
  }

 private:
  int dim_;
  int offsets_[kSliceGroups];
  unsigned loaded_[2][4 * kSliceGroups] = {};
};

template <int kRows, bool kIsLatent>
class SlicedInt4 {
 public:
  __device__ SlicedInt4(const Task& task, SlicedMemory<kRows>& shared)
      : task_(task), shared_(shared), keys_(task.p.key_dim, true), values_(task.p.value_dim, false) {}

  /// Like `SlicedFloats::run`.
  __device__ int run(Range pages) {
    const int visits = pages.end - pages.begin;
    for (int first = 0; first < 2; ++first) copy_tail(shared_.pages[first], shared_.tails[first]);
    keys_.load(shared_.pages[0].keys);
    digitise_queries();
    wait_for_copies(1);
    __syncthreads();
    int visit = 0;
    for (int turn = 0;;) {
      const Int4Tail& tail = shared_.tails[turn];
      const Page& page = shared_.pages[visit % kWarp];
      const Range tokens{page.position, page.position + page.count};
      Words words;
      keys_.take(words);
      if constexpr (!kIsLatent) values_.load(page.values);
      multiply_keys(words, tail);
      if constexpr (kIsLatent) transpose_keys(words);
      if (++visit < visits) keys_.load(shared_.pages[visit % kWarp].keys);
      __syncthreads();
      copy_tail(shared_.pages[(visit + 1) % kWarp], shared_.tails[turn == 0 ? 2 : turn - 1]);
      shared_.renew_pages(task_, kQuantizedList, pages, visit);
#pragma unroll 1
      for (int row = threadIdx.x / kPieces; row < kRows; row += blockDim.x / kPieces) weigh(row, tokens, tail);
      wait_for_copies(1);
      __syncthreads();
      if constexpr (!kIsLatent) values_.take(words);
      add_values(words, tail);
      turn = turn == 2 ? 0 : turn + 1;
      if (visit == visits || !have_same_gains(tail, shared_.tails[turn])) break;
    }
    wait_for_copies(0);
#pragma unroll
    for (int i = 0; i < kTiles * kSliceGroups; ++i) {
      const float* own = sums_[i / 2][i % 2];
      *reinterpret_cast<float4*>(shared_.sums(result_row(i / 2)) + first_of_group(i % 2) + 4 * quad()) = {
          own[0], own[1], own[2], own[3]};
    }
    return pages.begin + visit;
  }

 private:
  using T = __nv_bfloat16;
  static constexpr int kTiles = kRows / 4;
  static constexpr int kPieces = kPageTokens / 4;

  /// Rows that a warp writes together keep a piece in different banks.
  __device__ static int place_of(int row, int piece) { return piece ^ row % 4 * 2; }

  /// A thread takes 16 bytes, and even one warp has enough of them. There may be no such page.
  __device__ void copy_tail(const Page& page, Int4Tail& tail) const {
    const Attend& p = task_.p;
    const int own = sizeof(uint4) * threadIdx.x;
    const int in_keys = 32 * p.key_dim + own - static_cast<int>(sizeof(tail.value_scales));
    const bool is_of_values = threadIdx.x < Int4Tail::kScaleQuads;
    const bool exists = is_of_values ? !kIsLatent : in_keys < p.codecs[0].gains_offset + 4 * p.codecs[0].gain_words;
    if (exists && page.keys != nullptr) {
      copy_async(reinterpret_cast<std::byte*>(&tail) + own,
                 is_of_values ? page.values + 32 * p.value_dim + own : page.keys + in_keys, true);
    }
    end_group_of_copies();
  }

  __device__ bool have_same_gains(const Int4Tail& tail, const Int4Tail& other) const {
    const Attend& p = task_.p;
    const int own = p.key_dim / 8 + min(lane(), (p.codecs[0].gain_words - 1) / 4);
    const uint4 a = tail.mean_and_gains[own];
    const uint4 b = other.mean_and_gains[own];
    return __all_sync(kAllLanes, a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w);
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

  __device__ void multiply_keys(const Words& keys, const Int4Tail& tail) const {
    uint4 means[kSliceGroups];  // In the order of one key.
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const int first = first_of_group(group) + 8 * place_in_quad();
      means[group] = first < task_.p.key_dim ? tail.mean_and_gains[first / 8] : uint4{};
    }
#pragma unroll
    for (int first = 0; first < kRows; first += 8) {  // On 16-bit tensor cores, as eight keys that are all alike.
      float with_mean[4] = {};
#pragma unroll
      for (int step = 0; step < kSliceDim / 16; ++step) {
        const uint4 q = queries_of(step)[4 * first + lane()];
        const uint4& mean = means[step / 2];
        multiply_add<T>(with_mean, {q.x, q.y, q.z, q.w}, step % 2 == 0 ? mean.x : mean.z,
                        step % 2 == 0 ? mean.y : mean.w);
      }
      if (place_in_quad() == 0) shared_.offsets[first + quad()][warp()] = with_mean[0] + with_mean[2];
    }
    float4* own = shared_.scores() + (warp() * kRows + result_row(0)) * kPieces + place_of(result_row(0), quad());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int products[kTiles][2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kSliceGroups; ++i) {
        const unsigned* words = keys[half][i / 2] + i % 2 * 2;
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
        own[4 * tile * kPieces + 8 * half] = {score(0), score(1), score(2), score(3)};
      }
    }
  }

  /// Word 2 e + s gets a byte for each token 8 b + 2 t + e, with dimensions 4 g + 2 s and the next.
  __device__ void transpose_keys(Words& words) const {
#pragma unroll
    for (int i = 0; i < 2 * kSliceGroups; ++i) {
      unsigned of_eights[4];  // Each has four dimensions of two tokens.
      for (int b = 0; b < 4; ++b) of_eights[b] = transpose_corner(words[i / 2][i % 2][b]);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const unsigned first = __byte_perm(of_eights[0], of_eights[1], e == 0 ? 0x5140 : 0x7362);
        const unsigned second = __byte_perm(of_eights[2], of_eights[3], e == 0 ? 0x5140 : 0x7362);
        words[i / 2][i % 2][2 * e] = __byte_perm(first, second, 0x5410);
        words[i / 2][i % 2][2 * e + 1] = __byte_perm(first, second, 0x7632);
      }
    }
  }

  __device__ void weigh(int row, Range tokens, const Int4Tail& tail) const {
    using Softmax = RowSoftmax<kRows, kPieces>;
    const int piece = lane() % kPieces;
    Softmax softmax{task_, shared_, row};
    softmax.add_slices(place_of(row, piece));
    const float offset = Softmax::over_row(piece < slice_count() ? shared_.offsets[row][piece] : 0, std::plus());
    const auto scales_in = [&](const uint4* scales) {  // With those of the lane's neighbour.
      const uint4 own = scales[piece % 8 / 2 * 2 + piece / 8];
      return std::array{scale_of(own.x, piece % 2), scale_of(own.y, piece % 2), scale_of(own.z, piece % 2),
                        scale_of(own.w, piece % 2)};
    };
    const std::array key_scales = scales_in(tail.key_scales);
    for (int i = 0; i < 4; ++i) softmax.x[i] = fmaf(softmax.x[i], key_scales[i], offset);
    softmax.weigh([&](int i) { return tokens.begin + piece / 8 * 32 + piece % 8 + 8 * i; }, tokens.end);
    const std::array value_scales = kIsLatent ? key_scales : scales_in(tail.value_scales);
    for (int i = 0; i < 4; ++i) softmax.scale_weight(i, value_scales[i]);

    const float largest = Softmax::largest_of(softmax.x, kLeastWeight);
    const float per_step = __fdividef(kLargestWeight, largest);
    const uint2 bytes = unsigned_bytes_of({softmax.x[0], softmax.x[1], softmax.x[2], softmax.x[3]}, per_step);
    // [row][high or low][place in a quad][half][even or odd tokens]
    unsigned* own = reinterpret_cast<unsigned*>(shared_.weights + 8 * row + piece % 8 / 2) + piece / 8 * 2 + piece % 2;
    own[0] = bytes.y;
    own[16] = bytes.x;
    if (piece == 0) shared_.steps[row] = step_of_sums(largest, per_step);
  }

  __device__ void add_values(const Words& values, const Int4Tail& tail) {
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const uint2 mean = reinterpret_cast<const uint2*>(tail.mean_and_gains)[first_of_group(group) / 4 + quad()];
      unsigned levels[2][2][4];  // By half, and by pair of dimensions.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned* words = values[i / 2][group];
        unsigned (&own)[4] = levels[i / 2][i % 2];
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
            if constexpr (kIsLatent) sum = fmaf(scale_of(pair == 0 ? mean.x : mean.y, i), shared_.shares[row], sum);
          }
        }
      }
    }
  }

  const Task& task_;
  SlicedMemory<kRows>& shared_;
  SliceBundles keys_;
  SliceBundles values_;
  unsigned digits_[kTiles][kSliceGroups][2];
  float query_steps_[kTiles];
  float sums_[kTiles][kSliceGroups][4] = {};
};

}  // namespace longfold::cuda::integers
