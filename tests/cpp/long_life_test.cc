// What must not drift as a cache is used for long: its bytes, its pages and the heap. And a cache with a capacity.
#include <random>

#include "heap.h"
#include "tokens.h"

namespace longfold::test::long_life_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;

class LongLife : public OnEachDevice {
 protected:
  static std::size_t bytes_of_straight_appends(Format format, std::int64_t length) {
    const Cache cache(one_layer(format, kHeads, kDim));
    const Sequence sequence = Tokens::normal(length, kHeads, kDim, 1).stored_in(cache);
    return cache.nbytes();
  }
};

TEST_P(LongLife, TwoThousandBeamStepsLeaveTheBytesOfStraightAppends) {
  constexpr int kBeams = 3;
  const Tokens token = Tokens::normal(kBeams, kHeads, kDim, 1);
  const std::array tensors{token.k.tensor(), token.v.tensor()};
  const Cache cache(one_layer(kInt4, kHeads, kDim));
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run takes the same path.
  std::vector<Sequence> beams;
  beams.push_back(cache.sequence());
  for (int step = 0; step < 2000; ++step) {
    std::vector<Sequence> next;
    std::vector<BatchEntry> batch;
    next.reserve(kBeams);
    batch.reserve(kBeams);
    for (int beam = 0; beam < kBeams; ++beam)
      batch.push_back({next.emplace_back(beams[random() % beams.size()].fork()), 1});
    beams = std::move(next);
    cache.append(0, batch, tensors[0], tensors[1]);
  }
  beams.erase(beams.begin() + 1, beams.end());
  EXPECT_EQ(cache.nbytes(), bytes_of_straight_appends(kInt4, 2000));
}

TEST_P(LongLife, TwoThousandDraftStepsLeaveTheBytesOfStraightAppends) {
  const Tokens draft = Tokens::normal(5, kHeads, kDim, 1);
  const std::array tensors{draft.k.tensor(), draft.v.tensor()};
  for (const Format format : {kF16, kBasisTq4}) {
    const Cache cache(one_layer(format, kHeads, kDim));
    Sequence sequence = cache.sequence();
    for (int step = 0; step < 2000; ++step) {
      sequence.append(0, tensors[0], tensors[1]);
      sequence.truncate(sequence.length() - step * 7 % 5);
    }
    EXPECT_LE(cache.nbytes(), 1.01 * bytes_of_straight_appends(format, sequence.length())) << name_of(format);
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(LongLife);

CacheOptions small_heads(Format format, std::optional<std::int64_t> window = std::nullopt) {
  return {.layers = {{format, format, window, Device("cpu")}}, .kv_heads = 1, .head_dim = 16};
}

TEST(LongLifeOnCpu, NothingGrowsOverAHundredThousandSteps) {
  const Tokens draft = Tokens::normal(2, 1, 16, 1);
  const std::array tensors{draft.k.tensor(), draft.k.tensor(), draft.v.tensor()};
  const Cache cache(small_heads(kBasisTq4, 200));
  Sequence sequence = cache.sequence();
  const auto peaks_over = [&](int steps) {
    std::pair<std::size_t, std::int64_t> peaks{0, INT64_MIN};
    for (int step = 0; step < steps; ++step) {
      Sequence next = sequence.fork();
      next.step(0, tensors[0], tensors[1], tensors[2]);
      next.truncate(next.length() - 1);
      sequence = std::move(next);
      peaks = {std::max(peaks.first, cache.reserved_bytes()), std::max(peaks.second, live_heap_bytes())};
    }
    return peaks;
  };
  const auto [early_reserved, early_heap] = peaks_over(5000);
  const auto [late_reserved, late_heap] = peaks_over(95'000);
  EXPECT_EQ(sequence.length(), 100'000);
  EXPECT_LE(late_reserved, early_reserved);
  EXPECT_LE(late_heap, early_heap + 1024);  // The allocator rounds sizes as it likes.
}

TEST(LongLifeOnCpu, AMillionTokensTakeTenTimesTheBytesOfAHundredThousand) {
  const Tokens chunk = Tokens::normal(4000, 1, 16, 1);
  const Cache cache(small_heads(kInt4));
  Sequence sequence = cache.sequence();
  const auto bytes_a_token_at = [&](std::int64_t length) {
    while (sequence.length() < length) chunk.append_to(sequence);
    EXPECT_LE(cache.reserved_bytes(), 1.13 * cache.nbytes());
    return static_cast<double>(cache.nbytes()) / static_cast<double>(length);
  };
  const double early = bytes_a_token_at(100'000);
  EXPECT_NEAR(bytes_a_token_at(1'000'000), early, 0.01 * early);
  EXPECT_LE(kernel_error(sequence, Array::normal(1, 1, 16, 1)), kernel_bound(kInt4));
}

TEST(Capacity, HoldsWhatItPromisesInNoMoreThanItsBytes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run takes the same path.
  const auto pick = [&](std::initializer_list<std::int64_t> all) { return all.begin()[random() % all.size()]; };
  const Tokens tokens = Tokens::normal(1500, 1, 16, 1);
  for (int round = 0; round < 200; ++round) {
    SCOPED_TRACE(round);
    CacheOptions options = small_heads(std::array{kF16, kInt4, kBasisTq2}.at(round % 3), pick({1, 100, 5000}));
    options.hot_tokens = pick({0, 1, 64, 65, 128});
    options.exact_prefix = pick({0, 4, 100});
    const std::int64_t length = pick({1, 64, 200, 256, 1000, 1500});
    options.capacity = {.tokens = length, .sequences = 2};
    const Cache cache(options);
    std::array sequences{cache.sequence(), cache.sequence()};
    while (sequences[1].length() < length) {
      const Tokens chunk = tokens.slice(0, std::min(pick({1, 63, 64, 200, 700}), length - sequences[1].length()));
      const std::array ways_back{sequences[0].fork(), sequences[1].fork()};
      for (Sequence& sequence : sequences) sequence.step(0, chunk.k.tensor(), chunk.k.tensor(), chunk.v.tensor());
      ASSERT_LE(cache.reserved_bytes(), cache.max_bytes(0));
    }
  }
}

TEST(Capacity, RefusesMoreAndChangesNothing) {
  CacheOptions options = small_heads(kInt4);
  EXPECT_FALSE(Cache(options).max_bytes(0));
  options.capacity = {.tokens = 100'000};
  const Cache cache(options);
  const Tokens chunk = Tokens::normal(1000, 1, 16, 1);
  Sequence sequence = cache.sequence();
  while (sequence.length() < 100'000) chunk.append_to(sequence);
  EXPECT_LE(cache.max_bytes(0), 1.02 * cache.nbytes());
  expect_error<OutOfMemory>([&] { chunk.append_to(sequence); }, "reached its capacity");
  EXPECT_EQ(sequence.length(), 100'000);

  options.capacity = {.tokens = 0};
  expect_error<InvalidArgument>([&] { const Cache refused(options); }, "max_tokens must be from 1");
  options.capacity = {.tokens = 1'000'000'000, .sequences = 1000};
  expect_error<InvalidArgument>([&] { const Cache refused(options); }, "max_sequences must be from 1 to 68");
}

}  // namespace
}  // namespace longfold::test::long_life_test
