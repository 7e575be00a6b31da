// Keys with large and small channels, as trained models have them, and tokens over all of bf16's range.
#include "formats/key_gains.h"

#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "basis_support.h"
#include "formats/plain_layout.h"
#include "simd_targets.h"
#include "tokens.h"

namespace longfold::test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;
constexpr int kTokens = 768;

Array scaled(Array x, const std::vector<int>& channels, float factor) {
  for (std::int64_t token = 0; token < x.tokens; ++token) {
    for (int head = 0; head < x.heads; ++head) {
      for (const int channel : channels) x.at(token, head, channel) *= factor;
    }
  }
  return x;
}

Array times(Array x, float factor) {
  for (float& element : x.values) element *= factor;
  return x;
}

/// The root mean square of what `stored` adds to the scores of all the queries, which stand for one head each.
double score_error(const Array& q, const Array& stored, const Array& k) {
  double sum = 0;
  for (std::int64_t token = 0; token < k.tokens; ++token) {
    for (int head = 0; head < q.heads; ++head) {
      const int kv_head = head / (q.heads / k.heads);
      double error = 0;
      for (int j = 0; j < k.dim; ++j) {
        error += double{q.at(0, head, j)} * (stored.at(token, kv_head, j) - k.at(token, kv_head, j));
      }
      sum += error * error;
    }
  }
  return std::sqrt(sum / static_cast<double>(k.tokens * q.heads * k.dim));
}

class KeyGains : public OnEachDevice {
 protected:
  /// A software GPU takes seconds to compile each format, and all share the code for gains.
  static std::vector<Format> tried_formats() {
    if (GetParam() == "webgpu_portable") return {kInt4};
    if (GetParam() == "webgpu") return {kInt4, kTq3Qjl, kBasisTq4};
    std::vector<Format> tried = with_one_basis(formats());
    std::erase_if(tried, [](Format format) { return !is_quantized(format); });
    return tried;
  }

  /// The scores of `q` over `k` may have `bound` times the error of those over ordinary keys, or `coarse_bound` times
  /// with coarse gains. Attention must agree with what is stored.
  void expect_harm_within(const Array& q, const Array& k, double bound = 1.15, double coarse_bound = 1.15) {
    const Array exact = k.rounded(DType::kF16);
    for (const Format format : tried_formats()) {
      SCOPED_TRACE(name_of(format));
      const Cache cache(all_cold(one_layer(format, kHeads, kDim)));
      double& usual = usual_errors_[format];
      if (usual == 0) usual = score_error(query(), Tokens::read(ordinary().stored_in(cache)).k, ordinary().k);
      const Sequence sequence = Tokens{exact, ordinary().v}.stored_in(cache);
      const bool is_coarse = name_of(format).find("tq2") != std::string_view::npos;
      EXPECT_LE(score_error(q, Tokens::read(sequence).k, exact) / usual, is_coarse ? coarse_bound : bound);
      EXPECT_LE(kernel_error(sequence, q), kernel_bound(format));
    }
  }

  /// Against attention over the tokens as they were given.
  static double attention_error(const Array& q, const Tokens& tokens, Format format) {
    CacheOptions options = all_cold(one_layer(format, kHeads, kDim));
    options.layers[0].rope = Rope{.theta = 1e6};
    return relative_error(Array(tokens.stored_in(Cache(options)).attend(0, q.tensor()).out),
                          attention_in_float64(q, tokens.k, tokens.v, {tokens.count() - 1, 0, INT32_MAX}, {}).out);
  }

  static const Tokens& ordinary() {
    static const Tokens tokens = Tokens::normal(kTokens, kHeads, kDim, 1);
    return tokens;
  }
  static Array query() { return Array::normal(1, 4 * kHeads, kDim, 1); }

 private:
  std::map<Format, double> usual_errors_;
};

TEST_P(KeyGains, TheScaleOfARopePairDoesNotMatter) {
  const std::vector pairs{50, 61, 114, 125};
  for (const float factor : {8.0F, 30.0F, 1000.0F, 1 / 8.0F, 1 / 64.0F}) {
    SCOPED_TRACE(factor);
    expect_harm_within(scaled(query(), pairs, 1 / factor), scaled(ordinary().k, pairs, factor));
  }
}

TEST_P(KeyGains, ManyLargeOrSmallChannelsDoNotMatter) {
  for (const auto& [count, factor] : {std::pair(20, 64.0F), {20, 1 / 64.0F}, {40, 64.0F}, {64, 64.0F}, {100, 64.0F}}) {
    SCOPED_TRACE(::testing::Message() << count << " times " << factor);
    std::vector<int> channels(count);
    for (int i = 0; i < count; ++i) channels[i] = 5 * i % kDim;
    expect_harm_within(scaled(query(), channels, 1 / factor), scaled(ordinary().k, channels, factor));
  }
}

// Gains in steps of s leave factors that are spread evenly over log s. These multiply the error by sinh(ln s) / ln s:
// 1.08 for steps of 2, and 1.9 for steps of 8. Four of those do not reach the smallest eighth here, which makes it 2.9.
TEST_P(KeyGains, EveryChannelMayHaveAScaleOfItsOwn) {
  Array q = query();
  Array k = ordinary().k;
  for (int j = 0; j < kDim; ++j) {
    const float factor = std::exp2(static_cast<float>(j * 37 % kDim) * 12 / kDim - 6);
    q = scaled(std::move(q), {j}, 1 / factor);
    k = scaled(std::move(k), {j}, factor);
  }
  expect_harm_within(q, k, 1.15, 3);
}

TEST_P(KeyGains, ABiasInAFastPairDoesNotMatter) {
  const Array k = with_rope(with_bias(ordinary().k, {1, 3, 66, 70}, 100), Rope{.theta = 1e6});
  expect_harm_within(scaled(query(), {1, 2, 3, 6, 65, 66, 67, 70}, 0.02F), k);
}

// Queries either ignore the channel, or use it and so ignore those keys. Channel 2 is in a fast RoPE pair.
TEST_P(KeyGains, AFewHugeKeysDoNotMatter) {
  const Tokens plain = Tokens::normal(4096, kHeads, kDim, 1);
  const Array q = Array::normal(1, 16 * kHeads, kDim, 1);
  for (const Format format : GetParam() == "webgpu_portable" ? std::vector{kInt4} : std::vector{kInt4, kBasisTq4}) {
    const double usual = attention_error(q, plain, format);
    for (const auto& [count, gap, is_used] : {std::tuple(8, 1, false), {8, 70, false}, {1, 1, true}}) {
      SCOPED_TRACE(::testing::Message() << name_of(format) << ", " << count << " keys, " << gap << " apart");
      Tokens tokens = plain;
      for (int i = 0; i < count * kHeads; ++i) tokens.k.at(2000 + i / kHeads * gap, i % kHeads, 2) = -2000;
      EXPECT_LE(attention_error(with_bias(scaled(q, {2}, 0), {2}, is_used ? 1 : 0), tokens, format), 1.15 * usual);
    }
  }
}

// As in a first layer, over a run of one token: RoPE alone makes its keys differ, and only in the fast channels.
TEST_P(KeyGains, AFewKeysAmongRepeatsOfAnotherKeepTheirAccuracy) {
  std::vector<std::int64_t> ids(256);
  for (int token = 5; token < 256; token += 20) ids[token] = token;
  const Array k = with_rope(embedded(ordinary().k, ids), Rope{.theta = 1e12}).rounded(DType::kF16);
  const Cache cache(all_cold(one_layer(kInt4, kHeads, kDim)));
  EXPECT_LE(worst_token_error(Tokens::read(Tokens{k, k}.stored_in(cache)).k, k), 0.25);
}

TEST_P(KeyGains, AHugeConstantChannelDoesNotMatter) {
  const Array k = with_bias(scaled(ordinary().k, {5}, 0), {5}, 30000);
  expect_harm_within(scaled(query(), {5}, 0), k);
}

TEST_P(KeyGains, TokensThatComeOneAtATimeAreStoredAlike) {
  const Tokens tokens{with_large_channels(ordinary().k.slice(0, 200)), ordinary().v.slice(0, 200)};
  const Cache cache(all_cold(one_layer(kInt4, kHeads, kDim)));
  Sequence sequence = cache.sequence();
  tokens.append_in_chunks(sequence, 1);
  EXPECT_EQ(Tokens::read(sequence), Tokens::read(tokens.stored_in(cache)));
}

TEST_P(KeyGains, KeysOfAFewChannelsOrOfOneValueKeepTheirAccuracy) {
  Array sparse(64, kHeads, kDim);
  for (int i = 0; i < 64 * kHeads; ++i) sparse.at(i / kHeads, i % kHeads, i % 3) = static_cast<float>(i % 7 - 3);
  const Array repeated = embedded(ordinary().k, std::vector<std::int64_t>(64));
  const Cache cache(all_cold(one_layer(kInt4, kHeads, kDim)));
  const auto error = [&](const Array& k) { return relative_error(Tokens::read(Tokens{k, k}.stored_in(cache)).k, k); };
  EXPECT_LE(error(sparse), 0.12);
  EXPECT_LE(error(repeated), 1e-3);
  EXPECT_EQ(Tokens::read(Tokens{Array(64, kHeads, kDim), repeated}.stored_in(cache)).k, Array(64, kHeads, kDim));
}

LONGFOLD_RUN_ON_EACH_DEVICE(KeyGains);

class RangeWithGains : public KeyGains {
 protected:
  static Sequence stored(const Tokens& tokens, const Device& on, Format format = kInt4) {
    CacheOptions options = all_cold(one_layer(format, kHeads, kDim));
    options.dtype.reset();
    options.layers[0].device = on;
    Sequence sequence = Cache(options).sequence();
    sequence.append(0, tokens.k.tensor(DType::kBF16).to(on), tokens.v.tensor(DType::kBF16).to(on));
    sequence.cache().check();
    return sequence;
  }
};

TEST_P(RangeWithGains, EachTokenKeepsItsAccuracyUpToTheLargestBf16) {
  constexpr float kLargest = 0x1.FEp127F;
  Tokens tokens = ordinary().slice(0, 256);
  for (Array* side : {&tokens.k, &tokens.v}) {
    for (int i = 0; i < kHeads * kDim; ++i) {
      const auto at = [&](int token) -> float& { return side->at(token, i / kDim, i % kDim); };
      at(3) *= 1e37F;  // Beside ordinary tokens.
      for (int token = 64; token < 128; ++token) at(token) *= 1e25F;
      for (int token = 128; token < 192; ++token) at(token) = std::copysign(kLargest, at(token));
      for (int token = 192; token < 256; ++token) at(token) = std::copysign(kLargest, at(255));
    }
    *side = side->rounded(DType::kBF16);
  }
  on_each_target(GetParam(), [&](const Device& on) {
    const Tokens read = Tokens::read(stored(tokens, on));
    const Tokens usual = Tokens::read(stored(ordinary(), on));
    EXPECT_LE(worst_token_error(read.k, tokens.k), 1.25 * worst_token_error(usual.k, ordinary().k));
    EXPECT_LE(worst_token_error(read.v, tokens.v), 1.05 * worst_token_error(usual.v, ordinary().v));
  });
}

TEST_P(RangeWithGains, ASmallChannelAmongHugeKeysDoesNotOverflow) {
  Tokens tokens = ordinary().slice(0, 64);
  tokens.k = scaled(times(tokens.k, 7e37F), {3}, 1 / 64.0F);
  tokens.k.at(9, 0, 3) = 8e36F;  // Over the channel's gain, this would pass the largest float.
  tokens.k = tokens.k.rounded(DType::kBF16);
  const Array read = Tokens::read(stored(tokens, device())).k;
  std::vector<int> others(kDim);
  std::iota(others.begin(), others.end(), 0);
  std::erase(others, 3);
  EXPECT_LE(worst_token_error(read, tokens.k), 0.15);
  EXPECT_LE(relative_error(scaled(read, others, 0), scaled(tokens.k, others, 0)), 0.15);
}

TEST_P(RangeWithGains, AttentionServesHugeKeysAndValues) {
  const Tokens tokens{times(with_large_channels(ordinary().k), 1e30F), times(ordinary().v, 1e30F)};
  EXPECT_LE(kernel_error(stored(tokens, device()), times(query(), 1e-30F)), kernel_bound(kInt4));
}

LONGFOLD_RUN_ON_EACH_DEVICE(RangeWithGains);

/// The base-2 logarithms of the gains of the first channels of 64, and last that of the others, whose variances are
/// one.
std::vector<int> exponents_of(std::vector<double> variances, std::vector<double> near_variances = {},
                              const core::GainTable& table = core::kFineGains, bool is_huge = false) {
  std::vector<int> exponents(variances.size() + 1);
  if (near_variances.empty()) near_variances = variances;
  variances.resize(64, 1);
  near_variances.resize(64, 1);
  std::vector<std::byte> codes(table.code_bytes(64));
  core::choose_gains(table, {variances, near_variances, is_huge}, codes);
  for (int j = 0; j < std::ssize(exponents); ++j) exponents[j] = table.exponent_at(codes.data(), j);
  return exponents;
}

TEST(ChoiceOfGains, ServesOnlyTheChannelsThatStandOut) {
  EXPECT_EQ(exponents_of({9, 0, 0.04}), (std::vector{0, 0, 0, 0}));
  EXPECT_EQ(exponents_of({9, 25, 4096, 1 / 256.0}), (std::vector{0, 2, 6, -4, 0}));
  EXPECT_EQ(exponents_of({25, 40, 4096, 1 / 256.0}, {}, core::kCoarseGains), (std::vector{0, 3, 6, -3, 0}));
}

TEST(ChoiceOfGains, ServesAllChannelsOfAWideSpread) {
  std::vector<double> variances(20, 1 / 16.0);
  variances.resize(40, 16);
  std::vector<int> exponents(20, -2);
  exponents.resize(40, 2);
  exponents.push_back(0);
  EXPECT_EQ(exponents_of(variances), exponents);
}

// As in a head of SmolLM2 that copies from its context, and whose queries are large where its keys are.
TEST(ChoiceOfGains, LeavesAloneAThirdOfTheChannelsThatAreLargeTogether) {
  std::vector<double> variances(21);
  std::ranges::generate(variances, [ratio = 124.0]() mutable { return ratio -= 5; });
  EXPECT_EQ(exponents_of(variances), std::vector<int>(22));
}

TEST(ChoiceOfGains, GivesOutliersNoMoreThanTheyNeed) {
  EXPECT_EQ(exponents_of({62500, 100, 0.001}, {1, 1, 1}), (std::vector{5, 0, 0, 0}));
  EXPECT_EQ(exponents_of({1, 1, 200}, {4096, 0.001, 0.001}), (std::vector{0, 0, 1, 0}));
}

TEST(ChoiceOfGains, MeasuresOutliersAgainstTheLevel) {
  std::vector<double> variances(21, 50);
  variances[0] = 400;
  EXPECT_EQ(exponents_of(variances, {}, core::kCoarseGains), std::vector<int>(22));
}

TEST(ChoiceOfGains, MovesAllGainsToFitTheTable) {
  EXPECT_EQ(exponents_of({0x1p24}), (std::vector{9, -3}));
  EXPECT_EQ(exponents_of({0x1p-20}), (std::vector{-6, 4}));
  EXPECT_EQ(exponents_of({0x1p40, 0x1p-20}), (std::vector{9, -6, -6}));
  EXPECT_EQ(exponents_of({0x1p-8}, {}, core::kFineGains, true), (std::vector{0, 4}));
}

TEST(SizeOfGains, IsAtMostAHundredthOfAPage) {
  for (const Format format : formats()) {
    for (const int dim : {64, 128}) {
      const auto side = [&](core::Side which) {
        return core::SideFormat::make(which, format, dim, DType::kF16, 0, core::fit_of(which));
      };
      const std::size_t gains = side(core::Side::kKeys).gains_bytes();
      const std::size_t page = core::PlainLayout(side(core::Side::kKeys)).head_bytes() +
                               core::PlainLayout(side(core::Side::kValues)).head_bytes() - gains;
      // Two bits for each channel are more than that beside codes of a single bit.
      EXPECT_LE(gains * (format == kBasisTq1 ? 75 : 100), page) << name_of(format) << " at " << dim;
    }
  }
}

}  // namespace
}  // namespace longfold::test
