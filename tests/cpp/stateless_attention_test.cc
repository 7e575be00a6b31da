// The one list of cases of `attention`, on every device and on every instruction set that this CPU has.
// Most cases keep the default head size, types and number of rows, so that they share their shaders.
#include <algorithm>
#include <cmath>

#include "dense_problem.h"
#include "simd_targets.h"

namespace longfold::test::stateless_attention_test {
namespace {

using enum DType;
using enum Storage;

struct Case {
  std::string name;
  std::string layout = "bhsd";
  Storage storage = kPacked;
  int batch = 2;
  bool rows_share_keys = false;
  int kv_heads = 2;
  int group = 3;
  int queries = 13;
  int keys = 150;
  int dim = 32;
  std::optional<int> value_dim{};
  DType dtype = kF32;
  std::optional<DType> k_dtype{};
  std::optional<DType> v_dtype{};
  bool causal = false;
  std::optional<std::int64_t> window{};
  std::optional<std::vector<std::int64_t>> kv_lengths{};
  std::optional<DType> mask{};
  /// A letter for each axis of the mask, out of [b]atch, [h]eads, [q]ueries and [k]eys, or 1.
  std::string mask_axes = "bhqk";
  /// The shapes of those that are given.
  Shape q_bias{};
  Shape kv_bias{};
  Shape kv_scale{};
  ScoreOptions scores{};
};

std::ostream& operator<<(std::ostream& stream, const Case& c) { return stream << c.name; }

std::vector<Case> cases() {
  const std::vector<float> sinks{5, 0, -3, -INFINITY, 9, 2};
  const Shape per_head{6, 32};
  const Shape per_kv_head{2, 32};
  std::vector<Case> list{
      {.name = "plain"},
      {.name = "decode", .queries = 1, .keys = 1400},
      {.name = "decode_one_split", .queries = 1},
      {.name = "one_split", .keys = 64, .causal = true},
      {.name = "one_key", .keys = 1},
      {.name = "two_queries", .queries = 2, .keys = 300, .causal = true},
      {.name = "long_prefill", .batch = 1, .kv_heads = 1, .queries = 280, .keys = 300, .causal = true},
      {.name = "layout_bshd", .layout = "bshd", .causal = true},
      {.name = "layout_sbhd", .layout = "sbhd"},
      {.name = "layout_hsbd", .layout = "hsbd", .keys = 64},
      {.name = "layout_shd", .layout = "shd", .batch = 1},
      {.name = "layout_hsd", .layout = "hsd", .batch = 1},
      {.name = "padded", .storage = kPadded},
      {.name = "misaligned", .storage = kMisaligned},
      {.name = "column_major", .storage = kColumnMajor},
      {.name = "reversed", .storage = kReversed, .causal = true},
      {.name = "zero_batch_stride", .batch = 3, .rows_share_keys = true},
      {.name = "batch_of_40", .batch = 40, .kv_heads = 1, .queries = 1, .keys = 70},
      {.name = "group_of_1", .kv_heads = 3, .group = 1, .queries = 35},
      {.name = "group_of_40", .kv_heads = 1, .group = 40, .queries = 2, .causal = true},
      {.name = "sharp_scale", .scores = {.scale = 2.0F}},
      {.name = "negative_scale", .causal = true, .scores = {.scale = -0.3F}},
      {.name = "zero_scale", .causal = true, .scores = {.scale = 0.0F}},
      {.name = "softcap", .scores = {.softcap = 1.5F}},
      {.name = "sink_logits", .causal = true, .scores = {.sink_logits = sinks}},
      {.name = "causal_with_more_queries_than_keys", .queries = 170, .keys = 70, .causal = true},
      {.name = "lengths", .batch = 4, .kv_lengths = {{150, 0, 65, 1}}},
      {.name = "lengths_causal_bshd", .layout = "bshd", .batch = 3, .causal = true, .kv_lengths = {{7, 129, 64}}},
      {.name = "lengths_decode", .batch = 3, .queries = 1, .keys = 700, .kv_lengths = {{3, 699, 0}}},
      {.name = "lengths_all_zero", .kv_lengths = {{0, 0}}},
      {.name = "window", .keys = 300, .causal = true, .window = 101},
      {.name = "window_of_1", .queries = 70, .causal = true, .window = 1},
      {.name = "window_not_causal", .queries = 70, .window = 20},
      {.name = "window_beyond_any_length", .causal = true, .window = INT64_MAX},
      {.name = "window_lengths_mask", .causal = true, .window = 70, .kv_lengths = {{149, 90}}, .mask = kBool},
      {.name = "mask_decode", .queries = 1, .keys = 700, .mask = kBool},
      {.name = "mask_misaligned", .storage = kMisaligned, .mask = kBool},
      {.name = "mask_column_major", .storage = kColumnMajor, .mask = kBool},
      {.name = "mask_reversed", .storage = kReversed, .mask = kF32},
      {.name = "mask_in_bshd", .layout = "bshd", .mask = kF32},
      {.name = "mask_after_softcap", .mask = kF32, .scores = {.softcap = 1.0F, .sink_logits = sinks}},
      {.name = "query_bias", .q_bias = per_head},
      {.name = "key_and_value_bias", .kv_bias = per_kv_head},
      {.name = "flat_biases", .q_bias = {192}, .kv_bias = {64}},
      {.name = "broadcast_biases", .q_bias = {32}, .kv_bias = {2, 1}},
      {.name = "biases_softcap", .q_bias = per_head, .kv_bias = per_kv_head, .scores = {.softcap = 2.0F}},
      {.name = "biases_sinks", .q_bias = per_head, .kv_bias = per_kv_head, .scores = {.sink_logits = sinks}},
      {.name = "biases_one_split", .keys = 9, .causal = true, .kv_bias = per_kv_head, .scores = {.sink_logits = sinks}},
      {.name = "biases_empty_row", .kv_lengths = {{0, 150}}, .kv_bias = per_kv_head},
      {.name = "scaled_floats", .kv_scale = per_kv_head},
      {.name = "int8_per_tensor", .k_dtype = kI8, .v_dtype = kI8, .kv_scale = {1}},
      {.name = "int8_per_channel", .storage = kPadded, .k_dtype = kI8, .v_dtype = kI8, .kv_scale = per_kv_head},
      {.name = "int8_biases",
       .k_dtype = kI8,
       .v_dtype = kI8,
       .q_bias = per_head,
       .kv_bias = per_kv_head,
       .kv_scale = per_kv_head,
       .scores = {.softcap = 4.0F, .sink_logits = sinks}},
      {.name = "int8_odd_sizes", .dim = 27, .k_dtype = kI8, .v_dtype = kI8, .kv_bias = {2, 27}, .kv_scale = {2, 27}},
      {.name = "f16", .dtype = kF16, .mask = kF16},
      {.name = "bf16", .dtype = kBF16, .mask = kBF16},
      {.name = "three_types", .k_dtype = kBF16, .v_dtype = kF16},
      {.name = "odd_sizes", .dim = 27, .value_dim = 29, .q_bias = {6, 27}},
      {.name = "odd_sizes_f16", .storage = kMisaligned, .dim = 27, .dtype = kF16},
      {.name = "odd_sizes_bf16_one_split", .keys = 50, .dim = 31, .dtype = kBF16},
      {.name = "dim1", .dim = 1, .value_dim = 5},
      {.name = "wide_values", .queries = 1, .value_dim = 200},
      {.name = "dim576_decode", .batch = 1, .queries = 1, .keys = 530, .dim = 576},
      {.name = "dim576_narrower_values", .batch = 1, .dim = 576, .value_dim = 512, .causal = true},
      {.name = "no_keys", .keys = 0, .mask = kBool, .kv_bias = per_kv_head},
      {.name = "no_keys_but_sinks", .keys = 0, .scores = {.sink_logits = sinks}},
      {.name = "no_queries", .queries = 0},
      {.name = "no_batch", .batch = 0},
  };
  for (const DType dtype : {kBool, kF32}) {
    for (const char* axes : {"bhqk", "1hqk", "b1qk", "bh1k", "b11k", "bhq1", "hqk", "qk", "k", "1"}) {
      list.push_back({.name = std::string(name_of(dtype)) + "_mask_" + axes, .mask = dtype, .mask_axes = axes});
    }
  }
  return list;
}

/// Hides about a third of the keys.
Values mask_of(const Case& c, DType dtype) {
  const Shape extents{c.batch, c.kv_heads * c.group, c.queries, c.keys, 1};
  Shape shape;
  for (const char letter : c.mask_axes) shape.push_back(extents[std::string_view("bhqk1").find(letter)]);
  Values mask = Values::normal(shape, 4, dtype == kBool ? kF32 : dtype);
  for (float& entry : mask.elements) {
    const bool is_hidden = entry < -0.4F;
    if (dtype == kBool) {
      entry = is_hidden ? 0 : 1;
    } else if (is_hidden) {
      entry = -INFINITY;
    }
  }
  return mask;
}

/// Keys or values, with NaN beyond the live ones.
Values side_of(const Case& c, int dim, DType dtype, unsigned seed) {
  Values x =
      Values::normal({c.rows_share_keys ? 1 : c.batch, c.kv_heads, c.keys, dim}, seed, dtype == kI8 ? kF32 : dtype);
  if (dtype == kI8) {
    for (float& element : x.elements) element = std::clamp(std::round(50 * element), -128.0F, 127.0F);
  }
  for (int b = 0; c.kv_lengths && b < c.batch; ++b) {
    for (int head = 0; head < c.kv_heads; ++head) {
      for (std::int64_t t = c.kv_lengths->at(b); t < c.keys; ++t) std::fill_n(&x.at({b, head, t, 0}), dim, NAN);
    }
  }
  return x;
}

std::optional<Tensor> bias_of(const Shape& shape, unsigned seed) {
  return shape.empty() ? std::nullopt : std::optional(Values::normal(shape, seed).tensor());
}

std::optional<Tensor> scale_of(const Shape& shape, unsigned seed) {
  if (shape.empty()) return std::nullopt;
  Values scales = Values::normal(shape, seed);
  for (float& scale : scales.elements) scale = 0.02F * std::exp(scale / 2);
  return scales.tensor();
}

DenseProblem problem_of(const Case& c) {
  const DType k_dtype = c.k_dtype.value_or(c.dtype);
  const DType v_dtype = c.v_dtype.value_or(c.dtype);
  return {Values::normal({c.batch, c.kv_heads * c.group, c.queries, c.dim}, 1, c.dtype),
          side_of(c, c.dim, k_dtype, 2),
          side_of(c, c.value_dim.value_or(c.dim), v_dtype, 3),
          c.mask ? std::optional(mask_of(c, *c.mask)) : std::nullopt,
          c.dtype,
          k_dtype,
          v_dtype,
          c.mask.value_or(kBool),
          c.storage,
          {c.scores, c.layout, c.causal, c.window, std::nullopt, c.kv_lengths, bias_of(c.q_bias, 5),
           bias_of(c.kv_bias, 6), bias_of(c.kv_bias, 7), scale_of(c.kv_scale, 8), scale_of(c.kv_scale, 9)}};
}

class StatelessCase : public ::testing::TestWithParam<std::tuple<std::string, Case>> {};

TEST_P(StatelessCase, MatchesFloat64) {
  const DenseProblem problem = problem_of(std::get<1>(GetParam()));
  on_each_target(std::get<0>(GetParam()), [&](const Device& device) { problem.expect_right_on(device); });
}

INSTANTIATE_TEST_SUITE_P(, StatelessCase,
                         ::testing::Combine(::testing::ValuesIn(device_names()), ::testing::ValuesIn(cases())),
                         [](const auto& entry) {
                           return std::get<0>(entry.param) + "_" + std::get<1>(entry.param).name;
                         });

class Stateless : public OnEachDevice {};

TEST_P(Stateless, TensorsMayLieOnEitherSideAndTheResultFollowsTheQuery) {
  const DenseProblem problem = problem_of({.name = "", .mask = kBool});
  const Values want = problem.in_float64().out;
  for (unsigned on_device = 0; on_device < 16; ++on_device) {
    SCOPED_TRACE(on_device);
    const auto place = [&](const Values& x, DType dtype, unsigned bit) {
      return x.tensor(dtype, kPadded, (on_device >> bit & 1U) != 0 ? std::optional(device()) : std::nullopt);
    };
    AttentionOptions options;
    options.mask = place(problem.mask.value_or(Values(Shape{1})), kBool, 3);
    const Tensor q = place(problem.q, kF32, 0);
    const Attention got = attention(q, place(problem.k, kF32, 1), place(problem.v, kF32, 2), options);
    EXPECT_EQ(got.out.device().has_value(), q.device().has_value());
    EXPECT_EQ(got.lse.size(), 0);
    const auto as_rows = [](const Values& x) { return Array(Tensor::view(x.elements.data(), kF32, {12, 13, 32})); };
    EXPECT_LE(relative_error(as_rows(Values(got.out)), as_rows(want)), kernel_bound(kF32, false));
  }
}

TEST_P(Stateless, OneVectorMayServeEveryQueryAndEveryKeyByStridesOfZero) {
  DenseProblem problem = problem_of({.name = "", .causal = true});
  for (Values* x : {&problem.q, &problem.k}) {
    for (std::size_t i = 32; i < x->elements.size(); ++i) x->elements[i] = x->elements[i % 32];
  }
  problem.options.return_lse = true;
  problem.options.device = device();
  for (const std::optional<Device>& home : homes_for(device())) {
    const auto repeated = [&](const Values& x) {
      return x.tensor(kF32, kPacked, home).as_strided(x.shape, {0, 0, 0, 1});
    };
    EXPECT_TRUE(matches(attention(repeated(problem.q), repeated(problem.k), problem.v.tensor(), problem.options),
                        problem.in_float64()));
  }
}

TEST_P(Stateless, HostTensorsMayOutgrowABinding) {
  constexpr std::size_t kBinding = std::size_t{1} << 20;
  const Device small = own_device(GetParam(), {.max_buffer_bytes = kBinding});
  const DenseProblem many_keys = problem_of({.name = "", .keys = 4200, .causal = true, .mask = kF32});
  const DenseProblem many_queries = problem_of({.name = "", .queries = 1400, .keys = 130, .mask = kF32});
  for (const DenseProblem* problem : {&many_keys, &many_queries}) {
    ASSERT_GT(std::max(problem->q.elements.size(), problem->k.elements.size()) * sizeof(float), 2 * kBinding);
    EXPECT_TRUE(matches(problem->run(small), problem->in_float64()));
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(Stateless);

}  // namespace
}  // namespace longfold::test::stateless_attention_test
