// The reference device, to which the others are held, against the recurrence written out and its finite differences.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "delta_problem.h"

namespace longfold::test::delta_rule_reference_test {
namespace {

using Doubles = std::map<std::string, std::vector<double>>;

Doubles widened(const DeltaValues& all) {
  Doubles wide;
  for (const auto& [name, values] : all) wide[name].assign(values.elements.begin(), values.elements.end());
  return wide;
}

/// The outputs, through S = exp(g) (I - beta k k^T) S + beta k v^T, one column of S at a time.
Doubles recurrence(const DeltaSpec& spec, Doubles inputs) {
  const int dim = spec.key_dim;
  const int heads = spec.key_heads * spec.group;
  const auto dot = [dim](const double* a, const double* b) { return std::inner_product(a, a + dim, b, 0.0); };
  for (std::vector<double>* rows : {&inputs.at("q"), &inputs.at("k")}) {
    for (double* row = rows->data(); spec.normalises && row < rows->data() + rows->size(); row += dim) {
      const double length = std::sqrt(dot(row, row) + 1e-6);
      for (int i = 0; i < dim; ++i) row[i] /= length;
    }
  }
  const auto starts = spec.cu_seqlens.value_or(starts_of(std::vector(spec.batch, spec.tokens)));
  const double scale = spec.scale ? *spec.scale : 1 / std::sqrt(dim);
  const auto [q, k, v, g, beta] =
      std::tie(inputs.at("q"), inputs.at("k"), inputs.at("v"), inputs.at("g"), inputs.at("beta"));
  std::vector<double> out(v.size());
  std::vector<double> states = inputs["initial_state"];
  states.resize((starts.size() - 1) * heads * dim * spec.value_dim);
  std::vector<double> column(dim);
  for (std::size_t n = 0; n + 1 < starts.size(); ++n) {
    for (int head = 0; head < heads; ++head) {
      for (int j = 0; j < spec.value_dim; ++j) {
        double* stored = &states[(n * heads + head) * dim * spec.value_dim + j];
        for (int i = 0; i < dim; ++i) column[i] = stored[i * spec.value_dim];
        for (std::int64_t t = starts[n]; t < starts[n + 1]; ++t) {
          const std::int64_t at = t * heads + head;
          const std::int64_t row = (t * spec.key_heads + head / spec.group) * dim;
          const double erased = beta[at] * dot(&k[row], column.data());
          const double written = beta[at] * v[at * spec.value_dim + j];
          const double decay = std::exp(g[at]);
          for (int i = 0; i < dim; ++i) column[i] = decay * (column[i] - erased * k[row + i]) + written * k[row + i];
          out[at * spec.value_dim + j] = scale * dot(&q[row], column.data());
        }
        for (int i = 0; i < dim; ++i) stored[i * spec.value_dim] = column[i];
      }
    }
  }
  return {{"out", out}, {"final_state", states}};
}

/// The outputs, and the central differences of their product with their given gradients.
Doubles outputs_and_differences(const DeltaProblem& problem) {
  constexpr double kStep = 1e-7;
  Doubles inputs = widened(problem.arguments);
  const Doubles gradients = inputs;
  Doubles results = recurrence(problem.spec, inputs);
  const auto loss = [&] {
    double sum = 0;
    for (const auto& [name, output] : recurrence(problem.spec, inputs)) {
      if (!gradients.contains(name)) continue;
      sum += std::inner_product(output.begin(), output.end(), gradients.at(name).begin(), 0.0);
    }
    return sum;
  };
  for (auto& [name, elements] : inputs) {
    if (is_output(name)) continue;
    for (double& element : elements) {
      const double own = element;
      element = own + kStep;
      const double above = loss();
      element = own - kStep;
      results[name].push_back((above - loss()) / (2 * kStep));
      element = own;
    }
  }
  return results;
}

void check(const DeltaProblem& problem) {
  const Doubles got = widened(problem.run(shared_device("reference")));
  const Doubles want = outputs_and_differences(problem);
  const auto as_array = [](const std::vector<double>& elements) {
    Array array(std::ssize(elements), 1, 1);
    std::ranges::copy(elements, array.values.begin());
    return array;
  };
  ASSERT_EQ(got.size(), want.size());
  for (const auto& [name, wanted] : want) {
    EXPECT_LE(relative_error(as_array(got.at(name)), as_array(wanted)), 1e-6) << name;
  }
}

TEST(DeltaReference, MatchesTheRecurrenceForABatchOfGroupedHeads) {
  for (const bool normalises : {false, true}) {
    check(DeltaProblem(
        {.batch = 2, .tokens = 5, .key_heads = 2, .key_dim = 3, .value_dim = 4, .normalises = normalises, .decay = 1}));
  }
}

TEST(DeltaReference, MatchesItForPackedSequencesLongerThanTheStatesThatItHolds) {
  check(DeltaProblem({.cu_seqlens = starts_of({2, 0, 131, 1}), .key_dim = 3, .value_dim = 2, .scale = 1.5F}));
}

TEST(DeltaReference, MatchesItWithoutAStateOrItsGradient) {
  check(DeltaProblem(
      {.tokens = 6, .key_dim = 4, .value_dim = 3, .has_initial_state = false, .has_final_gradient = false}));
}

TEST(DeltaReference, MatchesItForRowsAsShortAsTheFloorOfTheNorm) {
  DeltaProblem problem({.tokens = 6, .key_dim = 4, .value_dim = 3});
  for (const char* name : {"q", "k"}) {
    std::vector<float>& elements = problem.arguments.at(name).elements;
    for (float& element : elements) element *= 1e-3F;
    std::fill_n(elements.begin(), 4, 0);
  }
  check(problem);
}

}  // namespace
}  // namespace longfold::test::delta_rule_reference_test
