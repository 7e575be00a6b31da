#include "cache/layer_calls.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cache/device_step.h"
#include "common/text.h"
#include "formats/latent.h"
#include "ops/strided.h"
#include "ops/validation.h"

namespace longfold::core {
namespace {

constexpr std::int64_t kMaxTokens = AttendCall::kUnbounded - 1;

void require_rows(std::string_view operation, std::string_view argument, const Tensor& tensor,
                  const LayerBatch& batch) {
  std::int64_t total = 0;
  for (const BatchMember& member : batch.members) {
    require(member.tokens >= 0 && member.tokens <= kMaxTokens, operation, ": a sequence cannot take ", member.tokens,
            " tokens; the limit is ", kMaxTokens);
    total += member.tokens;
  }
  require(tensor.shape()[0] == total, operation, ": ", argument, " has the shape ", tensor.shape(),
          ", but the sequences' counts add up to ", total);
}

Chunk validated_chunk(std::string_view operation, const LayerBatch& batch, const Layer& layer, const Tensor& keys,
                      const Tensor& values, std::span<const std::int64_t> token_ids) {
  const PageFormat& format = layer.cold->format();
  const int heads = layer.cold->heads();
  const std::int64_t tokens = keys.shape()[0];
  require(keys.shape() == Shape{tokens, heads, format.keys.dim}, operation, ": k has the shape ", keys.shape(),
          ", but the cache takes [tokens, ", heads, ", ", format.keys.dim, "]");
  const Shape value_shape{tokens, heads, is_latent(format) ? 0 : format.values.dim};
  require(values.shape() == value_shape, operation, ": v has the shape ", values.shape(), ", but with k of ",
          keys.shape(), " the cache takes ", value_shape);
  require_rows(operation, "k", keys, batch);
  require(token_ids.empty() || std::ssize(token_ids) == tokens, operation, ": token_ids has ", token_ids.size(),
          " entries for ", tokens, " tokens");
  for (const std::int64_t id : token_ids)
    require(id >= 0, operation, ": token_ids holds ", id, ", but no id is negative");

  for (const BatchMember& member : batch.members) {
    if (member.tokens > 1) require_room(operation, *member.table, member.tokens);  // Before the tokens are read.
  }

  const auto require_side = [&](std::string_view name, const Tensor& tensor, const SideFormat& side, Format named) {
    require_float(operation, name, tensor);
    require_reachable(operation, name, tensor, layer.device);
    require_storable(operation, name, tensor, side, named);
  };
  require_side("k", keys, format.keys, layer.options.keys);
  if (!is_latent(format)) require_side("v", values, format.values, layer.options.values);
  return {keys,
          is_latent(format) ? keys : values,
          {format.keys.range(), format.values.range()},
          keys.device() || values.device() ? batch.cache.arm_fault_flag(layer).get() : nullptr,
          token_ids};
}

void validate_queries(std::string_view operation, const Layer& layer, const Tensor& queries,
                      const ScoreOptions& options) {
  const Shape& shape = queries.shape();
  const int kv_heads = layer.cold->heads();
  const int dim = layer.cold->format().keys.dim;
  require(shape.size() == 3 && shape[1] > 0 && shape[1] % kv_heads == 0 && shape[2] == dim, operation,
          ": q has the shape ", shape, ", but the cache takes [queries, a multiple of ", kv_heads, " heads, ", dim,
          "]");
  require(shape[0] <= kMaxTokens && shape[1] <= kMaxHeads, operation, ": q has the shape ", shape,
          ", beyond the limits of ", kMaxTokens, " queries and ", kMaxHeads, " heads");
  require_float(operation, "q", queries);
  require_reachable(operation, "q", queries, layer.device);
  require_valid_scores(operation, options, shape[1]);
}

/// With `is_attended`, the chunk's own queries are served within the call, so a window may drop what only they see.
std::vector<PageTable::Append> prepare_appends(const LayerBatch& batch, const Layer& layer, const Chunk& chunk,
                                               bool is_attended) {
  const std::string_view operation = is_attended ? "step" : "append";
  std::vector<const PageTable*> tables;
  tables.reserve(batch.members.size());
  for (const BatchMember& member : batch.members) {
    require_room(operation, *member.table, member.tokens);
    tables.push_back(member.table);
  }
  std::ranges::sort(tables);
  require(std::ranges::adjacent_find(tables) == tables.end(), operation, ": a sequence is in the batch twice");

  std::vector<PageTable::Plan> plans;
  PageCounts pages{.sequences = batch.members.size()};
  for (const auto& [table, tokens, row] : batch.members) {
    // An empty append drops nothing.
    plans.push_back(table->plan(tokens, tokens == 0 ? 0 : table->length() + (is_attended ? tokens : 0)));
    pages.exact += plans.back().pages.exact;
    pages.cold += plans.back().pages.cold;
  }
  PageWriter writer(chunk, *layer.exact, *layer.cold, pages);
  std::vector<PageTable::Append> appends;
  appends.reserve(plans.size());
  for (std::size_t i = 0; i < plans.size(); ++i) appends.push_back(batch.members[i].table->prepare(plans[i], writer));
  writer.write();
  for (PageTable::Append& append : appends)
    writer.write_with_bases(append.bases, layer.basis_rows, append.aged_token_ids);
  return appends;
}

void commit(const LayerBatch& batch, std::vector<PageTable::Append> appends) noexcept {
  for (std::size_t i = 0; i < appends.size(); ++i) {
    if (const auto& row = *batch.members[i].row) row->give_up();
    batch.members[i].table->commit(std::move(appends[i]));
  }
}

bool is_captured(const Layer& layer) {
  DeviceTables* device = layer.device.backend()->device_tables();
  return device != nullptr && device->is_capturing();
}

void refuse_capture(std::string_view operation, const Layer& layer) {
  if (is_captured(layer))
    throw DeviceError(text(operation, ": of a cache's calls, only step can be captured in a CUDA graph"));
}

/// Where the device lists each member's cold pages, if it keeps tables.
std::vector<Location> list_cold_pages(const LayerBatch& batch, const Layer& layer) {
  std::vector<Location> entries(batch.members.size());
  DeviceTables* device = layer.device.backend()->device_tables();
  if (device == nullptr) return entries;
  Patches patches(*device);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const BatchMember& member = batch.members[i];
    if (member.tokens > 0) entries[i] = member.device_row(layer).list_cold(patches, *member.table);
  }
  patches.send();
  return entries;
}

/// Each member's part of the chunk, in pages of `pool`.
std::vector<std::vector<Span>> store_chunk(const LayerBatch& batch, PagePool& pool, const Chunk& chunk) {
  PageCounts pages;
  for (const BatchMember& member : batch.members) pages.exact += ceil_div(member.tokens, kPageTokens);
  PageWriter writer(chunk, pool, pool, pages);
  std::vector<std::vector<Span>> spans;
  for (const auto& [table, tokens, row] : batch.members) {
    writer.seek(table->length());
    writer.fill(Tier::kExact, spans.emplace_back(), tokens);
  }
  writer.write();
  return spans;
}

/// What one member's queries read.
struct Reading {
  std::int64_t position;
  std::vector<Run> runs;
};

Attention empty_result(const Layer& layer, const Tensor& queries, const ScoreOptions& options) {
  const Shape& shape = queries.shape();
  Attention result{
      Tensor::empty(queries.dtype(), {shape[0], shape[1], layer.cold->format().values.dim}, queries.device()), {}};
  if (options.return_lse) result.lse = Tensor::empty(DType::kF32, {shape[0], shape[1]}, queries.device());
  return result;
}

AttendCall attend_call(const Layer& layer, std::span<const AttendItem> items, bool causal, const ScoreOptions& options,
                       const Sinks& sinks) {
  return {.items = items,
          .kv_heads = layer.cold->heads(),
          .causal = causal,
          .window = layer.window,
          .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(layer.cold->format().keys.dim))),
          .softcap = options.softcap.value_or(0),
          .sink_logits = sinks.on_host,
          .device_sinks = sinks.on_device};
}

Attention run_attention(const LayerBatch& batch, const Layer& layer, const Tensor& queries,
                        std::vector<Reading> readings, bool causal, const ScoreOptions& options) {
  Attention result = empty_result(layer, queries, options);
  std::vector<AttendItem> items;
  std::int64_t first = 0;
  for (std::size_t i = 0; i < readings.size(); ++i) {
    const std::int64_t count = batch.members[i].tokens;
    if (count == 0) continue;
    items.push_back({slice(queries, first, count), slice(result.out, first, count), std::nullopt, std::nullopt,
                     readings[i].position, std::move(readings[i].runs)});
    if (options.return_lse) items.back().lse = slice(result.lse, first, count);
    first += count;
  }
  if (items.empty()) return result;
  const Sinks sinks("attend", options, layer.device);
  layer.device.backend()->attend(attend_call(layer, items, causal, options, sinks));
  return result;
}

/// The step of a chunk whose pages the host plans.
Attention host_step(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Chunk& chunk,
                    const ScoreOptions& options) {
  std::vector<PageTable::Append> appends = prepare_appends(batch, layer, chunk, true);

  // The chunk needs pages of its own only if the append has rounded, quantized or dropped something that it sees.
  const PageFormat& exact = layer.exact->format();
  bool appends_are_exact = chunk.keys.dtype() == exact.keys.dtype && chunk.values.dtype() == exact.values.dtype;
  for (std::size_t i = 0; i < appends.size(); ++i) {
    appends_are_exact = appends_are_exact && (appends[i].aged.empty() || layer.cold == layer.exact) &&
                        appends[i].first_kept <= batch.members[i].table->length();
  }
  PagePool* pool =
      appends_are_exact ? nullptr : &batch.cache.chunk_pool(layer, chunk.keys.dtype(), chunk.values.dtype());
  const auto chunk_spans = appends_are_exact ? std::vector<std::vector<Span>>() : store_chunk(batch, *pool, chunk);

  const std::vector<Location> entries = list_cold_pages(batch, layer);
  std::vector<Reading> readings;
  for (std::size_t i = 0; i < appends.size(); ++i) {
    const PageTable& table = *batch.members[i].table;
    readings.push_back(
        {table.length(), appends_are_exact ? table.runs(appends[i], entries[i]) : table.runs(entries[i])});
    if (!appends_are_exact) readings.back().runs.push_back({&pool->format(), chunk_spans[i]});
  }
  Attention result = run_attention(batch, layer, queries, std::move(readings), true, options);
  commit(batch, std::move(appends));
  return result;
}

}  // namespace

void require_room(std::string_view operation, const PageTable& table, std::int64_t tokens) {
  require(tokens <= kMaxTokens - table.length(), operation, ": ", tokens, " more tokens would pass the limit of ",
          kMaxTokens, " in a sequence");
}

void append(const LayerBatch& batch, const Tensor& keys, const Tensor& values,
            std::span<const std::int64_t> token_ids) {
  const Layer& layer = batch.cache.layer("append", batch.layer);
  const DtypeGuard guard(batch.cache, keys, values);
  refuse_capture("append", layer);
  std::ranges::for_each(batch.members, &BatchMember::prepare_change);
  commit(batch, prepare_appends(batch, layer, validated_chunk("append", batch, layer, keys, values, token_ids), false));
}

Attention attend(const LayerBatch& batch, const Tensor& queries, const AttendOptions& options) {
  const Layer& layer = batch.cache.layer("attend", batch.layer);
  validate_queries("attend", layer, queries, options);
  require_rows("attend", "q", queries, batch);
  refuse_capture("attend", layer);
  std::ranges::for_each(batch.members, &BatchMember::current_table);
  const std::vector<Location> entries = list_cold_pages(batch, layer);
  std::vector<Reading> readings;
  for (const auto& [table, count, row] : batch.members) {
    const std::int64_t position = options.query_position.value_or(table->length() - count);
    if (options.query_position) {
      require(position >= 0 && position <= kMaxTokens - count, "attend: query_position must be from 0 to ",
              kMaxTokens - count, ", not ", position);
    } else {
      require(position >= 0 || !options.causal, "attend: q has ", count, " queries, but layer ", batch.layer,
              " holds only ", table->length(), " tokens; append them first, or give query_position");
    }
    require(table->serves(position), "attend: a query at position ", position, " needs keys that the window of ",
            layer.window, " has dropped; layer ", batch.layer, " starts at ", table->first_position());
    readings.push_back({position, table->runs(entries[readings.size()])});
  }
  return run_attention(batch, layer, queries, std::move(readings), options.causal, options);
}

Attention step(const LayerBatch& batch, const Tensor& queries, const Tensor& keys, const Tensor& values,
               const ScoreOptions& options, std::span<const std::int64_t> token_ids) {
  const Layer& layer = batch.cache.layer("step", batch.layer);
  const DtypeGuard guard(batch.cache, keys, values);
  validate_queries("step", layer, queries, options);
  const bool is_for_graph = is_captured(layer);
  if (is_for_graph) require_capturable(batch, layer, queries, keys, values);
  const bool is_on_device = is_for_graph || suits_device_step(batch, layer, queries, keys, values);
  if (!is_on_device) std::ranges::for_each(batch.members, &BatchMember::prepare_change);
  const Chunk chunk = validated_chunk("step", batch, layer, keys, values, token_ids);
  require(queries.shape()[0] == keys.shape()[0], "step: q has the shape ", queries.shape(), " and k ", keys.shape(),
          ", but each token needs one query");
  if (!is_on_device) return host_step(batch, layer, queries, chunk, options);
  const Sinks sinks("step", options, layer.device);
  Attention result = empty_result(layer, queries, options);
  if (batch.members.empty()) return result;
  device_step(batch, layer, queries, chunk, attend_call(layer, {}, true, options, sinks), result, is_for_graph);
  return result;
}

}  // namespace longfold::core
