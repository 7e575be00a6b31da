// The life of sequences: tiers, truncation, forks, windows, memory, and the forms that arguments take.
#include <optional>

#include "tokens.h"

namespace longfold::test::cache_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;
constexpr int kPageTokens = 64;
constexpr std::array kExactAndQuantized{kF16, kInt4};

Tokens some_tokens(std::int64_t count, unsigned seed) { return Tokens::normal(count, kHeads, kDim, seed); }
Array some_query() { return Array::normal(1, 4 * kHeads, kDim, 1); }

/// Each token is the one that was given, within its format's loss, and attention sees just those.
void expect_holds(const Sequence& sequence, const Tokens& given, Format format) {
  ASSERT_EQ(sequence.length(), given.count());
  const Tokens stored = Tokens::read(sequence);
  const double loss = format == kF16 ? 0 : 0.15;
  EXPECT_LE(worst_token_error(stored.k, given.k), loss);
  EXPECT_LE(worst_token_error(stored.v, given.v), loss);
  if (given.count() > 0) {
    EXPECT_LE(kernel_error(sequence, some_query()), kernel_bound(format));
  }
}

class CacheLife : public OnEachDevice {
 protected:
  static CacheOptions options_for(Format format, std::optional<std::int64_t> window = std::nullopt) {
    CacheOptions options = one_layer(format, kHeads, kDim);
    options.layers[0].window = window;
    return options;
  }
};

TEST_P(CacheLife, OnlyThePrefixAndTheHotTierAreExact) {
  const Tokens tokens = some_tokens(449, 1);
  for (const auto& [asked, prefix, hot] : {std::tuple{4, 64, 128}, {0, 0, 0}, {64, 64, 1}, {65, 128, 70}}) {
    CacheOptions options = options_for(kInt4);
    options.exact_prefix = asked;
    options.hot_tokens = hot;
    Sequence sequence = Cache(options).sequence();
    for (const int length : {3, 255, 256, 257, 447, 448, 449}) {
      tokens.slice(sequence.length(), length - sequence.length()).append_to(sequence);
      const Tokens stored = Tokens::read(sequence);
      const int cold_end = prefix + std::max(length - hot - prefix, 0) / kPageTokens * kPageTokens;
      for (int t = 0; t < length; ++t) {
        const bool is_exact = t < prefix || t >= cold_end;
        ASSERT_EQ(stored.k.slice(t, 1) == tokens.k.slice(t, 1), is_exact) << t << " of " << length << ", hot " << hot;
        ASSERT_EQ(stored.v.slice(t, 1) == tokens.v.slice(t, 1), is_exact) << t << " of " << length << ", hot " << hot;
      }
    }
  }
}

TEST_P(CacheLife, ExactTokensHaveTheCachesType) {
  const Tokens tokens{Array::normal(20, kHeads, kDim, 1), Array::normal(20, kHeads, kDim, 2)};
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    CacheOptions options = options_for(kInt4);
    options.dtype = dtype;
    const Tokens rounded{tokens.k.rounded(dtype), tokens.v.rounded(dtype)};
    EXPECT_EQ(Tokens::read(tokens.stored_in(Cache(options))), rounded) << name_of(dtype);
  }
}

TEST_P(CacheLife, TruncatesAnywhereAndGrowsAgain) {
  const Tokens first = some_tokens(400, 1);
  const Tokens second = some_tokens(270, 2);
  for (const Format format : kExactAndQuantized) {
    const Cache cache(options_for(format));
    // In int4 the prefix ends at 64, and the cold pages at 128, 192 and 256.
    for (const int length : {0, 2, 63, 64, 65, 100, 128, 255, 256, 257, 320, 399, 400}) {
      SCOPED_TRACE(std::string(name_of(format)) + " cut to " + std::to_string(length));
      Sequence sequence = first.stored_in(cache);
      const Tokens before = Tokens::read(sequence);
      sequence.truncate(length);
      EXPECT_EQ(Tokens::read(sequence), before.slice(0, length));
      expect_holds(sequence, first.slice(0, length), format);

      second.append_in_chunks(sequence, 90);
      expect_holds(sequence, first.slice(0, length).followed_by(second), format);
      const int settled = std::min(length, 256);
      EXPECT_EQ(Tokens::read(sequence).slice(0, settled), before.slice(0, settled));
      EXPECT_EQ(Tokens::read(sequence).last(128), second.last(128));
    }
  }
}

TEST_P(CacheLife, APrefixThatWasCutFillsWithExactTokens) {
  const Tokens first = some_tokens(300, 1);
  const Tokens second = some_tokens(300, 2);
  Sequence sequence = first.stored_in(Cache(options_for(kInt4)));
  sequence.truncate(1);
  second.append_to(sequence);
  EXPECT_EQ(Tokens::read(sequence).slice(0, 64), first.slice(0, 1).followed_by(second.slice(0, 63)));
}

TEST_P(CacheLife, ForksNeverAffectEachOther) {
  for (const Format format : kExactAndQuantized) {
    const Cache cache(options_for(format));
    for (const int length : {2, 128, 300}) {
      SCOPED_TRACE(std::string(name_of(format)) + " forked at " + std::to_string(length));
      const Tokens shared = some_tokens(length, 1);
      const Tokens for_parent = some_tokens(1, 2);
      const Tokens for_longer = some_tokens(200, 3);
      const Tokens for_shorter = some_tokens(30, 4);
      std::optional<Sequence> parent = shared.stored_in(cache);
      const Tokens before = Tokens::read(*parent);
      const Sequence idle = parent->fork();
      Sequence longer = parent->fork();
      Sequence shorter = longer.fork();

      for_parent.append_to(*parent);
      for_longer.append_to(longer);
      shorter.truncate(length / 2);
      for_shorter.append_to(shorter);
      expect_holds(*parent, shared.followed_by(for_parent), format);
      parent.reset();
      const Sequence in_freed_pages = some_tokens(300, 5).stored_in(cache);

      EXPECT_EQ(Tokens::read(idle), before);
      expect_holds(longer, shared.followed_by(for_longer), format);
      expect_holds(shorter, shared.slice(0, length / 2).followed_by(for_shorter), format);
    }
  }
}

TEST_P(CacheLife, AForkCostsOnlyThePageThatItWrites) {
  const Cache cache(options_for(kInt4));
  const Sequence parent = some_tokens(1000, 1).stored_in(cache);
  const std::size_t before = cache.nbytes();
  Sequence child = parent.fork();
  EXPECT_EQ(cache.nbytes(), before);
  some_tokens(3, 2).append_in_chunks(child, 1);
  EXPECT_EQ(cache.nbytes(), before + std::size_t{2} * kPageTokens * kHeads * kDim * size_of(DType::kF16));
}

TEST_P(CacheLife, AWindowFreesOldPages) {
  constexpr int kWindow = 200;
  const Tokens chunk = some_tokens(2 * kPageTokens, 1);
  for (const Format format : kExactAndQuantized) {
    const Cache cache(options_for(format, kWindow));
    Sequence sequence = cache.sequence();
    const auto append_chunks = [&](int count) {
      for (int i = 0; i < count; ++i) chunk.append_to(sequence);
    };
    append_chunks(8);
    const std::size_t bytes = cache.nbytes();
    const std::size_t reserved = cache.reserved_bytes();
    append_chunks(16);
    EXPECT_EQ(sequence.length(), 24 * chunk.count());
    EXPECT_EQ(cache.nbytes(), bytes);
    EXPECT_LE(cache.reserved_bytes(), reserved);
    // The window of the last chunk's first query, and the 128 tokens that may be rolled back, in whole pages.
    EXPECT_LT(Tokens::read(sequence).count(), chunk.count() + kWindow + 128 + kPageTokens);
    EXPECT_LE(kernel_error(sequence, some_query(), kWindow), kernel_bound(format));
  }
}

TEST_P(CacheLife, AWindowRefusesARollbackIntoWhatItDropped) {
  constexpr int kWindow = 200;
  for (const Format format : kExactAndQuantized) {
    Sequence sequence = Cache(options_for(format, kWindow)).sequence();
    some_tokens(1000, 1).append_in_chunks(sequence, 50);
    const Tokens before = Tokens::read(sequence);
    const std::int64_t shortest = 1000 - before.count() + kWindow - 1;  // The next query sees the oldest key.
    ASSERT_LE(shortest, 1000 - 128);

    for (const std::int64_t length : {std::int64_t{1}, shortest - 1}) {
      expect_error<InvalidArgument>([&] { sequence.truncate(length); }, "window has dropped");
      expect_error<InvalidArgument>([&] { sequence.attend(0, some_query().tensor(), {{}, true, length}); }, "dropped");
    }
    EXPECT_EQ(sequence.length(), 1000);
    EXPECT_EQ(Tokens::read(sequence), before);

    const Tokens next = some_tokens(1, 2);
    sequence.truncate(shortest);
    next.append_to(sequence);
    EXPECT_EQ(Tokens::read(sequence), before.slice(0, kWindow - 1).followed_by(next));
    EXPECT_LE(kernel_error(sequence, some_query(), kWindow), kernel_bound(format));

    sequence.truncate(0);
    next.append_to(sequence);
    expect_holds(sequence, next, format);
  }
}

TEST_P(CacheLife, EachLayerHasItsOwnOptions) {
  CacheOptions options = options_for(kInt4);
  options.layers.push_back({kF16, kInt4, std::nullopt, device()});
  options.layers.push_back({kF16, kF16, 50, device()});
  options.layers.push_back({kTq3, kInt8, std::nullopt, Device("cpu")});
  const Cache cache(options);
  Sequence sequence = cache.sequence();
  for (int layer = 0; layer < 4; ++layer) some_tokens(300 + layer, layer).append_to(sequence, layer);

  const Tensor q = some_query().tensor();
  for (int layer = 0; layer < 4; ++layer) {
    CacheOptions single = options;
    single.layers = {options.layers[layer]};
    const Sequence alone = some_tokens(300 + layer, layer).stored_in(Cache(single));
    EXPECT_EQ(cache.device(layer).info().id, (layer == 3 ? Device("cpu") : device()).info().id);
    EXPECT_EQ(sequence.length(layer), 300 + layer);
    EXPECT_EQ(Tokens::read(sequence, layer), Tokens::read(alone));
    EXPECT_LE(relative_error(Array(sequence.attend(layer, q).out), Array(alone.attend(0, q).out)), 1e-6);
  }
  sequence.truncate(301);
  for (int layer = 0; layer < 4; ++layer) EXPECT_EQ(sequence.length(layer), std::min(300 + layer, 301));
}

TEST_P(CacheLife, FourBitsTakeAtMost31PercentOfF16) {
  constexpr int kTokens = 8192;
  for (const auto& [dim, format] : {std::pair{64, kInt4}, {128, kInt4}, {128, kTq4}}) {
    const Cache cache(one_layer(format, 1, dim));
    const Sequence sequence = Tokens::normal(kTokens, 1, dim, 1).stored_in(cache);
    const double f16_bytes = 2.0 * kTokens * dim * 2;
    EXPECT_GT(cache.nbytes(), 0.25 * f16_bytes) << dim;
    EXPECT_LE(cache.nbytes(), 0.31 * f16_bytes) << dim;
    EXPECT_LE(cache.reserved_bytes(), 0.31 * f16_bytes) << dim;
  }
}

TEST_P(CacheLife, ReservesLittleMoreThanItUses) {
  const Tokens chunk = Tokens::normal(256, 1, kDim, 1);
  for (const Format format : kExactAndQuantized) {
    const Cache cache(one_layer(format, 1, kDim));
    Sequence sequence = cache.sequence();
    while (sequence.length() < 8192) {
      chunk.append_to(sequence);
      EXPECT_GE(cache.reserved_bytes(), cache.nbytes());
      if (sequence.length() >= 4096) {
        EXPECT_LE(cache.reserved_bytes(), 1.3 * cache.nbytes()) << name_of(format) << " at " << sequence.length();
      }
    }
  }
}

TEST_P(CacheLife, FreesEverythingWithItsSequences) {
  const Cache cache(options_for(kInt4));
  EXPECT_EQ(cache.reserved_bytes(), 0U);
  std::optional<Sequence> parent = some_tokens(700, 1).stored_in(cache);
  std::optional<Sequence> child = parent->fork();
  const std::size_t full = cache.nbytes();
  parent.reset();
  EXPECT_EQ(cache.nbytes(), full);
  child->truncate(100);
  EXPECT_LT(cache.nbytes(), full / 2);
  child.reset();
  EXPECT_EQ(cache.nbytes(), 0U);
  EXPECT_EQ(cache.reserved_bytes(), 0U);
}

/// The same elements, last to first, with the heads outermost and a NaN after each.
class Scattered {
 public:
  explicit Scattered(const Array& x)
      : shape_{x.tokens, x.heads, x.dim},
        strides_{-2 * x.dim, -2 * x.tokens * x.dim, -2},
        memory_(2 * x.values.size(), NAN) {
    for (std::int64_t t = 0; t < x.tokens; ++t) {
      for (int head = 0; head < x.heads; ++head) {
        for (int j = 0; j < x.dim; ++j)
          (&memory_.back())[t * strides_[0] + head * strides_[1] - 2 * j] = x.at(t, head, j);
      }
    }
  }
  Tensor view() const { return Tensor::view(&memory_.back(), DType::kF32, shape_, strides_); }

 private:
  Shape shape_;
  Shape strides_;
  std::vector<float> memory_;
};

TEST_P(CacheLife, StridesChangeNothing) {
  const Tokens tokens = some_tokens(300, 1);
  const Array q = some_query();
  for (const Format format : kExactAndQuantized) {
    const Sequence packed = tokens.stored_in(Cache(options_for(format)));
    Sequence strided = Cache(options_for(format)).sequence();
    strided.append(0, Scattered(tokens.k).view(), Scattered(tokens.v).view());
    EXPECT_EQ(Tokens::read(strided), Tokens::read(packed));
    EXPECT_TRUE(Array(strided.attend(0, Scattered(q).view()).out) == Array(packed.attend(0, q.tensor()).out));
  }
}

TEST_P(CacheLife, AStrideOfZeroRepeatsAnElement) {
  const Array row = some_tokens(1, 1).k;
  for (const Shape& strides : {Shape{0, kDim, 1}, Shape{0, 0, 1}, Shape{0, 1, 0}}) {
    const Tensor repeated = Tensor::view(row.values.data(), DType::kF32, {300, kHeads, kDim}, strides);
    const Cache cache(options_for(kInt4));
    Sequence sequence = cache.sequence();
    sequence.append(0, repeated, repeated);
    EXPECT_EQ(Tokens::read(sequence), Tokens::read(Tokens{Array(repeated), Array(repeated)}.stored_in(cache)));
  }
}

TEST_P(CacheLife, EveryCallGivesTheSameBits) {
  const Tensor q = some_query().tensor();
  for (const Format format : kExactAndQuantized) {
    const Sequence sequence = some_tokens(2500, 1).stored_in(Cache(options_for(format)));
    const Attention first = sequence.attend(0, q, {{.return_lse = true}});
    for (int call = 0; call < 5; ++call) {
      const Attention again = sequence.attend(0, q, {{.return_lse = true}});
      EXPECT_TRUE(Array(again.out) == Array(first.out));
      EXPECT_TRUE(Array(again.lse) == Array(first.lse));
    }
  }
}

TEST_P(CacheLife, TakesEmptyArguments) {
  Sequence sequence = Cache(options_for(kInt4)).sequence();
  const Tokens none = some_tokens(0, 1);
  const Tensor no_queries = Array(0, 4 * kHeads, kDim).tensor();
  none.append_to(sequence);
  EXPECT_EQ(sequence.step(0, no_queries, none.k.tensor(), none.v.tensor()).out.shape(), no_queries.shape());
  EXPECT_EQ(Tokens::read(sequence), none);

  const Attention blind = sequence.attend(0, some_query().tensor(), {{.return_lse = true}, false});
  EXPECT_TRUE(Array(blind.out) == Array(1, 4 * kHeads, kDim));
  EXPECT_TRUE(Array(blind.lse) == Array(1, 4 * kHeads, 1, -INFINITY));
}

TEST_P(CacheLife, TensorsOnTheDeviceGiveTheSameResults) {
  const Tokens tokens = some_tokens(319, 1);
  const Tokens next = some_tokens(1, 2);
  const Array q = some_query();
  Sequence from_host = tokens.stored_in(Cache(options_for(kInt4)));
  const Attention want = from_host.step(0, q.tensor(), next.k.tensor(), next.v.tensor(), {.return_lse = true});

  const auto moved = [](const Array& x) { return x.tensor().to(device()); };
  const Cache cache(options_for(kInt4));
  Sequence sequence = cache.sequence();
  sequence.append(0, moved(tokens.k), moved(tokens.v));
  const Attention got = sequence.step(0, moved(q), moved(next.k), moved(next.v), {.return_lse = true});
  EXPECT_NO_THROW(cache.check());
  const bool is_gpu = std::ranges::count(gpu_names(), GetParam()) > 0;
  EXPECT_EQ(got.out.device().has_value(), is_gpu);
  EXPECT_EQ(got.lse.device().has_value(), is_gpu);
  EXPECT_TRUE(Array(got.out) == Array(want.out));
  EXPECT_TRUE(Array(got.lse) == Array(want.lse));
  EXPECT_EQ(Tokens::read(sequence), Tokens::read(from_host));
}

TEST_P(CacheLife, MeasuresWhatItsFormatsDoToASample) {
  const Tokens sample = some_tokens(256, 1);
  const Array q = some_query();
  for (const Format format : kExactAndQuantized) {
    const Cache cache(options_for(format));
    const double measured = cache.measure_error(0, q.tensor(), sample.k.tensor(), sample.v.tensor());
    EXPECT_EQ(cache.reserved_bytes(), 0U);

    CacheOptions without_hot_tier = options_for(format);
    without_hot_tier.hot_tokens = 0;
    const Tokens stored = Tokens::read(sample.stored_in(Cache(without_hot_tier)));
    const double want = relative_error(attention_in_float64(q, stored.k, stored.v, {255}).out,
                                       attention_in_float64(q, sample.k, sample.v, {255}).out);
    EXPECT_NEAR(measured, want, kernel_bound(format));
    EXPECT_EQ(want > 0.05, is_quantized(format));
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(CacheLife);

class GpuTensors : public CacheLife {};

TEST_P(GpuTensors, AreRefusedByAnotherDevice) {
  Sequence sequence = Cache({.layers = {{.device = Device("cpu")}}, .kv_heads = kHeads, .head_dim = kDim}).sequence();
  const Tensor on_host = some_tokens(1, 1).k.tensor();
  const Tensor on_gpu = on_host.to(device());
  expect_error<InvalidArgument>([&] { sequence.append(0, on_host, on_gpu); }, "v lies on another device");
  expect_error<InvalidArgument>([&] { sequence.step(0, on_gpu, on_host, on_host); }, "q lies on another device");
  EXPECT_EQ(sequence.length(), 0);
}

LONGFOLD_RUN_ON_EACH_GPU(GpuTensors);

}  // namespace
}  // namespace longfold::test::cache_test
