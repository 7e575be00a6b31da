// Decode, prefill and encode: the default hot tier and the merge included, with the inputs already on the device.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <utility>

#include "common/numbers.h"
#include "common/text.h"
#include "formats/format.h"
#include "job.h"
#include "longfold/cache.h"

namespace longfold::bench {
namespace {

constexpr double kErrorBound = 2e-3;  ///< For f16 queries.
constexpr std::int64_t kCheckedQueries = 8;
constexpr std::int64_t kMaxPieceElements = std::int64_t{1} << 26;  ///< What any GPU can bind.

/// Causal attention of the newest `queries` of `tokens`, in each of `batch` sequences.
struct Case {
  std::int64_t tokens;
  int heads = 32;
  int kv_heads = 8;
  int dim = 128;
  std::int64_t queries = 1;
  int batch = 1;
  bool appends = false;    ///< The call also appends the queries' tokens, which the cache does not hold yet.
  int large_channels = 0;  ///< Of the keys, other ones on each page. Each gets a gain.
  int pages_apart = 1;     ///< From one page with such channels to the next.

  std::int64_t stored() const { return appends ? tokens - queries : tokens; }
  std::int64_t f16_bytes() const { return 4 * tokens * batch * kv_heads * dim; }
  std::int64_t flops() const { return 2 * queries * (2 * tokens - queries + 1) * batch * heads * dim; }
};

KeysAndValues narrow_sides(const KeysAndValues& sides, int axis, std::int64_t first, std::int64_t count) {
  return {narrow(sides.keys, axis, first, count), narrow(sides.values, axis, first, count)};
}

Tensor random_keys(const Case& shape) {
  Tensor keys = random_vectors(DType::kF16, {shape.tokens, shape.kv_heads, shape.dim}, 1);
  if (shape.large_channels == 0) return keys;
  keys = keys.to_host(DType::kF32);
  auto* elements = reinterpret_cast<float*>(keys.data());
  for (std::int64_t first = 0; first < keys.size(); first += shape.dim) {
    const std::int64_t page = first / shape.dim / shape.kv_heads / core::kPageTokens;
    if (page % shape.pages_apart != 0) continue;
    for (int j = 0; j < shape.large_channels; ++j) elements[first + (page + j) % shape.dim] *= 8;
  }
  return keys.to_host(DType::kF16);
}

Cache make_cache(const Device& device, Format format, int layers, const Shape& keys) {
  // Without a RoPE, the kernel of a basis format would skip its angles.
  const LayerOptions layer{.keys = format, .values = format, .device = device, .rope = Rope{}};
  return Cache({.layers = std::vector(layers, layer),
                .kv_heads = static_cast<int>(keys[1]),
                .head_dim = static_cast<int>(keys[2])});
}

/// A case's data, and the checks of its results. These look at the last KV head: heads are encoded each on its own, so
/// a small cache of that one tells what the large one holds.
class Problem {
 public:
  Problem(const Device& device, Format format, const Case& shape)
      : device_(device),
        format_(format),
        shape_(shape),
        queries_(random_vectors(DType::kF16, {shape.batch * shape.queries, shape.heads, shape.dim}, 0)),
        tokens_{random_keys(shape), random_vectors(DType::kF16, {shape.tokens, shape.kv_heads, shape.dim}, 2)},
        last_head_(narrow_sides(tokens_, 1, shape.kv_heads - 1, 1)),
        small_cache_(make_cache(device, format, 1, last_head_.keys.shape())),
        small_sequence_(small_cache_.sequence()) {
    for (const auto& [keys, values] : upload(last_head_, 0, shape.stored())) small_sequence_.append(0, keys, values);
  }

  Cache cache(int layers) const { return make_cache(device_, format_, layers, tokens_.keys.shape()); }
  std::int64_t cache_bytes() const {
    return static_cast<std::int64_t>(small_cache_.nbytes()) * shape_.kv_heads * shape_.batch;
  }
  Tensor upload_queries() const { return queries_.to(device_); }
  std::vector<KeysAndValues> upload(std::int64_t begin, std::int64_t end) const { return upload(tokens_, begin, end); }

  /// Of the last queries of the last sequence.
  double checked_error(const Tensor& out) const {
    const std::int64_t count = std::min(shape_.queries, kCheckedQueries);
    const int group = shape_.heads / shape_.kv_heads;
    const auto checked = [&](const Tensor& rows) {
      return narrow(narrow(rows, 0, rows.shape()[0] - count, count), 1, shape_.heads - group, group);
    };
    const Tensor queries = checked(queries_).to_host(DType::kF32);
    const auto over = [&](const KeysAndValues& sides, bool causal) {
      AttentionOptions options{{.return_lse = true}, "shd", causal};
      options.device = Device("reference");
      return attention(queries, sides.keys.to_host(DType::kF32), sides.values.to_host(DType::kF32), options);
    };
    std::vector parts{over(small_sequence_.read(0), !shape_.appends)};
    if (shape_.appends) parts.push_back(over(narrow_sides(last_head_, 0, shape_.stored(), shape_.queries), true));
    return bench::checked_error(checked(out), merge(parts, Device("reference")).out, kErrorBound);
  }

  /// Attention over what a cache holds would also be right if its encoder had stored nonsense.
  void check_encoder() const {
    const KeysAndValues sample = narrow_sides(last_head_, 0, 0, std::min<std::int64_t>(shape_.tokens, 1024));
    const auto loss = [&](const Device& device, double bound) {
      Sequence sequence = make_cache(device, format_, 1, sample.keys.shape()).sequence();
      sequence.append(0, sample.keys, sample.values);
      const KeysAndValues decoded = sequence.read(0);
      return std::max(bench::checked_error(decoded.keys, sample.keys, bound),
                      bench::checked_error(decoded.values, sample.values, bound));
    };
    loss(device_, 1.02 * loss(Device("reference"), INFINITY));
  }

 private:
  std::vector<KeysAndValues> upload(const KeysAndValues& sides, std::int64_t begin, std::int64_t end) const {
    const std::int64_t most = kMaxPieceElements / shape_.kv_heads / shape_.dim;
    std::vector<KeysAndValues> pieces;
    for (; begin < end; begin += most) {
      const auto [keys, values] = narrow_sides(sides, 0, begin, std::min(most, end - begin));
      pieces.push_back({keys.to(device_), values.to(device_)});
    }
    return pieces;
  }

  Device device_;
  Format format_;
  Case shape_;
  Tensor queries_;
  KeysAndValues tokens_;
  KeysAndValues last_head_;
  Cache small_cache_;
  Sequence small_sequence_;
};

Job attending(const Settings& settings, Format format, const Case& shape) {
  const Problem problem(settings.device, format, shape);
  const int layers = settings.copies_to_rotate(problem.cache_bytes());
  const Cache cache = problem.cache(layers);
  const auto sequences = std::make_shared<std::vector<Sequence>>();
  sequences->reserve(shape.batch);
  std::vector<BatchEntry> batch;
  while (std::ssize(batch) < shape.batch) batch.push_back({sequences->emplace_back(cache.sequence()), shape.queries});
  for (const auto& [keys, values] : problem.upload(0, shape.stored())) {
    for (int layer = 0; layer < layers; ++layer) {
      for (Sequence& sequence : *sequences) sequence.append(layer, keys, values);
    }
  }
  const Tensor queries = problem.upload_queries();
  Job job{.call = [cache, sequences, batch, queries](int layer) { cache.attend(layer, batch, queries); },
          .copies = layers,
          .bytes = static_cast<std::int64_t>(cache.nbytes()) / layers,
          .flops = shape.flops()};
  if (!shape.appends) {
    job.error = problem.checked_error(cache.attend(layers - 1, batch, queries).out);
    return job;
  }

  // A round appends a page's worth of tokens to a fork. The layers start at staggered lengths, so that it also fills
  // and encodes a page, as a model's layer does in so many steps.
  const auto calls = static_cast<int>(core::ceil_div(core::kPageTokens, shape.queries));
  Sequence& sequence = sequences->front();
  for (int layer = 0; layer < layers; ++layer) {
    const std::int64_t lead = layer * core::ceil_div(calls, layers) * shape.queries % core::kPageTokens;
    for (const auto& [keys, values] : problem.upload(0, lead)) sequence.append(layer, keys, values);
  }
  const KeysAndValues added = problem.upload(shape.stored(), shape.tokens).front();
  const auto fork = std::make_shared<Sequence>(sequence.fork());
  job.error = problem.checked_error(fork->step(0, queries, added.keys, added.values).out);
  job.call = [fork, queries, added](int layer) { fork->step(layer, queries, added.keys, added.values); };
  job.calls_per_round = calls;
  job.before_round = [fork, sequences] { *fork = sequences->front().fork(); };
  return job;
}

Job encoding(const Settings& settings, Format format, const Case& shape) {
  const Problem problem(settings.device, format, shape);
  problem.check_encoder();
  std::vector<std::vector<KeysAndValues>> copies(settings.copies_to_rotate(shape.f16_bytes()));
  std::ranges::generate(copies, [&] { return problem.upload(0, shape.tokens); });
  const Cache cache = problem.cache(1);
  const auto sequence = std::make_shared<Sequence>(cache.sequence());
  const auto encode = [sequence, copies](int copy) {
    for (const auto& [keys, values] : copies[copy]) sequence->append(0, keys, values);
  };
  encode(0);
  return {.call = encode,
          .copies = static_cast<int>(copies.size()),
          .error = problem.checked_error(sequence->attend(0, problem.upload_queries()).out),
          .bytes = shape.f16_bytes(),
          .calls_per_round = 1,
          .before_round = [sequence, cache] { *sequence = cache.sequence(); }};
}

}  // namespace

std::vector<Entry> attention_entries(const Settings& settings) {
  std::vector<Entry> entries;
  const auto add = [&](std::string_view name, const Case& shape, auto prepare) {
    for (const Format format : settings.formats)
      entries.push_back({core::text(name, "/", name_of(format)), [=] { return prepare(settings, format, shape); }});
  };
  const std::int64_t tokens = settings.tokens.value_or(32'768);
  add("decode/base", {tokens}, attending);
  for (const int group : {1, 3, 8}) add(core::text("decode/groups_of_", group), {tokens, 8 * group}, attending);
  add("decode/4_queries", {.tokens = tokens, .queries = 4}, attending);
  add("decode/batch_16", {.tokens = tokens, .batch = 16}, attending);
  for (const int dim : {64, 256}) add(core::text("decode/heads_of_", dim), {.tokens = tokens, .dim = dim}, attending);
  for (const int queries : {1, 4}) {
    const Case shape{
        .tokens = 2 * tokens + queries, .heads = 24, .kv_heads = 4, .dim = 256, .queries = queries, .appends = true};
    add(core::text("decode/appending_", queries), shape, attending);
  }
  const std::int64_t prompt = settings.tokens.value_or(settings.on_gpu() ? 8192 : 2048);
  add("prefill", {.tokens = prompt, .queries = prompt}, attending);
  add("encode", {tokens}, encoding);
  add("gains/decode", {.tokens = tokens, .large_channels = 4}, attending);
  add("gains/decode_many", {.tokens = tokens, .large_channels = 48}, attending);
  add("gains/decode_rare", {.tokens = tokens, .large_channels = 48, .pages_apart = 50}, attending);
  add("gains/prefill", {.tokens = prompt, .queries = prompt, .large_channels = 4}, attending);
  add("gains/encode", {.tokens = tokens, .large_channels = 4}, encoding);
  return entries;
}

}  // namespace longfold::bench
