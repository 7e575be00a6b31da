// Keys with a few large channels, as trained models have them, and tokens over all of bf16's range.
#include "formats/key_gains.h"

#include <array>
#include <cmath>

#include "basis_support.h"
#include "simd_targets.h"
#include "tokens.h"

namespace longfold::test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;
constexpr int kTokens = 768;

Array scaled(Array x, std::initializer_list<int> channels, float factor) {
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

  /// The scores of `q` over `k` must be as good as over ordinary keys, and attention must agree with what is stored.
  static void expect_no_harm(const Array& q, const Array& k) {
    const Array exact = k.rounded(DType::kF16);
    for (const Format format : tried_formats()) {
      SCOPED_TRACE(name_of(format));
      const Cache cache(all_cold(one_layer(format, kHeads, kDim)));
      const double usual = score_error(query(), Tokens::read(ordinary().stored_in(cache)).k, ordinary().k);
      const Sequence sequence = Tokens{exact, ordinary().v}.stored_in(cache);
      EXPECT_LE(score_error(q, Tokens::read(sequence).k, exact), 1.15 * usual);
      EXPECT_LE(kernel_error(sequence, q), kernel_bound(format));
    }
  }

  static Tokens ordinary() { return Tokens::normal(kTokens, kHeads, kDim, 1); }
  static Array query() { return Array::normal(1, 4 * kHeads, kDim, 1); }
};

TEST_P(KeyGains, TheScaleOfARopePairDoesNotMatter) {
  const auto pairs = {50, 61, 114, 125};
  for (const float factor : {8.0F, 30.0F, 1000.0F}) {
    SCOPED_TRACE(factor);
    expect_no_harm(scaled(query(), pairs, 1 / factor), scaled(ordinary().k, pairs, factor));
  }
}

TEST_P(KeyGains, ABiasInAFastPairDoesNotMatter) {
  const Array k = with_rope(with_bias(ordinary().k, {1, 3, 66, 70}, 100), Rope{.theta = 1e6});
  expect_no_harm(scaled(query(), {1, 2, 3, 6, 65, 66, 67, 70}, 0.02F), k);
}

TEST_P(KeyGains, AFewHugeKeysDoNotMatter) {
  for (const int gap : {1, 70}) {
    Array k = ordinary().k;
    for (int i = 0; i < 8 * kHeads; ++i) k.at(200 + i / kHeads * gap, i % kHeads, 17) = 2000;
    expect_no_harm(scaled(query(), {17}, 0), k);
  }
}

TEST_P(KeyGains, AHugeConstantChannelDoesNotMatter) {
  const Array k = with_bias(scaled(ordinary().k, {5}, 0), {5}, 30000);
  expect_no_harm(scaled(query(), {5}, 0), k);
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
    // The largest elements of one huge key get gains, which cost the others of its page a little.
    const Tokens usual = Tokens::read(stored(ordinary(), on));
    EXPECT_LE(worst_token_error(read.k, tokens.k), 1.25 * worst_token_error(usual.k, ordinary().k));
    EXPECT_LE(worst_token_error(read.v, tokens.v), 1.05 * worst_token_error(usual.v, ordinary().v));
  });
}

TEST_P(RangeWithGains, AttentionServesHugeKeysAndValues) {
  const Tokens tokens{times(with_large_channels(ordinary().k), 1e30F), times(ordinary().v, 1e30F)};
  EXPECT_LE(kernel_error(stored(tokens, device()), times(query(), 1e-30F)), kernel_bound(kInt4));
}

LONGFOLD_RUN_ON_EACH_DEVICE(RangeWithGains);

std::vector<core::Gain> gains_of(std::vector<double> variances) {
  variances.resize(64, 1);
  std::vector<core::Gain> gains(core::gain_slots(64));
  core::choose_gains(variances, gains);
  EXPECT_TRUE(core::are_valid(gains, 64));
  std::erase_if(gains, [](core::Gain gain) { return !gain.is_used(); });
  return gains;
}

TEST(ChoiceOfGains, TakesTheLargestChannelsDownToTheLevel) {
  EXPECT_TRUE(gains_of({12, 0, 11}).empty());
  const std::vector<core::Gain> gains = gains_of({1, 16, 1e30, 2048});
  ASSERT_EQ(gains.size(), 3);
  EXPECT_EQ(gains[0].bits, core::Gain::of(2, 63).bits);
  EXPECT_EQ(gains[1].bits, core::Gain::of(3, 10).bits);
  EXPECT_EQ(gains[2].bits, core::Gain::of(1, 3).bits);
}

TEST(ChoiceOfGains, StopsAtTheFirstChannelWithoutASlot) {
  std::vector<double> variances(12, 100);
  variances[4] = 6400;
  const std::vector<core::Gain> gains = gains_of(variances);
  ASSERT_EQ(gains.size(), 1);
  EXPECT_EQ(gains[0].bits, core::Gain::of(4, 6).bits);
}

}  // namespace
}  // namespace longfold::test
