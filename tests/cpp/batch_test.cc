// A call on a ragged batch does what a call on each of its sequences does, and does all of it or nothing.
#include <numeric>

#include "basis_support.h"
#include "tokens.h"

namespace longfold::test::batch_test {
namespace {

using enum Format;
using Counts = std::vector<std::int64_t>;

constexpr int kHeads = 2;
constexpr int kQueryHeads = 4 * kHeads;
constexpr int kDim = 128;

std::int64_t sum_of(const Counts& counts) { return std::accumulate(counts.begin(), counts.end(), std::int64_t{0}); }

std::vector<BatchEntry> batch_of(std::vector<Sequence>& sequences, const Counts& counts) {
  std::vector<BatchEntry> batch;
  batch.reserve(counts.size());
  for (std::size_t i = 0; i < counts.size(); ++i) batch.push_back({sequences[i], counts[i]});
  return batch;
}

/// An empty sequence, a short one, and a long one with two forks that share its unfilled last page.
std::vector<Sequence> family_in(const Cache& cache) {
  std::vector<Sequence> sequences;
  sequences.push_back(cache.sequence());
  sequences.push_back(Tokens::normal(30, kHeads, kDim, 1).stored_in(cache));
  sequences.push_back(Tokens::normal(310, kHeads, kDim, 2).stored_in(cache));
  sequences.push_back(sequences[2].fork());
  sequences.push_back(sequences[2].fork());
  return sequences;
}

/// The same sequences in two caches: one served in batches, the other one sequence at a time.
class Twins {
 public:
  Twins(const CacheOptions& options, std::optional<Device> home, DType dtype)
      : layer_(options.layers[0]), home_(std::move(home)), dtype_(dtype), cache_(options), separate_cache_(options) {}

  void append(const Counts& counts) {
    const Tokens chunk = Tokens::normal(sum_of(counts), kHeads, kDim, ++seed_);
    const Counts ids = mixed_ids(chunk.count(), 3);
    cache_.append(0, batch_of(batched_, counts), placed(chunk.k), placed(chunk.v), ids);
    for_each_share(counts, [&](std::size_t i, std::int64_t first) {
      const Tokens own = chunk.slice(first, counts[i]);
      separate_[i].append(0, own.k.tensor(), own.v.tensor(), std::span(ids).subspan(first, counts[i]));
    });
    expect_same_tokens();
  }

  void attend(const Counts& counts, AttendOptions options = {}) {
    options.return_lse = true;
    const Array q = Array::normal(sum_of(counts), kQueryHeads, kDim, ++seed_).rounded(dtype_);
    const Attention got = cache_.attend(0, batch_of(batched_, counts), placed(q), options);
    for_each_share(counts, [&](std::size_t i, std::int64_t first) {
      expect_share(got, first, q.slice(first, counts[i]), Tokens::read(separate_[i]), separate_[i].length(), options);
    });
  }

  void step(const Counts& counts) {
    const Tokens chunk = Tokens::normal(sum_of(counts), kHeads, kDim, ++seed_);
    const Array q = Array::normal(sum_of(counts), kQueryHeads, kDim, ++seed_).rounded(dtype_);
    const Counts ids = mixed_ids(chunk.count(), 3);
    const Attention got = cache_.step(0, batch_of(batched_, counts), placed(q), placed(chunk.k), placed(chunk.v),
                                      {.return_lse = true}, ids);
    for_each_share(counts, [&](std::size_t i, std::int64_t first) {
      const Array own_q = q.slice(first, counts[i]);
      const Tokens own = chunk.slice(first, counts[i]);
      const Tokens seen = Tokens::read(separate_[i]).followed_by(own);
      separate_[i].step(0, placed(own_q), placed(own.k), placed(own.v), {}, std::span(ids).subspan(first, counts[i]));
      expect_share(got, first, own_q, seen, separate_[i].length(), {});
    });
    expect_same_tokens();
  }

 private:
  static void for_each_share(const Counts& counts, const std::function<void(std::size_t, std::int64_t)>& visit) {
    std::int64_t first = 0;
    for (std::size_t i = 0; i < counts.size(); first += counts[i++]) {
      SCOPED_TRACE("sequence " + std::to_string(i) + " of " + ::testing::PrintToString(counts));
      visit(i, first);
    }
  }

  Tensor placed(const Array& x) const { return home_ ? x.tensor(dtype_).to(*home_) : x.tensor(dtype_); }

  void expect_share(const Attention& got, std::int64_t first, const Array& q, const Tokens& seen, std::int64_t length,
                    const AttendOptions& options) const {
    if (q.tokens == 0) return;
    const Positions positions{options.query_position.value_or(length - q.tokens), length - seen.count(),
                              layer_.window.value_or(INT32_MAX)};
    const Expected want = attention_in_float64(q, seen.k, seen.v, positions, options);
    EXPECT_LE(worst_token_error(Array(got.out).slice(first, q.tokens), want.out),
              kernel_bound(dtype_, is_quantized(layer_.keys)));
    EXPECT_LE(worst_token_error(Array(got.lse).slice(first, q.tokens), want.lse), kernel_bound(layer_.keys));
  }

  void expect_same_tokens() const {
    for (std::size_t i = 0; i < batched_.size(); ++i) {
      EXPECT_EQ(batched_[i].length(), separate_[i].length()) << "sequence " << i;
      EXPECT_EQ(Tokens::read(batched_[i]), Tokens::read(separate_[i])) << "sequence " << i;
    }
    EXPECT_EQ(cache_.nbytes(), separate_cache_.nbytes());
  }

  LayerOptions layer_;
  std::optional<Device> home_;
  DType dtype_;
  Cache cache_;
  Cache separate_cache_;
  std::vector<Sequence> batched_ = family_in(cache_);
  std::vector<Sequence> separate_ = family_in(separate_cache_);
  unsigned seed_ = 10;
};

class RaggedBatch : public OnEachDevice {
 protected:
  /// With and without quantizing, a basis, a window, and arguments that lie on the device in the type of the exact
  /// tokens.
  static void in_each_setting(const std::function<void(Twins&)>& use) {
    for (const Format format : {kF16, kInt4, kBasisTq4}) {
      for (const bool has_window : {false, true}) {
        SCOPED_TRACE(std::string(name_of(format)) + (has_window ? " with a window" : ""));
        CacheOptions options = one_layer(format, kHeads, kDim);
        options.hot_tokens = 16;
        options.layers[0].rope.emplace();
        if (has_window) options.layers[0].window = 150;
        const bool on_device = has_window == (format == kF16);
        Twins twins(options, on_device ? std::optional(device()) : std::nullopt, on_device ? DType::kF16 : DType::kF32);
        use(twins);
      }
    }
  }
};

TEST_P(RaggedBatch, AppendAndAttendEqualSeparateCalls) {
  in_each_setting([](Twins& twins) {
    for (const Counts& counts : {Counts{0, 1, 1, 1, 0}, {200, 0, 5, 70, 1}, {1, 1, 1, 1, 1}, {0, 0, 0, 0, 0}, {}}) {
      twins.append(counts);
      twins.attend(counts);
    }
  });
}

TEST_P(RaggedBatch, StepEqualsSeparateCalls) {
  in_each_setting([](Twins& twins) {
    for (const Counts& counts : {Counts{0, 1, 1, 1, 0}, {220, 0, 5, 70, 1}, {1, 1, 1, 1, 1}, {0, 0, 0, 0, 0}, {}}) {
      twins.step(counts);
    }
  });
}

TEST_P(RaggedBatch, OptionsApplyToEverySequence) {
  Twins twins(one_layer(kInt4, kHeads, kDim), std::nullopt, DType::kF32);
  twins.attend({0, 9, 1, 0, 3}, {{.scale = 0.2F, .softcap = 3.0F, .sink_logits = {9, 0, -3, 5, 4, 7, 1, 2}}});
  twins.attend({0, 40, 1, 0, 3}, {{}, false});
  twins.attend({0, 9, 1, 0, 3}, {{}, true, 20});
}

/// Sequences that must be the same after each failure.
class Family {
 public:
  explicit Family(const CacheOptions& options) : cache(options) {
    for (const Sequence& sequence : sequences) before_.push_back(Tokens::read(sequence));
  }

  void expect_unchanged() const {
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      EXPECT_EQ(sequences[i].length(), before_[i].count()) << "sequence " << i;
      EXPECT_EQ(Tokens::read(sequences[i]), before_[i]) << "sequence " << i;
    }
    EXPECT_EQ(cache.nbytes(), bytes_);
  }

  void expect_writes_refused(const std::vector<BatchEntry>& batch, const Tokens& chunk,
                             const std::string& cause) const {
    const Tensor q = Array(chunk.count(), kQueryHeads, kDim).tensor();
    expect_error<InvalidArgument>([&] { cache.append(0, batch, chunk.k.tensor(), chunk.v.tensor()); }, cause);
    expect_error<InvalidArgument>([&] { cache.step(0, batch, q, chunk.k.tensor(), chunk.v.tensor()); }, cause);
    expect_unchanged();
  }

  void expect_attend_refused(const std::vector<BatchEntry>& batch, std::int64_t queries,
                             const std::string& cause) const {
    expect_error<InvalidArgument>([&] { cache.attend(0, batch, Array(queries, kQueryHeads, kDim).tensor()); }, cause);
  }

  Cache cache;
  std::vector<Sequence> sequences = family_in(cache);

 private:
  std::vector<Tokens> before_;
  std::size_t bytes_ = cache.nbytes();
};

TEST_P(RaggedBatch, ARepeatedOrForeignSequenceIsRefused) {
  Family family(one_layer(kInt4, kHeads, kDim));
  Sequence foreign = Cache(one_layer(kInt4, kHeads, kDim)).sequence();
  Sequence& own = family.sequences[2];
  const Tokens chunk = Tokens::normal(3, kHeads, kDim, 3);
  family.expect_writes_refused({{own, 1}, {family.sequences[1], 1}, {own, 1}}, chunk, "is in the batch twice");
  family.expect_writes_refused({{own, 2}, {foreign, 1}}, chunk, "sequence 1 of the batch belongs to another cache");
  family.expect_attend_refused({{own, 2}, {foreign, 1}}, 3, "sequence 1 of the batch belongs to another cache");
  EXPECT_EQ(foreign.length(), 0);
}

TEST_P(RaggedBatch, WrongCountsAreRefused) {
  Family family(one_layer(kInt4, kHeads, kDim));
  const Tokens chunk = Tokens::normal(3, kHeads, kDim, 3);
  for (const auto& [counts, cause] : {std::pair{Counts{0, 1, 1}, "counts add up to 2"},
                                      {{0, 2, 2}, "counts add up to 4"},
                                      {{0, 4, -1}, "cannot take -1 tokens"},
                                      {{INT64_MAX, INT64_MAX, 5}, "the limit is"}}) {
    family.expect_writes_refused(batch_of(family.sequences, counts), chunk, cause);
    family.expect_attend_refused(batch_of(family.sequences, counts), 3, cause);
  }
  family.expect_attend_refused(batch_of(family.sequences, {0, 31, 1}), 32, "holds only 30 tokens");
}

TEST_P(RaggedBatch, ANanInTheLastShareChangesNoSequence) {
  Family family(one_layer(kInt4, kHeads, kDim));
  Tokens chunk = Tokens::normal(302, kHeads, kDim, 3);
  chunk.v.at(301, 1, 5) = NAN;
  family.expect_writes_refused(batch_of(family.sequences, {200, 0, 100, 1, 1}), chunk, "v[301, 1, 5] is NaN");
}

TEST_P(RaggedBatch, NoRoomForTheLastShareChangesNoSequence) {
  CacheOptions options = one_layer(kF16, kHeads, kDim);
  options.layers[0].device = own_device(GetParam(), {.memory_limit = std::size_t{3} << 20});
  Family family(options);
  const Tokens chunk = Tokens::normal(4100, kHeads, kDim, 3);
  const std::vector<BatchEntry> batch = batch_of(family.sequences, {70, 0, 29, 1, 4000});
  const Tensor k = chunk.k.tensor();
  const Tensor v = chunk.v.tensor();
  expect_error<OutOfMemory>([&] { family.cache.append(0, batch, k, v); }, "memory_limit");
  expect_error<OutOfMemory>([&] { family.cache.step(0, batch, k, k, v); }, "memory_limit");
  family.expect_unchanged();

  const Tokens few = chunk.slice(0, 2);
  family.cache.append(0, batch_of(family.sequences, {0, 0, 0, 1, 1}), few.k.tensor(), few.v.tensor());
  EXPECT_EQ(Tokens::read(family.sequences[4]), Tokens::read(family.sequences[2]).followed_by(few.last(1)));
}

LONGFOLD_RUN_ON_EACH_DEVICE(RaggedBatch);

}  // namespace
}  // namespace longfold::test::batch_test
