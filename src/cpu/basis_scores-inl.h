// The basis's share of the scores: each query times each token's row of the basis, turned to the token's position.
#if defined(LONGFOLD_CPU_BASIS_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_BASIS_SCORES_INL_H
#undef LONGFOLD_CPU_BASIS_SCORES_INL_H
#else
#define LONGFOLD_CPU_BASIS_SCORES_INL_H
#endif

#include <algorithm>
#include <optional>

#include "cpu/attend_task.h"
#include "cpu/rope-inl.h"
#include "cpu/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Many queries share one tile of a page's turned rows. A few would not repay it: each block of them turns the rows in
/// registers, with one pair in each lane.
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
    angles_ = scratch.get((kStretch + task.rows) * 2 * stride_);
    for (int token = 0; token < kStretch; ++token) {
      HWY_ALIGN float angles[2 * kMaxPairs];
      store_angles(rotary_, token, angles, angles + stride_);
      for (int pair = 0; pair < stride_; pair += kLanes) {
        store_pairs(pairs_at(angles, 0, pair), angles_ + offset<kStretch>(token, pair));
      }
    }
    query_pairs_ = angles_ + 2 * kStretch * stride_;
    std::fill_n(query_pairs_, 2 * task.rows * stride_, 0.0F);
    for (int i = 0; i < 2 * task.rows; ++i) {
      for (int pair = 0; pair < rotary_.pairs(); ++pair) {
        query_pairs_[i * stride_ + pair] = queries.data[i / 2 * queries.stride + rotary_.dimensions(pair)[i % 2]];
      }
    }
  }

  void open(const std::uint8_t* tail, std::int64_t position) {
    tail_ = tail;
    position_ = position;
    if (rope_) rope_->turn_rows(basis_, tail, position, tile_);
  }

  /// Sets [kRows][token] scores of the open page, for the rows from `first`.
  template <int kRows>
  HWY_NOINLINE void score(int first, Lookahead& ahead, float* scores) const {
    if (!rope_) {
      for (int slot = 0; slot < core::kPageTokens; slot += kStretch) score_stretch<kRows>(first, slot, scores);
      return;
    }
    multiply_floats<kRows>({queries_.data + first * queries_.stride, queries_.stride},
                           Panels<float>{tile_, core::kPageTokens}, dim_, 0, core::kPageTokens, ahead,
                           [scores](int r, int slot, Floats score)
                               HWY_ATTR { store(score, scores + r * core::kPageTokens + slot); });
  }

 private:
  static constexpr int kFewRows = 3 * kBlockRows;
  /// The queries turn back by the first position of this many tokens, and the rows forward by the rest.
  static constexpr int kStretch = 32;
  static constexpr int kTokens = kSumRegisters / kBlockRows;

  /// Into [vector of pairs][kCount][x, y][lane], which the inner loop reads at constant distances.
  template <int kCount>
  static std::ptrdiff_t offset(std::ptrdiff_t index, std::ptrdiff_t pair) {
    return 2 * (pair * kCount + index * kLanes);
  }
  static void store_pairs(Pair pairs, float* to) {
    store(pairs.x, to);
    store(pairs.y, to + kLanes);
  }
  Pair pairs_at(const float* table, int row, int pair) const {
    return {load(table + 2 * row * stride_ + pair), load(table + (2 * row + 1) * stride_ + pair)};
  }

  template <int kRows>
  HWY_INLINE void score_stretch(int first, int begin, float* scores) const {
    const int pairs = dim_ / 2;
    HWY_ALIGN float start[2 * kMaxPairs];
    HWY_ALIGN float queries[kRows * 2 * kMaxPairs];
    store_angles(rotary_, position_ + begin, start, start + stride_);
    for (int pair = 0; pair < pairs; pair += kLanes) {
      for (int r = 0; r < kRows; ++r) {
        store_pairs(turn_back(pairs_at(query_pairs_, first + r, pair), pairs_at(start, 0, pair)),
                    queries + offset<kRows>(r, pair));
      }
    }
    for (int token = 0; token < kStretch; token += kTokens) {
      Floats sums[kSumRegisters];  // [row][token]
      std::fill_n(sums, kSumRegisters, hn::Zero(kFloats));
      const float* words[kTokens];
      for (int t = 0; t < kTokens; ++t)
        words[t] = reinterpret_cast<const float*>(basis_) + tail_[begin + token + t] * pairs;
      int pair = 0;
      for (; pair + kLanes <= pairs; pair += kLanes) {
        add_products<kRows>([&](int t) HWY_ATTR { return load(words[t] + pair); },
                            angles_ + offset<kStretch>(token, pair), queries + offset<kRows>(0, pair), sums);
      }
      if (pair < pairs) {
        add_products<kRows>([&](int t) HWY_ATTR { return load_first(words[t] + pair, pairs - pair); },
                            angles_ + offset<kStretch>(token, pair), queries + offset<kRows>(0, pair), sums);
      }
      HWY_ALIGN float totals[kSumRegisters];
      sum_lanes<kSumRegisters>(sums, totals);
      for (int r = 0; r < kRows; ++r) {
        hwy::CopyBytes<sizeof(float) * kTokens>(totals + r * kTokens, scores + r * core::kPageTokens + begin + token);
      }
    }
  }

  /// For one vector of pairs, which words(token) loads.
  template <int kRows, typename Words>
  static HWY_INLINE void add_products(const Words& words, const float* angles, const float* queries, Floats* sums) {
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t, angles += 2 * kLanes) {
      const Pair row = turn(split_words(words(t)), {load(angles), load(angles + kLanes)});
      for (int r = 0; r < kRows; ++r) {
        const float* query = queries + 2 * r * kLanes;
        Floats& sum = sums[r * kTokens + t];
        sum = hn::MulAdd(row.y, load(query + kLanes), hn::MulAdd(row.x, load(query), sum));
      }
    }
  }

  /// Each round adds neighbouring lanes, and so halves the vectors, until a lane is left of each.
  template <int kCount>
  static HWY_INLINE void sum_lanes(const Floats* vectors, float* totals) {
    if constexpr (kCount * kLanes == kSumRegisters) {
      for (int i = 0; i < kCount; ++i) store(vectors[i], totals + i * kLanes);
    } else {
      Floats halved[kCount / 2];
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        halved[i] = hn::Add(hn::ConcatEven(kFloats, vectors[2 * i + 1], vectors[2 * i]),
                            hn::ConcatOdd(kFloats, vectors[2 * i + 1], vectors[2 * i]));
      }
      sum_lanes<kCount / 2>(halved, totals);
    }
  }

  const core::Rotary& rotary_;
  int dim_;
  int stride_;  ///< The pairs, up to a whole vector.
  const std::byte* basis_;
  Rows<float> queries_;
  const std::uint8_t* tail_ = nullptr;
  std::int64_t position_ = 0;

  std::optional<StripRope> rope_;  ///< For many queries,
  float* tile_ = nullptr;          ///< with their [dim][token].
  float* angles_ = nullptr;        ///< For a few: those of a stretch, by `offset`,
  float* query_pairs_ = nullptr;   ///< and [rows][x, y][stride].
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
