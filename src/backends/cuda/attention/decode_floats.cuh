// A warp's attention over exact pages, and over codes that a table turns into levels, on 16-bit tensor cores.
//
// The warp loads its next keys as soon as it has multiplied the last, and likewise its values. Queries and weights
// enter the products as two 16-bit numbers each, which makes the result nearly as exact as f32's.
#pragma once

#include "backends/cuda/attention/decode_basis.cuh"
#include "backends/cuda/attention/decode_gains.cuh"

namespace longfold::cuda {

constexpr int kBasisQueries = kLists;  ///< In the order of RoPE's pairs, after the queries of the lists.

/// A lane has the scores of row `quad()`, and the sums of rows 2 t and 2 t + 1, where t is its
/// place in the quad: so the scores, as they come, are the second operand of the product with the values.
template <typename Shared>
class FloatAttention {
 public:
  using Gained = GainedQueries<Shared::kDim>;

  __device__ FloatAttention(const Task& task, Shared& shared) : task_(task), shared_(shared) {}

  __device__ void run_exact(Walk& walk) {
    const ListLayout& layout = task_.p.layouts[walk.list];
    if (layout.keys.dtype == DType::kF16) {
      run(walk, ExactReader<kDim, __half>(layout));
    } else {
      run(walk, ExactReader<kDim, __nv_bfloat16>(layout));
    }
  }

  template <typename Reader>
  __device__ void run(Walk& walk, Reader reader) {
    constexpr int kTokens = 16 * Reader::kTiles;
    constexpr int kParts = kPageTokens / kTokens;

    int visit = 0;
    const auto unit_at = [&](int index) { return Unit{walk.at(visit++), index % kParts * kTokens}; };
    const Range visible = task_.visible(min(task_.first_row + quad(), task_.end_row - 1));
    const int end = walk.pages.end * kParts;
    int index = walk.pages.begin * kParts + walk.rank;
    if (index >= end) return;
    Unit unit = unit_at(index);
    reader.load_keys(unit);
    reader.load_values(unit, true);

    const float scale = shared_.scales[quad() % kRows];
    typename Gained::Operands gained;
    unsigned gains = Reader::kIsQuantized ? shared_.first_gains[lane()] : 0;  // Or else those that `gained` has.
    while (index < end) {
      const int first = unit.page.position + unit.first;
      const Range seen{visible.begin - first, min(visible.end, unit.page.position + unit.page.count) - first};

      index += walk.warps;
      if (index < end) unit = unit_at(index);
      float2 scores[kTokens / 8];
      const auto plain = [&](int step, unsigned (&q)[4]) { load_queries(walk.list, step, q); };
      if constexpr (Reader::kIsQuantized) {
        reader.keys.spread(reader.key_bits);
        if (__any_sync(kAllLanes, reader.gains != shared_.first_gains[lane()])) {
          if (__any_sync(kAllLanes, reader.gains != gains)) {
            gains = reader.gains;
            Gained::make(task_.p.codecs[0], gains, shared_.unrotated, uniform(task_.end_row - task_.first_row), gained);
          }
          const auto with_gains = [&](int step, unsigned (&q)[4]) {
            for (int i = 0; i < 4; ++i) q[i] = gained[step][i];
          };
          multiply_keys(reader, with_gains, scale, scores);
        } else {
          multiply_keys(reader, plain, scale, scores);
        }
      } else {
        multiply_keys(reader, plain, scale, scores);
      }
      if constexpr (Reader::kHasBasis) {
        if (reader.key_basis.exists) add_basis_keys(reader.key_basis, first, scale, scores);
      }
      if (index < end) reader.load_keys(unit);
      weigh(seen, scores);
      if constexpr (Reader::kHasBasis) {
        if (reader.value_basis.exists) add_basis_values(reader.value_basis, scores);
      }
      add_values(reader, scores);
      reader.load_values(unit, index < end);
    }
  }

  /// Into the spaces from `space` on, of which the first may be that of codes.
  __device__ void publish(int space, bool has_codes) const {
    const float total = quad_sum(weights_.total);
    if (place_in_quad() == 0 && quad() < kRows) shared_.weights[space][warp()][quad()] = {weights_.reference, total};
    if (2 * place_in_quad() >= kRows) return;
#pragma unroll
    for (int step = 0; step < kSpaces * kSteps; step += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float* row = shared_.sums[space + step / kSteps][warp()][2 * place_in_quad() + i];
        *reinterpret_cast<float4*>(row + value_dimension(has_codes && step < kSteps, step % kSteps)) = {
            sums_[step][i], sums_[step][2 + i], sums_[step + 1][i], sums_[step + 1][2 + i]};
      }
    }
  }

 private:
  static constexpr int kDim = Shared::kDim;
  static constexpr int kRows = Shared::kRows;  ///< If there are four, the lanes of rows 4 to 7 repeat them.
  static constexpr bool kHasBasis = Shared::kHasBasis;
  static constexpr int kSteps = kDim / 16;
  static constexpr int kSpaces = kHasBasis ? 2 : 1;

  __device__ void load_queries(int list, int step, unsigned (&q)[4]) const {
    asm volatile(
        "ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"  // Volatile, or they would all be kept in registers.
        : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
        : "r"(static_cast<unsigned>(__cvta_generic_to_shared(&shared_.queries[list][step][lane() % (4 * kRows)]))));
  }

  template <typename Reader, typename Queries, int kEights>
  __device__ void multiply_keys(Reader& reader, Queries queries, float scale, float2 (&scores)[kEights]) const {
    using T = typename Reader::Element;
    float products[kEights][4] = {};
    float with_mean[4] = {};
    unsigned of_two_steps[2][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % 2 == 0) {
        queries(step, of_two_steps[0]);
        queries(step + 1, of_two_steps[1]);
      }
      const auto& q = of_two_steps[step % 2];
      if constexpr (Reader::kIsQuantized) {
        multiply_add<T>(with_mean, q, reader.mean_operand(step, 0), reader.mean_operand(step, 1));
      }
#pragma unroll
      for (int tile = 0; tile < Reader::kTiles; ++tile) {
        unsigned keys[4];
        reader.key_operands(tile, step, keys);
        multiply_add<T>(products[2 * tile], q, keys[0], keys[1]);
        multiply_add<T>(products[2 * tile + 1], q, keys[2], keys[3]);
      }
    }
    float offset = 0;
    if constexpr (Reader::kIsQuantized) offset = quad_sum(with_mean[0] + with_mean[1] + (with_mean[2] + with_mean[3]));
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      float2 both{products[i][0] + products[i][2], products[i][1] + products[i][3]};
      if constexpr (Reader::kIsQuantized) {
        const float2 own = unpack_pair<T>(reader.keys.scales[i]);
        both = {fmaf(both.x, own.x, offset), fmaf(both.y, own.y, offset)};
      }
      scores[i] = {__fmul_rn(both.x, scale), __fmul_rn(both.y, scale)};
    }
  }

  /// A turned row has more bits than bf16, so it enters in two parts as well.
  template <int kEights>
  __device__ void add_basis_keys(const BasisSide<kDim>& basis, int position, float scale,
                                 float2 (&scores)[kEights]) const {
    using T = __nv_bfloat16;
    const uint4* rows[kEights];
    unsigned words[2][kEights][4];
#pragma unroll
    for (int i = 0; i < kEights; ++i) load_cached(words[0][i], rows[i] = basis.row_of(8 * i + quad()));
    float products[kEights][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < (step % 2 == 1 && step + 1 < kSteps ? kEights : 0); ++i) {
        load_cached(words[(step + 1) / 2 % 2][i], rows[i] + 2 * (step + 1));
      }
      unsigned q[4];
      load_queries(kBasisQueries, step, q);
      Turner turners[2] = {{shared_.rates.entries[2 * step][place_in_quad()], position + quad()},
                           {shared_.rates.entries[2 * step + 1][place_in_quad()], position + quad()}};
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        uint2 parts[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float2 pair = turners[j].turn_next(words[step / 2 % 2][i][step % 2 * 2 + j]);
          parts[j] = in_two_parts<T>(pair.x, pair.y);
        }
        multiply_add<T>(products[i], q, parts[0].x, parts[1].x);
        multiply_add<T>(products[i], q, parts[0].y, parts[1].y);
      }
    }
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      scores[i].x += (products[i][0] + products[i][2]) * scale;
      scores[i].y += (products[i][1] + products[i][3]) * scale;
    }
  }

  /// Turns scores into weights. `seen` counts from the unit's first token.
  template <int kEights>
  __device__ void weigh(Range seen, float2 (&scores)[kEights]) {
    if (task_.p.softcap > 0) {
#pragma unroll
      for (float2& both : scores) both = {task_.capped(both.x), task_.capped(both.y)};
    }
    if (__any_sync(kAllLanes, seen.begin > 0 || seen.end < 8 * kEights)) {
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const int token = 8 * i + 2 * place_in_quad();
        if (token < seen.begin || token >= seen.end) scores[i].x = -INFINITY;
        if (token + 1 < seen.begin || token + 1 >= seen.end) scores[i].y = -INFINITY;
      }
    }
    float top = -INFINITY;
#pragma unroll
    for (const float2& both : scores) top = fmaxf(top, fmaxf(both.x, both.y));
    if (__any_sync(kAllLanes, is_outgrown(weights_, top))) {
      const float own = raise_reference(weights_, top);
      const float factors[2] = {__shfl_sync(kAllLanes, own, 8 * place_in_quad()),
                                __shfl_sync(kAllLanes, own, 8 * place_in_quad() + 4)};
#pragma unroll
      for (int i = 0; i < 4 * kSpaces * kSteps; ++i) sums_[i / 4][i % 4] *= factors[i % 2];
    }
#pragma unroll
    for (float2& both : scores) {
      both = {fast_exp2(both.x - weights_.reference), fast_exp2(both.y - weights_.reference)};
      weights_.total += both.x + both.y;
    }
  }

  template <typename Reader, int kEights>
  __device__ void add_values(Reader& reader, const float2 (&weights)[kEights]) {
    using T = typename Reader::Element;
    constexpr int kFirstSum = kHasBasis && !Reader::kIsQuantized ? kSteps : 0;
    if constexpr (Reader::kIsQuantized) reader.values.spread(reader.value_bits);
#pragma unroll
    for (int tile = 0; tile < Reader::kTiles; ++tile) {
      uint2 parts[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float2 own{1, 1};
        if constexpr (Reader::kIsQuantized) own = unpack_pair<T>(reader.values.scales[2 * tile + i]);
        parts[i] = in_two_parts<T>(weights[2 * tile + i].x * own.x, weights[2 * tile + i].y * own.y);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        unsigned values[4];
        reader.value_operand(tile, step, values);
        multiply_add<T>(sums_[kFirstSum + step], values, parts[0].x, parts[1].x);
        multiply_add<T>(sums_[kFirstSum + step], values, parts[0].y, parts[1].y);
      }
    }
  }

  template <int kEights>
  __device__ void add_basis_values(const BasisSide<kDim>& basis, const float2 (&weights)[kEights]) {
    using T = __nv_bfloat16;
#pragma unroll
    for (int tile = 0; tile < kEights / 2; ++tile) {
      unsigned rows[4][kSteps];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4* row = basis.row_of(value_token(4 * tile + i));
#pragma unroll
        for (int step = 0; step < kSteps; step += 4) load_cached(&rows[i][step], row + 2 * step);
      }
      const uint2 parts[2] = {in_two_parts<T>(weights[2 * tile].x, weights[2 * tile].y),
                              in_two_parts<T>(weights[2 * tile + 1].x, weights[2 * tile + 1].y)};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        unsigned values[4];
        operand_of_rows(rows, step, values);
        multiply_add<T>(sums_[kSteps + step], values, parts[0].x, parts[1].x);
        multiply_add<T>(sums_[kSteps + step], values, parts[0].y, parts[1].y);
      }
    }
  }

  const Task& task_;
  Shared& shared_;
  Weights weights_{kNoScore, 0};
  float sums_[kSpaces * kSteps][4] = {};
};

}  // namespace longfold::cuda
