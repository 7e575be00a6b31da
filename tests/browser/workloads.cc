#include "workloads.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "api/read_probe.h"
#include "delta_problem.h"
#include "longfold/basis_attention.h"
#include "longfold/cache.h"
#include "longfold/paged.h"
#include "support.h"

namespace longfold::browser {
namespace {

using test::Array;

/// A float32 encoder may round a few elements to the next level from where the float64 one does.
constexpr double kQuantizedTolerance = 1.5e-2;
constexpr double kF32Tolerance = 1e-4;
constexpr int kKvHeads = 2;
constexpr int kGroup = 4;

struct CacheShape {
  Format keys = Format::kInt4;
  std::optional<Format> values{};  ///< As the keys if unset.
  int dim = 128;
  std::optional<int> value_dim{};
  int queries = 1;
  DType dtype = DType::kF32;  ///< Of the arguments.
  DType exact_dtype = DType::kF16;
};

/// Appends twice, so that pages are encoded both from the arguments and from the hot tier; then reads and attends.
auto through_cache(const CacheShape& shape) {
  return [shape](const Device& device) -> std::vector<Tensor> {
    constexpr int kChunkTokens = 110;
    const Cache cache({.layers = {{.keys = shape.keys, .values = shape.values.value_or(shape.keys), .device = device}},
                       .kv_heads = kKvHeads,
                       .head_dim = shape.dim,
                       .value_dim = shape.value_dim,
                       .dtype = shape.exact_dtype,
                       .hot_tokens = 16});
    unsigned seed = 0;
    const auto random = [&](int tokens, int heads, int dim) {
      return Array::normal(tokens, heads, dim, ++seed).tensor(shape.dtype);
    };
    Sequence sequence = cache.sequence();
    for (int chunk = 0; chunk < 2; ++chunk) {
      Array keys = Array::normal(kChunkTokens, kKvHeads, shape.dim, ++seed);
      for (int token = 0; token < kChunkTokens; ++token) keys.at(token, 0, 3) *= 6;  // One head gets gains.
      sequence.append(0, keys.tensor(shape.dtype), random(kChunkTokens, kKvHeads, shape.value_dim.value_or(shape.dim)));
    }
    const KeysAndValues stored = sequence.read(0);
    const Attention result =
        sequence.attend(0, random(shape.queries, kKvHeads * kGroup, shape.dim), {{.return_lse = true}});
    return {stored.keys, stored.values, result.out, result.lse};
  };
}

struct DenseShape {
  int queries = 1;
  int keys = 150;  ///< Up to 64 are one split, which needs no merge.
  int dim = 64;
  DType dtype = DType::kF32;
  bool has_int8_keys_and_values = false;
  std::optional<DType> mask{};
};

/// The given elements over and over, in a row-major tensor.
template <typename Element>
Tensor repeating(const std::vector<Element>& pattern, DType dtype, const Shape& shape) {
  Tensor tensor = Tensor::empty(dtype, shape);
  auto* elements = reinterpret_cast<Element*>(tensor.data());
  for (std::int64_t i = 0; i < tensor.size(); ++i) elements[i] = pattern[i % pattern.size()];
  return tensor;
}

auto stateless(const DenseShape& shape) {
  return [shape](const Device& device) -> std::vector<Tensor> {
    AttentionOptions options{{.return_lse = true}, "shd", true};
    options.device = device;
    const Shape mask_shape{shape.queries, shape.keys};
    if (shape.mask == DType::kBool) {
      options.mask = repeating<std::uint8_t>({1, 0, 1}, DType::kBool, mask_shape);
    } else if (shape.mask) {
      options.mask = repeating<float>({0.5F, -INFINITY, -1}, DType::kF32, mask_shape).to_host(shape.mask);
    }
    const auto side = [&](unsigned seed) {
      return shape.has_int8_keys_and_values
                 ? repeating<std::int8_t>({-128, 5, 127, -40, 0, 77, -3}, DType::kI8, {shape.keys, kKvHeads, shape.dim})
                 : Array::normal(shape.keys, kKvHeads, shape.dim, seed).tensor(shape.dtype);
    };
    if (shape.has_int8_keys_and_values)
      options.k_scale = options.v_scale = Array(1, 1, 1, 0.02F).tensor().as_strided({1}, {1});
    const Tensor queries = Array::normal(shape.queries, kKvHeads * kGroup, shape.dim, 1).tensor(shape.dtype);
    const Attention result = attention(queries, side(2), side(3), options);
    return {result.out, result.lse};
  };
}

auto merging(DType dtype) {
  return [dtype](const Device& device) -> std::vector<Tensor> {
    const auto part = [&](unsigned seed) {
      return Attention{Array::normal(5, 3, 21, seed).tensor(dtype),
                       Array::normal(5, 3, 1, seed + 10).tensor().as_strided({5, 3}, {3, 1})};
    };
    const Attention result = merge(std::array{part(1), part(2), part(3)}, device);
    return {result.out, result.lse};
  };
}

std::vector<Tensor> over_own_basis(const Device& device) {
  constexpr int kTokens = 150;
  constexpr int kDim = 64;
  const Tensor residuals =
      repeating<std::int8_t>({-128, 5, 127, -40, 0, 77, -3}, DType::kI8, {kTokens, kKvHeads, kDim});
  const BasisVectors keys{Array::normal(9, kKvHeads, kDim, 1).tensor(DType::kF16), residuals,
                          repeating<float>({0.02F, 0.005F, 0.01F}, DType::kF32, {kTokens, kKvHeads})};
  const BasisVectors values{Array::normal(9, kKvHeads, kDim, 2).tensor(), residuals};
  std::vector<BasisToken> index(kTokens);
  for (int i = 0; i < kTokens; ++i) index[i] = {i % 9, i * 7 % kTokens, std::int64_t{i * 11 % kTokens} * 20'011};
  BasisAttentionOptions options{{.return_lse = true}, Rope{.rotary_dim = 48, .attention_factor = 1.2}};
  options.device = device;
  const Tensor queries = Array::normal(1, kKvHeads * kGroup, kDim, 3).tensor();
  const Attention result = basis_attention(queries, keys, values, index, options);
  return {result.out, result.lse};
}

/// A prompt with a whole page that has no slot, and then drafts beside a row that decodes, with a window and sinks.
std::vector<Tensor> over_own_pages(const Device& device) {
  constexpr int kDim = 128;
  constexpr int kHeads = kKvHeads * kGroup;
  const PagedKernels kernels(
      {.kv_heads = kKvHeads, .head_dim = kDim, .keys = Format::kTq4, .values = Format::kTq4, .device = device});
  const auto bytes = [&](const Shape& shape) { return Tensor::empty(DType::kU8, shape, device); };
  const auto table = [&](const std::vector<std::int32_t>& numbers, const Shape& shape) {
    return Tensor::view(numbers.data(), DType::kI32, shape).to(device);
  };
  unsigned seed = 0;
  const auto random = [&](int tokens, int heads) {
    return Array::normal(tokens, heads, kDim, ++seed).tensor().to(device);
  };
  const auto store = [&](const PagedBatch& batch, int tokens) {
    const Tensor keys = random(tokens, kKvHeads);
    kernels.store(batch, keys, random(tokens, kKvHeads));
    kernels.encode(batch);
  };
  PagedBatch batch{bytes({4, kKvHeads, static_cast<std::int64_t>(kernels.head_bytes())}),
                   table({2, 0, 3, 1, -1, -1}, {2, 3}),
                   table({130, 9}, {2}),
                   table({0, 130, 139}, {3}),
                   bytes({3, kKvHeads, static_cast<std::int64_t>(kernels.exact_head_bytes())}),
                   table({1, 2, -1, 0}, {4})};
  store(batch, 139);
  batch.lengths = table({131, 29}, {2});
  batch.query_starts = table({0, 1, 21}, {3});
  batch.exact_slots = table({-1, 2, -1, 0}, {4});
  store(batch, 21);
  const Tensor out = Tensor::empty(DType::kF32, {22, kHeads, kDim}, device);
  const Tensor sinks = Array::normal(kHeads, 1, 1, 9).tensor().as_strided({kHeads}, {1}).to(device);
  const auto workspace_bytes = static_cast<std::int64_t>(kernels.workspace_bytes({kHeads, 2, 3, 22}));
  kernels.attend(batch, random(22, kHeads), out, bytes({workspace_bytes}), {.window = 100, .sinks = sinks});
  return {out};
}

std::vector<Tensor> reading_memory(const Device& device) {
  ReadProbe(device, 1).read();
  return {};
}

auto delta_rule(const test::DeltaSpec& spec) {
  return [spec](const Device& device) {
    // Only tensors on the GPU have their gates computed there.
    const test::Holding holding{.home = spec.has_gate ? std::optional(device) : std::nullopt};
    std::vector<Tensor> results;
    for (const auto& [name, values] : test::DeltaProblem(spec).run(device, holding)) results.push_back(values.tensor());
    return results;
  };
}

}  // namespace

std::vector<Workload> workloads() {
  using enum Format;
  std::vector<Workload> list{
      {"tq4_decode", through_cache({.keys = kTq4}), kQuantizedTolerance},
      {"tq4_prefill", through_cache({.keys = kTq4, .queries = 40}), kQuantizedTolerance},
      {"two_queries", through_cache({.queries = 2})},
      {"four_queries", through_cache({.queries = 4})},
      {"exact_keys", through_cache({.keys = kF16, .values = kInt4})},
      {"exact_values", through_cache({.keys = kTq4Qjl, .values = kBF16, .queries = 40})},
      {"two_grids", through_cache({.keys = kInt8, .values = kTq2Qjl})},
      {"f16_arguments", through_cache({.dtype = DType::kF16})},
      {"bf16_arguments", through_cache({.dtype = DType::kBF16, .exact_dtype = DType::kBF16})},
      {"f32_exact_tokens", through_cache({.exact_dtype = DType::kF32})},
      {"dim8", through_cache({.keys = kTq3, .dim = 8})},
      {"dim72_prefill", through_cache({.keys = kTq2, .dim = 72, .queries = 40})},
      {"dim576", through_cache({.keys = kTq4Qjl, .dim = 576})},
      {"dim576_narrower_values_prefill", through_cache({.dim = 576, .value_dim = 512, .queries = 40})},
      {"dense_decode", stateless({}), kF32Tolerance},
      {"dense_one_split_bool_mask", stateless({.queries = 40, .keys = 60, .mask = DType::kBool}), kF32Tolerance},
      {"dense_odd_size_f32_mask", stateless({.queries = 40, .dim = 21, .mask = DType::kF32}), kF32Tolerance},
      {"dense_f16", stateless({.dtype = DType::kF16, .mask = DType::kF16})},
      {"dense_bf16_odd_size", stateless({.queries = 40, .dim = 21, .dtype = DType::kBF16, .mask = DType::kBF16})},
      {"dense_int8", stateless({.has_int8_keys_and_values = true}), kF32Tolerance},
      {"dense_int8_odd_size", stateless({.dim = 21, .has_int8_keys_and_values = true})},
      {"dense_dim576_prefill", stateless({.queries = 40, .dim = 576})},
      {"merge_f32", merging(DType::kF32), kF32Tolerance},
      {"merge_f16", merging(DType::kF16)},
      {"merge_bf16", merging(DType::kBF16)},
      {"basis_attention", over_own_basis, kF32Tolerance},
      {"paged", over_own_pages, kQuantizedTolerance},
      {"read_probe", reading_memory},
      {"delta_rule", delta_rule({.tokens = 70}), kF32Tolerance},
      {"delta_rule_gates", delta_rule({.tokens = 70, .has_gate = true, .beta_limit = 1})},
      {"delta_rule_step", delta_rule({.tokens = 1}), kF32Tolerance},
      {"delta_rule_dim256", delta_rule({.tokens = 2, .key_dim = 256, .value_dim = 256})},
      {"delta_rule_dim256_step", delta_rule({.tokens = 1, .key_dim = 256, .value_dim = 256})},
  };
  for (const Format format : formats()) {
    std::string name(name_of(format));
    std::ranges::replace(name, '-', '_');
    list.push_back({"format_" + name + "_decode", through_cache({.keys = format})});
    list.push_back({"format_" + name + "_prefill", through_cache({.keys = format, .queries = 40})});
  }
  return list;
}

}  // namespace longfold::browser
