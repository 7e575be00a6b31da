// The delta rule on a GPU whose limits make it cut a call into rounds of chunks and groups of sequences.
// Each device here compiles its own shaders, so there are two, and all sizes share one shader.
#include "backends/webgpu/runtime/context.h"
#include "backends/webgpu/runtime/runtime.h"
#include "delta_problem.h"

namespace longfold::test::delta_rule_limits_test {
namespace {

std::int64_t dispatches_of(const Device& device) {
  return webgpu::context_of(*device.backend()).stream.statistics().dispatches;
}

class DeltaLimits : public OnEachDevice {
 protected:
  /// The tensors of these calls each fit a mebibyte.
  static void expect_cuts_to_change_nothing(const Device& limited) {
    const std::map<std::string, DeltaSpec> calls{
        {"a long sequence", {.tokens = 1500}},
        {"without states",
         {.tokens = 1100, .has_initial_state = false, .has_final_state = false, .has_final_gradient = false}},
        {"a batch", {.batch = 11, .tokens = 70}},
        {"packed", {.cu_seqlens = starts_of({0, 3, 900, 1, 0, 64, 65, 2, 200, 7, 7, 129, 0})}},
        {"values first", {.tokens = 1500, .key_dim = 16, .has_gate = true, .state_v_first = true}},
        {"odd sizes in f16",
         {.batch = 2, .tokens = 500, .group = 3, .key_dim = 27, .value_dim = 31, .dtype = DType::kF16}},
    };
    for (const auto& [name, spec] : calls) {
      SCOPED_TRACE(name);
      const DeltaProblem problem(spec);
      const DeltaValues want = problem.expected();
      EXPECT_TRUE(problem.agree(problem.run(limited), want)) << "from the host";
      const std::int64_t before = dispatches_of(limited);
      EXPECT_TRUE(problem.agree(problem.run(limited, {.home = limited}), want)) << "from the GPU";
      const std::int64_t when_cut = dispatches_of(limited) - before;

      const std::int64_t before_whole = dispatches_of(device());
      problem.run(device(), {.home = device()});
      EXPECT_GT(when_cut, dispatches_of(device()) - before_whole) << "the call was not cut";
    }
  }

  static void expect_right_from_the_host(const DeltaSpec& spec, const Device& limited) {
    const DeltaProblem problem(spec);
    EXPECT_TRUE(problem.agree(problem.run(limited), problem.expected()));
  }

  /// Their states take 2.4 MB.
  static void expect_right_steps(const Device& limited) {
    expect_right_from_the_host({.batch = 300, .tokens = 1}, limited);
    const DeltaProblem packed({.cu_seqlens = starts_of(std::vector<std::int64_t>(300, 1))});
    EXPECT_TRUE(packed.agree(packed.forward(limited), packed.forward(shared_device("reference"))));
  }
};

TEST_P(DeltaLimits, ShortSubmitsChangeNothing) {
  const Device hurried = own_device(GetParam(), {.max_work_per_submit = 1 << 20});
  expect_cuts_to_change_nothing(hurried);
  expect_right_steps(hurried);
}

TEST_P(DeltaLimits, SmallBuffersChangeNothingWhileAChunkOfAllHeadsFits) {
  const Device small = own_device(GetParam(), {.max_buffer_bytes = std::size_t{1} << 20});
  const DeltaProblem wide({.tokens = 2,
                           .group = 32,
                           .key_dim = 128,
                           .value_dim = 128,
                           .has_initial_state = false,
                           .has_final_state = false,
                           .has_final_gradient = false});
  EXPECT_THROW(wide.forward(small), OutOfMemory);
  EXPECT_THROW(wide.backward(small), OutOfMemory);

  expect_cuts_to_change_nothing(small);
  expect_right_steps(small);
  expect_right_from_the_host({.tokens = 4200}, small);  // Its values do not fit a buffer.
}

LONGFOLD_RUN_ON_WEBGPU(DeltaLimits);

}  // namespace
}  // namespace longfold::test::delta_rule_limits_test
