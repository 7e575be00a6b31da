// The one list of attention cases, on every device and on every instruction set that this CPU has.
#include <algorithm>
#include <cmath>

#include "basis_support.h"
#include "paged_engine.h"
#include "simd_targets.h"

namespace longfold::test::attention_cases_test {
namespace {

struct Case {
  std::string name;
  Format keys = Format::kInt4;
  std::optional<Format> values{};  ///< As the keys if unset.
  int tokens = 400;
  int queries = 1;
  int kv_heads = 2;
  int group = 4;
  int dim = 128;
  std::optional<int> value_dim{};  ///< Zero for latents, which are their own values.
  DType dtype = DType::kF32;       ///< Of the arguments.
  DType exact_dtype = DType::kF16;
  int hot_tokens = 128;
  int exact_prefix = 4;
  std::optional<std::int64_t> window{};
  int chunk = 0;  ///< Tokens in each append; all at once if zero.
  int cut =
      0;  ///< First, tokens are appended and cut back to this many: a short cold page puts later ones off the grid.
  bool steps = false;
  AttendOptions options{};
  std::optional<Rope> rope{};
  bool large_channels = false;
  bool on_gpus = true;  ///< Each pair of formats, head size and tiling is another shader to compile.
};

std::ostream& operator<<(std::ostream& stream, const Case& c) { return stream << c.name; }

std::vector<Case> basis_cases(const AttendOptions& capped, const AttendOptions& sinks) {
  using enum Format;
  const Rope given{.frequencies = {0.7, -2, 0, 7, 1e-3}, .attention_factor = 1.3};
  std::vector<Case> list{
      {.name = "decode", .tokens = 1400},
      {.name = "prefill", .queries = 300, .kv_heads = 1, .group = 3},
      {.name = "in_chunks", .tokens = 600, .chunk = 50},
      {.name = "after_a_cut_decode", .tokens = 600, .cut = 101},
      {.name = "after_a_cut_prefill", .queries = 350, .kv_heads = 1, .group = 3, .cut = 101},
      {.name = "many_splits", .tokens = 2500, .kv_heads = 1},
      {.name = "group_of_1", .group = 1},
      {.name = "group_of_40", .queries = 2, .kv_heads = 1, .group = 40},
      {.name = "f16_arguments", .dtype = DType::kF16},
      {.name = "window_decode", .tokens = 900, .window = 333, .chunk = 100},
      {.name = "window_prefill", .tokens = 600, .queries = 280, .kv_heads = 1, .window = 201},
      {.name = "softcap", .options = capped},
      {.name = "sink_logits", .options = sinks},
      {.name = "earlier_queries", .queries = 20, .options = {{}, true, 60}},
      {.name = "step_that_ages", .tokens = 320, .steps = true},
      {.name = "step_prefill", .tokens = 500, .queries = 200, .kv_heads = 1, .steps = true},
      {.name = "interleaved", .rope = Rope{.interleaved = true}},
      {.name = "partial", .rope = Rope{.rotary_dim = 42}},
      {.name = "partial_interleaved_prefill", .queries = 9, .rope = Rope{.rotary_dim = 42, .interleaved = true}},
      {.name = "given_frequencies", .rope = given},
      {.name = "given_frequencies_prefill", .queries = 9, .rope = given},
      {.name = "keys_only", .keys = kBasisTq4, .values = kInt4},
      {.name = "values_only", .keys = kF16, .values = kBasisTq4, .chunk = 50},
      {.name = "tq2", .keys = kBasisTq2},
      {.name = "tq1", .keys = kBasisTq1},
      {.name = "tq1_dim72_prefill", .keys = kBasisTq1, .queries = 9, .dim = 72, .on_gpus = false},
      {.name = "tq3_dim80", .keys = kBasisTq3, .queries = 9, .dim = 80, .rope = Rope{.rotary_dim = 20}},
      {.name = "int8_dim24", .keys = kBasisInt8, .dim = 24},
      {.name = "int8_prefill", .keys = kBasisInt8, .queries = 40, .on_gpus = false},
      {.name = "group_of_7", .group = 7, .on_gpus = false},
      {.name = "tq3_dim64", .keys = kBasisTq3, .values = kBasisTq1, .tokens = 900, .dim = 64, .on_gpus = false},
      {.name = "values_only_dim64", .keys = kTq3, .values = kBasisTq2, .dim = 64, .cut = 101, .on_gpus = false},
      {.name = "values_beside_codes", .keys = kTq4, .values = kBasisTq4, .queries = 3, .on_gpus = false},
      {.name = "dim8", .dim = 8, .on_gpus = false},
      {.name = "dim576", .kv_heads = 1, .dim = 576, .rope = Rope{.rotary_dim = 64}, .on_gpus = false},
      {.name = "narrow_values", .values = kBasisTq2, .queries = 9, .value_dim = 64, .on_gpus = false},
      {.name = "bf16", .dtype = DType::kBF16, .exact_dtype = DType::kBF16, .on_gpus = false},
  };
  for (Case& c : list) {
    c.name = "basis_" + c.name;
    if (c.keys == Case().keys) c.keys = kBasisTq4;
    if (!c.rope) c.rope.emplace();
  }
  list.push_back({.name = "basis_without_rope", .keys = kBasisTq4});
  return list;
}

/// These have the shapes of other cases, whose shaders they share.
std::vector<Case> cases_with_gains() {
  using enum Format;
  std::vector<Case> list{
      {.name = "decode", .tokens = 1400},
      {.name = "prefill", .queries = 300, .kv_heads = 1, .group = 3},
      {.name = "int8", .keys = kInt8, .tokens = 1400},
      {.name = "tq3", .keys = kTq3, .tokens = 1400},
      {.name = "tq4_qjl", .keys = kTq4Qjl, .tokens = 1400},
      {.name = "tq3_qjl_prefill", .keys = kTq3Qjl, .queries = 300, .kv_heads = 1, .group = 3},
      {.name = "basis", .keys = kBasisTq4, .tokens = 1400, .rope = Rope{}},
      {.name = "basis_prefill", .keys = kBasisTq4, .queries = 300, .kv_heads = 1, .group = 3, .rope = Rope{}},
      {.name = "dim8", .keys = kTq3Qjl, .tokens = 330, .dim = 8},
      {.name = "dim64", .tokens = 1400, .dim = 64},
      {.name = "dim80", .keys = kTq3, .tokens = 330, .dim = 80},
      {.name = "dim256", .tokens = 700, .dim = 256, .on_gpus = false},
      {.name = "dim576", .keys = kInt8, .tokens = 330, .dim = 576},
      {.name = "group_of_1", .group = 1},
      {.name = "group_of_40", .queries = 2, .kv_heads = 1, .group = 40},
      {.name = "heads_in_turn",
       .keys = kTq3Qjl,
       .tokens = 17000,
       .kv_heads = 6,
       .group = 3,
       .dim = 8,
       .on_gpus = false},
      {.name = "after_a_cut", .tokens = 600, .cut = 101},
      {.name = "token_by_token", .tokens = 330, .chunk = 1},
      {.name = "step_that_ages", .tokens = 448, .steps = true},
  };
  for (Case& c : list) {
    c.name = "Gains_" + c.name;
    c.large_channels = true;
  }
  return list;
}

/// WebGPU has no latents.
std::vector<Case> latent_cases() {
  using enum Format;
  std::vector<Case> list{
      {.name = "decode", .tokens = 700, .kv_heads = 1, .group = 16, .dim = 576},
      {.name = "exact", .keys = kF16, .kv_heads = 1, .group = 20, .dim = 576},
      {.name = "with_gains", .tokens = 900, .kv_heads = 1, .dim = 288, .large_channels = true},
      {.name = "with_gains_f32", .tokens = 900, .exact_dtype = DType::kF32, .large_channels = true},
      {.name = "tq3_after_a_cut", .keys = kTq3, .queries = 3, .cut = 101},
      {.name = "int8_prefill", .keys = kInt8, .queries = 70, .dim = 40, .large_channels = true},
      {.name = "wide_prefill", .queries = 70, .kv_heads = 1, .group = 3, .dim = 576, .large_channels = true},
      {.name = "step_that_ages", .tokens = 320, .kv_heads = 1, .group = 16, .dim = 576, .steps = true},
      {.name = "step_prefill", .queries = 200, .kv_heads = 1, .dim = 64, .window = 250, .steps = true},
  };
  for (Case& c : list) {
    c.name = "latent_" + c.name;
    c.value_dim = 0;
    c.on_gpus = false;
  }
  return list;
}

std::vector<Case> cases() {
  using enum Format;
  std::vector<Case> list;
  for (const Format format : without_a_basis(formats())) {
    std::string name(name_of(format));
    std::ranges::replace(name, '-', '_');
    list.push_back({.name = name + "_decode", .keys = format, .tokens = 1400});
    list.push_back({.name = name + "_prefill", .keys = format, .queries = 300, .kv_heads = 1, .group = 3});
  }
  for (const auto& [dim, format] : {std::pair{8, kTq3Qjl},
                                    {24, kInt8},
                                    {64, kInt4},
                                    {72, kTq2},
                                    {80, kTq3},
                                    {96, kTq4},
                                    {248, kInt4},
                                    {256, kTq4Qjl},
                                    {512, kInt4},
                                    {576, kInt8}}) {
    const std::string name = "dim" + std::to_string(dim);
    list.push_back({.name = name + "_decode", .keys = format, .tokens = 330, .dim = dim});
    list.push_back({.name = name + "_prefill", .keys = format, .tokens = 270, .queries = 9, .kv_heads = 1, .dim = dim});
  }
  const AttendOptions capped{{.softcap = 1.5F}};
  const AttendOptions sinks{{.sink_logits = {9, 0, -3, 5, -INFINITY, 7, 1, 2}}};
  list.insert(list.end(),
              {
                  {.name = "one_token", .tokens = 1},
                  {.name = "only_the_prefix", .tokens = 4, .queries = 4},
                  {.name = "one_whole_page", .keys = kF16, .tokens = 64},
                  {.name = "just_past_a_page", .keys = kF16, .tokens = 65, .queries = 2},
                  {.name = "all_cold", .tokens = 256, .queries = 4, .hot_tokens = 0, .exact_prefix = 0},
                  {.name = "long_prefix", .tokens = 500, .hot_tokens = 1, .exact_prefix = 100, .chunk = 30},
                  {.name = "many_splits", .tokens = 9000, .kv_heads = 1},
                  {.name = "many_splits_exact", .keys = kF16, .tokens = 9000, .kv_heads = 1, .chunk = 700},
                  {.name = "many_steps", .tokens = 8400, .kv_heads = 8, .dim = 64},
                  {.name = "many_steps_exact", .keys = kF16, .tokens = 8400, .kv_heads = 8, .group = 1},
                  {.name = "group_of_1", .group = 1},
                  {.name = "group_of_2", .group = 2},
                  {.name = "group_of_7", .group = 7},
                  {.name = "group_of_40", .queries = 2, .kv_heads = 1, .group = 40},
                  {.name = "after_a_cut_decode", .tokens = 600, .cut = 101},
                  {.name = "after_a_cut_prefill", .queries = 350, .kv_heads = 1, .group = 3, .cut = 101},
                  {.name = "token_by_token", .tokens = 270, .chunk = 1},
                  {.name = "f16_arguments", .queries = 3, .dtype = DType::kF16},
                  {.name = "bf16_arguments", .queries = 3, .dtype = DType::kBF16, .exact_dtype = DType::kBF16},
                  {.name = "f32_exact_tokens", .exact_dtype = DType::kF32, .chunk = 50},
                  {.name = "exact_keys", .keys = kF16, .values = kInt4, .chunk = 50},
                  {.name = "exact_values", .keys = kTq4Qjl, .values = kBF16, .chunk = 50},
                  {.name = "two_grids", .keys = kTq4, .values = kTq2Qjl},
                  {.name = "narrow_values", .queries = 2, .value_dim = 64},
                  {.name = "wide_values", .dim = 64, .value_dim = 128},
                  {.name = "window_decode", .tokens = 900, .window = 333, .chunk = 100},
                  {.name = "window_prefill", .tokens = 600, .queries = 280, .kv_heads = 1, .window = 201},
                  {.name = "window_of_1", .keys = kF16, .queries = 70, .window = 1},
                  {.name = "softcap", .options = capped},
                  {.name = "softcap_prefill", .keys = kF16, .queries = 40, .options = capped},
                  {.name = "wide_softcap", .keys = kF16, .options = {{.softcap = 1e4F}}},
                  {.name = "sharp_scale", .options = {{.scale = 0.4F}}},
                  {.name = "sink_logits", .options = sinks},
                  {.name = "not_causal", .queries = 20, .options = {{}, false}},
                  {.name = "earlier_queries", .queries = 20, .options = {{}, true, 60}},
                  {.name = "later_queries", .queries = 2, .window = 300, .options = {{}, true, 450}},
                  {.name = "step_decode", .tokens = 320, .steps = true},
                  {.name = "step_decode_f16", .tokens = 330, .dtype = DType::kF16, .steps = true},
                  {.name = "step_that_ages_f16", .tokens = 320, .dtype = DType::kF16, .steps = true},
                  {.name = "step_prefill", .tokens = 620, .queries = 300, .kv_heads = 1, .steps = true},
                  {.name = "step_first_chunk", .tokens = 300, .queries = 300, .kv_heads = 1, .steps = true},
                  {.name = "step_exact", .keys = kF16, .queries = 100, .dtype = DType::kF16, .steps = true},
                  {.name = "step_past_the_window",
                   .keys = kF16,
                   .tokens = 700,
                   .queries = 500,
                   .kv_heads = 1,
                   .dtype = DType::kF16,
                   .window = 50,
                   .steps = true},
                  {.name = "step_with_options",
                   .queries = 5,
                   .window = 260,
                   .steps = true,
                   .options = {{.scale = 0.2F, .softcap = 3.0F, .sink_logits = sinks.sink_logits}}},
              });
  std::ranges::move(basis_cases(capped, sinks), std::back_inserter(list));
  std::ranges::move(latent_cases(), std::back_inserter(list));
  std::ranges::move(cases_with_gains(), std::back_inserter(list));
  return list;
}

void check(const Case& c, const Device& device) {
  const Format values = c.values.value_or(c.keys);
  const Cache cache({.layers = {{c.keys, values, c.window, device, c.rope}},
                     .kv_heads = c.kv_heads,
                     .head_dim = c.dim,
                     .value_dim = c.value_dim,
                     .dtype = c.exact_dtype,
                     .hot_tokens = c.hot_tokens,
                     .exact_prefix = c.exact_prefix});
  const Array q = Array::normal(c.queries, c.kv_heads * c.group, c.dim, 1).rounded(c.dtype);
  // A basis gets clusters, so that its rows are as large as the residuals.
  const std::vector<std::int64_t> ids = mixed_ids(c.tokens, 3);
  const auto tokens_for = [&](Format format, int dim, unsigned seed) {
    return has_basis(format) ? embedded(Array::normal(3, c.kv_heads, dim, seed + 2), ids, 1, seed)
                             : Array::normal(c.tokens, c.kv_heads, dim, seed);
  };
  const Array turned = with_rope(tokens_for(c.keys, c.dim, 2), c.rope);
  const Array k = (c.large_channels ? with_large_channels(turned) : turned).rounded(c.dtype);
  const Array v = c.value_dim == 0 ? k : tokens_for(values, c.value_dim.value_or(c.dim), 3).rounded(c.dtype);
  const auto as_values = [&](const Array& x) {
    return c.value_dim == 0 ? Tensor::empty(c.dtype, {x.tokens, c.kv_heads, 0}) : x.tensor(c.dtype);
  };

  Sequence sequence = cache.sequence();
  const int appended = c.steps ? c.tokens - c.queries : c.tokens;
  if (c.cut > 0) {
    sequence.append(0, k.tensor(c.dtype), as_values(v), ids);
    sequence.truncate(c.cut);
  }
  for (int first = c.cut, count = 0; first < appended; first += count) {
    count = std::min(c.chunk == 0 ? appended : c.chunk, appended - first);
    sequence.append(0, k.slice(first, count).tensor(c.dtype), as_values(v.slice(first, count)),
                    std::span(ids).subspan(first, count));
  }
  const KeysAndValues stored = sequence.read(0);
  const Array last_k = k.slice(appended, c.tokens - appended);
  const Array last_v = v.slice(appended, c.tokens - appended);
  const Array seen_k = Array(stored.keys).followed_by(last_k);
  const Array seen_v = Array(stored.values).followed_by(last_v);

  AttendOptions options = c.options;
  options.return_lse = true;
  const Attention got = c.steps
                            ? sequence.step(0, q.tensor(c.dtype), last_k.tensor(c.dtype), as_values(last_v), options)
                            : sequence.attend(0, q.tensor(c.dtype), options);
  const Positions positions{options.query_position.value_or(c.tokens - c.queries), c.tokens - seen_k.tokens,
                            c.window.value_or(INT32_MAX)};
  const Expected want = attention_in_float64(q, seen_k, seen_v, positions, options);
  const bool quantized = is_quantized(c.keys) || is_quantized(values);
  EXPECT_EQ(got.out.dtype(), c.dtype);
  EXPECT_LE(relative_error(Array(got.out), want.out), kernel_bound(c.dtype, quantized));
  EXPECT_LE(relative_error(Array(got.lse), want.lse), kernel_bound(DType::kF32, quantized));

  // What is stored is what was given, within the loss of the coarsest format of each width.
  const auto loss = [](Format format) {
    if (format == Format::kBasisTq1) return 0.8;
    const char width = name_of(format)[name_of(format).find_first_of("12348")];
    return std::array{0.003, 0.5, 0.29, 0.17, 0.0, 0.0, 0.0, 0.009}.at(width - '1');
  };
  ASSERT_EQ(sequence.length(), c.tokens);
  const KeysAndValues after = sequence.read(0);
  const std::int64_t kept = after.keys.shape()[0];
  ASSERT_GE(kept, std::min<std::int64_t>(c.tokens, c.window.value_or(c.tokens)));
  EXPECT_LE(relative_error(Array(after.keys), k.slice(c.tokens - kept, kept)), loss(c.keys));
  EXPECT_LE(relative_error(Array(after.values), v.slice(c.tokens - kept, kept)), loss(values));
}

/// Pages keep their slots where the cache would keep them exact.
void check_paged(const Case& c, const Device& device) {
  const int pages = c.tokens / 64 + 2;
  PagedEngine engine({c.keys, c.values, c.kv_heads, c.group, c.dim, c.value_dim, c.dtype, c.exact_dtype,
                      PoolLayout::kPacked, pages, pages},
                     device, 1);
  const auto step = [&](int count) {
    Tokens tokens = engine.random_tokens(count);
    if (c.large_channels) tokens.k = with_large_channels(tokens.k, engine.rows[0].tokens.count());
    engine.extend(0, tokens);
    engine.store(engine.tables());
  };
  const int earlier = c.steps ? c.tokens - c.queries : c.tokens;
  for (int first = 0, count = 0; first < earlier; first += count) {
    count = std::min(c.chunk == 0 ? earlier : c.chunk, earlier - first);
    step(count);
    engine.commit([&](const PagedRow& row, std::int64_t column) {
      return column * 64 < c.exact_prefix || (column + 1) * 64 > row.tokens.count() - c.hot_tokens;
    });
  }
  step(c.tokens - earlier);
  engine.rows[0].fresh = c.queries;
  engine.expect_right(engine.tables(), engine.random_queries(), {c.options, c.window});
  engine.expect_no_stray_write();
}

/// The paged operations have no basis, latent or short page, and their queries are causal and the newest.
bool applies_to_pages(const Case& c) {
  return !has_basis(c.keys) && !has_basis(c.values.value_or(c.keys)) && c.value_dim != 0 && c.cut == 0 &&
         c.options.causal && !c.options.query_position;
}

class AttentionCase : public ::testing::TestWithParam<std::tuple<std::string, Case>> {};

TEST_P(AttentionCase, MatchesFloat64) {
  on_each_target(std::get<0>(GetParam()), [](const Device& device) { check(std::get<1>(GetParam()), device); });
}

class PagedCase : public AttentionCase {};

TEST_P(PagedCase, MatchesFloat64) {
  const std::string& name = std::get<0>(GetParam());
  const Case& c = std::get<1>(GetParam());
  // The kernels are the cache's. What instruction sets may differ in is how far they read, which the head size decides.
  if (c.dim != Case().dim && c.tokens < 1000) {
    on_each_target(name, [&](const Device& device) { check_paged(c, device); });
  } else {
    check_paged(c, shared_device(name));
  }
}

/// CUDA picks a kernel by the type of the queries, the number of rows and the head size.
std::vector<Case> cuda_cases() {
  using enum Format;
  std::vector<Case> list = cases();
  for (const int dim : {64, 128, 256}) {
    for (const auto& [keys, values] :
         {std::pair{kF16, kF16}, {kInt4, kTq4}, {kTq3, kTq2}, {kTq2, kTq3}, {kInt8, kInt4}, {kInt8, kInt8}}) {
      for (const int queries : {1, 5, 150}) {
        list.push_back({.name = "tiling_" + std::to_string(list.size()),
                        .keys = keys,
                        .values = values,
                        .tokens = 700,
                        .queries = queries,
                        .dim = dim,
                        .chunk = 200});
      }
    }
  }
  for (const int dim : {32, 72, 80, 88, 96, 104, 192, 512}) {
    for (const int group : {3, 8, 20}) {
      list.push_back({.name = "int4_of_" + std::to_string(dim) + "_for_" + std::to_string(group),
                      .tokens = 600,
                      .kv_heads = 1,
                      .group = group,
                      .dim = dim,
                      .large_channels = group != 8});
    }
  }
  list.push_back({.name = "small_blocks_of_80", .tokens = 330, .kv_heads = 65, .group = 2, .dim = 80});
  list.push_back({.name = "small_blocks_with_gains", .kv_heads = 65, .group = 1, .dim = 64, .large_channels = true});
  list.push_back({.name = "coarse_gains_for_8", .keys = kTq2, .tokens = 900, .group = 8, .large_channels = true});
  list.push_back({.name = "keys_of_192_values_of_128", .values = kTq3, .dim = 192, .value_dim = 128});
  list.push_back({.name = "wide_rows", .keys = kF16, .group = 8, .dim = 512, .window = 150, .chunk = 90});
  list.push_back({.name = "wide_drafts", .queries = 50, .kv_heads = 1, .dim = 512, .steps = true});
  list.push_back({.name = "wide_prefill", .tokens = 700, .queries = 90, .dim = 512, .steps = true});
  list.push_back({.name = "wide_prefill_after_a_cut", .queries = 90, .dim = 512, .cut = 101});
  list.push_back({.name = "wide_exact_prefill",
                  .keys = kF16,
                  .queries = 40,
                  .dim = 576,
                  .value_dim = 512,
                  .window = 150,
                  .options = {{.softcap = 3.0F, .sink_logits = {9, 0, -3, 5, -INFINITY, 7, 1, 2}}}});
  list.push_back({.name = "wide_options",
                  .keys = kTq4,
                  .queries = 3,
                  .dim = 328,
                  .window = 300,
                  .options = {{.softcap = 3.0F, .sink_logits = {9, 0, -3, 5, -INFINITY, 7, 1, 2}}}});
  list.push_back({.name = "padded_rows", .keys = kF16, .dim = 80, .value_dim = 40});
  list.push_back({.name = "padded_rows_prefill", .keys = kF16, .queries = 70, .dim = 192, .value_dim = 128});
  list.push_back({.name = "split_prefill", .tokens = 5000, .queries = 40, .kv_heads = 1, .chunk = 64});
  for (const Case& wide : std::vector(list)) {
    for (const DType dtype : {DType::kF16, DType::kBF16}) {
      if (wide.dtype != DType::kF32) continue;
      Case& c = list.emplace_back(wide);
      c.name += "_in_" + std::string(name_of(dtype));
      c.dtype = c.exact_dtype = dtype;
    }
  }
  return list;
}

/// A software GPU spends seconds compiling each case that has shaders of its own. Decode covers every format and head
/// size there, and prefill the kinds that differ most.
bool is_worth_compiling(const Case& c) {
  using enum Format;
  if (c.queries < 9) return true;
  if (c.dim != Case().dim) return c.dim == 8 || c.dim == 80 || c.dim == 576;
  return c.keys != kBF16 && c.keys != kTq2 && c.keys != kTq4Qjl && c.keys != kTq2Qjl;
}

/// That path differs in its reductions, bindings and workgroup memory, and shares the codecs. So it takes every
/// option, but of the formats and head sizes only one of each kind, and the extremes.
bool tries_the_portable_path(const Case& c) {
  using enum Format;
  if (c.dim != Case().dim) return c.dim == 8 || c.dim == 576 || c.tokens > 1000;
  return !c.values && (c.keys == kF16 || c.keys == kInt4 || c.keys == kTq3Qjl || c.keys == kBasisTq4);
}

std::vector<AttentionCase::ParamType> cases_on_devices() {
  const bool only_software = std::ranges::none_of(
      devices(), [](const DeviceInfo& info) { return info.backend == "webgpu" && !info.is_software; });
  std::vector<AttentionCase::ParamType> pairs;
  for (const std::string& device : device_names()) {
    for (const Case& c : device == "cuda" ? cuda_cases() : cases()) {
      if (device.starts_with("webgpu") && !c.on_gpus) continue;
      if (device.starts_with("webgpu") && only_software && !is_worth_compiling(c)) continue;
      if (device != "webgpu_portable" || !only_software || tries_the_portable_path(c)) pairs.emplace_back(device, c);
    }
  }
  return pairs;
}

std::vector<AttentionCase::ParamType> paged_cases_on_devices() {
  std::vector<AttentionCase::ParamType> pairs = cases_on_devices();
  std::erase_if(pairs, [](const auto& pair) {
    const auto& [device, c] = pair;
    // The paged operations add to a cache's kernels what does not depend on WebGPU's features. The reference is slow.
    return !applies_to_pages(c) || device == "webgpu_portable" || (device == "reference" && c.tokens > 2000);
  });
  return pairs;
}

std::string name_of_case(const ::testing::TestParamInfo<AttentionCase::ParamType>& entry) {
  return std::get<0>(entry.param) + "_" + std::get<1>(entry.param).name;
}

INSTANTIATE_TEST_SUITE_P(, AttentionCase, ::testing::ValuesIn(cases_on_devices()), name_of_case);
INSTANTIATE_TEST_SUITE_P(, PagedCase, ::testing::ValuesIn(paged_cases_on_devices()), name_of_case);

}  // namespace
}  // namespace longfold::test::attention_cases_test
