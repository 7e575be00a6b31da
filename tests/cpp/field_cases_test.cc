// Kinds of fault that users have met in similar libraries, each with a small input that shows it.
#include <array>
#include <cmath>

#include "basis_support.h"
#include "tokens.h"

namespace longfold::test::field_cases_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;

Array some_query() { return Array::normal(1, 4 * kHeads, kDim, 1); }

double mean_of(const Array& x) {
  double sum = 0;
  for (const float value : x.values) sum += value;
  return sum / static_cast<double>(x.values.size());
}

/// Appends tokens whose keys are 0 and whose values are 1, from one vector of each.
void append_haystack(Sequence& sequence, std::int64_t tokens, int heads) {
  const Tensor key = Array(1, 1, kDim, 0).tensor(DType::kF16);
  const Tensor value = Array(1, 1, kDim, 1).tensor(DType::kF16);
  sequence.append(0, Tensor::view(key.data(), DType::kF16, {tokens, heads, kDim}, {0, 0, 1}),
                  Tensor::view(value.data(), DType::kF16, {tokens, heads, kDim}, {0, 0, 1}));
}

/// A query of ones gives a key of these a score of 45, which leaves the haystack no weight.
constexpr float kNeedleKey = 4;

class FieldCase : public OnEachDevice {
 protected:
  /// The portable path shares its codecs with the other, and each takes a software GPU seconds to compile.
  static std::vector<Format> tried_here(std::span<const Format> all) {
    std::vector<Format> tried = with_one_basis(all);
    if (GetParam() == "webgpu_portable") {
      std::erase_if(tried,
                    [](Format format) { return is_quantized(format) && format != kInt4 && format != kBasisTq4; });
    }
    return tried;
  }
};

/// How far attention over the stored keys is from that over the given ones, with a RoPE applied to them first.
double key_loss(CacheOptions options, const Array& keys, const std::optional<Rope>& rope, int chunk = 512) {
  options.layers[0].rope = rope;
  const Tokens given{with_rope(keys, rope).rounded(DType::kF16), Tokens::normal(512, kHeads, kDim, 1).v};
  Sequence sequence = Cache(all_cold(options)).sequence();
  given.append_in_chunks(sequence, chunk);
  EXPECT_LE(kernel_error(sequence, some_query()), kernel_bound(options.layers[0].keys));
  const Array q = Array::normal(16, 4 * kHeads, kDim, 2);
  const auto attention = [&](const Array& k) { return attention_in_float64(q, k, given.v, {512 - 16}).out; };
  return relative_error(attention(Tokens::read(sequence).k), attention(given.k));
}

TEST_P(FieldCase, AKeyBiasDoesNotWreckLowBitKeys) {
  const Array plain = Tokens::normal(512, kHeads, kDim, 1).k;
  const Array biased = with_bias(plain, {60, 61, 124, 125}, 200);
  for (const Format format : tried_here(quantized_formats())) {
    SCOPED_TRACE(name_of(format));
    const CacheOptions options = one_layer(format, kHeads, kDim);
    for (const std::optional<Rope>& rope : {std::optional<Rope>(), {{.theta = 1e6}}}) {
      EXPECT_LE(key_loss(options, biased, rope), 1.2 * key_loss(options, plain, rope));
    }
  }
}

TEST_P(FieldCase, AKeyBiasInFastChannelsDoesNotWreckABasisFormat) {
  const Array plain = Tokens::normal(512, kHeads, kDim, 1).k;
  const CacheOptions options = one_layer(kBasisTq4, kHeads, kDim);
  const Rope rope{.theta = 1e6};
  for (const int chunk : {512, 1}) {
    const double unbiased = key_loss(options, plain, rope, chunk);
    for (const float bias : {20.0F, 200.0F}) {
      EXPECT_LE(key_loss(options, with_bias(plain, {0, 1, 64, 65}, bias), rope, chunk), 1.2 * unbiased)
          << bias << " in chunks of " << chunk;
    }
  }
}

TEST_P(FieldCase, ProductsBeyondF16DoNotOverflow) {
  const Tokens tokens{Array(128, kHeads, kDim, 40), Tokens::normal(128, kHeads, kDim, 1).v};
  const Array q(1, 4 * kHeads, kDim, 40);
  for (const Format format : tried_here(formats())) {
    // One tier at a time, so that all scores are equal: at 18,102, f32 resolves a difference only to 0.002.
    for (const CacheOptions& options : {one_layer(format, kHeads, kDim), all_cold(one_layer(format, kHeads, kDim))}) {
      SCOPED_TRACE(std::string(name_of(format)) + " with " + std::to_string(options.hot_tokens) + " hot tokens");
      const Sequence sequence = tokens.stored_in(Cache(options));
      const Tokens stored = Tokens::read(sequence);
      const Expected want = attention_in_float64(q, stored.k, stored.v, {127});
      const Attention got = sequence.attend(0, q.tensor(DType::kF16), {{.return_lse = true}});
      EXPECT_LE(relative_error(Array(got.out), want.out), kernel_bound(DType::kF16, is_quantized(format)));
      EXPECT_LE(relative_error(Array(got.lse), want.lse), 1e-5);
    }
  }
}

TEST_P(FieldCase, AKeyBeyondF16IsRefusedWithTheRange) {
  const Tensor huge = Array(1, kHeads, kDim, 1e5).tensor();
  for (const Format format : formats()) {
    if (format == kBF16) continue;
    Sequence sequence = Cache(one_layer(format, kHeads, kDim)).sequence();
    const auto append = [&] { sequence.append(0, huge, Array(1, kHeads, kDim).tensor()); };
    expect_error<InvalidArgument>(append, "beyond the range of " + std::string(name_of(format)));
    expect_error<InvalidArgument>(append, "+-65504; use");
    EXPECT_EQ(sequence.length(), 0);
  }
}

TEST_P(FieldCase, AHugeKeyAndAZeroKeyDoNotSpoilTheirPage) {
  const Array ordinary = Array::normal(64, kHeads, kDim, 1).rounded(DType::kBF16);
  Array mixed = ordinary;
  mixed.fill_token(0, 1e5);
  mixed.fill_token(1, 0);
  mixed = mixed.rounded(DType::kBF16);
  for (const Format format : tried_here(formats())) {
    if (format == kF16) continue;
    SCOPED_TRACE(name_of(format));
    CacheOptions options = all_cold(one_layer(format, kHeads, kDim));
    options.dtype = DType::kBF16;
    options.layers[0].values = kInt4;
    const Cache cache(options);
    const double usual = relative_error(Tokens::read(Tokens{ordinary, ordinary}.stored_in(cache)).k, ordinary);
    const Sequence sequence = Tokens{mixed, ordinary}.stored_in(cache);
    const Array stored = Tokens::read(sequence).k;
    EXPECT_LE(relative_error(stored.slice(0, 1), mixed.slice(0, 1)), 1.5 * usual);
    EXPECT_LE(relative_error(stored.slice(1, 63), mixed.slice(1, 63)), 1.2 * usual);
    if (format == kBF16 || format == kInt4) {
      EXPECT_LE(kernel_error(sequence, some_query()), kernel_bound(kInt4));
    }
  }
}

TEST_P(FieldCase, ACacheOutgrowsOneBinding) {
  constexpr std::size_t kBindingBytes = 1 << 20;
  const Device capped = own_device(GetParam(), {.max_buffer_bytes = kBindingBytes});
  for (const auto& [format, count] : {std::pair{kF16, 513}, {kInt4, 1300}}) {
    Tokens tokens = Tokens::normal(count, 8, kDim, 1);
    tokens.k.fill_token(count - 1, kNeedleKey);
    const Cache cache({.layers = {{format, format, std::nullopt, capped}}, .kv_heads = 8, .head_dim = kDim});
    const Sequence sequence = tokens.stored_in(cache);
    EXPECT_GT(cache.nbytes(), 2 * kBindingBytes);
    EXPECT_LE(relative_error(Array(sequence.attend(0, Array(1, 8, kDim, 1).tensor()).out), tokens.last(1).v), 1e-6);
    EXPECT_LE(kernel_error(sequence, Array::normal(1, 8, kDim, 2)), kernel_bound(format));
  }
}

TEST_P(FieldCase, MoreRowsThanOneDispatchHasWorkgroups) {
  constexpr int kWindow = 40;  // It spares arithmetic, and no row.
  const Tokens tokens = Tokens::normal(2049, 32, 16, 1);
  const Array q = Array::normal(2049, 32, 16, 2);
  CacheOptions options = one_layer(kInt8, 32, 16);
  options.layers[0].window = kWindow;
  const Sequence sequence = tokens.stored_in(Cache(options));
  // One head that was left unwritten would be an error of 0.18 in its token.
  const Tokens stored = Tokens::read(sequence);
  EXPECT_LE(worst_token_error(stored.k, tokens.k), 0.01);
  EXPECT_LE(worst_token_error(stored.v, tokens.v), 0.01);
  EXPECT_LE(kernel_error(sequence, q, kWindow), kernel_bound(kInt8));
}

TEST_P(FieldCase, OddAndLargeHeadsNeedNoRaisedLimit) {
  constexpr int kWindow = 250;
  const AttendOptions sinks{{.sink_logits = {6, 0, -3, 5, -INFINITY, 7, 1, 2}}};
  for (const auto& [dim, format] : {std::pair{80, kTq3}, {96, kTq4}, {256, kTq4Qjl}, {512, kInt4}}) {
    CacheOptions options = one_layer(format, kHeads, dim);
    options.layers[0].window = kWindow;
    const Sequence sequence = Tokens::normal(330, kHeads, dim, 1).stored_in(Cache(options));
    EXPECT_LE(kernel_error(sequence, Array::normal(2, 8, dim, 2), kWindow, sinks), kernel_bound(format)) << dim;
  }
}

TEST_P(FieldCase, ARollbackLeavesNoTraceOfDrafts) {
  const Tensor q = some_query().tensor();
  Tokens drafts = Tokens::normal(4, kHeads, kDim, 2);
  std::ranges::fill(drafts.v.values, 1000);
  const Tokens next = Tokens::normal(1, kHeads, kDim, 3);
  for (const std::optional<std::int64_t> window : {std::optional<std::int64_t>(), {8}}) {
    CacheOptions options = one_layer(kInt4, kHeads, kDim);
    options.hot_tokens = 8;
    options.layers[0].window = window;
    const Cache cache(options);
    for (const int length : {10, 126, 134, 262}) {  // At the later ones, the drafts open a page or make one cold.
      const Tokens prompt = Tokens::normal(length, kHeads, kDim, 1);
      Sequence sequence = prompt.stored_in(cache);
      drafts.append_to(sequence);
      sequence.truncate(length + 1);
      next.append_to(sequence);
      const Sequence clean = prompt.followed_by(drafts.slice(0, 1)).followed_by(next).stored_in(cache);
      const Tokens stored = Tokens::read(sequence);
      EXPECT_EQ(sequence.length(), length + 2);
      EXPECT_EQ(stored, Tokens::read(clean).last(stored.count())) << length;
      EXPECT_LE(relative_error(Array(sequence.attend(0, q).out), Array(clean.attend(0, q).out)), 1e-5) << length;
    }
  }
}

TEST_P(FieldCase, ReorderedBeamsTakeTheirQuantizedTokensAlong) {
  CacheOptions options = one_layer(kInt4, kHeads, kDim);
  options.hot_tokens = 4;
  const Cache cache(options);
  const Tensor q = some_query().tensor();
  const auto row_of = [](int count, int value) {
    return Tokens{Tokens::normal(count, kHeads, kDim, value).k, Array(count, kHeads, kDim, static_cast<float>(value))};
  };
  constexpr std::array kOrder{2, 2, 0};
  for (const int length : {20, 200}) {
    std::vector<Sequence> beams;
    std::vector<Sequence> reordered;
    beams.reserve(3);
    reordered.reserve(3);
    for (const int value : {1, 2, 3}) beams.push_back(row_of(length, value).stored_in(cache));
    for (const int source : kOrder) reordered.push_back(beams[source].fork());
    beams = std::move(reordered);
    for (int b = 0; b < 3; ++b) EXPECT_NEAR(mean_of(Array(beams[b].attend(0, q).out)), kOrder.at(b) + 1, 0.05);

    const std::array added{row_of(70, 10), row_of(70, 20), row_of(0, 0)};
    for (int b = 0; b < 3; ++b) added.at(b).append_to(beams[b]);
    for (int b = 0; b < 3; ++b) {
      const Sequence alone = row_of(length, kOrder.at(b) + 1).followed_by(added.at(b)).stored_in(cache);
      EXPECT_EQ(Tokens::read(beams[b]), Tokens::read(alone));
      EXPECT_LE(kernel_error(beams[b], some_query()), kernel_bound(kInt4));
    }
  }
}

TEST_P(FieldCase, ALongFlatTailKeepsItsWeight) {
  // Each weight of the tail is under 1/510 of the peak's, so 8 bits would round it to zero. Equal values make the
  // errors add up. A peak in every page defeats a scale for each tile too.
  constexpr int kTokens = 4096;
  const Array q(1, 4 * kHeads, kDim, 1);
  for (const Format format : {kF16, kInt8, kInt4}) {
    const Cache cache(one_layer(format, kHeads, kDim));
    for (const auto& [peak_score, spacing] : {std::pair{8.5F, kTokens}, {6.5F, 64}, {9.0F, 64}}) {
      Tokens tokens{Array(kTokens, kHeads, kDim, 0), Array(kTokens, kHeads, kDim, 8)};
      for (int t = 30; t < kTokens; t += spacing) {
        tokens.k.fill_token(t, peak_score / std::sqrt(float{kDim}));
        tokens.v.fill_token(t, 1);
      }
      EXPECT_LE(kernel_error(tokens.stored_in(cache), q), kernel_bound(format))
          << name_of(format) << " with a score of " << peak_score << " every " << spacing;
    }
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(FieldCase);

class DefaultBindingLimit : public OnEachDevice {};

TEST_P(DefaultBindingLimit, ACacheOf512MiBFindsANeedleInEachPart) {
  constexpr int kParts = 8;  // Part p ends in a needle that only KV head p sees, with the value p + 2.
  constexpr int kTokens = 131'072;
  const Cache cache(one_layer(kF16, kParts, kDim));
  Sequence sequence = cache.sequence();
  Array needle_values(1, kParts, kDim);
  for (int part = 0; part < kParts; ++part) {
    Tokens needle{Array(1, kParts, kDim, 0), Array(1, kParts, kDim, 1)};
    std::fill_n(&needle.k.at(0, part, 0), kDim, kNeedleKey);
    std::fill_n(&needle.v.at(0, part, 0), kDim, part + 2);
    std::fill_n(&needle_values.at(0, part, 0), kDim, part + 2);
    append_haystack(sequence, kTokens / kParts - 1, kParts);
    needle.append_to(sequence);
  }
  EXPECT_EQ(cache.nbytes(), std::size_t{512} << 20);
  EXPECT_LE(relative_error(Array(sequence.attend(0, Array(1, kParts, kDim, 1).tensor()).out), needle_values), 1e-6);

  // A query of zeros counts the tokens. One missing page would take 5e-4 off its log-sum-exp.
  const Attention flat = sequence.attend(0, Array(1, kParts, kDim, 0).tensor(), {{.return_lse = true}});
  EXPECT_LE(relative_error(Array(flat.out), Array(1, kParts, kDim, 1)), kernel_bound(kF16));
  for (const float lse : Array(flat.lse).values) EXPECT_NEAR(lse, std::log(kTokens), 1e-5);
}

INSTANTIATE_TEST_SUITE_P(, DefaultBindingLimit, ::testing::Values("webgpu_portable"),
                         [](const auto& entry) { return entry.param; });

TEST(LargeSlab, OffsetsPast2To31ElementsDoNotWrap) {
  // One append takes one slab. Its last page starts past 2^31 elements, and has room for the needle.
  constexpr std::int64_t kTokens = (std::int64_t{1} << 31) / (2 * 8 * kDim) + 65;
  const Cache cache({.layers = {{kF16, kF16, std::nullopt, Device("cpu")}}, .kv_heads = 8, .head_dim = kDim});
  Sequence sequence = cache.sequence();
  append_haystack(sequence, kTokens, 8);
  const Tokens needle{Array(1, 8, kDim, kNeedleKey), Tokens::normal(1, 8, kDim, 1).v};
  needle.append_to(sequence);
  EXPECT_GT(cache.nbytes(), std::size_t{1} << 32);
  EXPECT_LE(relative_error(Array(sequence.attend(0, Array(1, 8, kDim, 1).tensor()).out), needle.v), 1e-6);

  sequence.truncate(128);  // Where a wrapped offset would have put the needle.
  EXPECT_EQ(Tokens::read(sequence), (Tokens{Array(128, 8, kDim, 0), Array(128, 8, kDim, 1)}));
}

}  // namespace
}  // namespace longfold::test::field_cases_test
