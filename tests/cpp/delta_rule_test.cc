// What must leave the delta rule's results as they are: cuts, steps, neighbours and repetition.
#include <algorithm>
#include <cmath>

#include "delta_problem.h"
#include "simd_targets.h"

namespace longfold::test::delta_rule_test {
namespace {

/// Tokens [first, first + count) alone, with the states of the whole.
DeltaProblem tokens_of(const DeltaProblem& whole, std::int64_t first, std::int64_t count) {
  DeltaProblem part = whole;
  part.spec.cu_seqlens.reset();
  part.spec.tokens = count;
  for (auto& [name, values] : part.arguments) {
    if (!is_state(name)) values = slice(values, 1, first, count);
  }
  return part;
}

/// What belongs to one of several packed sequences.
DeltaValues sequence_of(DeltaValues all, const std::vector<std::int64_t>& starts, std::int64_t n) {
  for (auto& [name, values] : all) {
    values = is_state(name) ? slice(values, 0, n, 1) : slice(values, 1, starts[n], starts[n + 1] - starts[n]);
  }
  return all;
}

/// Forward piece by piece, passing the state on; then backward, passing its gradient back.
DeltaValues run_in_pieces(const DeltaProblem& whole, const std::vector<std::int64_t>& starts, const Device& device) {
  DeltaValues results;
  for (const auto& [name, values] : whole.arguments) results.emplace(name, Values(values.shape, NAN));
  const auto keep = [&](const DeltaValues& of_piece, std::int64_t first) {
    for (const auto& [name, values] : of_piece) paste(results.at(name), 1, is_state(name) ? 0 : first, values);
  };
  std::vector<DeltaProblem> pieces;
  results.at("final_state") = whole.arguments.at("initial_state");
  for (std::size_t i = 0; i + 1 < starts.size(); ++i) {
    pieces.push_back(tokens_of(whole, starts[i], starts[i + 1] - starts[i]));
    pieces[i].arguments.at("initial_state") = results.at("final_state");
    keep(pieces[i].forward(device), starts[i]);
  }
  results.at("initial_state") = whole.arguments.at("final_state");
  for (std::size_t i = pieces.size(); i-- > 0;) {
    pieces[i].arguments.at("final_state") = results.at("initial_state");
    keep(pieces[i].backward(device), starts[i]);
  }
  return results;
}

void expect_same_bits(const DeltaValues& got, const DeltaValues& want) {
  ASSERT_EQ(got.size(), want.size());
  for (const auto& [name, wanted] : want) EXPECT_TRUE(have_same_bits(got.at(name).tensor(), wanted.tensor())) << name;
}

using DeltaRule = OnEachDevice;

TEST_P(DeltaRule, CuttingASequenceChangesNothing) {
  constexpr std::int64_t kTokens = 140;
  const DeltaProblem problem({.batch = 2, .tokens = kTokens, .key_dim = 16, .value_dim = 8});
  const DeltaValues whole = problem.run(device());
  for (const std::int64_t cut : {0, 1, 2, 31, 63, 64, 65, 100, 128, 139, 140}) {
    EXPECT_TRUE(problem.agree(run_in_pieces(problem, {0, cut, kTokens}, device()), whole)) << "cut at " << cut;
  }
  EXPECT_TRUE(problem.agree(run_in_pieces(problem, starts_of({3, 1, 66, 0, 17, 53}), device()), whole));
}

TEST_P(DeltaRule, SteppingTokenByTokenChangesNothing) {
  const DeltaProblem problem({.batch = 2, .tokens = 70, .key_dim = 16, .value_dim = 8});
  const std::vector<std::int64_t> starts = starts_of(std::vector<std::int64_t>(70, 1));
  EXPECT_TRUE(problem.agree(run_in_pieces(problem, starts, device()), problem.run(device())));
}

TEST_P(DeltaRule, PackedSamplesEqualSeparateRuns) {
  const std::vector<std::int64_t> starts{0, 1, 1, 64, 129};
  const DeltaProblem packed({.cu_seqlens = starts, .key_heads = 2, .group = 2});
  const DeltaValues together = packed.run(device());
  for (std::int64_t n = 0; n < 4; ++n) {
    DeltaProblem alone = tokens_of(packed, starts[n], starts[n + 1] - starts[n]);
    alone.arguments = sequence_of(packed.arguments, starts, n);
    EXPECT_TRUE(alone.agree(sequence_of(together, starts, n), alone.run(device()))) << "sequence " << n;
  }
}

TEST_P(DeltaRule, ANanStaysInItsSequence) {
  const auto is_nan = [](float x) { return std::isnan(x); };
  for (const auto& starts : {starts_of({67, 5, 30}), starts_of({1, 1, 1})}) {
    const DeltaProblem clean({.cu_seqlens = starts, .key_dim = 7, .value_dim = 5});
    on_each_target(GetParam(), [&](const Device& target) {
      const DeltaValues want = clean.run(target);
      for (const auto& [name, values] : sequence_of(clean.arguments, starts, 1)) {
        SCOPED_TRACE("NaN in " + name + " of " + std::to_string(starts.back()) + " tokens");
        DeltaProblem spoilt = clean;
        const bool per_sequence = is_state(name);
        paste(spoilt.arguments.at(name), per_sequence ? 0 : 1, per_sequence ? 1 : starts[1], Values(values.shape, NAN));
        const DeltaValues got = spoilt.run(target);
        for (const int n : {0, 2}) expect_same_bits(sequence_of(got, starts, n), sequence_of(want, starts, n));
        EXPECT_TRUE(std::ranges::any_of(got.at(is_output(name) ? "v" : "out").elements, is_nan));
      }
    });
  }
}

/// On CUDA, tensor cores take it.
DeltaSpec in_16_bits(DType dtype) {
  return {.batch = 2, .tokens = 100, .key_dim = 64, .value_dim = 32, .dtype = dtype, .on_tensor_cores = true};
}

TEST_P(DeltaRule, ANanReachesNoEarlierOutput) {
  constexpr std::int64_t kToken = 75;
  const auto is_nan = [](float x) { return std::isnan(x); };
  for (const DeltaSpec& spec :
       {DeltaSpec{.batch = 2, .tokens = 100}, in_16_bits(DType::kF16), in_16_bits(DType::kBF16)}) {
    const DeltaProblem clean(spec);
    const Values earlier = slice(clean.expected().at("out"), 1, 0, kToken);
    for (const std::string name : {"q", "k", "v", "g", "beta"}) {
      SCOPED_TRACE("NaN in " + name + " with " + std::string(name_of(spec.dtype)));
      DeltaProblem spoilt = clean;
      Values& argument = spoilt.arguments.at(name);
      (argument.shape.size() == 4 ? argument.at({1, kToken, 0, 3}) : argument.at({1, kToken, 0})) = NAN;
      const Values want = spoilt.forward(shared_device("reference")).at("out");
      ASSERT_TRUE(std::ranges::any_of(want.elements, is_nan));
      on_each_target(GetParam(), [&](const Device& target) {
        const Values got = spoilt.forward(target).at("out");
        EXPECT_TRUE(clean.agree({{"out", slice(got, 1, 0, kToken)}}, {{"out", earlier}}));
        EXPECT_TRUE(std::ranges::equal(got.elements, want.elements, {}, is_nan, is_nan));
      });
    }
  }
}

TEST_P(DeltaRule, WithF16InputsAStateMayPassTheRangeOfF16) {
  // Short queries and keys keep the outputs within it, and a small gradient of out the gradients. Only row 1 is large.
  DeltaSpec spec = in_16_bits(DType::kF16);
  spec.normalises = false;
  spec.has_final_gradient = false;
  DeltaProblem problem(spec);
  const auto multiply = [&](const std::string& name, float factor) {
    Values row = slice(problem.arguments.at(name), 0, 1, 1);
    for (float& x : row.elements) x *= factor;
    paste(problem.arguments.at(name), 0, 1, is_state(name) ? row : Values(row.tensor(DType::kF16)));
  };
  multiply("initial_state", 1e5F);
  multiply("q", 0x1p-4F);
  multiply("out", 0x1p-4F);
  ASSERT_GT(std::ranges::max(problem.arguments.at("initial_state").elements), 65504);
  const DeltaValues want = problem.expected();
  const DeltaValues got = problem.run(device());
  for (const int row : {0, 1}) {
    const auto of_row = [&](DeltaValues all) {
      for (auto& [name, values] : all) values = slice(values, 0, row, 1);
      return all;
    };
    EXPECT_TRUE(problem.agree(of_row(got), of_row(want))) << "row " << row;
  }
}

TEST_P(DeltaRule, TheSameCallGivesTheSameBits) {
  for (const DeltaSpec& spec : {DeltaSpec{.cu_seqlens = starts_of({200, 7, 70}), .key_heads = 2, .group = 3},
                                DeltaSpec{.batch = 9, .tokens = 1, .group = 3}}) {
    const DeltaProblem problem(spec);
    const DeltaValues first = problem.run(device());
    // Leaves NaNs in any memory that is used again.
    DeltaProblem other({.batch = 2, .tokens = 192, .key_heads = 2, .group = 3});
    for (auto& [name, values] : other.arguments) std::ranges::fill(values.elements, NAN);
    other.run(device());
    expect_same_bits(problem.run(device()), first);
  }
}

TEST_P(DeltaRule, LeavesTheStatesThatItIsGivenAlone) {
  for (const std::int64_t tokens : {1, 70}) {
    const DeltaProblem problem({.tokens = tokens});
    const auto held = [&](const char* name) { return problem.arguments.at(name).tensor().to(device()); };
    const DeltaInputs inputs{held("q"), held("k"), held("v"), held("g"), held("beta"), held("initial_state")};
    const DeltaOutputs gradients{held("out"), held("final_state")};
    const DeltaOptions options{.output_final_state = true, .use_qk_l2norm = true, .device = device()};
    gated_delta_rule(inputs, options);
    gated_delta_rule_backward(inputs, gradients, options);
    EXPECT_TRUE(have_same_bits(*inputs.initial_state, held("initial_state")));
    EXPECT_TRUE(have_same_bits(*gradients.final_state, held("final_state")));
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(DeltaRule);

}  // namespace
}  // namespace longfold::test::delta_rule_test
