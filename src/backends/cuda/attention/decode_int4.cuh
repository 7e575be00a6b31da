// A warp's attention over pages of int4, on integer tensor cores. integer_products.cuh has the operands.
#pragma once

#include "backends/cuda/attention/decode_int4_gains.cuh"

namespace longfold::cuda::integers {

/// What a warp keeps in shared memory, since its registers are full.
struct Int4Notes {
  Page pages[kWarp];      ///< By visit, round and round.
  unsigned gains[kWarp];  ///< The codes of those that its queries have now.
  KeptColumns kept;
};

constexpr int kOddDim = 96;  ///< Stands for the head sizes from 72 to 96, whose codes have no planes.

/// One side of a page of such a head.
template <bool kIsKeys>
struct OddCodes {
  __device__ void load(const std::byte* head, int dim, bool is_wanted) {
    // Only the last group may be short, which leaves a key's bundles closer together.
    const int last = lane() % 4 + (kIsKeys ? quad() * (dim / 8 - 8) : 4 * quad());
    const bool has_last = 64 + (kIsKeys ? 8 * place_in_quad() : lane()) < dim;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::byte* first = head + half * 16 * dim;
      for (int group = 0; group < 2; ++group)
        load_once(words[half][group], first + 16 * (32 * group + lane()), is_wanted);
      load_once(words[half][2], first + 16 * (64 + last), is_wanted && has_last);
    }
  }
  __device__ unsigned word(int half, int group, int index) const { return words[half][group][index]; }

  static constexpr int kGroups = kOddDim / 32;
  unsigned words[2][kGroups][4] = {};
};

/// Vectors in shared memory have kDim elements, and the codes at most kCodeDim.
template <int kDim, int kCodeDim, int kColumnTiles, int kColumns>
class Int4Attention {
 public:
  /// The last three are the warp's own shared memory. `own` has 4 kColumnTiles kDim floats, and `columns` kColumns.
  __device__ Int4Attention(const Task& task, Int4Queries<kDim> queries, float* own, float (*columns)[kDim],
                           Int4Notes& notes)
      : task_(task), queries_(queries), own_(own), columns_(columns), notes_(notes) {
    for (Weights& weights : weights_) weights = {kNoScore, 0};
  }

  /// This needs no result of an earlier kernel.
  __device__ void list_first_pages(const Walk& walk) {
    notes_.pages[lane()] = walk.ahead.own();
    notes_.gains[lane()] = ~0U;  // No head has as many words as a warp has lanes.
    notes_.kept.clear();
    __syncwarp();
  }

  /// Loads the first page, which needs no query yet.
  __device__ void start() {
    load_keys(page(0).keys);
    load_values(page(0).values);
  }

  __device__ void run(const Walk& walk) {
    Range visible[kColumnTiles];
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      visible[tile] = task_.visible(min(task_.first_row + result_row(tile), task_.end_row - 1));
    }
    const int visits = uniform(quotient(walk.pages.end - walk.pages.begin - walk.rank + walk.warps - 1, walk.warps));
    for (int visit = 0; visit < visits; ++visit) {
      if (constexpr int kHalf = kWarp / 2; visit % kHalf == 0 && visit > 0) {  // Those before it make room.
        if (lane() < kHalf) page(visit + kHalf + lane()) = walk.find(visit + kHalf + lane());
        __syncwarp();
      }
      if (__any_sync(kAllLanes, gains_ != notes_.gains[lane()])) prepare_queries(notes_.gains[lane()] = gains_);

      float scores[kColumnTiles][kOwnTokens];
      multiply_keys(scores);
      load_keys(page(visit + 1).keys);

      unsigned weights[kColumnTiles][2][2];
      float steps[kColumnTiles];
      weigh(visible, {page(visit).position, page(visit).position + page(visit).count}, scores);
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const float scale = own_scale(value_scales_, i);
        for (float* own : scores) own[i] *= scale;
      }
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) steps[tile] = digitise_weights(scores[tile], weights[tile]);
      add_values(weights, steps);
      load_values(page(visit + 1).values);
    }
  }

  /// `sums` may be the warp's own memory.
  __device__ void publish(Weights* weights, float (*sums)[kDim + 4]) const {
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      const float total = over_quads(weights_[tile].total, Sum());
      if (quad() == 0) weights[result_row(tile)] = {weights_[tile].reference, total};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const auto& own = sums_[tile];
        *reinterpret_cast<float4*>(sums[result_row(tile)] + value_dimension(true, step)) = {
            own[step][0], own[step][1], own[step + 1][0], own[step + 1][1]};
      }
    }
  }

 private:
  static constexpr int kSteps = kCodeDim / 16;
  static constexpr int kTiles = kPageTokens / 16;
  static constexpr int kGroups = kCodeDim / 32;
  static constexpr bool kIsOdd = kCodeDim == kOddDim;

  __device__ Page& page(unsigned visit) const { return notes_.pages[visit % kWarp]; }
  __device__ int dim() const { return kIsOdd ? task_.p.key_dim : kDim; }
  __device__ float4 own_query(int tile, int group) const {
    return *reinterpret_cast<const float4*>(rotated_ + operand_row(tile) * kDim + own_dimension(group));
  }

  template <typename Join>
  __device__ static float over_operand_row(float x, Join join) {
#pragma unroll
    for (int gap = 1; gap < 8; gap *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, gap));
    return x;
  }

  template <typename Side>
  __device__ void load_codes(Side& codes, const std::byte* head, bool is_wanted) const {
    if constexpr (kIsOdd) {
      codes.load(head, dim(), is_wanted);
    } else {
      codes.load_words(head, 0, 4, is_wanted);
    }
  }

  /// Null is no page, here and for the values.
  __device__ void load_keys(const std::byte* head) {
    const bool is_wanted = head != nullptr;
    const std::byte* mean = head + 32 * dim() + 2 * kPageTokens;
    load_gains(gains_, mean + 2 * dim(), dim() / 8, is_wanted);
    load_once<2>(mean_, mean + 8 * lane(), is_wanted && 4 * lane() < dim());
    load_once<1>(&key_scales_, head + 32 * dim() + 4 * lane(), is_wanted);
    load_codes(keys_, head, is_wanted);
  }

  __device__ void load_values(const std::byte* head) {
    load_once<1>(&value_scales_, head + 32 * dim() + 4 * lane(), head != nullptr);
    load_codes(values_, head, head != nullptr);
  }

  /// Lane l has word l of the codes of the page's gains.
  __device__ void prepare_queries(unsigned gains) {
    rotated_ = queries_.rotated[0];
    if (__any_sync(kAllLanes, gains != queries_.first_gains[lane()])) {
      Regaining<kDim, kColumnTiles>{task_.p.codecs[0].stages[0], dim(), queries_, notes_.kept, columns_, kColumns, own_}
          .run(gains);
      rotated_ = own_;
    }
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) digitise_query(tile);
  }

  __device__ void digitise_query(int tile) {
    float4 q[kGroups];
    float largest = kLeastQuery;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float4 x = q[group] = own_query(tile, group);
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
    }
    largest = over_operand_row(largest, Larger());
    const float per_step = __fdividef(kLargestQuery, largest);
    query_steps_[tile] = to_results(largest) * (1 / (kLargestQuery * kLevelsPerCode));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint2 bytes = signed_bytes_of(q[group], per_step);
      const unsigned others = __shfl_xor_sync(kAllLanes, has_low_bytes() ? bytes.y : bytes.x, 4);
      const unsigned first = has_low_bytes() ? others : bytes.y;
      const unsigned second = has_low_bytes() ? bytes.x : others;
      digits_[tile][group][0] = __byte_perm(first, second, 0x6420);  // The even dimensions have the low nibbles.
      digits_[tile][group][1] = __byte_perm(first, second, 0x7531);
    }
  }

  /// Lane l has four dimensions of the mean, from 4 l on. It takes the rows in an order that leaves it with its own.
  __device__ float product_with_mean(int tile) const {
    const float2 first = unpack_pair<__nv_bfloat16>(mean_[0]);
    const float2 second = unpack_pair<__nv_bfloat16>(mean_[1]);
    float sums[kTileRows];
#pragma unroll
    for (int i = 0; i < kTileRows; ++i) {
      const float4 q = *reinterpret_cast<const float4*>(rotated_ + (result_row(tile) ^ i) * kDim + 4 * lane() % kDim);
      sums[i] = fmaf(q.w, second.y, fmaf(q.z, second.x, fmaf(q.y, first.y, q.x * first.x)));
    }
    const float own = sums[0] + __shfl_xor_sync(kAllLanes, sums[1], 1);
    const float other = sums[2] + __shfl_xor_sync(kAllLanes, sums[3], 1);
    return over_quads(own + __shfl_xor_sync(kAllLanes, other, 2), Sum());
  }

  __device__ void multiply_keys(float (&scores)[kColumnTiles][kOwnTokens]) const {
    int products[kColumnTiles][kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kGroups * kTiles; ++i) {
      const int group = i / kTiles;
      const int half = i % kTiles / 2;
      unsigned levels[4];
      levels_of(keys_.word(half, group, i % 2 * 2), keys_.word(half, group, i % 2 * 2 + 1), levels);
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        multiply_add_bytes<std::int8_t>(products[tile][i % kTiles], levels, digits_[tile][group]);
      }
    }
    float scales[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) scales[i] = own_scale(key_scales_, i);
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      const float scale = queries_.scales[result_row(tile)];
      const float offset = product_with_mean(tile) * scale;
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const int* pair = products[tile][i / 2] + i % 2 * 2;
        scores[tile][i] = fmaf(joined(pair[0], pair[1]), scales[i] * (query_steps_[tile] * scale), offset);
      }
    }
  }

  /// Turns scores into weights. The tiles take each branch together, so that their work overlaps between branches.
  __device__ void weigh(const Range (&visible)[kColumnTiles], Range tokens, float (&scores)[kColumnTiles][kOwnTokens]) {
    if (task_.p.softcap > 0) for_each_score(scores, [&](float& score, int, int) { score = task_.capped(score); });
    bool misses_some = tokens.end - tokens.begin < kPageTokens;
    for (const Range& own : visible) misses_some |= own.begin > tokens.begin || own.end < tokens.end;
    if (__any_sync(kAllLanes, misses_some)) {
      for_each_score(scores, [&](float& score, int tile, int i) {
        const int position = tokens.begin + 8 * i + quad();
        if (position < visible[tile].begin || position >= min(visible[tile].end, tokens.end)) score = -INFINITY;
      });
    }
    float tops[kColumnTiles] = {};
    for_each_score(scores,
                   [&](float score, int tile, int i) { tops[tile] = i == 0 ? score : fmaxf(tops[tile], score); });
    bool is_any_outgrown = false;
    for (int tile = 0; tile < kColumnTiles; ++tile) is_any_outgrown |= is_outgrown(weights_[tile], tops[tile]);
    if (__any_sync(kAllLanes, is_any_outgrown)) {
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        const float factor = raise_reference_to(weights_[tile], over_quads(tops[tile], Larger()));
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) sums_[tile][i / 2][i % 2] *= factor;
      }
    }
    for_each_score(scores, [&](float& score, int tile, int) {
      weights_[tile].total += score = fast_exp2(score - weights_[tile].reference);
    });
  }

  /// The weights have their tokens' scales. Makes the second operand for each half of the page, and returns what one of
  /// its sums is worth.
  __device__ float digitise_weights(const float (&weights)[kOwnTokens], unsigned (&operands)[2][2]) const {
    float largest = kLeastWeight;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) largest = fmaxf(largest, weights[i]);
    largest = over_quads(largest, Larger());
    const float per_step = __fdividef(kLargestWeight, largest);
    // Column g wants the bytes of its row from quads 2 t and 2 t + 1. Each shuffle serves high bytes from one of them,
    // and low bytes from the other.
    const int source = 8 * place_in_quad() + 4 * (quad() % 2) + quad() / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = weights + 4 * half;
      const uint2 bytes = unsigned_bytes_of({own[0], own[1], own[2], own[3]}, per_step);
      const unsigned alike = __shfl_sync(kAllLanes, has_low_bytes() ? bytes.x : bytes.y, source);
      const unsigned unlike = __shfl_sync(kAllLanes, has_low_bytes() ? bytes.y : bytes.x, source ^ 4);
      operands[half][0] = has_low_bytes() ? unlike : alike;
      operands[half][1] = has_low_bytes() ? alike : unlike;
    }
    return step_of_sums(largest, per_step);
  }

  __device__ void add_values(const unsigned (&weights)[kColumnTiles][2][2], const float (&steps)[kColumnTiles]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      int products[kColumnTiles][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        unsigned levels[4];
        levels_of(values_.word(half, step / 2, step % 2 * 2), values_.word(half, step / 2, step % 2 * 2 + 1), levels);
#pragma unroll
        for (int tile = 0; tile < kColumnTiles; ++tile) {
          multiply_add_bytes<std::uint8_t>(products[tile], levels, weights[tile][half]);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) {
        const int* pair = products[i / 2] + i % 2 * 2;
        sums_[i / 2][step][i % 2] += joined(pair[0], pair[1]) * steps[i / 2];
      }
    }
  }

  const Task& task_;
  Int4Queries<kDim> queries_;
  float* own_;
  float (*columns_)[kDim];
  Int4Notes& notes_;
  const float* rotated_ = nullptr;  ///< The queries, with the gains of the page at hand.
  std::conditional_t<kIsOdd, OddCodes<true>, Codes<kDim, kTiles, 4>> keys_;
  std::conditional_t<kIsOdd, OddCodes<false>, Codes<kDim, kTiles, 4>> values_;
  unsigned key_scales_ = 0;
  unsigned value_scales_ = 0;
  unsigned mean_[2] = {};
  unsigned gains_ = 0;
  unsigned digits_[kColumnTiles][kGroups][2] = {};
  float query_steps_[kColumnTiles] = {};
  Weights weights_[kColumnTiles];
  float sums_[kColumnTiles][kSteps][2] = {};
};

}  // namespace longfold::cuda::integers
