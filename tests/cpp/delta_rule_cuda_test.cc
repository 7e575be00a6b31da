// What is CUDA's own in the delta rule: the rounds of a small workspace, and the promises of its tensor cores.
#include <algorithm>
#include <cmath>

#include "delta_problem.h"

namespace longfold::test::delta_rule_cuda_test {
namespace {

class DeltaOnCuda : public OnEachDevice {
 protected:
  void SetUp() override {
    if (std::ranges::count(device_names(), GetParam()) == 0) GTEST_SKIP() << "no such GPU";
  }

  static DeltaSpec on_tensor_cores(DeltaSpec spec) {
    spec.key_dim = spec.value_dim = 64;
    spec.dtype = DType::kBF16;
    spec.on_tensor_cores = true;
    return spec;
  }
};

TEST_P(DeltaOnCuda, RoundsChangeNoBit) {
  const Device small = own_device(GetParam(), {.max_buffer_bytes = std::size_t{1} << 18});
  const Device holding_all = own_device(GetParam(), {.max_buffer_bytes = std::size_t{1} << 19});
  for (const DeltaSpec& plain :
       {DeltaSpec{.tokens = 1500, .decay = 3e-3F},
        DeltaSpec{.tokens = 700, .has_initial_state = false, .has_final_state = false, .has_final_gradient = false},
        DeltaSpec{.batch = 2, .tokens = 700}, DeltaSpec{.batch = 11, .tokens = 70},
        DeltaSpec{.cu_seqlens = starts_of({0, 3, 500, 1, 0, 64, 65, 2, 200, 7, 7, 129, 0}), .unused_tokens = 20}}) {
    for (const DeltaSpec& spec : {plain, on_tensor_cores(plain)}) {
      const DeltaProblem problem(spec);
      const DeltaValues whole = problem.run(device());
      EXPECT_TRUE(problem.agree(whole, problem.expected()));
      for (const auto& [name, values] : problem.run(small))
        EXPECT_TRUE(values.elements == whole.at(name).elements) << name;
      if (!spec.cu_seqlens) continue;
      for (const auto& [name, values] : problem.run(holding_all, {.home = holding_all, .has_bounds_in_tensor = true}))
        EXPECT_TRUE(values.elements == whole.at(name).elements) << name << " with bounds on the GPU";
    }
  }
}

TEST_P(DeltaOnCuda, PiecesWithinRoundsCarryTheStates) {
  const Device small = own_device(GetParam(), {.max_buffer_bytes = std::size_t{5} << 20});
  DeltaProblem problem(on_tensor_cores({.cu_seqlens = starts_of({100, 14000, 900}), .group = 1, .decay = 1e-3F}));
  for (float& beta : problem.arguments.at("beta").elements) beta /= 16;
  EXPECT_TRUE(problem.agree(problem.run(small), problem.expected()));
}

TEST_P(DeltaOnCuda, ANanInALaterPieceReachesNoEarlierOutput) {
  DeltaProblem problem(on_tensor_cores({.tokens = 4000, .group = 1}));
  const Values earlier = slice(problem.forward(shared_device("reference")).at("out"), 1, 0, 2100);
  problem.arguments.at("k").at({0, 2100, 0, 3}) = NAN;
  const Values out = problem.forward(device()).at("out");
  EXPECT_TRUE(problem.agree({{"out", slice(out, 1, 0, 2100)}}, {{"out", earlier}}));
  EXPECT_TRUE(std::ranges::all_of(slice(out, 1, 2100, 1900).elements, [](float x) { return std::isnan(x); }));
}

TEST_P(DeltaOnCuda, TakesMoreSequencesThanARoundOrALaunchHas) {
  std::vector<std::int64_t> lengths(70'000, 1);
  for (const std::int64_t last : {1, 40}) {
    lengths.back() = last;
    const DeltaProblem problem({.cu_seqlens = starts_of(lengths), .group = 1, .key_dim = 4, .value_dim = 4});
    EXPECT_TRUE(problem.agree(problem.run(device()), problem.expected()));
  }
}

TEST_P(DeltaOnCuda, BoundsOnTheGpuThatAreNotValidGiveNan) {
  const DeltaSpec plain{.cu_seqlens = starts_of({30, 70}), .has_gate = true};
  for (const DeltaSpec& spec : {plain, on_tensor_cores(plain)}) {
    for (const std::vector<std::int64_t>& bounds :
         {std::vector<std::int64_t>{1, 30, 100}, {0, 70, 30}, {0, -5, 100}, {0, 30, 101}, {0, 1 << 30, 100}}) {
      DeltaProblem problem(spec);
      problem.spec.cu_seqlens = bounds;
      for (const auto& [name, values] : problem.run(device(), {.home = device(), .has_bounds_in_tensor = true})) {
        EXPECT_TRUE(std::ranges::all_of(values.elements, [](float x) { return std::isnan(x); })) << name;
      }
    }
  }
}

TEST_P(DeltaOnCuda, ASequenceThatOverflowsF16IsTakenAgainInPieces) {
  const Device small = own_device(GetParam(), {.max_buffer_bytes = std::size_t{1} << 18});
  DeltaSpec spec =
      on_tensor_cores({.cu_seqlens = starts_of({30, 500, 0, 70}), .normalises = false, .has_final_gradient = false});
  spec.dtype = DType::kF16;
  DeltaProblem problem(spec);
  problem.arguments.at("initial_state").at({1, 1, 5, 40}) = 1e5;
  EXPECT_TRUE(problem.agree(problem.run(small), problem.expected()));
}

TEST_P(DeltaOnCuda, RefusesAWorkspaceTooSmallForOneChunk) {
  const Device small = own_device(GetParam(), {.max_buffer_bytes = std::size_t{1} << 18});
  const DeltaProblem wide(on_tensor_cores({.group = 32}));
  expect_error<OutOfMemory>([&] { wide.backward(small); }, "64 tokens of all heads need");
}

TEST_P(DeltaOnCuda, ANanStaysInItsSequenceOnTensorCores) {
  const DeltaProblem clean(on_tensor_cores({.cu_seqlens = starts_of({67, 5, 30})}));
  const DeltaValues want = clean.run(device());
  for (const std::string name : {"q", "k", "v", "g", "beta", "out"}) {
    DeltaProblem spoilt = clean;
    Values& argument = spoilt.arguments.at(name);
    paste(argument, 1, 67, Values(slice(argument, 1, 67, 5).shape, NAN));
    const DeltaValues got = spoilt.run(device());
    for (const auto& [result, values] : got) {
      if (is_state(result)) continue;
      EXPECT_TRUE(slice(values, 1, 0, 67).elements == slice(want.at(result), 1, 0, 67).elements) << name << result;
      EXPECT_TRUE(slice(values, 1, 72, 30).elements == slice(want.at(result), 1, 72, 30).elements) << name << result;
    }
    EXPECT_TRUE(std::isnan(slice(got.at(name == "out" ? "v" : "out"), 1, 70, 1).elements[0])) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(, DeltaOnCuda, ::testing::Values("cuda"), [](const auto& entry) { return entry.param; });

}  // namespace
}  // namespace longfold::test::delta_rule_cuda_test
