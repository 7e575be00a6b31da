#include "longfold/cache.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/cache_state.h"
#include "core/page_table.h"
#include "core/plain_layout.h"
#include "core/text.h"
#include "core/validation.h"

namespace longfold {
namespace {

using core::require;

constexpr std::int64_t kMaxTokens = core::AttendCall::kUnbounded - 1;
constexpr std::int64_t kMaxHeads = 4096;

core::Chunk validated_chunk(std::string_view operation, core::CacheState& cache, const core::Layer& layer,
                            std::int64_t length, const Tensor& keys, const Tensor& values) {
  const core::PageFormat& format = layer.cold->format();
  const int heads = layer.cold->heads();
  const std::int64_t tokens = keys.shape()[0];
  require(keys.shape() == Shape{tokens, heads, format.keys.dim}, operation, ": k has the shape ", keys.shape(),
          ", but the cache takes [tokens, ", heads, ", ", format.keys.dim, "]");
  const Shape value_shape{tokens, heads, format.values.dim};
  require(values.shape() == value_shape, operation, ": v has the shape ", values.shape(), ", but with k of ",
          keys.shape(), " the cache takes ", value_shape);
  require(tokens <= kMaxTokens - length, operation, ": ", tokens, " more tokens would pass the limit of ", kMaxTokens,
          " in a sequence");
  core::require_reachable(operation, "k", keys, layer.device);
  core::require_reachable(operation, "v", values, layer.device);
  core::require_storable(operation, "k", keys, format.keys, layer.options.keys);
  core::require_storable(operation, "v", values, format.values, layer.options.values);
  return {keys, values, keys.device() || values.device() ? cache.arm_fault_flag(layer) : nullptr};
}

void validate_queries(std::string_view operation, const core::Layer& layer, const Tensor& queries,
                      const ScoreOptions& options) {
  const Shape& shape = queries.shape();
  const int kv_heads = layer.cold->heads();
  const int dim = layer.cold->format().keys.dim;
  require(shape.size() == 3 && shape[1] > 0 && shape[1] % kv_heads == 0 && shape[2] == dim, operation,
          ": q has the shape ", shape, ", but the cache takes [queries, a multiple of ", kv_heads, " heads, ", dim,
          "]");
  require(shape[0] <= kMaxTokens && shape[1] <= kMaxHeads, operation, ": q has the shape ", shape,
          ", beyond the limits of ", kMaxTokens, " queries and ", kMaxHeads, " heads");
  core::require_reachable(operation, "q", queries, layer.device);
  core::require_valid_scores(operation, options, shape[1]);
}

Attention run_attention(const core::Layer& layer, const Tensor& queries, std::vector<core::Run> runs,
                        std::int64_t position, bool causal, const ScoreOptions& options) {
  const Shape& shape = queries.shape();
  Attention result;
  result.out = Tensor::empty(queries.dtype(), {shape[0], shape[1], layer.cold->format().values.dim}, queries.device());
  if (options.return_lse) result.lse = Tensor::empty(DType::kF32, {shape[0], shape[1]}, queries.device());
  if (shape[0] == 0) return result;
  const core::AttendItem item{.queries = shape[0], .position = position, .runs = std::move(runs)};
  layer.device.backend()->attend({.queries = queries,
                                  .kv_heads = layer.cold->heads(),
                                  .items = {&item, 1},
                                  .causal = causal,
                                  .window = layer.window,
                                  .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(shape[2]))),
                                  .softcap = options.softcap.value_or(0),
                                  .sink_logits = options.sink_logits,
                                  .result = result});
  return result;
}

/// Decodes one side of `spans` into consecutive tokens of a [tokens, heads, dim] array, and returns their end.
float* decode_spans(core::Backend& backend, const core::SideFormat& format, int heads,
                    std::span<const core::Span> spans, float* target) {
  constexpr std::size_t kPagesAtOnce = 64;
  const std::size_t head_bytes = backend.head_bytes(format);
  const core::PlainLayout layout(format);
  std::vector<std::byte> pages(std::min(kPagesAtOnce, spans.size()) * heads * head_bytes);
  std::vector<std::byte> plain(layout.head_bytes());
  std::vector<double> vector(format.dim);
  while (!spans.empty()) {
    const auto batch = spans.first(std::min(kPagesAtOnce, spans.size()));
    spans = spans.subspan(batch.size());
    std::vector<core::Location> sources;
    for (const core::Span& span : batch) sources.push_back(span.side(format.side));
    backend.download(sources, heads * head_bytes, pages.data());
    const std::byte* stored = pages.data();
    for (const core::Span& span : batch) {
      for (std::ptrdiff_t head = 0; head < heads; ++head, stored += head_bytes) {
        backend.to_plain(format, stored, plain.data());
        for (int token = 0; token < span.count; ++token) {
          layout.decode_token(plain.data(), token, vector);
          std::ranges::copy(vector, target + (std::ptrdiff_t{token} * heads + head) * format.dim);
        }
      }
      target += std::ptrdiff_t{span.count} * heads * format.dim;
    }
  }
  return target;
}

}  // namespace

Sequence::Sequence(std::shared_ptr<core::CacheState> cache) : cache_(std::move(cache)) {
  for (int index = 0; index < cache_->layer_count(); ++index) tables_.emplace_back(cache_->layer("sequence", index));
}

Sequence::Sequence(Sequence&&) noexcept = default;
Sequence& Sequence::operator=(Sequence&&) noexcept = default;
Sequence::~Sequence() = default;

void Sequence::append(int layer, const Tensor& keys, const Tensor& values) {
  const core::Layer& config = cache_->layer("append", layer);
  core::PageTable& table = tables_[layer];
  const core::Chunk chunk = validated_chunk("append", *cache_, config, table.length(), keys, values);
  if (chunk.tokens() > 0) table.commit(table.prepare(chunk, table.length()));
}

Attention Sequence::attend(int layer, const Tensor& queries, const AttendOptions& options) const {
  const core::Layer& config = cache_->layer("attend", layer);
  const core::PageTable& table = tables_[layer];
  validate_queries("attend", config, queries, options);
  const std::int64_t count = queries.shape()[0];
  const std::int64_t position = options.query_position.value_or(table.length() - count);
  if (options.query_position) {
    require(position >= 0 && position <= kMaxTokens - count, "attend: query_position must be from 0 to ",
            kMaxTokens - count, ", not ", position);
  } else {
    require(position >= 0 || !options.causal, "attend: q has ", count, " queries, but layer ", layer, " holds only ",
            table.length(), " tokens; append them first, or give query_position");
  }
  require(table.serves(position), "attend: a query at position ", position, " needs keys that the window of ",
          config.window, " has dropped; layer ", layer, " starts at ", table.first_position());
  Attention result = run_attention(config, queries, table.runs(), position, options.causal, options);
  if (!queries.device()) cache_->check();
  return result;
}

Attention Sequence::step(int layer, const Tensor& queries, const Tensor& keys, const Tensor& values,
                         const ScoreOptions& options) {
  const core::Layer& config = cache_->layer("step", layer);
  core::PageTable& table = tables_[layer];
  validate_queries("step", config, queries, options);
  const std::int64_t position = table.length();
  const core::Chunk chunk = validated_chunk("step", *cache_, config, position, keys, values);
  require(queries.shape()[0] == chunk.tokens(), "step: q has the shape ", queries.shape(), " and k ", keys.shape(),
          ", but each token needs one query");

  core::PageTable::Append append = table.prepare(chunk, position + chunk.tokens());
  // The chunk needs pages of its own only if the append has rounded, quantized or dropped something that it sees.
  const core::PageFormat& exact = config.exact->format();
  const bool append_is_exact = keys.dtype() == exact.keys.dtype && values.dtype() == exact.values.dtype &&
                               (append.aged.empty() || config.cold == config.exact) && append.first_kept <= position;
  std::vector<core::Run> runs = append_is_exact ? table.runs(append) : table.runs();
  std::vector<core::Span> chunk_spans;
  if (!append_is_exact) {
    core::PagePool& pool = cache_->chunk_pool(config, keys.dtype(), values.dtype());
    chunk_spans = core::store_chunk(pool, chunk, position);
    runs.push_back({&pool.format(), chunk_spans});
  }
  Attention result = run_attention(config, queries, std::move(runs), position, true, options);
  if (!queries.device()) cache_->check();
  table.commit(std::move(append));
  return result;
}

KeysAndValues Sequence::read(int layer) const {
  const core::Layer& config = cache_->layer("read", layer);
  const core::PageTable& table = tables_[layer];
  const int heads = config.cold->heads();
  cache_->check();
  const auto decode = [&](core::SideFormat core::PageFormat::* side) {
    const std::int64_t tokens = table.length() - table.first_position();
    Tensor decoded = Tensor::empty(DType::kF32, {tokens, heads, (config.cold->format().*side).dim});
    auto* next = reinterpret_cast<float*>(decoded.data());
    for (const core::Run& run : table.runs()) {
      next = decode_spans(*config.device.backend(), run.format->*side, heads, run.spans, next);
    }
    return decoded;
  };
  return {decode(&core::PageFormat::keys), decode(&core::PageFormat::values)};
}

std::int64_t Sequence::length(int layer) const {
  cache_->layer("length", layer);
  return tables_[layer].length();
}

Sequence Sequence::fork() const {
  Sequence copy(cache_);
  copy.tables_ = tables_;
  return copy;
}

void Sequence::truncate(std::int64_t length) {
  const std::int64_t longest = std::ranges::max_element(tables_, {}, &core::PageTable::length)->length();
  require(length >= 0 && length <= longest, "truncate: length must be from 0 to the sequence's ", longest, ", not ",
          length);
  for (std::size_t layer = 0; layer < tables_.size(); ++layer) {
    const core::PageTable& table = tables_[layer];
    require(length == 0 || length >= table.length() || table.serves(length), "truncate: going back to ", length,
            " tokens needs keys that the window has dropped; layer ", layer, " starts at ", table.first_position());
  }
  for (core::PageTable& table : tables_) table.truncate(length);
}

Cache::Cache(const CacheOptions& options) : state_(std::make_shared<core::CacheState>(options)) {}

Sequence Cache::sequence() const { return Sequence(state_); }

std::size_t Cache::nbytes() const { return state_->sum_over_pools(&core::PagePool::used_bytes); }

std::size_t Cache::reserved_bytes() const { return state_->sum_over_pools(&core::PagePool::reserved_bytes); }

const Device& Cache::device(int layer) const { return state_->layer("device", layer).device; }

void Cache::check() const { state_->check(); }

}  // namespace longfold
