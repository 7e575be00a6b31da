// The sliced kernel's loop over pages of int4, on integer tensor cores. integer_products.cuh has the operands.
//
// It takes a batch of pages at a time, one for each warp up to eight. The block meets between these steps:
//
//   1. Warp w multiplies all slices of the keys of page w with all queries, and slice w of the batch's means too.
//   2. Warp w takes the softmax of page w, with a reference score of the page's own, and leaves its weights for all.
//   3. Warp w multiplies slice w of the values of every page with that page's weights.
//
// So a warp's way through memory is a row of pieces, each one slice of one side of a page. A piece is brought into L2
// a few turns ahead. Two sets of registers then take the even and the odd pieces of each step. A latent is read twice,
// the second time from L2.
#pragma once

#include "backends/cuda/attention/decode_queries.cuh"
#include "backends/cuda/attention/integer_products.cuh"
#include "backends/cuda/attention/sliced_changes.cuh"
#include "backends/cuda/attention/sliced_pieces.cuh"

namespace longfold::cuda::integers {

constexpr int kMostTurnsAhead = 4;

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

/// It serves the first 4 kTiles of the block's rows. kIsRegular is what `is_regular` says of the heads. kHasChanges
/// is for a run whose gains change. It has a loop of its own, since its calls would cost the others their registers.
template <int kRows, int kTiles, bool kIsLatent, bool kIsRegular, bool kHasChanges = false>
class SlicedInt4 {
 public:
  using Changes = GainChanges<kRows, kIsLatent>;

  __device__ SlicedInt4(const Task& task, SlicedMemory<kRows>& shared, Changes& changes)
      : task_(task), shared_(shared), changes_(changes) {}

  /// Like `SlicedFloats::run`, but with kHasChanges it reads all the pages.
  __device__ __forceinline__ int run(Range pages) {
    const std::byte* const first_keys = page(0).keys;
    KeptSums kept = {};
    load_first_keys();
    for (;;) {
      if constexpr (kHasChanges) {
        changes_.template read_batch<kIsRegular>(task_.p, visit_);
        load_first_keys();  // Again, which leaves their registers to that call.
      }
      const int listed = min(batch_pages(), pages.end - pages.begin - visit_);
      Scores scores = {};
      unsigned scales[2] = {};
      if (own_warp_ < listed) multiply_keys(scores, scales);
      for (int index = 0; index < 2; ++index) values_of(index).load(words_[index], true, true);
      if (own_warp_ == slice_count() - 1 && lane() < batch_pages()) {
        shared_.list_page(task_, kQuantizedList, pages, visit_ + 2 * batch_pages() + lane());
      }
      multiply_means(own_warp_ < listed ? first_keys : nullptr);
      __syncthreads();

      const bool ends_run = lane() >= listed || !shared_.batch()[lane()].belongs_to_run;
      const int count = uniform(__ffs(__ballot_sync(kAllLanes, ends_run)) - 1);
      float references[kTiles];
      for (int tile = 0; tile < kTiles; ++tile) references[tile] = shared_.totals[result_row(tile)].reference;
      if (own_warp_ < count) weigh(scores, scales);
      __syncthreads();

      add_batch(count, references, kept);
      visit_ += count;
      if (count < batch_pages() || pages.begin + visit_ == pages.end) break;
    }
#pragma unroll
    for (int i = 0; i < kTiles * kSliceGroups; ++i) {
      const auto* own = kept[i / 2][i % 2];
      *reinterpret_cast<float4*>(shared_.sums(result_row(i / 2)) + first_of_group(i % 2) + 4 * quad()) = {
          own[0], own[1], own[2], own[3]};
    }
    return pages.begin + visit_;
  }

 private:
  using T = __nv_bfloat16;
  using Piece = integers::Piece<kIsRegular>;
  static constexpr int kQuads = kWarp / 4;
  static constexpr int kWordsToLowBytes = kPageTokens / 4;  ///< From the high bytes of a row's weights.
  using Scores = float[kTiles][kOwnTokens];
  using Sums = float[kTiles][kSliceGroups][4];
  /// The sums between batches. With a latent's rows, step 1 needs all the registers, and `volatile` keeps these out.
  using KeptSums = std::conditional_t<kIsLatent, volatile Sums, Sums>;
  using Means = uint2[kSliceGroups][2];  ///< The lane's dimensions of the sums, of pages 2 t and 2 t + 1.

  /// Of one side of a page. Its scales follow them.
  __device__ static int code_bytes(int dim) { return kPageTokens / 2 * dim; }
  __device__ int key_slices() const { return (task_.p.key_dim + kSliceDim - 1) / kSliceDim; }
  __device__ int turns_ahead() const { return min(kMostTurnsAhead, key_slices()); }
  /// Counted from the batch's first.
  __device__ const Page& page(int index) const { return shared_.pages[(visit_ + index) & (kWarp - 1)]; }

  /// Of the warp's page in this batch or the next, or else null.
  __device__ const std::byte* own_keys(int batch) const {
    return own_warp_ < batch_pages() ? page(batch * batch_pages() + own_warp_).keys : nullptr;
  }
  __device__ Piece keys_of(const std::byte* head, int slice) const { return {head, task_.p.key_dim, slice, true}; }
  __device__ Piece values_of(int index) const { return {page(index).values, task_.p.value_dim, own_warp_, kIsLatent}; }

  __device__ void load_first_keys() {
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      memset(words_[slice], 0, sizeof(Words));
      keys_of(own_keys(0), slice).load(words_[slice], true, !kIsLatent);
    }
  }

  /// Calls `turn(index, words, other_words)` for so many pieces.
  template <typename Turn>
  __device__ void take_turns(int count, Turn turn) {
#pragma unroll 1
    for (int index = 0; index < count; index += 2) {
      turn(index, words_[0], words_[1]);
      if (index + 1 < count) turn(index + 1, words_[1], words_[0]);
    }
  }

  /// Lane l also gets word l of the `scales` of each side.
  __device__ void multiply_keys(Scores& scores, unsigned (&scales)[2]) {
    const Attend& p = task_.p;
    const Page& own = page(own_warp_);
    const std::byte* const keys = own.keys;
    prefetch(keys + code_bytes(p.key_dim), p.layouts[kQuantizedList].keys.head_bytes - code_bytes(p.key_dim));
    if (!kIsLatent) prefetch(own.values + code_bytes(p.value_dim), 2 * kPageTokens);
    int products[kTiles][kPageTokens / 16][4] = {};
    take_turns(key_slices(), [&](int slice, const Words& loaded, Words& next) {
      Words words;
      keys_of(keys, slice).take(loaded, words);
      keys_of(keys, slice + 1).after(words).load(next, slice > 0 && slice + 1 < key_slices(), !kIsLatent);
      const int later = slice + turns_ahead();
      keys_of(keys, later).prefetch(later < key_slices());
      if (!kIsLatent) values_of(later - key_slices()).prefetch(later >= key_slices());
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
    });
    load_once<1>(&scales[0], own.keys + code_bytes(p.key_dim) + 4 * lane());
    if (!kIsLatent) load_once<1>(&scales[1], own.values + code_bytes(p.value_dim) + 4 * lane());
#pragma unroll
    for (int i = 0; i < kTiles * kOwnTokens; ++i) {  // Over 512 dimensions, `joined` could overflow.
      const int* pair = products[i / kOwnTokens][i % kOwnTokens / 2] + i % 2 * 2;
      scores[i / kOwnTokens][i % kOwnTokens] = fmaf(pair[0], 256, pair[1]);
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
      if constexpr (!kHasChanges) {  // A run with changes takes any gains.
        gains[0].load(codec, first_keys);
        gains[1].load(codec, page(own_warp_).keys);
      }
      const bool belongs = kHasChanges || gains[0].equals(gains[1]);
      if (lane() == 0) shared_.batch()[own_warp_].belongs_to_run = belongs;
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

  __device__ void weigh(Scores& scores, const unsigned (&scale_words)[2]) const {
    Int4Page<kRows>& result = shared_.batch()[own_warp_];
    const Page& own = page(own_warp_);
    float scales[2][kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      scales[0][i] = own_scale(scale_words[0], i);
      scales[1][i] = kIsLatent ? scales[0][i] : own_scale(scale_words[1], i);
    }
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
    for_each_score(
        scores, [&](float& score, int tile, int i) { score = fmaf(score, scales[0][i] * steps[tile], offsets[tile]); });
    if constexpr (kHasChanges) {
      for_each_score(scores, [&](float& score, int tile, int i) { score += changes_.lacking.of[tile][i]; });
    }
    if (task_.p.softcap > 0) for_each_score(scores, [&](float& score, int, int) { score = task_.capped(score); });
    if (!__all_sync(kAllLanes, sees_all)) {
      for_each_score(scores, [&](float& score, int tile, int i) {
        if (8 * i + quad() < seen[tile].begin || 8 * i + quad() >= seen[tile].end) score = -INFINITY;
      });
    }
    if (task_.p.mask.data != nullptr) apply_mask(own.position, scores);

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
        x[i] = scaled_weight(x[i], scales[1][i]);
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
    if constexpr (kIsLatent && kHasChanges) changes_.add_to_sums();
  }

  /// Masks are rare, so a copy of the scores leaves the registers, where a short loop can index it.
  __device__ void apply_mask(int first_position, Scores& scores) const {
    auto& copied = changes_.lacking.of;
    for_each_score(scores, [&](float score, int tile, int i) { copied[tile][i] = score; });
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      const std::int64_t row = task_.offset(task_.p.mask, min(task_.first_row + result_row(tile), task_.end_row - 1));
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        float& score = copied[tile][i];
        if (score != -INFINITY) score = task_.masked(score, row, first_position + 8 * i + quad());
      }
    }
    for_each_score(scores, [&](float& score, int tile, int i) { score = copied[tile][i]; });
  }

  /// `references` are the rows' before the batch.
  __device__ void add_batch(int count, const float (&references)[kTiles], KeptSums& kept) {
    Sums sums;
    copy(kept, sums);
    Means means = {};
    if constexpr (kIsLatent) load_means(count, means);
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
      for (int i = 0; i < 4 * kSliceGroups; ++i) sums[tile][i / 4][i % 4] *= factor;
      const float share = over_quads(shares[tile], Sum());
      if (threadIdx.x < 4) shared_.totals[row] = {reference, fmaf(shared_.totals[row].total, factor, share)};
    }
    if constexpr (kIsLatent) add_means(means, shares, sums);
    const std::byte* const next_keys = own_keys(1);
    take_turns(count, [&](int index, Words& loaded, Words&) {
      const int later = index + turns_ahead();
      keys_of(next_keys, later - count).prefetch(later >= count);
      if (!kIsLatent) values_of(later).prefetch(later < count);
      // Even a latent's first keys are loaded as for their last use: a choice of policy would cost 30 instructions.
      const Piece next = index + 2 < count ? values_of(index + 2) : keys_of(next_keys, index % 2);
      Words words;
      values_of(index).take(loaded, words);
      if constexpr (kIsLatent) {  // Its transposition frees the registers early.
        transpose_keys(words);
        next.load(loaded, true, true);
      }
      add_values(index, words, steps, sums);
      if constexpr (!kIsLatent) next.load(loaded, true, true);
    });
    copy(sums, kept);
  }

  template <typename From, typename To>
  __device__ static void copy(const From& from, To& to) {
#pragma unroll
    for (int i = 0; i < 4 * kSliceGroups * kTiles; ++i) to[i / 8][i / 4 % 2][i % 4] = from[i / 8][i / 4 % 2][i % 4];
  }

  __device__ static float of_page(int index, float x) { return __shfl_sync(kAllLanes, x, 4 * index + place_in_quad()); }

  __device__ void load_means(int count, Means& means) const {
#pragma unroll
    for (int i = 0; i < 2 * kSliceGroups; ++i) {
      const int index = 2 * place_in_quad() + i % 2;
      const int first = first_of_group(i / 2) + 4 * quad();
      const std::byte* own = page(index).keys + task_.p.codecs[0].tail_offset + 2 * first;
      if (index < count && first < task_.p.key_dim) means[i / 2][i % 2] = __ldca(reinterpret_cast<const uint2*>(own));
    }
  }

  /// Adds each page's mean times its share, on 16-bit tensor cores. A product runs over the pages twice: for the even
  /// dimensions, whose shares are in the even columns, and then for the odd ones.
  __device__ void add_means(const Means& means, const float (&shares)[kTiles], Sums& sums) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto share = [&](int index) { return __shfl_sync(kAllLanes, shares[tile], 4 * index + operand_row(0)); };
      const uint2 parts = in_two_parts<T>(share(2 * place_in_quad()), share(2 * place_in_quad() + 1));
      const uint2 even = quad() % 2 == 0 ? parts : uint2{};
      const uint2 odd = quad() % 2 == 0 ? uint2{} : parts;
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        const auto& [a, b] = means[group];
        const unsigned operand[4] = {__byte_perm(a.x, b.x, 0x5410), __byte_perm(a.y, b.y, 0x5410),
                                     __byte_perm(a.x, b.x, 0x7632), __byte_perm(a.y, b.y, 0x7632)};
        multiply_add<T>(sums[tile][group], operand, even.x, odd.x);
        multiply_add<T>(sums[tile][group], operand, even.y, odd.y);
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

  __device__ void add_values(int index, const Words& values, const float (&steps)[kTiles], Sums& sums) const {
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
          sums[tile][group][2 * pair + k] += joined(products[2 * k], products[2 * k + 1]) * own_steps[tile];
        }
      }
    }
  }

  const Task& task_;
  SlicedMemory<kRows>& shared_;
  Changes& changes_;
  const int own_warp_ = uniform(warp());
  int visit_ = 0;  ///< Of the batch's first page, counted from the run's.
  Words words_[2];
};

}  // namespace longfold::cuda::integers
