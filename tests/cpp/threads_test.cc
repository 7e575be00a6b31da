// Sequences of one cache on several threads. `./dev threads` runs these under ThreadSanitizer.
#include <atomic>
#include <future>
#include <thread>

#include "scratch_file.h"
#include "tokens.h"

namespace longfold::test::threads_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;

Tokens some_tokens(std::int64_t count, unsigned seed) { return Tokens::normal(count, kHeads, kDim, seed); }

class Threads : public OnEachDevice {};

TEST_P(Threads, WorkOnDifferentSequencesAtOnce) {
  constexpr int kThreads = 4;
  const Tensor query = Array::normal(1, 4 * kHeads, kDim, 1).tensor();
  for (const Format format : {kInt4, kBasisTq4}) {
    const Cache cache(one_layer(format, kHeads, kDim));
    const Sequence parent = some_tokens(300, 0).stored_in(cache);
    const std::size_t bytes = cache.nbytes();
    const auto generate = [&](Sequence sequence, unsigned seed) {
      const ScratchFile file;
      Array outputs(0, 4 * kHeads, kDim);
      for (unsigned round = 0; round < 8; ++round) {
        const Tokens tokens = some_tokens(41, 100 * seed + round);
        tokens.slice(0, 40).append_to(sequence);
        const Tokens last = tokens.last(1);
        outputs = outputs.followed_by(Array(sequence.step(0, query, last.k.tensor(), last.v.tensor()).out));
        sequence.truncate(sequence.length() - 3);
        if (round != 4) continue;
        sequence.save(file.path());
        sequence = cache.load(file.path());
      }
      return std::pair(outputs, Tokens::read(sequence));
    };

    std::vector<std::future<std::pair<Array, Tokens>>> threads(kThreads);
    for (int i = 0; i < kThreads; ++i) threads[i] = std::async(std::launch::async, generate, parent.fork(), i + 1);
    for (int i = 0; i < kThreads; ++i) {
      const auto [outputs, stored] = threads[i].get();
      const auto [outputs_alone, stored_alone] = generate(parent.fork(), i + 1);
      EXPECT_EQ(stored, stored_alone);
      // Which buffers the pages land in may change how the keys are split, and so the rounding.
      EXPECT_LE(worst_token_error(outputs, outputs_alone), kernel_bound(format));
    }
    EXPECT_EQ(cache.nbytes(), bytes);
  }
}

/// Nothing but the page's own count of owners orders the other thread's last read before this one's write.
TEST_P(Threads, APageThatAnotherThreadLetGoIsWrittenInPlace) {
  const Tokens first = some_tokens(10, 1);
  const Tokens more = some_tokens(5, 2);
  const Cache cache(one_layer(kF16, kHeads, kDim));
  Sequence sequence = first.stored_in(cache);
  std::atomic<bool> has_let_go = false;
  const std::jthread other([&, fork = std::optional(sequence.fork())]() mutable {
    EXPECT_EQ(Tokens::read(*fork), first);
    fork.reset();
    has_let_go.store(true, std::memory_order_relaxed);
  });
  while (!has_let_go.load(std::memory_order_relaxed)) std::this_thread::yield();
  more.append_to(sequence);
  EXPECT_EQ(Tokens::read(sequence), first.followed_by(more));
}

LONGFOLD_RUN_ON_EACH_DEVICE(Threads);

}  // namespace
}  // namespace longfold::test::threads_test
