// NaN and inf in the arguments of `attention` reach the rows that see them, and no others.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "dense_problem.h"
#include "simd_targets.h"

namespace longfold::test::non_finite_test {
namespace {

constexpr int kHeads = 6;
constexpr int kKvHeads = 2;
constexpr int kDim = 32;

DenseProblem normal_problem(int batch, int queries, int keys, int dim = kDim) {
  return {Values::normal({batch, kHeads, queries, dim}, 1), Values::normal({batch, kKvHeads, keys, dim}, 2),
          Values::normal({batch, kKvHeads, keys, dim}, 3)};
}

/// Prefill and decode, each in several splits.
std::vector<DenseProblem> both_tilings() { return {normal_problem(1, 13, 150), normal_problem(1, 1, 700)}; }

void fill_token(DenseProblem& problem, std::int64_t b, std::int64_t token, float value) {
  for (Values* x : {&problem.k, &problem.v}) {
    for (int head = 0; head < kKvHeads; ++head) std::fill_n(&x->at({b, head, token, 0}), x->shape[3], value);
  }
}

Values tokens_from(const Values& x, std::int64_t b, std::int64_t first) {
  Values part({1, x.shape[1], x.shape[2] - first, x.shape[3]});
  for (std::int64_t head = 0; head < x.shape[1]; ++head) {
    std::copy_n(&x.at({b, head, first, 0}), part.shape[2] * part.shape[3], &part.at({0, head, 0, 0}));
  }
  return part;
}

struct Hiding {
  DType dtype;
  float visible;
  float hidden;
};
constexpr Hiding kByBool{DType::kBool, 1, 0};
constexpr Hiding kByInfinity{DType::kF32, 0, -INFINITY};
constexpr Hiding kByLowestFloat{DType::kF32, 0, std::numeric_limits<float>::lowest()};

Values& add_mask(DenseProblem& problem, const Shape& shape, const Hiding& hiding) {
  problem.mask_dtype = hiding.dtype;
  return problem.mask.emplace(shape, hiding.visible);
}

class NonFinite : public OnEachDevice {
 protected:
  static void expect_right(const DenseProblem& problem, int nan_rows, int empty_rows = 0) {
    const std::vector<float> lse = problem.in_float64().lse.elements;
    ASSERT_EQ(std::ranges::count_if(lse, [](float x) { return std::isnan(x); }), nan_rows);
    ASSERT_EQ(std::ranges::count(lse, -INFINITY), empty_rows);
    on_each_target(GetParam(), [&](const Device& on) { problem.expect_right_on(on); });
  }
};

TEST_P(NonFinite, LeftPaddingThatHoldsNanEqualsUnpaddedRuns) {
  constexpr int kTokens = 33;
  const std::vector<int> pads{0, 32, 33};
  for (const Hiding& hiding : {kByBool, kByInfinity}) {
    DenseProblem padded = normal_problem(3, kTokens, kTokens, 128);
    padded.options.causal = true;
    Values& mask = add_mask(padded, {3, 1, 1, kTokens}, hiding);
    ExpectedValues want{Values(padded.q.shape), Values({3, kHeads, kTokens}, -INFINITY)};
    for (int b = 0; b < 3; ++b) {
      for (int t = 0; t < pads[b]; ++t) {
        mask.at({b, 0, 0, t}) = hiding.hidden;
        fill_token(padded, b, t, NAN);
      }
      if (pads[b] == kTokens) continue;
      DenseProblem unpadded{tokens_from(padded.q, b, pads[b]), tokens_from(padded.k, b, pads[b]),
                            tokens_from(padded.v, b, pads[b])};
      unpadded.options.causal = true;
      const ExpectedValues alone = unpadded.in_float64();
      for (int head = 0; head < kHeads; ++head) {
        const int live = kTokens - pads[b];
        std::copy_n(&alone.out.at({0, head, 0, 0}), live * 128, &want.out.at({b, head, pads[b], 0}));
        std::copy_n(&alone.lse.at({0, head, 0}), live, &want.lse.at({b, head, pads[b]}));
      }
    }
    on_each_target(GetParam(), [&](const Device& on) { EXPECT_TRUE(matches(padded.run(on), want)); });
  }
}

TEST_P(NonFinite, ANanOrInfiniteScoreSpoilsOnlyItsRow) {
  for (const float poison : {NAN, INFINITY}) {
    for (DenseProblem& problem : both_tilings()) {
      for (const std::int64_t key : {std::int64_t{0}, problem.k.shape[2] - 1}) {
        SCOPED_TRACE(::testing::Message() << poison << " at key " << key);
        add_mask(problem, {kHeads, problem.q.shape[2], problem.k.shape[2]}, kByInfinity).at({4, 0, key}) = poison;
        expect_right(problem, 1);
      }
    }
  }
}

TEST_P(NonFinite, AKeySpoilsTheRowsThatSeeIt) {
  for (const int keys : {50, 150}) {
    for (const float poison : {NAN, INFINITY}) {
      SCOPED_TRACE(::testing::Message() << poison << " among " << keys << " keys");
      DenseProblem problem = normal_problem(1, 13, keys);
      problem.options.causal = true;
      for (float& element : problem.q.elements) element = std::abs(element);
      problem.k.at({0, 1, keys - 5, 7}) = poison;
      expect_right(problem, 5 * kHeads / kKvHeads);
    }
  }
}

TEST_P(NonFinite, AKeyWithAScoreOfMinusInfinityHasNoWeight) {
  for (DenseProblem& problem : both_tilings()) {
    for (float& element : problem.q.elements) element = std::abs(element);
    problem.k.at({0, 1, 70, 7}) = -INFINITY;
    expect_right(problem, 0);
  }
}

TEST_P(NonFinite, ANanScoreOutlastsTheSoftcapAndSinkLogits) {
  for (DenseProblem& problem : both_tilings()) {
    problem.options.softcap = 2;
    problem.options.sink_logits.assign(kHeads, 1);
    problem.q.at({0, 2, 0, 7}) = NAN;
    expect_right(problem, 1);
  }
}

TEST_P(NonFinite, AValueSpoilsOneChannelOfTheRowsThatSeeIt) {
  DenseProblem problem = normal_problem(1, 13, 150);
  problem.options.causal = true;
  problem.v.at({0, 1, 145, 7}) = NAN;
  ASSERT_EQ(std::ranges::count_if(problem.in_float64().out.elements, [](float x) { return std::isnan(x); }), 15);
  expect_right(problem, 0);
}

TEST_P(NonFinite, InF16TheyAreNotTakenForLargeNumbers) {
  DenseProblem problem = normal_problem(1, 13, 150);
  problem.options.causal = true;
  problem.k.at({0, 1, 145, 7}) = NAN;
  problem.k_dtype = DType::kF16;
  problem.k = Values(problem.k.tensor(DType::kF16));
  add_mask(problem, {kHeads, 13, 150}, {DType::kF16, 0, -INFINITY});
  if (!problem.mask) FAIL() << "the problem has no mask";
  std::fill_n(&problem.mask->at({0, 0, 0}), 150, -INFINITY);
  expect_right(problem, 5 * kHeads / kKvHeads, 1);
}

TEST_P(NonFinite, WhatAMaskHidesHasNoEffect) {
  for (const Hiding& hiding : {kByBool, kByInfinity, kByLowestFloat}) {
    for (DenseProblem& problem : both_tilings()) {
      SCOPED_TRACE(::testing::Message() << "hidden by " << hiding.hidden);
      Values& mask = add_mask(problem, {problem.k.shape[2]}, hiding);
      for (int t = 0; t < problem.k.shape[2]; ++t) {
        if (t % 7 != 0 && t / 64 != 1) continue;
        mask.at({t}) = hiding.hidden;
        fill_token(problem, 0, t, std::array{NAN, INFINITY, -INFINITY}[t % 3]);
      }
      expect_right(problem, 0);
    }
  }
}

TEST_P(NonFinite, ATokenThatAMaskShowsToOneRowSparesItsNeighbours) {
  for (const Hiding& hiding : {kByBool, kByInfinity}) {
    DenseProblem problem = normal_problem(1, 13, 150);
    Values& mask = add_mask(problem, {kHeads, 13, 150}, hiding);
    for (std::size_t i = 77; i < mask.elements.size(); i += 150) mask.elements[i] = hiding.hidden;
    mask.at({1, 6, 77}) = hiding.visible;
    fill_token(problem, 0, 77, NAN);
    expect_right(problem, 1);
  }
}

TEST_P(NonFinite, WhatCausalityHidesHasNoEffect) {
  DenseProblem problem = normal_problem(1, 13, 150);
  problem.options.causal = true;
  fill_token(problem, 0, 149, NAN);
  expect_right(problem, kHeads);
}

TEST_P(NonFinite, WhatTheWindowHidesHasNoEffect) {
  DenseProblem problem = normal_problem(1, 13, 150);
  problem.options.window = 100;
  // The last of these is the oldest that the first query sees.
  for (int t = 0; t <= 150 - 13 - 99; ++t) fill_token(problem, 0, t, NAN);
  expect_right(problem, kHeads);
}

TEST_P(NonFinite, AFullyMaskedRowGivesZerosAndMinusInfinity) {
  for (const Hiding& hiding : {kByBool, kByInfinity, kByLowestFloat}) {
    for (DenseProblem& problem : both_tilings()) {
      add_mask(problem, {kHeads, problem.q.shape[2], 1}, hiding).at({4, 0, 0}) = hiding.hidden;
      problem.q.at({0, 4, 0, 7}) = NAN;
      problem.options.v_bias = Values({1}, 3).tensor();
      expect_right(problem, 0, 1);
    }
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(NonFinite);

}  // namespace
}  // namespace longfold::test::non_finite_test
