// The sliced kernel's loop over pages of int4, on integer tensor cores. integer_products.cuh has the operands.
//
// It takes a batch of pages at a time, one for each warp up to eight. The block meets between these steps:
//
//   1. Warp w multiplies all slices of the keys of page w with all queries, and slice w of the batch's means too.
//   2. Warp w takes the softmax of page w, with a reference score of the page's own, and leaves its weights for all.
//   3. Warp w multiplies slice w of the values of every page with that page's weights.
//
// So a warp's way through memory is a row of pieces, each one slice of one side of a page. A piece is brought into L2
// a few turns ahead, and into registers one turn ahead. A latent is read twice, the second time from L2.
#pragma once

#include "backends/cuda/attention/integer_products.cuh"
#include "backends/cuda/attention/sliced_block.cuh"

namespace longfold::cuda::integers {

using Words = unsigned[2][kSliceGroups][4];  ///< By half of the page.

constexpr int kMostTurnsAhead = 4;

struct Piece {
  /// A lane takes 32 bytes of each half of the page.
  __device__ void prefetch() const {
    const unsigned in_half = 16 * kSliceDim * slice + 32 * lane();
    if (head == nullptr || in_half >= 16 * dim) return;
    prefetch_line(head + in_half);
    prefetch_line(head + 16 * dim + in_half);
  }

  const std::byte* head;  ///< Null if there is no such page.
  int dim;
  int slice;
  bool is_keys;
};

/// A lane's bundles of a piece. They stay in the order of their loads until they are needed, since moving a word would
/// wait for it. Those beyond the last dimension are stale, and meet zeros or make sums that nothing reads.
class Bundles {
 public:
  __device__ void load(const Piece& piece, bool is_last_use = true) {
    const int dim = piece.dim;
    const int first_group = kSliceGroups * piece.slice;
    const bool exists = piece.head != nullptr && kSliceDim * piece.slice < dim;
    const auto load_group = [&](int group, unsigned offset, bool is_wanted) {
      for (int half = 0; half < 2; ++half) {
        load_once(loaded_[half] + 4 * group, piece.head + offset + half * 16 * dim, is_wanted, is_last_use);
      }
    };
    if (has_planes(dim)) {
      // From 128 dimensions on, the halves of a page lie in different sets of four bundles.
      const int half_bytes = dim == kSliceDim ? 8 : 4 * dim;
      const std::byte* first = piece.head + 4U * Bundle{0, first_group, lane(), kSliceDim, 4, false}.first_word();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        load_once<2>(loaded_[i / 4] + i % 4 * 2, first + (i / 4 * half_bytes + i % 4 * 8 * dim), exists, is_last_use);
      }
    } else if (dim % kSliceDim == 0) {
      for (int group = 0; group < kSliceGroups; ++group)
        load_group(group, 16 * (32 * (first_group + group) + lane()), exists);
    } else {
      for (int group = 0; group < kSliceGroups; ++group) {
        const Bundle bundle{0, first_group + group, lane(), dim, 4, piece.is_keys};
        load_group(group, 4 * bundle.first_word(), exists && bundle.exists());
      }
    }
  }

  __device__ void take(int dim, Words& words) const {
    const auto take_from = [&](int group_step, int word_step) {
#pragma unroll
      for (int i = 0; i < 8 * kSliceGroups; ++i) {
        const int group = i / 4 % kSliceGroups;
        words[i / 8][group][i % 4] = loaded_[i / 8][group * group_step + i % 4 * word_step];
      }
    };
    if (has_planes(dim)) {
      take_from(1, kSliceGroups);
    } else {
      take_from(4, 1);
    }
  }

 private:
  unsigned loaded_[2][4 * kSliceGroups] = {};
};

/// A rotated query, which a warp holds, as second operands: [slice][row][high or low bytes][t][group][even or odd].
template <int kRows, int kPerLane>
__device__ void place_digits(const float (&q)[kPerLane], int row, SlicedMemory<kRows>& shared) {
  float largest = kLeastQuery;
  for (const float x : q) largest = fmaxf(largest, fabsf(x));
  largest = warp_max_of_positive(largest);
  if (lane() == 0) shared.query_steps[row] = largest * (1 / (kLargestQuery * kLevelsPerCode));
  const float per_step = __fdividef(kLargestQuery, largest);
  auto* own = reinterpret_cast<std::uint8_t*>(shared.digits() + 8 * row + lane() / 8) + lane() % 2 * 4 + lane() % 8 / 2;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (i >= kSliceGroups * slice_count()) break;
    const uint2 bytes = signed_bytes_of({q[i]}, per_step);
    std::uint8_t* high = own + i / kSliceGroups * 8 * kRows * sizeof(uint4) + i % kSliceGroups * 8;
    high[0] = bytes.y;
    high[4 * sizeof(uint4)] = bytes.x;
  }
}

/// It serves the first 4 kTiles of the block's rows.
template <int kRows, int kTiles, bool kIsLatent>
class SlicedInt4 {
 public:
  __device__ SlicedInt4(const Task& task, SlicedMemory<kRows>& shared) : task_(task), shared_(shared) {}

  /// Like `SlicedFloats::run`.
  __device__ int run(Range pages) {
    const std::byte* const first_keys = page(0).keys;
    bundles_.load(keys_of(0, 0), !kIsLatent);
    for (;;) {
      const int listed = min(batch_pages(), pages.end - pages.begin - visit_);
      Scores scores = {};
      if (own_warp_ < listed) {
        multiply_keys(scores);
      } else {
        bundles_.load(values_of(0));
      }
      Scales scales[2];
      if (own_warp_ < listed) load_scales(scales);
      if (own_warp_ == slice_count() - 1 && lane() < batch_pages()) {
        shared_.list_page(task_, kQuantizedList, pages, visit_ + 2 * batch_pages() + lane());
      }
      multiply_means(own_warp_ < listed ? first_keys : nullptr);
      __syncthreads();

      const bool ends_run = lane() >= listed || !shared_.batch()[lane()].has_same_gains;
      const int count = __ffs(__ballot_sync(kAllLanes, ends_run)) - 1;
      float references[kTiles];
      for (int tile = 0; tile < kTiles; ++tile) references[tile] = shared_.totals[result_row(tile)].reference;
      if (own_warp_ < count) weigh(scores, scales);
      __syncthreads();

      add_batch(count, references);
      visit_ += count;
      if (count < batch_pages() || pages.begin + visit_ == pages.end) break;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kSliceGroups; ++i) {
      const float* own = sums_[i / 2][i % 2];
      *reinterpret_cast<float4*>(shared_.sums(result_row(i / 2)) + first_of_group(i % 2) + 4 * quad()) = {
          own[0], own[1], own[2], own[3]};
    }
    return pages.begin + visit_;
  }

 private:
  using T = __nv_bfloat16;
  static constexpr int kOwnTokens = kPageTokens / 8;
  static constexpr int kQuads = kWarp / 4;
  static constexpr int kWordsToLowBytes = kPageTokens / 4;  ///< From the high bytes of a row's weights.
  using Scores = float[kTiles][kOwnTokens];
  using Scales = unsigned[kOwnTokens];  ///< Each with that of the lane's neighbour.

  __device__ int key_slices() const { return (task_.p.key_dim + kSliceDim - 1) / kSliceDim; }
  __device__ int turns_ahead() const { return min(kMostTurnsAhead, key_slices()); }
  /// Counted from the batch's first.
  __device__ const Page& page(int index) const { return shared_.pages[(visit_ + index) & (kWarp - 1)]; }

  /// Of the warp's page in this batch or the next.
  __device__ Piece keys_of(int batch, int slice) const {
    const std::byte* head = own_warp_ < batch_pages() ? page(batch * batch_pages() + own_warp_).keys : nullptr;
    return {head, task_.p.key_dim, slice, true};
  }
  __device__ Piece values_of(int index) const { return {page(index).values, task_.p.value_dim, own_warp_, kIsLatent}; }

  __device__ void multiply_keys(Scores& scores) {
    const Attend& p = task_.p;
    const Page& own = page(own_warp_);
    prefetch(own.keys + 32 * p.key_dim, p.layouts[kQuantizedList].keys.head_bytes - 32 * p.key_dim);
    if (!kIsLatent) prefetch(own.values + 32 * p.value_dim, 2 * kPageTokens);
    int products[kTiles][kPageTokens / 16][4] = {};
#pragma unroll 1
    for (int slice = 0; slice < key_slices(); ++slice) {
      Words words;
      bundles_.take(p.key_dim, words);
      if (slice + 1 < key_slices()) {
        bundles_.load(keys_of(0, slice + 1), !kIsLatent);
      } else {
        bundles_.load(values_of(0));
      }
      if (const int later = slice + turns_ahead(); later < key_slices()) {
        keys_of(0, later).prefetch();
      } else if (!kIsLatent) {
        values_of(later - key_slices()).prefetch();
      }
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        uint2 digits[kTiles];
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          digits[tile] =
              reinterpret_cast<const uint2*>(shared_.digits() + 8 * kRows * slice + kWarp * tile + lane())[group];
        }
#pragma unroll
        for (int i = 0; i < kPageTokens / 16; ++i) {
          unsigned levels[4];
          levels_of(words[i / 2][group][i % 2 * 2], words[i / 2][group][i % 2 * 2 + 1], levels);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            multiply_add_bytes<std::int8_t>(products[tile][i], levels, {digits[tile].x, digits[tile].y});
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles * kOwnTokens; ++i) {  // Over 512 dimensions, `joined` could overflow.
      const int* pair = products[i / kOwnTokens][i % kOwnTokens / 2] + i % 2 * 2;
      scores[i / kOwnTokens][i % kOwnTokens] = fmaf(pair[0], 256, pair[1]);
    }
  }

  __device__ void load_scales(Scales (&scales)[2]) const {
    const Page& own = page(own_warp_);
    const std::byte* const firsts[2] = {own.keys + 32 * task_.p.key_dim, own.values + 32 * task_.p.value_dim};
#pragma unroll
    for (int i = 0; i < (kIsLatent ? 2 : 4); ++i) {
      load_or_zero(scales[i / 2] + i % 2 * 4, firsts[i / 2] + quad() / 2 * 32 + i % 2 * 16, true);
    }
  }

  /// On 16-bit tensor cores, with the mean of page g as key g. Meanwhile the warp compares its page's gains with those
  /// of `first_keys`, unless that is null.
  __device__ void multiply_means(const std::byte* first_keys) const {
    const SideCodec& codec = task_.p.codecs[0];
    const std::byte* head = quad() < batch_pages() ? page(quad()).keys : nullptr;
    uint4 means[kSliceGroups] = {};
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const int first = first_of_group(group) + 8 * place_in_quad();
      if (head != nullptr && first < task_.p.key_dim) {
        means[group] = __ldca(reinterpret_cast<const uint4*>(head + codec.tail_offset + 2 * first));
      }
    }
    if (first_keys != nullptr) {
      GainCodes gains[2];
      gains[0].load(codec, first_keys);
      gains[1].load(codec, page(own_warp_).keys);
      const bool are_same = gains[0].equals(gains[1]);
      if (lane() == 0) shared_.batch()[own_warp_].has_same_gains = are_same;
    }
#pragma unroll
    for (int first = 0; first < 4 * kTiles; first += 8) {
      float products[4] = {};
#pragma unroll
      for (int step = 0; step < kSliceDim / 16; ++step) {
        const uint4 q = shared_.queries()[((kSliceDim / 16 * warp() + step) * kRows + first) * 4 + lane()];
        const uint4& mean = means[step / 2];
        multiply_add<T>(products, {q.x, q.y, q.z, q.w}, step % 2 == 0 ? mean.x : mean.z,
                        step % 2 == 0 ? mean.y : mean.w);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int index = 2 * place_in_quad() + i;
        if (index < batch_pages())
          shared_.batch()[index].offsets[warp()][first + quad()] = products[i] + products[2 + i];
      }
    }
  }

  __device__ void weigh(Scores& scores, const Scales (&scales)[2]) const {
    Int4Page<kRows>& result = shared_.batch()[own_warp_];
    const auto for_each_score = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kTiles * kOwnTokens; ++i)
        visit(scores[i / kOwnTokens][i % kOwnTokens], i / kOwnTokens, i % kOwnTokens);
    };
    const Page& own = page(own_warp_);
    float steps[kTiles];
    float offsets[kTiles];
    Range seen[kTiles];  // Counted from the page's first token.
    bool sees_all = true;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = result_row(tile);
      float offset = 0;
#pragma unroll
      for (int first = 0; first < kMostSlices; first += kQuads) {
        if (first + quad() < slice_count()) offset += result.offsets[first + quad()][row];
      }
      offsets[tile] = over_quads(offset, Sum()) * shared_.scales[row];
      steps[tile] = shared_.query_steps[row] * shared_.scales[row];
      const Range visible = shared_.visible[row];
      seen[tile] = {visible.begin - own.position, min(visible.end - own.position, own.count)};
      sees_all = sees_all && seen[tile].begin <= 0 && seen[tile].end == kPageTokens;
    }
    for_each_score([&](float& score, int tile, int i) {
      score = fmaf(score, scale_of(scales[0][i], quad() % 2) * steps[tile], offsets[tile]);
    });
    if (task_.p.softcap > 0) for_each_score([&](float& score, int, int) { score = task_.capped(score); });
    if (!__all_sync(kAllLanes, sees_all)) {
      for_each_score([&](float& score, int tile, int i) {
        if (8 * i + quad() < seen[tile].begin || 8 * i + quad() >= seen[tile].end) score = -INFINITY;
      });
    }
    if (task_.p.mask.data != nullptr) {
      for_each_score([&](float& score, int tile, int i) {
        const std::int64_t row = task_.offset(task_.p.mask, min(task_.first_row + result_row(tile), task_.end_row - 1));
        if (score != -INFINITY) score = task_.masked(score, row, own.position + 8 * i + quad());
      });
    }

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float* x = scores[tile];
      float top = kNoScore;
      for (int i = 0; i < kOwnTokens; ++i) top = fmaxf(top, x[i]);
      const float reference = over_quads(top, Larger()) - kHeadroom;
      float total = 0;
      float largest = kLeastWeight;
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        total += x[i] = fast_exp2(x[i] - reference);
        x[i] = scaled_weight(x[i], scale_of(scales[kIsLatent ? 0 : 1][i], quad() % 2));
        largest = fmaxf(largest, x[i]);
      }
      total = over_quads(total, Sum());
      largest = over_quads(largest, Larger());
      const float per_step = __fdividef(kLargestWeight, largest);
      const int row = result_row(tile);
      if (quad() == 0) result.summaries[row] = {{reference, total}, step_of_sums(largest, per_step)};
      auto* words = reinterpret_cast<unsigned*>(result.weights + 8 * row + quad() / 2) + quad() % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half, x += 4) {
        const uint2 bytes = unsigned_bytes_of({x[0], x[1], x[2], x[3]}, per_step);
        words[2 * half] = bytes.y;
        words[2 * half + kWordsToLowBytes] = bytes.x;
      }
    }
  }

  /// `references` are the rows' before the batch.
  __device__ void add_batch(int count, const float (&references)[kTiles]) {
    // For page g and row t, what one of its sums is worth, and the sum of its weights.
    float steps[kTiles];
    float shares[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = result_row(tile);
      const PageSummary own = quad() < count ? shared_.batch()[quad()].summaries[row] : PageSummary{{kNoScore, 0}, 0};
      const float reference = fmaxf(references[tile], over_quads(own.weights.reference, Larger()));
      const float own_factor = fast_exp2(own.weights.reference - reference);
      const float factor = fast_exp2(references[tile] - reference);
      steps[tile] = own.step * own_factor;
      shares[tile] = own.weights.total * own_factor;
#pragma unroll
      for (int i = 0; i < 4 * kSliceGroups; ++i) sums_[tile][i / 4][i % 4] *= factor;
      const float share = over_quads(shares[tile], Sum());
      if (threadIdx.x < 4) shared_.totals[row] = {reference, fmaf(shared_.totals[row].total, factor, share)};
    }
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      if constexpr (kIsLatent) add_mean(index, shares);  // Its loads would wait behind those of the next piece.
      Words words;
      bundles_.take(task_.p.value_dim, words);
      if (index + 1 < count) {
        bundles_.load(values_of(index + 1));
      } else {
        bundles_.load(keys_of(1, 0), !kIsLatent);
      }
      if (const int later = index + turns_ahead(); later >= count) {
        keys_of(1, later - count).prefetch();
      } else if (!kIsLatent) {
        values_of(later).prefetch();
      }
      if constexpr (kIsLatent) transpose_keys(words);
      add_values(index, words, steps);
    }
  }

  __device__ static float of_page(int index, float x) { return __shfl_sync(kAllLanes, x, 4 * index + place_in_quad()); }

  __device__ void add_mean(int index, const float (&shares)[kTiles]) {
    const std::byte* mean = page(index).keys + task_.p.codecs[0].tail_offset;
    uint2 own[kSliceGroups] = {};
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const int first = first_of_group(group) + 4 * quad();
      if (first < task_.p.key_dim) own[group] = __ldca(reinterpret_cast<const uint2*>(mean + 2 * first));
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float share = of_page(index, shares[tile]);
#pragma unroll
      for (int i = 0; i < 4 * kSliceGroups; ++i) {
        sums_[tile][i / 4][i % 4] += share * scale_of(i % 4 < 2 ? own[i / 4].x : own[i / 4].y, i % 2);
      }
    }
  }

  /// Word 2 e + s gets a byte for each token 8 b + 2 t + e, with dimensions 4 g + 2 s and the next.
  __device__ static void transpose_keys(Words& words) {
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

  __device__ void add_values(int index, const Words& values, const float (&steps)[kTiles]) {
    uint4 weights[kTiles];
    float own_steps[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[tile] = shared_.batch()[index].weights[kWarp * tile + lane()];
      own_steps[tile] = of_page(index, steps[tile]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSliceGroups; ++i) {
      const int group = i / 2;
      const int pair = i % 2;  // Of dimensions.
      unsigned levels[2][4];   // By half.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned* words = values[half][group];
        if constexpr (kIsLatent) {
          levels_of(words[pair], words[2 + pair], levels[half]);
          std::swap(levels[half][1], levels[half][2]);
        } else {
          levels_of(words[2 * pair], words[2 * pair + 1], levels[half]);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        int products[4] = {};
        multiply_add_bytes<std::uint8_t>(products, levels[0], {weights[tile].x, weights[tile].y});
        multiply_add_bytes<std::uint8_t>(products, levels[1], {weights[tile].z, weights[tile].w});
        for (int k = 0; k < 2; ++k) {
          sums_[tile][group][2 * pair + k] += joined(products[2 * k], products[2 * k + 1]) * own_steps[tile];
        }
      }
    }
  }

  const Task& task_;
  SlicedMemory<kRows>& shared_;
  const int own_warp_ = uniform(warp());
  int visit_ = 0;  ///< Of the batch's first page, counted from the run's.
  Bundles bundles_;
  float sums_[kTiles][kSliceGroups][4] = {};
};

}  // namespace longfold::cuda::integers
