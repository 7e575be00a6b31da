// The one list of delta rule cases, on every device and on every instruction set that this CPU has.
// A GPU compiles a shader for each multiple of 32 that a size rounds up to, so the sizes keep to a few of those.
#include <algorithm>
#include <cmath>

#include "delta_problem.h"
#include "simd_targets.h"

namespace longfold::test::delta_rule_cases_test {
namespace {

struct Case {
  std::string name;
  DeltaSpec spec{};
  std::function<void(DeltaValues&)> edit{};
  bool some_vanish = false;
  Holding holding{};  ///< Its home is each one in turn.
};

std::ostream& operator<<(std::ostream& stream, const Case& c) { return stream << c.name; }

void fill_token(Values& values, std::int64_t token, float value) {
  paste(values, 1, token, Values(slice(values, 1, token, 1).shape, value));
}

void repeat_first(Values& values, std::size_t axis) {
  const Values first = slice(values, axis, 0, 1);
  for (std::int64_t i = 1; i < values.shape[axis]; ++i) paste(values, axis, i, first);
}

auto every_g(float g) {
  return [g](DeltaValues& arguments) { std::ranges::fill(arguments.at("g").elements, g); };
}

auto g_of_some_tokens(float g) {
  return [g](DeltaValues& arguments) {
    for (const int token : {20, 63, 64, 100, 101, 128}) fill_token(arguments.at("g"), token, g);
  };
}

void zero_rows(DeltaValues& arguments) {
  for (const int token : {0, 70}) fill_token(arguments.at("q"), token, 0);
  for (const int token : {5, 70}) fill_token(arguments.at("k"), token, 0);
}

void repeat_one_key(DeltaValues& arguments) {
  repeat_first(arguments.at("k"), 1);
  std::ranges::fill(arguments.at("beta").elements, 1);
}

void stretch_beta(DeltaValues& arguments) {
  for (float& beta : arguments.at("beta").elements) beta = beta < 0.3F ? 0 : 2 * beta;
}

void weaken_beta(DeltaValues& arguments) {
  for (float& beta : arguments.at("beta").elements) beta /= 8;
}

/// These run on sequences of a few chunks, and again on sequences of one token, which take the fused step.
std::vector<Case> cases_of_any_length() {
  using enum DType;
  std::vector<Case> list{
      {"plain"},
      {"batch", {.batch = 3, .key_heads = 2, .group = 1}},
      {"grouped_heads", {.key_heads = 2, .group = 3, .key_dim = 16}},
      {"dims_1", {.batch = 3, .key_dim = 1, .value_dim = 1, .normalises = false}},
      {"dims_7_19", {.batch = 2, .key_dim = 7, .value_dim = 19}},
      {"dims_80_67", {.tokens = 70, .group = 1, .key_dim = 80, .value_dim = 67}},
      {"dims_128", {.tokens = 130, .key_dim = 128, .value_dim = 128}},
      {"dims_101_229", {.tokens = 67, .group = 1, .key_dim = 101, .value_dim = 229}},
      {"dims_256_1", {.tokens = 70, .key_dim = 256, .value_dim = 1}},
      {"dims_1_256", {.tokens = 70, .key_dim = 1, .value_dim = 256, .normalises = false}},
      {"dims_256", {.tokens = 66, .group = 1, .key_dim = 256, .value_dim = 256}},
      {"dims_256_512", {.tokens = 66, .group = 1, .key_dim = 256, .value_dim = 512, .state_v_first = true}},
      {"dims_7_499", {.tokens = 67, .key_dim = 7, .value_dim = 499}},
      {"no_norm", {.key_heads = 2, .normalises = false}},
      {"given_scale", {.scale = -0.7F}},
      {"no_final_state", {.has_final_state = false}},
      {"no_final_gradient", {.has_final_gradient = false}},
      {"f16", {.batch = 2, .dtype = kF16}},
      {"bf16", {.batch = 2, .dtype = kBF16}},
      {"f16_odd", {.group = 3, .key_dim = 7, .value_dim = 19, .dtype = kF16, .gate_dtype = kF16}},
      {"bf16_odd", {.group = 3, .key_dim = 19, .value_dim = 7, .dtype = kBF16, .gate_dtype = kBF16}},
      {"f16_gates", {.gate_dtype = kF16}},
      {"bf16_gates", {.gate_dtype = kBF16}},
      {"f32_gradient_of_f16", {.dtype = kF16, .gradient_dtype = kF32}},
      {"beta_from_0_to_2", {.batch = 2}, stretch_beta},
      {"gate", {.batch = 2, .key_heads = 2, .group = 3, .has_gate = true}},
      {"gate_without_bias", {.key_heads = 4, .has_gate = true, .has_dt_bias = false}},
      {"sigmoid", {.beta_limit = 1}},
      {"all_options",
       {.batch = 2, .key_heads = 3, .gate_dtype = kBF16, .has_gate = true, .beta_limit = 2, .state_v_first = true}},
      {"gate_on_host",
       {.key_heads = 3, .gate_dtype = kF16, .has_gate = true, .beta_limit = 1},
       {},
       false,
       {.left_on_host = {"g", "dt_bias"}}},
      {"v_first_odd", {.batch = 2, .key_dim = 7, .value_dim = 19, .state_v_first = true}},
      {"v_first_80_68", {.tokens = 70, .key_dim = 80, .value_dim = 68, .state_v_first = true}},
      {"v_first_column_major", {.key_dim = 16, .state_v_first = true}, {}, false, {Storage::kColumnMajor}},
      {"f32_keys_f16_values", {.key_dim = 80, .value_dim = 96, .dtype = kF16, .q_dtype = kF32, .k_dtype = kF32}},
      {"three_types", {.key_dim = 7, .value_dim = 19, .q_dtype = kF16, .k_dtype = kBF16}},
      {"every_g_minus_infinity", {}, every_g(-INFINITY), true},
  };

  const auto add_held = [&](const std::string& name, const Holding& holding, DType dtype = kF32) {
    const auto repeat = [axes = holding.broadcast_axes](DeltaValues& arguments) {
      for (const auto& [argument, axis] : axes) repeat_first(arguments.at(argument), axis);
    };
    const DeltaSpec spec{
        .batch = 2, .tokens = 70, .key_heads = 2, .key_dim = 16, .value_dim = 12, .dtype = dtype, .gate_dtype = dtype};
    list.push_back({name, spec, repeat, false, holding});
  };
  add_held("padded", {Storage::kPadded});
  add_held("misaligned", {Storage::kMisaligned});
  add_held("misaligned_f16", {Storage::kMisaligned}, kF16);
  add_held("column_major", {Storage::kColumnMajor});
  add_held("column_major_bf16", {Storage::kColumnMajor}, kBF16);
  add_held("reversed", {Storage::kReversed});
  add_held("broadcast",
           {.broadcast_axes = {
                {"q", 0}, {"k", 2}, {"v", 2}, {"g", 1}, {"beta", 2}, {"initial_state", 0}, {"final_state", 1}}});
  add_held("broadcast_rows", {.broadcast_axes = {{"out", 3}, {"initial_state", 2}, {"final_state", 3}}});
  add_held("mixed_q_on_host", {.left_on_host = {"q", "v", "beta", "final_state"}});
  add_held("mixed_q_on_gpu", {.left_on_host = {"k", "g", "initial_state", "out"}});
  return list;
}

std::vector<Case> cases() {
  const std::vector<std::int64_t> uneven = starts_of({0, 70, 1, 0, 64, 3, 131, 0});
  const std::vector<std::int64_t> steps = starts_of({1, 1, 1, 1, 1});
  std::vector<Case> list{
      {"packed", {.cu_seqlens = uneven, .key_heads = 2, .key_dim = 16}},
      {"packed_without_states",
       {.cu_seqlens = uneven, .has_initial_state = false, .has_final_state = false, .has_final_gradient = false}},
      {"packed_f16_odd", {.cu_seqlens = uneven, .group = 1, .key_dim = 7, .value_dim = 19, .dtype = DType::kF16}},
      {"packed_alone", {.cu_seqlens = starts_of({100})}},
      {"no_initial_state", {.batch = 2, .has_initial_state = false}},
      {"two_tokens", {.batch = 2, .tokens = 2}},
      {"whole_chunks", {.tokens = 128}},
      {"many_heads", {.tokens = 5, .key_heads = 2, .group = 512, .key_dim = 4, .value_dim = 4}},
      {"one_head_many_tokens", {.tokens = 2100, .group = 1}},
      {"slow_decay", {.tokens = 4000, .group = 1, .key_dim = 16, .value_dim = 8, .decay = 1e-4F}},
      {"no_decay", {.decay = 0}},
      {"fast_decay", {.decay = 3}},
      {"zero_rows_under_norm", {}, zero_rows},
      {"one_key_repeated", {}, repeat_one_key},
      {"some_g_minus_infinity", {}, g_of_some_tokens(-INFINITY)},
      {"some_g_minus_10000", {}, g_of_some_tokens(-1e4F)},
      {"zero_tokens", {.batch = 2, .tokens = 0}},
      {"zero_tokens_from_zeros", {.tokens = 0, .has_initial_state = false}},
      {"zero_tokens_no_final_gradient", {.tokens = 0, .has_final_state = false, .has_final_gradient = false}},
      {"zero_tokens_packed", {.cu_seqlens = starts_of({0, 0})}},
      {"empty_batch", {.batch = 0}},
      {"step_packed", {.cu_seqlens = steps, .key_heads = 2}},
      {"step_packed_with_gaps", {.cu_seqlens = starts_of({1, 0, 1, 1, 0})}},
      {"step_lookalike", {.cu_seqlens = starts_of({2, 0, 1})}},  // As many tokens as sequences.
      {"step_from_zeros", {.batch = 3, .tokens = 1, .has_initial_state = false}, {}, true},
      {"step_packed_from_zeros", {.cu_seqlens = steps, .has_initial_state = false}, {}, true},
      {"step_large_batch", {.batch = 70, .tokens = 1}},
  };
  const DeltaSpec ending_early{.cu_seqlens = uneven,
                               .unused_tokens = 77,
                               .key_heads = 3,
                               .has_gate = true,
                               .beta_limit = 1,
                               .state_v_first = true};
  for (Case c : std::vector<Case>{
           {"ends_early", ending_early},
           {"ends_early_f16_odd",
            {.cu_seqlens = uneven,
             .unused_tokens = 3,
             .group = 1,
             .key_dim = 7,
             .value_dim = 19,
             .dtype = DType::kF16}},
           {"ends_early_equal_lengths", {.cu_seqlens = starts_of({70, 70}), .unused_tokens = 9}},
           {"ends_early_after_steps", {.cu_seqlens = steps, .unused_tokens = 2}},
           {"ends_at_once", {.cu_seqlens = starts_of({0, 0}), .unused_tokens = 70, .has_gate = true}},
           {"zero_tokens_with_gate", {.cu_seqlens = starts_of({0}), .has_gate = true, .beta_limit = 1}}}) {
    list.push_back(c);
    c.name += "_by_tensor";
    c.holding.has_bounds_in_tensor = true;
    list.push_back(c);
  }
  for (Case c : cases_of_any_length()) {
    list.push_back(c);
    c.name = "step_" + c.name;
    c.spec.tokens = 1;
    list.push_back(c);
  }
  // The gradient of g is then tiny beside the final state's, and must be right all the same.
  for (const int tokens : {64, 65, 127})
    list.push_back({"decay_10_over_" + std::to_string(tokens), {.tokens = tokens}, every_g(-10)});
  for (const int decay : {20, 10000}) {
    for (const int tokens : {1, 63, 64, 65, 129}) {
      const std::string name = "strong_decay_" + std::to_string(decay) + "_over_" + std::to_string(tokens);
      list.push_back({name, {.tokens = tokens}, every_g(-decay), true});
    }
  }
  return list;
}

/// CUDA takes these on tensor cores: 16 bits, keys of 64 to 128, and values in multiples of 32.
std::vector<Case> tensor_core_cases() {
  const std::set<std::string> shared{"plain",
                                     "batch",
                                     "grouped_heads",
                                     "no_norm",
                                     "given_scale",
                                     "no_final_state",
                                     "no_final_gradient",
                                     "no_initial_state",
                                     "bf16_gates",
                                     "beta_from_0_to_2",
                                     "every_g_minus_infinity",
                                     "padded",
                                     "misaligned",
                                     "column_major",
                                     "broadcast",
                                     "broadcast_rows",
                                     "gate",
                                     "all_options",
                                     "ends_early",
                                     "ends_early_by_tensor",
                                     "ends_early_equal_lengths",
                                     "ends_at_once_by_tensor",
                                     "packed",
                                     "packed_without_states",
                                     "whole_chunks",
                                     "two_tokens",
                                     "zero_tokens",
                                     "one_head_many_tokens",
                                     "no_decay",
                                     "fast_decay",
                                     "zero_rows_under_norm",
                                     "one_key_repeated",
                                     "some_g_minus_infinity",
                                     "decay_10_over_64",
                                     "decay_10_over_65",
                                     "strong_decay_20_over_129",
                                     "strong_decay_10000_over_63"};
  std::vector<Case> shapes{
      {"keys_64", {.key_dim = 64, .value_dim = 64}},
      {"keys_104_values_96", {.key_dim = 104, .value_dim = 96}},
      {"values_256", {.key_dim = 128, .value_dim = 256}},
      {"values_512", {.key_dim = 128, .value_dim = 512}},
      {"more_blocks_than_multiprocessors", {.tokens = 70, .key_heads = 9, .group = 8, .key_dim = 64, .value_dim = 64}},
      {"many_sequences", {.batch = 131, .tokens = 17, .group = 1, .key_dim = 64}},
      {"slow_decay", {.tokens = 4000, .group = 1, .key_dim = 128, .decay = 1e-4F}},
      // Long sequences of few heads are cut into pieces. Slow decay and weak updates carry a state across them.
      {"pieces", {.tokens = 4200, .key_dim = 128, .value_dim = 128, .decay = 1e-3F}, weaken_beta},
      {"pieces_keys_104_values_160",
       {.tokens = 3500, .group = 1, .key_dim = 104, .value_dim = 160, .decay = 1e-3F, .state_v_first = true},
       weaken_beta},
      {"pieces_of_a_batch", {.batch = 2, .tokens = 3300, .key_dim = 64, .value_dim = 64, .decay = 1e-3F}, weaken_beta},
      {"pieces_packed",
       {.cu_seqlens = starts_of({512, 100, 0, 3000, 1, 700, 30}),
        .unused_tokens = 1200,
        .key_dim = 64,
        .value_dim = 64,
        .decay = 1e-3F},
       weaken_beta,
       false,
       {.has_bounds_in_tensor = true}},
  };
  for (Case c : cases()) {
    c.spec.key_dim = c.spec.value_dim = 128;
    if (shared.contains(c.name)) shapes.push_back(c);
  }
  std::vector<Case> list;
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (Case c : shapes) {
      // There the roundings of a chunk's updates add up, to the bound that docs/delta-rule.md gives.
      if (dtype == DType::kBF16 && c.name == "one_key_repeated") c.spec.bound = 2e-2;
      c.name = "tiled_" + std::string(name_of(dtype)) + "_" + c.name;
      c.spec.dtype = dtype;
      c.spec.on_tensor_cores = true;
      list.push_back(c);
    }
  }
  return list;
}

using DeviceAndCase = std::tuple<std::string, Case>;

/// The reference takes only the cases in which it is given other tensors than for the expected results.
std::vector<DeviceAndCase> cases_on_devices() {
  std::vector<DeviceAndCase> list;
  for (const Case& c : cases()) {
    const bool is_plain = c.spec.dtype == DType::kF32 && c.spec.gate_dtype == DType::kF32 &&
                          c.holding.storage == Storage::kPacked && c.holding.broadcast_axes.empty();
    for (const std::string& device : device_names()) {
      if (device != "reference" || !is_plain) list.emplace_back(device, c);
    }
  }
  if (std::ranges::count(device_names(), "cuda") > 0) {
    for (const Case& c : tensor_core_cases()) list.emplace_back("cuda", c);
  }
  return list;
}

class DeltaCase : public ::testing::TestWithParam<DeviceAndCase> {};

TEST_P(DeltaCase, MatchesFloat64) {
  const Case& c = std::get<1>(GetParam());
  DeltaProblem problem(c.spec);
  if (c.edit) c.edit(problem.arguments);
  static std::map<std::string, DeltaValues> expected;
  if (!expected.contains(c.name)) expected[c.name] = problem.expected();

  on_each_target(std::get<0>(GetParam()), [&](const Device& device) {
    Holding holding = c.holding;
    for (const std::optional<Device>& home : homes_for(device)) {
      if (home && holding.storage == Storage::kReversed) continue;
      holding.home = home;
      EXPECT_TRUE(problem.agree(problem.run(device, holding), expected.at(c.name), c.some_vanish))
          << (home ? "from the GPU" : "from the host");
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, DeltaCase, ::testing::ValuesIn(cases_on_devices()), [](const auto& entry) {
  return std::get<0>(entry.param) + "_" + std::get<1>(entry.param).name;
});

}  // namespace
}  // namespace longfold::test::delta_rule_cases_test
