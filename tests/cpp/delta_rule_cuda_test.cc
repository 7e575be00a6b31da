// What is CUDA's own in the delta rule: the rounds of a small workspace, and the promises of its tensor cores.
#include <algorithm>
#include <cmath>

#include "delta_problem.h"

namespace longfold::test {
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
  for (const DeltaSpec& plain :
       {DeltaSpec{.tokens = 1500, .decay = 3e-3F},
        DeltaSpec{.tokens = 700, .has_initial_state = false, .has_final_state = false, .has_final_gradient = false},
        DeltaSpec{.batch = 2, .tokens = 700}, DeltaSpec{.batch = 11, .tokens = 70},
        DeltaSpec{.cu_seqlens = starts_of({0, 3, 900, 1, 0, 64, 65, 2, 200, 7, 7, 129, 0})}}) {
    for (const DeltaSpec& spec : {plain, on_tensor_cores(plain)}) {
      const DeltaProblem problem(spec);
      const DeltaValues whole = problem.run(device());
      EXPECT_TRUE(problem.agree(whole, problem.expected()));
      for (const auto& [name, values] : problem.run(small))
        EXPECT_TRUE(values.elements == whole.at(name).elements) << name;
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
}  // namespace longfold::test
