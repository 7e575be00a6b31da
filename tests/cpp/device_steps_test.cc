// Steps that a device plans by itself, called or replayed. A back end on the CPU stands in for the device and its
// graph; tests/python/test_cuda_graphs.py replays real ones.
#include <random>

#include "stepping_cpu.h"
#include "tokens.h"

namespace longfold::test::device_steps_test {
namespace {

constexpr int kHeads = 1;
constexpr int kDim = 32;

CacheOptions planned_by_host(CacheOptions options) {
  options.layers[0].device = Device("cpu");
  return options;
}

class DeviceSteps : public ::testing::Test {
 protected:
  CacheOptions options_of(Format format, std::optional<std::int64_t> window = {}) const {
    return {.layers = {{format, format, window, Device(backend_)}}, .kv_heads = kHeads, .head_dim = kDim};
  }
  std::function<void()> capture(Sequence& sequence) {
    return backend_->captured([&] { out_ = sequence.step(0, q_, k_, v_).out; });
  }
  void next_token() {
    for (const Tensor* input : {&q_, &k_, &v_}) {
      const Tensor fresh = Array::normal(1, kHeads, kDim, ++seed_).tensor(DType::kF16);
      std::copy_n(fresh.data(), 2 * fresh.size(), input->data());
    }
  }

  void expect_replays_equal_steps(Sequence& sequence, Sequence& eager) {
    const std::size_t bytes_before = sequence.cache().nbytes();
    sequence.reserve(300);
    EXPECT_GT(sequence.cache().nbytes(), bytes_before);
    const auto graph = capture(sequence);
    for (int step = 0; step < 300; ++step) {
      if (step == 170) sequence.reserve(130);
      next_token();
      graph();
      ASSERT_LT(relative_error(Array(out_), Array(eager.step(0, q_, k_, v_).out)), 1e-3) << "at step " << step;
      if (step % 37 == 0 || step == 299) {
        ASSERT_EQ(Tokens::read(sequence), Tokens::read(eager)) << "at step " << step;
      }
    }
    for (Sequence* each : {&sequence, &eager}) Tokens::normal(100, kHeads, kDim, 2).append_to(*each);
    EXPECT_EQ(Tokens::read(sequence), Tokens::read(eager));
  }

  std::shared_ptr<SteppingCpu> backend_ = std::make_shared<SteppingCpu>();
  Tensor q_ = Array(1, kHeads, kDim).tensor(DType::kF16);
  Tensor k_ = Array(1, kHeads, kDim).tensor(DType::kF16);
  Tensor v_ = Array(1, kHeads, kDim).tensor(DType::kF16);
  Tensor out_;
  unsigned seed_ = 0;
};

TEST_F(DeviceSteps, ReplaysEqualOrdinarySteps) {
  for (CacheOptions options : {options_of(Format::kInt4), options_of(Format::kF16), options_of(Format::kInt8, 100)}) {
    for (const std::int64_t hot_tokens : {0, 1, 100, 128}) {
      options.hot_tokens = hot_tokens;
      options.exact_prefix = hot_tokens;
      for (const auto& [appended, kept] : {std::pair(0, 0), {63, 63}, {128, 128}, {255, 255}, {500, 450}, {500, 100}}) {
        if (options.layers[0].window && appended - kept > 64) continue;
        SCOPED_TRACE(testing::Message() << name_of(options.layers[0].keys) << ' ' << hot_tokens << ' ' << kept);
        Sequence sequence = Tokens::normal(appended, kHeads, kDim, 1).stored_in(Cache(options));
        Sequence eager = Tokens::normal(appended, kHeads, kDim, 1).stored_in(Cache(planned_by_host(options)));
        sequence.truncate(kept);
        eager.truncate(kept);
        expect_replays_equal_steps(sequence, eager);
      }
    }
  }
}

TEST_F(DeviceSteps, ReplaysAndForksLeaveEachOtherAlone) {
  Sequence sequence = Tokens::normal(250, kHeads, kDim, 1).stored_in(Cache(options_of(Format::kInt4)));
  sequence.reserve(200);
  const auto graph = capture(sequence);
  next_token();
  graph();
  Sequence fork = sequence.fork();
  EXPECT_EQ(fork.length(), 251);
  Tokens::normal(2, kHeads, kDim, 2).append_to(fork);
  const Tokens of_fork = Tokens::read(fork);
  for (int step = 1; step < 200; ++step) graph();
  EXPECT_EQ(Tokens::read(fork), of_fork);
  EXPECT_EQ(Tokens::read(sequence).last(1).k, Array(k_));
}

TEST_F(DeviceSteps, ReplaysWithoutRoomChangeNothingAndAreReported) {
  const Cache cache(options_of(Format::kInt4));
  const std::vector<std::function<void(Sequence&)>> endings{[&](Sequence& sequence) { sequence.reserve(0); },
                                                            [&](Sequence& sequence) { sequence.truncate(1); },
                                                            [&](Sequence& sequence) { sequence.step(0, q_, k_, v_); },
                                                            [&](Sequence& sequence) { sequence = cache.sequence(); }};
  for (const auto& end : endings) {
    Sequence sequence = cache.sequence();
    sequence.reserve(5);
    const auto graph = capture(sequence);
    graph();
    end(sequence);
    const std::int64_t length = sequence.length();
    graph();
    expect_error<InvalidArgument>([&] { cache.check(); }, "no reserved room");
    EXPECT_EQ(sequence.length(), length);
  }
  EXPECT_EQ(cache.nbytes(), 0);
}

TEST_F(DeviceSteps, OneGraphServesEveryLaterReservation) {
  const CacheOptions options = options_of(Format::kInt4);
  Sequence sequence = Cache(options).sequence();
  Sequence eager = Cache(planned_by_host(options)).sequence();
  sequence.reserve(1);
  const auto graph = capture(sequence);
  for (const int appended : {0, 3000, 10, 5000}) {
    for (Sequence* each : {&sequence, &eager}) {
      Tokens::normal(appended, kHeads, kDim, 1).append_to(*each);
      each->truncate(each->length() * 3 / 4);
      each->step(0, q_, k_, v_);
    }
    sequence.reserve(70);
    for (int step = 0; step < 70; ++step) {
      next_token();
      graph();
      ASSERT_LT(relative_error(Array(out_), Array(eager.step(0, q_, k_, v_).out)), 1e-3) << appended << ' ' << step;
    }
  }
  EXPECT_EQ(Tokens::read(sequence), Tokens::read(eager));
}

TEST_F(DeviceSteps, CallsTakeNoMoreMemoryAndSendLittle) {
  for (CacheOptions options : {options_of(Format::kInt4), options_of(Format::kF16), options_of(Format::kInt4, 1000)}) {
    if (!options.layers[0].window) options.capacity = {.tokens = 10'640};
    Sequence sequence = Tokens::normal(10'000, kHeads, kDim, 1).stored_in(Cache(options));
    Sequence eager = Tokens::normal(10'000, kHeads, kDim, 1).stored_in(Cache(planned_by_host(options)));
    sequence.attend(0, q_);
    backend_->steps_taken = 0;
    backend_->patches_sent = 0;
    for (int step = 0; step < 640; ++step) {
      for (Sequence* each : {&sequence, &eager}) each->step(0, q_, k_, v_);
      ASSERT_EQ(sequence.cache().nbytes(), eager.cache().nbytes()) << "at step " << step;
      ASSERT_EQ(sequence.length(), eager.length());
    }
    EXPECT_EQ(backend_->steps_taken, 640);
    EXPECT_LT(backend_->patches_sent, 200);
  }
}

TEST_F(DeviceSteps, RandomHistoriesWithFailuresEqualThoseThatTheHostPlans) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must be repeatable.
  const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };
  for (int history = 0; history < 24; ++history) {
    CacheOptions options = options_of(history % 2 == 0 ? Format::kInt4 : Format::kF16,
                                      history % 3 == 0 ? std::optional(1 + below(200)) : std::nullopt);
    options.hot_tokens = below(140);
    options.exact_prefix = below(70);
    const std::array caches{Cache(options), Cache(planned_by_host(options))};
    std::array<std::vector<Sequence>, 2> rows;
    for (int i = 0; i < 6; ++i) rows.at(i % 2).push_back(caches.at(i % 2).sequence());
    for (int turn = 0; turn < 500; ++turn) {
      SCOPED_TRACE(testing::Message() << "history " << history << ", turn " << turn);
      const Tokens tokens = Tokens::normal(3, kHeads, kDim, ++seed_);
      const std::int64_t kind = below(60);
      const std::int64_t row = below(3);
      const std::int64_t amount = below(200);
      const auto act = [&](int side) {
        std::vector<Sequence>& own = rows.at(side);
        const Tensor k = tokens.k.tensor(DType::kF16);
        if (kind == 0) Tokens::normal(amount, kHeads, kDim, seed_).append_to(own[row]);
        if (kind == 1) own[row] = own[amount % 3].fork();
        if (kind == 2) own[row].truncate(std::max<std::int64_t>(own[row].length() - amount, 0));
        if (kind == 3 && side == 0) own[row].reserve(amount);
        const std::array<BatchEntry, 3> batch{{{own[0], 1}, {own[1], 1}, {own[2], 1}}};
        if (kind < 8) return Array(caches.at(side).attend(0, batch, k, {{}, false}).out);
        return Array(caches.at(side).step(0, batch, k, k, tokens.v.tensor(DType::kF16)).out);
      };
      if (kind >= 8 && below(10) == 0) {
        const std::size_t bytes = caches[0].nbytes();
        backend_->calls_until_failure = static_cast<int>(below(3));
        try {
          act(0);
          backend_->calls_until_failure = -1;
          act(1);
        } catch (const OutOfMemory&) {
          ASSERT_LE(caches[0].nbytes(), bytes);
        }
      }
      std::array<std::optional<Array>, 2> outs;
      for (const int side : {0, 1}) {
        try {
          outs.at(side) = act(side);
        } catch (const InvalidArgument& refusal) {
          ASSERT_NE(std::string(refusal.what()).find("window"), std::string::npos) << refusal.what();
        }
      }
      const auto& [got, want] = outs;
      ASSERT_EQ(got.has_value(), want.has_value());
      if (got && want && *got != *want) {
        ASSERT_LT(relative_error(*got, *want), 1e-3);
      }
    }
    for (int row = 0; row < 3; ++row) EXPECT_EQ(Tokens::read(rows[0][row]), Tokens::read(rows[1][row]));
  }
}

TEST_F(DeviceSteps, ReplaysRefuseWhatTheyCannotServe) {
  const auto refused = expect_error<InvalidArgument>;
  Sequence sequence = Cache(options_of(Format::kInt4)).sequence();
  refused([&] { capture(sequence); }, "needs a reserve()");
  refused([&] { sequence.reserve(-1); }, "from 0 to 65536");
  refused([&] { Cache(options_of(Format::kBasisTq4)).sequence().reserve(1); }, "basis format");
  refused([&] { Cache(planned_by_host(options_of(Format::kInt4))).sequence().reserve(1); }, "layer 0 is on cpu");
  sequence.reserve(1);
  const auto refused_in_graph = [&](const std::function<void()>& call, const std::string& message) {
    expect_error<DeviceError>([&] { backend_->captured(call); }, message);
  };
  refused_in_graph([&] { sequence.append(0, k_, v_); }, "only step can be captured");
  refused_in_graph([&] { sequence.attend(0, q_, {{}, false}); }, "only step can be captured");
  refused_in_graph([&] { sequence.reserve(1); }, "before the capture");
  k_ = Array(1, kHeads, kDim).tensor();
  refused([&] { capture(sequence); }, "f16 and f16");
  k_ = Array(2, kHeads, kDim).tensor();
  refused([&] { capture(sequence); }, "one token, not 2");
}

}  // namespace
}  // namespace longfold::test::device_steps_test
