// Memory goes back after a burst of sequences or a deep truncation.
#include <fstream>
#include <list>

#include "tokens.h"

namespace longfold::test::memory_back_test {
namespace {

constexpr int kHeads = 8;
constexpr int kDim = 128;
constexpr std::size_t kMegabyte = std::size_t{1} << 20;

std::int64_t resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "RssAnon:") continue;
  std::int64_t kilobytes = 0;
  status >> kilobytes;
  return 1024 * kilobytes;
}

class MemoryGoesBack : public OnEachDevice {
 protected:
  void SetUp() override {
    if (std::ranges::count(device_names(), GetParam()) == 0) GTEST_SKIP() << "no such GPU";
  }

  /// The same tokens for each of so many sequences, or as many times over.
  static std::array<Tensor, 2> repeated(const Tokens& token, std::int64_t count) {
    const auto repeat = [&](const Array& x) {
      return x.tensor(DType::kF16).to(device()).as_strided({count, kHeads, kDim}, {0, kDim, 1});
    };
    return {repeat(token.k), repeat(token.v)};
  }

  /// On the CPU, the process must shrink by what the cache says that it has given up.
  static void expect_release(const Cache& cache, const std::function<void()>& release) {
    const auto reserved = static_cast<double>(cache.reserved_bytes());
    const std::int64_t resident = resident_bytes();
    release();
    EXPECT_GE(cache.reserved_bytes(), cache.nbytes());
    if (GetParam() != "cpu") return;
    EXPECT_GE(resident - resident_bytes(), 0.8 * (reserved - static_cast<double>(cache.reserved_bytes())));
  }
};

using BurstGoesBack = MemoryGoesBack;

TEST_P(BurstGoesBack, ThoughThePagesOfItsSequencesAreInterleaved) {
  const Cache cache(one_layer(Format::kInt4, kHeads, kDim));
  constexpr int kSequences = 200;
  std::list<Sequence> sequences;
  std::vector<BatchEntry> batch;
  batch.reserve(kSequences);
  for (int i = 0; i < kSequences; ++i) batch.push_back({sequences.emplace_back(cache.sequence()), 64});
  for (unsigned round = 0; round < 6; ++round) {
    const auto [keys, values] = repeated(Tokens::normal(1, kHeads, kDim, round), kSequences * 64);
    cache.append(0, batch, keys, values);
  }
  ASSERT_GT(cache.reserved_bytes(), 180 * kMegabyte);
  const Tokens before = Tokens::read(sequences.front());

  expect_release(cache, [&] { sequences.remove_if([i = 0](const Sequence&) mutable { return i++ % 20 != 0; }); });
  EXPECT_LE(cache.reserved_bytes(), 2 * cache.nbytes());

  // The pages that were given up serve again, and their neighbours have lost nothing.
  const Tokens more = Tokens::normal(3000, kHeads, kDim, 9);
  EXPECT_EQ(Tokens::read(more.stored_in(cache)),
            Tokens::read(more.stored_in(Cache(one_layer(Format::kInt4, kHeads, kDim)))));
  for (const Sequence& sequence : sequences) EXPECT_EQ(Tokens::read(sequence), before);
  sequences.clear();
  EXPECT_EQ(cache.reserved_bytes(), 0U);
}

// A WebGPU buffer is freed only whole, and a dispatch binds too few for them to be small.
INSTANTIATE_TEST_SUITE_P(, BurstGoesBack, ::testing::Values("cpu", "cuda"),
                         [](const auto& entry) { return entry.param; });

TEST_P(MemoryGoesBack, AfterADeepTruncationOfOneLongAppend) {
  const Cache cache(one_layer(Format::kF16, kHeads, kDim));
  Sequence sequence = cache.sequence();
  const Tokens start = Tokens::normal(500, kHeads, kDim, 1);
  start.append_to(sequence);
  const Tokens token = Tokens::normal(1, kHeads, kDim, 2);
  const auto [keys, values] = repeated(token, 30'000);
  sequence.append(0, keys, values);
  const std::size_t reserved = cache.reserved_bytes();
  expect_release(cache, [&] { sequence.truncate(1000); });
  EXPECT_LE(cache.reserved_bytes(), reserved / 10);
  EXPECT_EQ(Tokens::read(sequence).slice(0, 500), start);
  EXPECT_EQ(Tokens::read(sequence).last(1), token);
}

INSTANTIATE_TEST_SUITE_P(, MemoryGoesBack, ::testing::Values("cpu", "cuda", "webgpu"),
                         [](const auto& entry) { return entry.param; });

}  // namespace
}  // namespace longfold::test::memory_back_test
