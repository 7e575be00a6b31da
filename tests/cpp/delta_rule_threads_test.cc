// The CPU cuts the gated delta rule by heads, by slices of a state or by segments, as the thread count suggests.
#include <omp.h>

#include <limits>

#include "delta_problem.h"
#include "support.h"

namespace longfold::test::delta_rule_threads_test {
namespace {

class DeltaThreads : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override { omp_set_num_threads(GetParam()); }
  void TearDown() override { omp_set_num_threads(usual_); }

  static void check(const DeltaSpec& spec) {
    const DeltaProblem problem(spec);
    EXPECT_TRUE(problem.agree(problem.run(shared_device("cpu")), problem.expected()));
  }

 private:
  int usual_ = omp_get_max_threads();
};

TEST_P(DeltaThreads, TakeGroupedHeadsThroughSeveralSegments) {
  check(
      {.cu_seqlens = starts_of({513, 0, 1, 256, 290}), .key_heads = 2, .key_dim = 7, .value_dim = 37, .decay = 3e-3F});
}

TEST_P(DeltaThreads, TakeOneHeadFromZeros) {
  check({.tokens = 768,
         .group = 1,
         .key_dim = 8,
         .value_dim = 40,
         .dtype = DType::kBF16,
         .decay = 3e-3F,
         .has_initial_state = false,
         .has_final_gradient = false});
}

TEST_P(DeltaThreads, TakeAStep) { check({.tokens = 1, .key_dim = 200, .value_dim = 147}); }

TEST_P(DeltaThreads, LeaveTheCallerItsSubnormalNumbers) {
  check({.key_heads = 2, .key_dim = 16, .value_dim = 16});
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  const volatile float half = smallest_normal / 2;
  EXPECT_EQ(half * 2, std::numeric_limits<float>::min());
}

INSTANTIATE_TEST_SUITE_P(, DeltaThreads, ::testing::Values(1, 4, 13),
                         [](const auto& entry) { return "cpu_" + std::to_string(entry.param); });

}  // namespace
}  // namespace longfold::test::delta_rule_threads_test
