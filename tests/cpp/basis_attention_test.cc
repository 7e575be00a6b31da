// `basis_attention` against its definition in float64. The sizes are those of the stateless cases, for their shaders.
#include "longfold/basis_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "values.h"

namespace longfold::test::basis_attention_test {
namespace {

using enum DType;
using enum Storage;

constexpr int kKvHeads = 2;
constexpr int kGroup = 3;
constexpr int kBasisRows = 11;

struct Case {
  std::string name;
  int queries = 13;
  int tokens = 300;
  std::int64_t first_position = 0;
  std::optional<int> positions{};  ///< How many there are to draw from; twice the tokens if unset.
  int dim = 32;
  int value_dim = 32;
  DType dtype = kF32;
  DType basis_dtype = kF16;
  std::optional<DType> scales = kF32;
  Storage storage = kPacked;
  std::optional<Rope> rope = Rope();
  std::optional<std::int64_t> query_position{};
  bool causal = true;
  std::optional<std::int64_t> window{};
  ScoreOptions scores{};
};

std::ostream& operator<<(std::ostream& stream, const Case& c) { return stream << c.name; }

/// With scales, the residuals have a deviation of about 2.
struct Vectors {
  Vectors(const Case& c, int dim, unsigned seed)
      : basis(Values::normal({kBasisRows, kKvHeads, dim}, seed, c.basis_dtype)),
        residuals(Values::normal({c.tokens, kKvHeads, dim}, seed + 1)),
        scales(Values::normal({c.tokens, kKvHeads}, seed + 2)) {
    for (float& code : residuals.elements) code = std::clamp(std::round(50 * code), -128.0F, 127.0F);
    for (float& scale : scales.elements) scale = c.scales ? std::round(36 + 6 * scale) / 1024 : 1.0F / 127;
  }

  std::vector<double> of(const BasisToken& token, int head) const {
    std::vector<double> vector(basis.shape[2]);
    const float* row = &basis.at({token.basis_row, head, 0});
    const float* codes = &residuals.at({token.residual_row, head, 0});
    const double scale = scales.at({token.residual_row, head});
    for (std::size_t j = 0; j < vector.size(); ++j) vector[j] = row[j] + scale * codes[j];
    return vector;
  }

  BasisVectors tensors(const Case& c, const std::optional<Device>& home = std::nullopt) const {
    return {basis.tensor(c.basis_dtype, c.storage, home), residuals.tensor(kI8, c.storage, home),
            c.scales ? std::optional(scales.tensor(*c.scales, c.storage, home)) : std::nullopt};
  }

  Values basis;
  Values residuals;
  Values scales;
};

void apply(const Rope& rope, std::int64_t position, std::vector<double>& key) {
  const auto given = static_cast<int>(rope.frequencies.size());
  const int pairs = given > 0 ? given : rope.rotary_dim.value_or(key.size()) / 2;
  for (int i = 0; i < pairs; ++i) {
    const double frequency = given > 0 ? rope.frequencies[i] : std::pow(rope.theta, -1.0 * i / pairs);
    const double angle = frequency * static_cast<double>(position);
    double& x = key[rope.interleaved ? 2 * i : i];
    double& y = key[rope.interleaved ? 2 * i + 1 : i + pairs];
    const double turned_x = x * std::cos(angle) - y * std::sin(angle);
    y = rope.attention_factor * (x * std::sin(angle) + y * std::cos(angle));
    x = rope.attention_factor * turned_x;
  }
}

struct Problem {
  explicit Problem(Case given)
      : c(std::move(given)),
        q(Values::normal({c.queries, kKvHeads * kGroup, c.dim}, 1, c.dtype)),
        keys(c, c.dim, 10),
        values(c, c.value_dim, 20),
        index(c.tokens) {
    std::mt19937 random(c.tokens);
    const auto below = [&](int bound) { return std::uniform_int_distribution<std::int64_t>(0, bound - 1)(random); };
    for (BasisToken& token : index)
      token = {below(kBasisRows), below(c.tokens), c.first_position + below(c.positions.value_or(2 * c.tokens))};
  }

  ExpectedValues in_float64() const {
    ExpectedValues want{Values({c.queries, kKvHeads * kGroup, c.value_dim}), Values({c.queries, kKvHeads * kGroup})};
    const std::int64_t last = index.empty() ? 0 : std::ranges::max(index, {}, &BasisToken::position).position;
    const std::int64_t first = c.query_position.value_or(last + 1 - c.queries);
    for (int head = 0; head < kKvHeads * kGroup; ++head) {
      std::vector<std::vector<double>> k;
      std::vector<std::vector<double>> v;
      for (const BasisToken& token : index) {
        k.push_back(keys.of(token, head / kGroup));
        v.push_back(values.of(token, head / kGroup));
        if (c.rope) apply(*c.rope, token.position, k.back());
      }
      for (int i = 0; i < c.queries; ++i) {
        double total = c.scores.sink_logits.empty() ? 0 : std::exp(double{c.scores.sink_logits[head]});
        std::vector<double> sum(c.value_dim);
        for (std::size_t t = 0; t < index.size(); ++t) {
          const std::int64_t age = first + i - index[t].position;
          if ((c.causal && age < 0) || age >= c.window.value_or(INT64_MAX)) continue;
          double score = std::inner_product(k[t].begin(), k[t].end(), &q.at({i, head, 0}), 0.0);
          score *= c.scores.scale ? *c.scores.scale : 1 / std::sqrt(c.dim);
          if (c.scores.softcap) score = *c.scores.softcap * std::tanh(score / *c.scores.softcap);
          const double weight = std::exp(score);
          total += weight;
          for (int j = 0; j < c.value_dim; ++j) sum[j] += weight * v[t][j];
        }
        std::ranges::transform(sum, &want.out.at({i, head, 0}), [&](double x) { return total == 0 ? 0 : x / total; });
        want.lse.at({i, head}) = static_cast<float>(std::log(total));
      }
    }
    return want;
  }

  BasisAttentionOptions options(const std::optional<Device>& device) const {
    BasisAttentionOptions result{c.scores, c.rope, c.query_position, c.causal, c.window, device};
    result.return_lse = true;
    return result;
  }

  Attention run(const Device& device, const std::optional<Device>& home = std::nullopt) const {
    return basis_attention(q.tensor(c.dtype, c.storage, home), keys.tensors(c, home), values.tensors(c, home), index,
                           options(device));
  }

  Case c;
  Values q;
  Vectors keys;
  Vectors values;
  std::vector<BasisToken> index;
};

std::vector<Case> cases() {
  const std::vector<float> sinks{5, 0, -3, -INFINITY, 9, 2};
  return {
      {.name = "plain"},
      {.name = "decode", .queries = 1, .tokens = 2100},
      {.name = "three_blocks", .tokens = 8300, .scores = {.sink_logits = sinks}},
      {.name = "position_one_million", .first_position = 1'000'000},
      {.name = "position_one_billion", .first_position = 1'000'000'000},
      {.name = "no_rope_or_scales", .scales = std::nullopt, .rope = std::nullopt},
      {.name = "partial_rope", .rope = Rope{.theta = 5e5, .rotary_dim = 12, .attention_factor = 1.3}},
      {.name = "interleaved", .rope = Rope{.interleaved = true, .frequencies = {7, 0.3, -0.01}, .attention_factor = 2}},
      {.name = "earlier_queries", .query_position = 250},
      {.name = "later_queries", .query_position = 5000},
      {.name = "some_queries_see_nothing", .first_position = 6, .positions = 7, .query_position = 0},
      {.name = "no_query_sees_anything", .query_position = 5000, .window = 9, .scores = {.sink_logits = sinks}},
      {.name = "window", .query_position = 400, .window = 150},
      {.name = "window_of_1", .positions = 13, .window = 1},
      {.name = "not_causal", .query_position = 100, .causal = false},
      {.name = "window_not_causal", .query_position = 100, .causal = false, .window = 20},
      {.name = "scale_softcap_sinks", .scores = {.scale = 0.5F, .softcap = 4.0F, .sink_logits = sinks}},
      {.name = "misaligned", .basis_dtype = kBF16, .scales = kF16, .storage = kMisaligned},
      {.name = "column_major", .basis_dtype = kF32, .scales = kBF16, .storage = kColumnMajor},
      {.name = "reversed", .storage = kReversed},
      {.name = "odd_sizes", .dim = 27, .value_dim = 29, .rope = Rope{.rotary_dim = 26}, .causal = false},
      {.name = "no_tokens", .tokens = 0},
      {.name = "no_queries", .queries = 0},
  };
}

class BasisAttentionCase : public ::testing::TestWithParam<std::tuple<std::string, Case>> {};

TEST_P(BasisAttentionCase, MatchesFloat64) {
  const Device device = shared_device(std::get<0>(GetParam()));
  const Problem problem(std::get<1>(GetParam()));
  const ExpectedValues want = problem.in_float64();
  for (const std::optional<Device>& home : homes_for(device)) {
    if (home && problem.c.storage == kReversed) continue;
    const Attention got = problem.run(device, home);
    EXPECT_EQ(got.out.device().has_value(), home.has_value());
    EXPECT_TRUE(matches(got, want));
  }
}

INSTANTIATE_TEST_SUITE_P(, BasisAttentionCase,
                         ::testing::Combine(::testing::ValuesIn(device_names()), ::testing::ValuesIn(cases())),
                         [](const auto& entry) {
                           return std::get<0>(entry.param) + "_" + std::get<1>(entry.param).name;
                         });

class BasisAttention : public OnEachDevice {};

TEST_P(BasisAttention, SixteenBitResultsAreRoundedOnce) {
  for (const DType dtype : {kF16, kBF16}) {
    Problem problem({.name = "", .tokens = 4500, .dtype = dtype});
    const Attention got = problem.run(device());
    EXPECT_TRUE(matches(got, problem.in_float64()));
    problem.c.dtype = kF32;
    EXPECT_TRUE(have_same_bits(got.out, problem.run(device()).out.to_host(dtype)));
  }
}

TEST_P(BasisAttention, TheOrderOfTheIndexChangesNoBit) {
  Problem problem({.name = ""});
  const Attention before = problem.run(device());
  std::ranges::reverse(problem.index);
  EXPECT_TRUE(have_same_bits(problem.run(device()).out, before.out));
}

TEST_P(BasisAttention, TensorsMayLieOnEitherSide) {
  const Problem problem({.name = ""});
  BasisVectors keys = problem.keys.tensors(problem.c);
  BasisVectors values = problem.values.tensors(problem.c, device());
  keys.residuals = keys.residuals.to(device());
  values.residuals = values.residuals.to_host();
  BasisAttentionOptions options = problem.options(std::nullopt);
  EXPECT_TRUE(matches(basis_attention(problem.q.tensor(), keys, values, problem.index, options), problem.in_float64()));
  options.return_lse = false;
  EXPECT_EQ(basis_attention(problem.q.tensor(), keys, values, problem.index, options).lse.size(), 0);
}

TEST_P(BasisAttention, AHiddenTokenHasNoEffectWhateverItHolds) {
  Problem problem({.name = "", .query_position = 200});
  for (BasisToken& token : problem.index) token.basis_row = token.position > 205 ? 0 : 1;
  for (Vectors* side : {&problem.keys, &problem.values}) std::fill_n(side->basis.elements.begin(), 32 * kKvHeads, NAN);
  const ExpectedValues want = problem.in_float64();
  ASSERT_TRUE(std::isfinite(want.lse.elements.front()) && std::isnan(want.lse.elements.back()));
  EXPECT_TRUE(matches(problem.run(device()), want));
}

TEST_P(BasisAttention, HostTensorsMayOutgrowABufferAndTheMemoryLimit) {
  // Blocks of 1,365 tokens and tiles of 455 queries. Expanded, the tokens would take 10 MB.
  const Device small = own_device(GetParam(), {.max_buffer_bytes = 1 << 20, .memory_limit = 2 << 20});
  const Problem many_tokens({.name = "", .tokens = 20'000});
  ASSERT_GT(many_tokens.keys.residuals.elements.size(), 1 << 20);
  EXPECT_TRUE(matches(many_tokens.run(small), many_tokens.in_float64()));
  const Problem many_queries({.name = "", .queries = 500, .window = 200});
  EXPECT_TRUE(matches(many_queries.run(small), many_queries.in_float64()));
}

LONGFOLD_RUN_ON_EACH_DEVICE(BasisAttention);

TEST(BasisAttentionErrors, NameTheirCause) {
  struct Arguments {
    Tensor q;
    BasisVectors k;
    BasisVectors v;
    std::vector<BasisToken> index;
    BasisAttentionOptions options;
  };
  // No query sees any token, and they are still checked.
  const Problem problem({.name = "", .query_position = 5000, .window = 1});
  const auto refuses = [&](const std::function<void(Arguments&)>& spoil, const std::string& message) {
    Arguments a{problem.q.tensor(), problem.keys.tensors(problem.c), problem.values.tensors(problem.c), problem.index,
                problem.options(std::nullopt)};
    spoil(a);
    expect_error<InvalidArgument>([&] { basis_attention(a.q, a.k, a.v, a.index, a.options); }, message);
  };
  const auto zeros = [](const Shape& shape, DType dtype = kF32) { return Values(shape).tensor(dtype); };
  refuses([](auto& a) { a.index[7].basis_row = 11; }, "index[7] has the basis row 11, but k_basis has 11 rows");
  refuses([](auto& a) { a.index[0].basis_row = -1; }, "index[0] has the basis row -1");
  refuses([](auto& a) { a.index[299].residual_row = 300; }, "index[299] has the residual row 300, but k_residuals");
  refuses([](auto& a) { a.index[3].position = -1; }, "index[3] has the position -1");
  refuses([](auto& a) { a.index[3].position = 1 << 30; }, "positions are from 0 to 1073741822");
  refuses([&](auto& a) { a.v.basis = zeros({2, 2, 32}); }, "but v_basis has 2 rows");
  refuses([&](auto& a) { a.v = {a.v.basis, zeros({5, 2, 32}, kI8)}; }, "but v_residuals has 5 rows");
  refuses([&](auto& a) { a.k.residuals = zeros({300, 2, 32}); }, "k_residuals must be int8, not f32");
  refuses([](auto& a) { a.v.basis = a.v.residuals; }, "v_basis must be f32, f16 or bf16, not int8");
  refuses([&](auto& a) { a.k.basis = zeros({11, 64}); }, "but are [11, 64] and [300, 2, 32]");
  refuses([&](auto& a) { a.v.scales = zeros({300}); }, "v_scales has the shape [300], but v_residuals needs [300, 2]");
  refuses([&](auto& a) { a.q = zeros({6, 32}); }, "q must be [queries, heads, dim]");
  refuses([&](auto& a) { a.q = zeros({1, 5, 32}); }, "a positive multiple");
  refuses([&](auto& a) { a.q = zeros({1, 6, 16}); }, "the same head size");
  refuses([](auto& a) { a.options.query_position = -1; }, "query_position must be from 0");
  refuses([](auto& a) { a.options.window = 0; }, "window must be positive");
  refuses([](auto& a) { a.options.rope = Rope{.rotary_dim = 34}; }, "basis_attention: the RoPE must turn");
  refuses([](auto& a) { a.options.sink_logits = {1}; }, "sink_logits has 1 entries for 6");
}

}  // namespace
}  // namespace longfold::test::basis_attention_test
