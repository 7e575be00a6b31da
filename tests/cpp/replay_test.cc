// What the host plans for captured steps, and what it makes of their replays. A back end on the CPU stands in for the
// graph; tests/python/test_cuda_graphs.py replays real ones.
#include "ops/replay.h"

#include "common/numbers.h"
#include "ops/host_backend.h"
#include "tokens.h"

namespace longfold::test {
namespace {

constexpr int kHeads = 1;
constexpr int kDim = 32;

class ReplayingCpu final : public core::HostBackend, core::Replayer {
 public:
  ReplayingCpu() : HostBackend({"replaying", "cpu", ""}, {}) {}

  /// Returns the graph of one step.
  std::function<void()> captured(const std::function<void()>& step) {
    is_capturing_ = true;
    const std::shared_ptr<void> ends(nullptr, [this](void*) { is_capturing_ = false; });
    step();
    return std::move(graph_);
  }

 private:
  core::Replayer* replayer() override { return this; }
  bool is_capturing() override { return is_capturing_; }
  int read_counter(core::Buffer& counter) override { return core::read_as<std::int32_t>(counter.host()); }
  void stop_counter(core::Buffer& counter) noexcept override {
    core::write_as(counter.host(), core::ReplayCall::kStopped);
  }

  void capture(const core::ReplayCall& call) override {
    core::ReplayedSequence sequence = call.sequences[0];
    for (core::Stretch& stretch : sequence.stretches) {  // A graph keeps no page alive.
      for (core::Span& span : stretch.prefix) span.page.reset();
      for (core::Span& span : stretch.hot) span.page.reset();
    }
    graph_ = [this, call, sequence, item = call.attend.items[0]] { replay(call, sequence, item); };
  }

  void replay(const core::ReplayCall& call, const core::ReplayedSequence& sequence, core::AttendItem item) {
    const int step = read_counter(*sequence.counter);
    if (step >= sequence.steps()) {
      core::write_as(call.fault_flag->host(), core::ReplayCall::kNoStepLeft);
      return;
    }
    core::write_as(sequence.counter->host(), step + 1);
    core::Stretch stretch = std::ranges::upper_bound(sequence.stretches, step, {}, &core::Stretch::first_step)[-1];
    core::Span& target = stretch.hot.empty() ? stretch.prefix.back() : stretch.hot.back();
    target.count += step - stretch.first_step;
    write({call.exact.keys, kHeads, &call.keys, std::array{core::WriteJob{target.keys, target.count - 1, 1}}});
    write({call.exact.values, kHeads, &call.values, std::array{core::WriteJob{target.values, target.count - 1, 1}}});
    item.position = stretch.position();
    item.runs = call.runs(stretch);
    core::AttendCall attention = call.attend;
    attention.items = {&item, 1};
    attend(attention);
    if (stretch.aged == nullptr || step != stretch.first_step + stretch.steps - 1) return;
    for (const core::SideFormat* side : {&call.cold.keys, &call.cold.values}) {
      const core::WriteJob job{stretch.aged->side(side->side), 0, core::kPageTokens, 0,
                               stretch.hot[0].side(side->side)};
      write({*side, kHeads, nullptr, {&job, 1}});
    }
  }

  std::size_t head_bytes(const core::SideFormat& format) const override { return cpu_->head_bytes(format); }
  void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) const override {
    cpu_->to_plain(format, head, plain);
  }
  void write(const core::WriteCall& call) override { cpu_->write(call); }
  void attend(const core::AttendCall& call) override { cpu_->attend(call); }
  void from_plain(const core::SideFormat& /*format*/, const std::byte* /*plain*/, std::byte* /*head*/) const override {
    FAIL();
  }
  void subtract_basis(const core::BasisCall& /*call*/) override { FAIL(); }
  void merge(const core::MergeCall& /*call*/) override { FAIL(); }
  void expand(const core::ExpandCall& /*call*/) override { FAIL(); }
  void sum_words(const core::SumCall& /*call*/) override { FAIL(); }
  void delta_forward(const core::DeltaCall& /*call*/, const DeltaOutputs& /*outputs*/) override { FAIL(); }
  void delta_backward(const core::DeltaCall& /*call*/, const DeltaOutputs& /*upstream*/,
                      const DeltaInputs& /*gradients*/) override {
    FAIL();
  }

  std::shared_ptr<core::Backend> cpu_ = Device("cpu").backend();
  bool is_capturing_ = false;
  std::function<void()> graph_;
};

class Replays : public ::testing::Test {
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

  void expect_replays_equal_steps(Sequence& sequence) {
    Sequence eager = sequence.fork();
    const std::size_t bytes_before = sequence.cache().nbytes();
    sequence.reserve(300);
    EXPECT_GT(sequence.cache().nbytes(), bytes_before);
    const auto graph = capture(sequence);
    for (int step = 0; step < 300; ++step) {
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

  std::shared_ptr<ReplayingCpu> backend_ = std::make_shared<ReplayingCpu>();
  Tensor q_ = Array(1, kHeads, kDim).tensor(DType::kF16);
  Tensor k_ = Array(1, kHeads, kDim).tensor(DType::kF16);
  Tensor v_ = Array(1, kHeads, kDim).tensor(DType::kF16);
  Tensor out_;
  unsigned seed_ = 0;
};

TEST_F(Replays, EqualOrdinarySteps) {
  for (CacheOptions options : {options_of(Format::kInt4), options_of(Format::kF16), options_of(Format::kInt8, 100)}) {
    for (const std::int64_t hot_tokens : {0, 1, 100, 128}) {
      options.hot_tokens = hot_tokens;
      options.exact_prefix = hot_tokens;
      for (const auto& [appended, kept] : {std::pair(0, 0), {63, 63}, {128, 128}, {255, 255}, {500, 450}, {500, 100}}) {
        if (options.layers[0].window && appended - kept > 64) continue;
        SCOPED_TRACE(testing::Message() << name_of(options.layers[0].keys) << ' ' << hot_tokens << ' ' << kept);
        Sequence sequence = Tokens::normal(appended, kHeads, kDim, 1).stored_in(Cache(options));
        sequence.truncate(kept);
        expect_replays_equal_steps(sequence);
      }
    }
  }
}

TEST_F(Replays, AndForksLeaveEachOtherAlone) {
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

TEST_F(Replays, WithoutRoomChangeNothingAndAreReported) {
  const Cache cache(options_of(Format::kInt4));
  const std::vector<std::function<void(Sequence&)>> endings{
      [&](Sequence& sequence) { sequence.reserve(0); }, [&](Sequence& sequence) { sequence.reserve(5); },
      [&](Sequence& sequence) { sequence.truncate(1); }, [&](Sequence& sequence) { sequence.step(0, q_, k_, v_); },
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

TEST_F(Replays, RefuseWhatTheyCannotServe) {
  const auto refused = expect_error<InvalidArgument>;
  Sequence sequence = Cache(options_of(Format::kInt4)).sequence();
  refused([&] { capture(sequence); }, "needs a reserve()");
  refused([&] { sequence.reserve(-1); }, "from 0 to 65536");
  refused([&] { Cache(options_of(Format::kBasisTq4)).sequence().reserve(1); }, "basis format");
  CacheOptions on_cpu = options_of(Format::kInt4);
  on_cpu.layers[0].device = Device("cpu");
  refused([&] { Cache(on_cpu).sequence().reserve(1); }, "layer 0 is on cpu");
  sequence.reserve(1);
  k_ = Array(1, kHeads, kDim).tensor();
  refused([&] { capture(sequence); }, "f16 and f16");
  k_ = Array(2, kHeads, kDim).tensor();
  refused([&] { capture(sequence); }, "one token, not 2");
}

}  // namespace
}  // namespace longfold::test
