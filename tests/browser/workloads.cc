#include "workloads.h"

#include <algorithm>

#include "longfold/cache.h"
#include "support.h"

namespace longfold::browser {
namespace {

using test::Array;

/// A float32 encoder may round a few elements to the next level from where the float64 one does.
constexpr double kQuantizedTolerance = 1.5e-2;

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
    constexpr int kKvHeads = 2;
    constexpr int kGroup = 4;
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
      const Tensor keys = random(kChunkTokens, kKvHeads, shape.dim);
      sequence.append(0, keys, random(kChunkTokens, kKvHeads, shape.value_dim.value_or(shape.dim)));
    }
    const KeysAndValues stored = sequence.read(0);
    const Attention result =
        sequence.attend(0, random(shape.queries, kKvHeads * kGroup, shape.dim), {{.return_lse = true}});
    return {stored.keys, stored.values, result.out, result.lse};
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
