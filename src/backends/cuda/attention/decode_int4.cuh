// A warp's attention over pages of int4, on integer tensor cores.
//
// One `lop3` turns four codes c into the bytes 16 (c - 7.5), which are the first operand of both products. The second
// has a column for each of two bytes of each of four rows: a query as 16 bits with a step of its own, and a page's
// weights likewise. The sums of a page are thus exact, and only then become floats. With g = `quad()` and t =
// `place_in_quad()`:
//
//                    first operand                  second operand              a lane's results, for row t
//   scores = K q     16 tokens by 32 dimensions     column g: row g / 2         tokens g, 8 + g, ... 56 + g
//   sums = V' w      16 dimensions by 32 tokens     column g: row g / 2         `value_dimension` and the next
//
// Even columns have the high bytes. Eight rows are two such tiles of columns, which share the first operand.
#pragma once

#include "backends/cuda/attention/decode_readers.cuh"

namespace longfold::cuda {

/// What the warps of a block share.
template <int kDim>
struct Int4Queries {
  const float (*unrotated)[kDim + 1];
  const float (*rotated)[kDim];
  const float* scales;
};

template <int kDim, int kColumnTiles>
class Int4Attention {
 public:
  /// `own` is the warp's own shared memory, of 4 kColumnTiles kDim floats.
  __device__ Int4Attention(const Task& task, Int4Queries<kDim> queries, float* own)
      : task_(task), queries_(queries), own_(reinterpret_cast<float4*>(own) + lane()) {
    for (Weights& weights : weights_) weights = {kNoScore, 0};
  }

  /// Loads the first page, which needs no query yet.
  __device__ void start(const Walk& walk) {
    const Page page = walk.ahead.held(0);
    load_keys(page.keys, page.keys != nullptr);
    load_values(page.values, page.keys != nullptr);
  }

  __device__ void run(Walk& walk) {
    int index = walk.pages.begin + walk.rank;
    Page page = walk.ahead.held(0);
    Range sights[kColumnTiles];
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      sights[tile] = task_.sight(min(task_.first_row + result_row(tile), task_.end_row - 1));
    }
    unsigned taken_gain = ~0U;
    for (int visit = 1; index < walk.pages.end; ++visit) {
      const Range tokens{page.position, page.position + page.count};
      index += walk.warps;
      page = walk.at(visit);
      if (__any_sync(kAllLanes, gain_ != taken_gain)) prepare_queries(taken_gain = gain_);

      float scores[kColumnTiles][kOwnTokens];
      multiply_keys(scores);
      load_keys(page.keys, index < walk.pages.end);

      unsigned weights[kColumnTiles][2][2];
      float steps[kColumnTiles];
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        weigh(tile, {sights[tile].begin - tokens.begin, min(sights[tile].end, tokens.end) - tokens.begin},
              scores[tile]);
        steps[tile] = digitise_weights(scores[tile], weights[tile]);
      }
      add_values(weights, steps);
      load_values(page.values, index < walk.pages.end);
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
        *reinterpret_cast<float4*>(sums[result_row(tile)] + value_dimension(step)) = {
            own[step][0], own[step][1], own[step + 1][0], own[step + 1][1]};
      }
    }
  }

 private:
  static constexpr int kSteps = kDim / 16;
  static constexpr int kTiles = kPageTokens / 16;
  static constexpr int kOwnTokens = kPageTokens / 8;
  /// Of the groups of 32 dimensions, the lanes of a query's high bytes look after the first half, and the others after
  /// the second. Each has dimensions 8 t to 8 t + 7 of them.
  static constexpr int kOwnGroups = kDim / 64;
  static constexpr float kLevelsPerCode = 16;
  static constexpr float kLargestQuery = 127 * 256 + 127;
  static constexpr float kLargestWeight = 65535;
  /// Added to a float, this leaves its nearest whole number in the low bits.
  static constexpr float kRounder = 0x1.8p23F;

  struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
  };
  struct Larger {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  };

  __device__ static int result_row(int tile) { return 4 * tile + place_in_quad(); }
  __device__ static int operand_row(int tile) { return 4 * tile + quad() / 2; }
  __device__ static bool has_low_bytes() { return quad() % 2 == 1; }
  __device__ static int own_dimension(int group) {
    return 32 * (quad() % 2 * kOwnGroups + group) + 8 * place_in_quad();
  }
  /// From the lanes that have a row's operands to those that have its results.
  __device__ static float to_results(float x) { return __shfl_sync(kAllLanes, x, 8 * place_in_quad()); }
  __device__ static float joined(int high, int low) { return static_cast<float>(256 * high + low); }

  template <typename Join>
  __device__ static float over_quads(float x, Join join) {
#pragma unroll
    for (int gap = 4; gap < kWarp; gap *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, gap));
    return x;
  }
  template <typename Join>
  __device__ static float over_operand_row(float x, Join join) {
#pragma unroll
    for (int gap = 1; gap < 8; gap *= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, gap));
    return x;
  }

  /// The first operand, from a word with eight codes for each of its rows g and 8 + g.
  __device__ static void levels_of(unsigned upper_row, unsigned lower_row, unsigned (&levels)[4]) {
    const unsigned words[4] = {upper_row << 4, lower_row << 4, upper_row, lower_row};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("lop3.b32 %0, %1, 0xF0F0F0F0, 0x88888888, 0x6A;" : "=r"(levels[i]) : "r"(words[i]));  // (a & b) ^ c
    }
  }

  /// The low bytes and the high bytes of four whole numbers that `kRounder` has left in floats.
  __device__ static uint2 bytes_of(float a, float b, float c, float d) {
    const unsigned first = __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x5140);
    const unsigned second = __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x5140);
    return {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
  }

  __device__ static float own_scale(unsigned pair) {
    return __uint_as_float(__byte_perm(pair, 0, quad() % 2 == 0 ? 0x1044 : 0x3244));
  }

  __device__ void load_keys(const std::byte* head, bool is_wanted) {
    const std::byte* mean = head + 32 * kDim + 2 * kPageTokens;
    load_gain<kDim>(gain_, mean + 2 * kDim, is_wanted);
#pragma unroll
    for (int group = 0; group < kOwnGroups; ++group)
      load_once(mean_[group], mean + 2 * own_dimension(group), is_wanted);
    keys_.load(head, 0, 4, is_wanted, quad() / 2);
  }

  __device__ void load_values(const std::byte* head, bool is_wanted) {
    values_.load(head, 0, 4, is_wanted, quad() / 2);
  }

  /// R G q = R q + the sum over the listed channels c of (g_c - 1) q_c R e_c. Lane l has entry l of the list.
  __device__ void prepare_queries(unsigned entry) {
    float4 q[kColumnTiles][2 * kOwnGroups];
#pragma unroll
    for (int i = 0; i < kColumnTiles * 2 * kOwnGroups; ++i) {
      const int tile = i / (2 * kOwnGroups);
      const int part = i % (2 * kOwnGroups);
      const float* row = queries_.rotated[operand_row(tile)];
      q[tile][part] = *reinterpret_cast<const float4*>(row + own_dimension(part / 2) + part % 2 * 4);
    }
    const core::Gain own{static_cast<std::uint16_t>(entry)};
    const float own_excess = fast_exp2(0.5F * own.steps()) - 1;
    const int count = __popc(__ballot_sync(kAllLanes, own.is_used()) % (1U << core::gain_slots(kDim)));
    // An unused entry adds nothing, so two are taken at once, and their loads leave together.
#pragma unroll 1
    for (int first = 0; first < count; first += 2) {
#pragma unroll
      for (int slot = first; slot < first + 2; ++slot) {
        const int channel = __shfl_sync(kAllLanes, own.channel() % kDim, slot);
        const float excess = __shfl_sync(kAllLanes, own_excess, slot);
#pragma unroll
        for (int part = 0; part < 2 * kOwnGroups; ++part) {
          const float4 column = __ldg(reinterpret_cast<const float4*>(task_.p.columns + channel * kDim +
                                                                      own_dimension(part / 2) + part % 2 * 4));
#pragma unroll
          for (int tile = 0; tile < kColumnTiles; ++tile) {
            const float weight = excess * queries_.unrotated[operand_row(tile)][channel];
            float4& x = q[tile][part];
            x = {x.x + weight * column.x, x.y + weight * column.y, x.z + weight * column.z, x.w + weight * column.w};
          }
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) digitise_query(tile, q[tile]);
  }

  __device__ void digitise_query(int tile, const float4 (&q)[2 * kOwnGroups]) {
    float largest = 0x1p-30F;  // A query that is not all zeros has been brought near one.
#pragma unroll
    for (int part = 0; part < 2 * kOwnGroups; ++part) {
      own_[(2 * kOwnGroups * tile + part) * kWarp] = q[part];
      largest =
          fmaxf(largest, fmaxf(fmaxf(fabsf(q[part].x), fabsf(q[part].y)), fmaxf(fabsf(q[part].z), fabsf(q[part].w))));
    }
    largest = over_operand_row(largest, Larger());
    const float per_step = __fdividef(kLargestQuery, largest);
    query_steps_[tile] = to_results(largest) * (1 / (kLargestQuery * kLevelsPerCode));
#pragma unroll
    for (int i = 0; i < 2 * kOwnGroups; ++i) {  // The even and the odd dimensions of each group.
      // With 128 more, the high byte is rounded to the nearest, and the low one is 128 too large.
      const auto whole = [&](float x) { return fmaf(x, per_step, kRounder + 128); };
      const float4 a = q[i / 2 * 2];
      const float4 b = q[i / 2 * 2 + 1];
      const uint2 bytes = i % 2 == 0 ? bytes_of(whole(a.x), whole(a.z), whole(b.x), whole(b.z))
                                     : bytes_of(whole(a.y), whole(a.w), whole(b.y), whole(b.w));
      const unsigned low = bytes.x ^ 0x80808080U;
      const unsigned others = __shfl_xor_sync(kAllLanes, has_low_bytes() ? bytes.y : low, 4);
      digits_[tile][i / 2][i % 2] = has_low_bytes() ? others : bytes.y;
      digits_[tile][kOwnGroups + i / 2][i % 2] = has_low_bytes() ? low : others;
    }
  }

  __device__ float product_with_mean(int tile) const {
    float sums[2] = {};
#pragma unroll
    for (int part = 0; part < 2 * kOwnGroups; ++part) {
      const float4 q = own_[(2 * kOwnGroups * tile + part) * kWarp];
      const float2 first = unpack_pair<__nv_bfloat16>(mean_[part / 2][part % 2 * 2]);
      const float2 second = unpack_pair<__nv_bfloat16>(mean_[part / 2][part % 2 * 2 + 1]);
      sums[0] = fmaf(q.y, first.y, fmaf(q.x, first.x, sums[0]));
      sums[1] = fmaf(q.w, second.y, fmaf(q.z, second.x, sums[1]));
    }
    return to_results(over_operand_row(sums[0] + sums[1], Sum()));
  }

  __device__ void multiply_keys(float (&scores)[kColumnTiles][kOwnTokens]) const {
    int products[kColumnTiles][kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kSteps / 2 * kTiles; ++i) {
      const int group = i / kTiles;
      const unsigned first = keys_.word(i % kTiles, 2 * group);
      const unsigned second = keys_.word(i % kTiles, 2 * group + 1);
      unsigned levels[4];
      levels_of(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632), levels);
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        multiply_add_bytes<std::int8_t>(products[tile][i % kTiles], levels, digits_[tile][group]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      const float scale = queries_.scales[result_row(tile)];
      const float offset = product_with_mean(tile) * scale;
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const int* pair = products[tile][i / 2] + i % 2 * 2;
        scores[tile][i] =
            fmaf(joined(pair[0], pair[1]), own_scale(keys_.scales[i]) * (query_steps_[tile] * scale), offset);
      }
    }
  }

  /// Turns scores into weights. `seen` counts from the page's first token.
  __device__ void weigh(int tile, Range seen, float (&scores)[kOwnTokens]) {
    if (task_.p.softcap > 0) {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) scores[i] = task_.capped(scores[i]);
    }
    if (__any_sync(kAllLanes, seen.begin > 0 || seen.end < kPageTokens)) {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        if (8 * i + quad() < seen.begin || 8 * i + quad() >= seen.end) scores[i] = -INFINITY;
      }
    }
    Weights& weights = weights_[tile];
    float top = -INFINITY;
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) top = fmaxf(top, scores[i]);
    if (__any_sync(kAllLanes, is_outgrown(weights, top))) {
      const float factor = raise_reference_to(weights, over_quads(top, Larger()));
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) sums_[tile][i / 2][i % 2] *= factor;
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) weights.total += scores[i] = fast_exp2(scores[i] - weights.reference);
  }

  /// Makes the second operand for each half of the page, and returns what one of its sums is worth.
  __device__ float digitise_weights(float (&weights)[kOwnTokens], unsigned (&operands)[2][2]) const {
    float largest = 0x1p-110F;  // So that the step's inverse is finite.
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) largest = fmaxf(largest, weights[i] *= own_scale(values_.scales[i]));
    largest = over_quads(largest, Larger());
    const float per_step = __fdividef(kLargestWeight, largest);
    // Column g wants the bytes of its row from quads 2 t and 2 t + 1. Each shuffle serves high bytes from one of them,
    // and low bytes from the other.
    const int source = 8 * place_in_quad() + 4 * (quad() % 2) + quad() / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto whole = [&](int i) { return fmaf(weights[4 * half + i], per_step, kRounder); };
      const uint2 bytes = bytes_of(whole(0), whole(1), whole(2), whole(3));
      const unsigned alike = __shfl_sync(kAllLanes, has_low_bytes() ? bytes.x : bytes.y, source);
      const unsigned unlike = __shfl_sync(kAllLanes, has_low_bytes() ? bytes.y : bytes.x, source ^ 4);
      operands[half][0] = has_low_bytes() ? unlike : alike;
      operands[half][1] = has_low_bytes() ? alike : unlike;
    }
    // Past 2^126 the division gives zero, and the sums must then not pass for a result.
    return per_step > 0 ? largest * (1 / (kLargestWeight * kLevelsPerCode)) : NAN;
  }

  __device__ void add_values(const unsigned (&weights)[kColumnTiles][2][2], const float (&steps)[kColumnTiles]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      int products[kColumnTiles][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned first = values_.word(2 * half, step);
        const unsigned second = values_.word(2 * half + 1, step);
        unsigned levels[4];
        levels_of(__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531), levels);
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
  float4* own_;  ///< The lane's dimensions of the queries, with the gains of the page at hand.
  Codes<kDim, kTiles, 4> keys_;
  Codes<kDim, kTiles, 4> values_;
  unsigned mean_[kOwnGroups][4] = {};
  unsigned gain_ = 0;
  unsigned digits_[kColumnTiles][kDim / 32][2] = {};
  float query_steps_[kColumnTiles] = {};
  Weights weights_[kColumnTiles];
  float sums_[kColumnTiles][kSteps][2] = {};
};

}  // namespace longfold::cuda
