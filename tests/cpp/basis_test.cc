// What a basis learns, what it costs, and how it follows its sequence.
#include "basis_support.h"
#include "tokens.h"

namespace longfold::test::basis_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;
constexpr int kSmallDim = 24;  // For long sequences.
constexpr std::int64_t kPageTokens = 64;

/// Tokens with their ids. One in four is a large one-off, which a learned row would go after. The others are the word
/// of their id, and a new word begins every two pages.
class Text {
 public:
  Text(std::int64_t count, const CacheOptions& options, unsigned seed = 1)
      : prefix_((options.exact_prefix + kPageTokens - 1) / kPageTokens * kPageTokens),
        ids_(count),
        tokens_(Tokens::normal(0, 1, 1, 0)) {
    for (std::int64_t t = 0; t < count; ++t)
      ids_[t] = is_word(t) ? (t - prefix_) / (2 * kPageTokens) * 4 + 1 : t / 4 * 4;
    Tokens vocabulary = Tokens::normal(count, options.kv_heads, options.head_dim, seed);
    for (Array* side : {&vocabulary.k, &vocabulary.v}) {
      for (std::int64_t id = 0; id < count; id += 4) {
        for (float& x : std::span(&side->at(id, 0, 0), side->heads * side->dim)) x *= 3;
      }
    }
    tokens_ = {with_rope(embedded(vocabulary.k, ids_), options.layers[0].rope).rounded(DType::kF16),
               embedded(vocabulary.v, ids_)};
    for (std::int64_t& id : ids_) id += std::int64_t{seed} << 40;
  }

  /// Continues `sequence` up to `end`.
  void append_to(Sequence& sequence, std::int64_t end, std::int64_t chunk = INT32_MAX) const {
    while (sequence.length() < end) {
      const Tokens part = tokens_.slice(sequence.length(), std::min(chunk, end - sequence.length()));
      sequence.append(0, part.k.tensor(), part.v.tensor(), std::span(ids_).subspan(sequence.length(), part.count()));
    }
  }

  /// A word's residual is what bf16 rounds off its row, so it keeps under a hundredth of the format's `loss`.
  void expect_words_almost_exact(const Sequence& sequence, double loss) const {
    const Tokens stored = Tokens::read(sequence);
    ASSERT_EQ(stored.count(), tokens_.count());
    for (std::int64_t t = 0; t < stored.count(); ++t) {
      for (const auto side : {&Tokens::k, &Tokens::v}) {
        ASSERT_LE(relative_error((stored.*side).slice(t, 1), (tokens_.*side).slice(t, 1)),
                  is_word(t) ? loss / 100 : 2 * loss)
            << (side == &Tokens::k ? "key " : "value ") << t;
      }
    }
  }

 private:
  bool is_word(std::int64_t t) const { return t >= prefix_ && t % 4 != 0; }

  std::int64_t prefix_;
  std::vector<std::int64_t> ids_;
  Tokens tokens_;
};

constexpr double kTq4Loss = 0.1;
constexpr double kInt8Loss = 0.007;

Array query_for(const CacheOptions& options) { return Array::normal(1, 4 * options.kv_heads, options.head_dim, 1); }

class Basis : public OnEachDevice {
 protected:
  static CacheOptions usual(Format format = kBasisTq4, std::optional<Rope> rope = Rope{}) {
    CacheOptions options = one_layer(format, kHeads, kDim);
    options.layers[0].rope = std::move(rope);
    return options;
  }
  static CacheOptions small() {
    CacheOptions options = all_cold(one_layer(kBasisInt8, 1, kSmallDim));
    options.layers[0].rope = Rope{};
    return options;
  }
};

TEST_P(Basis, UndoesEachKindOfRope) {
  const std::vector<std::optional<Rope>> ropes{
      std::nullopt,
      Rope{.theta = 1e6},
      Rope{.interleaved = true},
      Rope{.rotary_dim = 42},
      Rope{.rotary_dim = 42, .interleaved = true},
      Rope{.frequencies = {0.7, -2, 0, 7, 1e-3}, .attention_factor = 1.3},
  };
  for (std::size_t i = 0; i < ropes.size(); ++i) {
    SCOPED_TRACE("RoPE " + std::to_string(i));
    const CacheOptions options = usual(kBasisTq4, ropes[i]);
    const Text text(448, options);
    Sequence sequence = Cache(options).sequence();
    text.append_to(sequence, 448);
    text.expect_words_almost_exact(sequence, kTq4Loss);
  }
}

TEST_P(Basis, IdsWaitInTheHotTier) {
  const Text text(520, usual());
  for (const int chunk : {1, 50, 300}) {
    SCOPED_TRACE("chunks of " + std::to_string(chunk));
    Sequence sequence = Cache(usual()).sequence();
    text.append_to(sequence, 520, chunk);
    text.expect_words_almost_exact(sequence, kTq4Loss);
  }
}

TEST_P(Basis, IdsSurviveATruncation) {
  const Text text(520, usual());
  const Text drafts(520, usual(), 2);
  // In the prefix, in a cold page, and in the hot tier.
  for (const auto& [length, with_drafts] : {std::pair{2, 300}, {100, 400}, {190, 200}, {190, 291}}) {
    SCOPED_TRACE("from " + std::to_string(with_drafts) + " back to " + std::to_string(length));
    Sequence sequence = Cache(usual()).sequence();
    text.append_to(sequence, length);
    drafts.append_to(sequence, with_drafts, 30);
    sequence.truncate(length);
    text.append_to(sequence, 520, 30);
    text.expect_words_almost_exact(sequence, kTq4Loss);
    EXPECT_LE(kernel_error(sequence, query_for(usual())), kernel_bound(kBasisTq4));
  }
}

TEST_P(Basis, AnAppendOfSeveralBlocks) {
  constexpr std::int64_t kTokens = 131 * kPageTokens + 5;
  const Text text(kTokens, small());
  Sequence sequence = Cache(small()).sequence();
  text.append_to(sequence, 10);
  text.append_to(sequence, kTokens);
  text.expect_words_almost_exact(sequence, kInt8Loss);
}

TEST_P(Basis, FindsClustersWithoutIds) {
  const Tokens centres = Tokens::normal(6, kHeads, kDim, 1);
  const std::vector<std::int64_t> ids = mixed_ids(768, 6);
  const Tokens tokens{with_rope(embedded(centres.k, ids, 0.2F, 2), Rope{}), embedded(centres.v, ids, 0.2F, 3)};
  const Tokens plain = Tokens::read(tokens.stored_in(Cache(all_cold(usual(kTq4)))));
  for (const int chunk : {64, 768}) {
    Sequence sequence = Cache(all_cold(usual())).sequence();
    tokens.append_in_chunks(sequence, chunk);
    const Tokens stored = Tokens::read(sequence);
    EXPECT_LE(relative_error(stored.k, tokens.k), 0.75 * relative_error(plain.k, tokens.k)) << chunk;
    EXPECT_LE(relative_error(stored.v, tokens.v), 0.75 * relative_error(plain.v, tokens.v)) << chunk;
  }
}

TEST_P(Basis, RowsLearnedTogetherSpreadOverTightClusters) {
  constexpr int kClusters = 6;
  constexpr float kNoise = 0.02F;
  const Tokens centres = Tokens::normal(kClusters, 1, kSmallDim, 1);
  const std::vector<std::int64_t> ids = mixed_ids(48 * kPageTokens, kClusters);
  const Tokens tokens{with_rope(embedded(centres.k, ids, kNoise, 2), Rope{}), embedded(centres.v, ids, kNoise, 3)};
  CacheOptions options = small();
  options.dtype = DType::kF32;
  const Tokens stored = Tokens::read(tokens.stored_in(Cache(options)));
  // Only the noise is left to encode. One cluster without a row would make the error twenty times this.
  EXPECT_LE(relative_error(stored.k, tokens.k), 1.5 * kNoise * kInt8Loss);
  EXPECT_LE(relative_error(stored.v, tokens.v), 1.5 * kNoise * kInt8Loss);
}

TEST_P(Basis, IsExactAtPositionOneMillion) {
  // The first million tokens are an exact prefix, which costs no encoding, and the window lets go of them.
  constexpr std::int64_t kFirst = 1'000'000;
  constexpr int kWindow = 256;
  CacheOptions options = small();
  options.exact_prefix = kFirst;
  options.layers[0].window = kWindow;
  const Cache cache(options);
  Sequence sequence = cache.sequence();
  const Tensor zeros = Array(1, 1, kSmallDim).tensor(DType::kF16).as_strided({kFirst / 8, 1, kSmallDim}, {0, 0, 1});
  while (sequence.length() < kFirst) sequence.append(0, zeros, zeros);

  // An angle in f32 would be 0.03 off here, and move these keys by 6.
  Tokens tokens = Tokens::normal(kWindow, 1, kSmallDim, 1);
  tokens.k = with_rope(with_bias(tokens.k, {1, 2, 13, 14}, 200), Rope{}, kFirst).rounded(DType::kF16);
  tokens.append_in_chunks(sequence, 100);
  const Array stored = Tokens::read(sequence).last(kWindow).k;
  EXPECT_LE(relative_error(stored, tokens.k), kInt8Loss * std::sqrt(kSmallDim) / 400);
  for (const unsigned seed : {1, 2, 3, 4}) {
    const Array q = Array::normal(1, 4, kSmallDim, seed);
    const Array want = attention_in_float64(q, tokens.k, tokens.v, {kWindow - 1}).out;
    EXPECT_LE(relative_error(Array(sequence.attend(0, q.tensor()).out), want), 2 * kInt8Loss);
    EXPECT_LE(kernel_error(sequence, q, kWindow), kernel_bound(kBasisInt8));
  }
}

TEST_P(Basis, AttendsAtPositionOneMillionWithAUsualHeadSize) {
  constexpr std::int64_t kFirst = 1'000'000;
  constexpr int kWindow = 256;
  CacheOptions options = all_cold(one_layer(kBasisTq4, 1, kDim));
  options.exact_prefix = kFirst;
  options.layers[0].window = kWindow;
  options.layers[0].rope = Rope{};
  Sequence sequence = Cache(options).sequence();
  const Tensor zeros = Array(1, 1, kDim).tensor(DType::kF16).as_strided({kFirst / 8, 1, kDim}, {0, 0, 1});
  while (sequence.length() < kFirst) sequence.append(0, zeros, zeros);

  Tokens tokens = Tokens::normal(kWindow, 1, kDim, 1);
  tokens.k = with_rope(with_bias(tokens.k, {1, 2, 13, 70}, 50), Rope{}, kFirst).rounded(DType::kF16);
  tokens.append_in_chunks(sequence, 100);
  EXPECT_LE(kernel_error(sequence, Array::normal(1, 4, kDim, 1), kWindow), kernel_bound(kBasisTq4));
}

TEST_P(Basis, GainsARowAPageUpTo256AndLeavesOldTokensAlone) {
  constexpr std::size_t kRowBytes = std::size_t{2} * kSmallDim * 2;  // For both sides.
  const Cache cache(small());
  const Text text(258 * kPageTokens, small());
  Sequence sequence = cache.sequence();
  std::size_t page_bytes = 0;
  Tokens before = Tokens::read(sequence);
  for (const std::int64_t pages : {1, 2, 9, 254, 257, 258}) {
    text.append_to(sequence, pages * kPageTokens);
    const std::size_t basis_bytes = std::min<std::size_t>(pages + 1, 256) * kRowBytes;
    if (pages == 1) page_bytes = cache.nbytes() - basis_bytes;
    EXPECT_EQ(cache.nbytes(), pages * page_bytes + basis_bytes) << pages;
    EXPECT_GE(cache.reserved_bytes(), cache.nbytes());
    Tokens after = Tokens::read(sequence);
    EXPECT_EQ(after.slice(0, before.count()), before) << pages;
    before = std::move(after);
  }
  EXPECT_LE(kernel_error(sequence, query_for(small())), kernel_bound(kBasisInt8));
  sequence.truncate(0);
  EXPECT_EQ(cache.nbytes(), 0U);
}

TEST_P(Basis, StopsGrowingUnderAWindow) {
  CacheOptions options = small();
  options.layers[0].window = 200;
  const Cache cache(options);
  const Text text(16 * kPageTokens, options);
  Sequence sequence = cache.sequence();
  text.append_to(sequence, 8 * kPageTokens, kPageTokens);
  const std::size_t bytes = cache.nbytes();
  text.append_to(sequence, 16 * kPageTokens, kPageTokens);
  EXPECT_EQ(cache.nbytes(), bytes);
  EXPECT_LE(kernel_error(sequence, query_for(options), 200), kernel_bound(kBasisInt8));
}

TEST_P(Basis, ForksShareItAndNeverAffectEachOther) {
  const Cache cache(usual());
  const Text text(520, usual());
  const Text other(520, usual(), 2);
  std::optional<Sequence> parent = cache.sequence();
  text.append_to(*parent, 330);
  const Tokens before = Tokens::read(*parent);
  const std::size_t bytes = cache.nbytes();
  const Sequence idle = parent->fork();
  {
    Sequence same = parent->fork();
    Sequence shorter = parent->fork();
    EXPECT_EQ(cache.nbytes(), bytes);
    other.append_to(*parent, 520);
    shorter.truncate(100);
    other.append_to(shorter, 400);
    text.append_to(same, 520);
    parent.reset();
    text.expect_words_almost_exact(same, kTq4Loss);
    EXPECT_EQ(Tokens::read(shorter).slice(0, 100), before.slice(0, 100));
  }
  EXPECT_EQ(Tokens::read(idle), before);
  EXPECT_EQ(cache.nbytes(), bytes);
}

LONGFOLD_RUN_ON_EACH_DEVICE(Basis);

}  // namespace
}  // namespace longfold::test::basis_test
