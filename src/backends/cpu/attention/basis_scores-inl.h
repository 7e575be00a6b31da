// The basis's share of the scores: each query times each token's row of the basis, turned to the token's position.
#if defined(LONGFOLD_CPU_BASIS_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_BASIS_SCORES_INL_H
#undef LONGFOLD_CPU_BASIS_SCORES_INL_H
#else
#define LONGFOLD_CPU_BASIS_SCORES_INL_H
#endif

#include <algorithm>
#include <optional>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/attention/rope-inl.h"
#include "backends/cpu/runtime/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Many queries share one tile of a page's turned rows. A few would not repay it: each block of them turns the rows in
/// registers, with one pair in each lane. The queries then turn back by the position of the middle of the page, and the
/// two tokens at each distance from it share their sines and cosines.
class BasisScores {
 public:
  BasisScores(const core::Run& run, const AttendTask& task, Rows<float> queries, Scratch<float>& scratch)
      : rotary_(*run.format->keys.basis),
        dim_(run.format->keys.dim),
        stride_(core::round_up(dim_ / 2, kLanes)),
        basis_(run.basis(core::Side::kKeys).head(task.kv_head, dim_).host()),
        queries_(queries) {
    if (task.rows > kFewRows) {
      tile_ = scratch.get(dim_ * core::kPageTokens + StripRope::table_floats(dim_));
      rope_.emplace(rotary_, tile_ + dim_ * core::kPageTokens);
      return;
    }
    angles_ = scratch.get((kHalfPage + 1 + task.rows) * 2 * stride_);
    for (int distance = 0; distance < kHalfPage; ++distance) set_angles(distance, distance);
    query_pairs_ = angles_ + 2 * (kHalfPage + 1) * stride_;
    std::fill_n(query_pairs_, 2 * task.rows * stride_, 0.0F);
    for (int i = 0; i < 2 * task.rows; ++i) {
      for (int pair = 0; pair < rotary_.pairs(); ++pair) {
        query_pairs_[i * stride_ + pair] = queries.data[i / 2 * queries.stride + rotary_.dimensions(pair)[i % 2]];
      }
    }
  }

  void open(const std::uint8_t* tail, std::int64_t position) {
    tail_ = tail;
    if (rope_) {
      rope_->turn_rows(basis_, tail, position, tile_);
    } else {
      set_angles(kHalfPage, position + kHalfPage - 1);
    }
  }

  /// Sets [kRows][token] scores of the open page, for the rows from `first`.
  template <int kRows>
  HWY_NOINLINE void score(int first, Lookahead& ahead, float* scores) const {
    if (!rope_) return score_in_registers<kRows>(first, scores);
    multiply_floats<kRows>({queries_.data + first * queries_.stride, queries_.stride},
                           Panels<float>{tile_, core::kPageTokens}, dim_, 0, core::kPageTokens, ahead,
                           [scores](int r, int slot, Floats score)
                               HWY_ATTR { store(score, scores + r * core::kPageTokens + slot); });
  }

 private:
  static constexpr int kFewRows = 3 * kBlockRows;
  static constexpr int kHalfPage = core::kPageTokens / 2;

  /// Sets a row of `angles_` to those of `position` and a half.
  void set_angles(int row, std::int64_t position) const {
    float* cosines = angles_ + 2 * row * stride_;
    store_angles(rotary_, position, cosines, cosines + stride_, /*plus_half=*/true);
  }
  Pair pairs_at(const float* table, int row, int pair) const {
    return {load(table + 2 * row * stride_ + pair), load(table + (2 * row + 1) * stride_ + pair)};
  }

  template <int kRows>
  HWY_INLINE void score_in_registers(int first, float* scores) const {
    const int pairs = dim_ / 2;
    HWY_ALIGN float queries[kMaxPairs / kLanes][kRows][2][kLanes];
    for (int pair = 0; pair < pairs; pair += kLanes) {
      for (int r = 0; r < kRows; ++r) {
        const Pair turned = turn_back(pairs_at(query_pairs_, first + r, pair), pairs_at(angles_, kHalfPage, pair));
        store(turned.x, queries[pair / kLanes][r][0]);
        store(turned.y, queries[pair / kLanes][r][1]);
      }
    }
    const float* words[core::kPageTokens];
    for (int slot = 0; slot < core::kPageTokens; ++slot) {
      words[slot] = reinterpret_cast<const float*>(basis_) + tail_[slot] * pairs;
    }
    const std::ptrdiff_t stride = stride_;
    const float* cosines = angles_;
    Floats lanes[core::kPageTokens][kBlockRows];
    for (int distance = 0; distance < kHalfPage; ++distance, cosines += 2 * stride) {
      const int later = kHalfPage + distance;
      const int earlier = kHalfPage - 1 - distance;
      Floats sums[2][kBlockRows];
      for (auto& row : sums) std::fill_n(row, kBlockRows, hn::Zero(kFloats));
      const auto add_products = [&](std::ptrdiff_t pair, const auto& read) HWY_ATTR {
        const Pair angle{load(cosines + pair), load(cosines + stride + pair)};
        const Pair rows[2] = {turn(split_words(read(words[later] + pair)), angle),
                              turn_back(split_words(read(words[earlier] + pair)), angle)};
        const float* query = queries[0][0][0] + 2 * kRows * pair;
        for (int half = 0; half < 2; ++half) {
          for (int r = 0; r < kRows; ++r) {
            Floats part = load(query + (2 * r + half) * kLanes);
            keep_in_register(part);
            for (int t = 0; t < 2; ++t) sums[t][r] = hn::MulAdd(half == 0 ? rows[t].x : rows[t].y, part, sums[t][r]);
          }
        }
      };
      std::ptrdiff_t pair = 0;
      for (; pair + kLanes <= pairs; pair += kLanes)
        add_products(pair, [](const float* at) HWY_ATTR { return load(at); });
      if (pair < pairs) add_products(pair, [&](const float* at) HWY_ATTR { return load_first(at, pairs % kLanes); });
#pragma GCC unroll 4
      for (int r = 0; r < kBlockRows; ++r) {
        lanes[later][r] = sums[0][r];
        lanes[earlier][r] = sums[1][r];
      }
    }
    HWY_ALIGN float by_token[core::kPageTokens][kBlockRows];
    for (int slot = 0; slot < core::kPageTokens; ++slot) store_lane_sums(lanes[slot], by_token[slot]);
    for (int slot = 0; slot < core::kPageTokens; slot += kLanes) {
      Floats rows[kBlockRows];
      hn::LoadInterleaved4(kFloats, by_token[slot], rows[0], rows[1], rows[2], rows[3]);
      for (int r = 0; r < kRows; ++r) store(rows[r], scores + r * core::kPageTokens + slot);
    }
  }

  /// Of four vectors. The shuffles stay within 128 bits, where they are cheap.
  static HWY_INLINE void store_lane_sums(const Floats* vectors, float* totals) {
    const auto fold = [](Floats a, Floats b) HWY_ATTR {
      return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
    };
    store_block_sum(kFloats, fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3])), totals);
  }
  template <typename Tag>
  static HWY_INLINE void store_block_sum(Tag tag, hn::Vec<Tag> vector, float* totals) {
    if constexpr (hn::MaxLanes(Tag()) == kBlockRows) {
      hn::Store(vector, tag, totals);
    } else {
      const hn::Half<Tag> half;
      store_block_sum(half, hn::Add(hn::LowerHalf(half, vector), hn::UpperHalf(half, vector)), totals);
    }
  }

  const core::Rotary& rotary_;
  int dim_;
  int stride_;  ///< The pairs, up to a whole vector.
  const std::byte* basis_;
  Rows<float> queries_;
  const std::uint8_t* tail_ = nullptr;

  std::optional<StripRope> rope_;  ///< For many queries,
  float* tile_ = nullptr;          ///< with their [dim][token].
  float* angles_ = nullptr;        ///< For a few: [distance, then the middle][cosines, sines][stride],
  float* query_pairs_ = nullptr;   ///< and [rows][x, y][stride].
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
