#include "cache/device_step.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/text.h"

namespace longfold::core {
namespace {

using Steps = DeviceRow::Steps;

bool are_on_device(const Layer& layer, const Tensor& queries, const Tensor& keys, const Tensor& values) {
  return layer.device.backend()->uses_host_memory() || (queries.device() && keys.device() && values.device());
}

/// The step reads its own token from the page, which must not have rounded it.
bool have_exact_types(const Layer& layer, const Tensor& keys, const Tensor& values) {
  return keys.dtype() == layer.exact->format().keys.dtype && values.dtype() == layer.exact->format().values.dtype;
}

bool has_replays(const BatchMember& member) { return *member.row && (*member.row)->has(Steps::kReplayed); }

void require_distinct(const LayerBatch& batch, const Layer& layer) {
  for (const BatchMember& member : batch.members) member.device_row(layer);
  bool is_repeated = false;
  for (const BatchMember& member : batch.members) is_repeated = (*member.row)->mark(true) || is_repeated;
  for (const BatchMember& member : batch.members) (*member.row)->mark(false);
  require(!is_repeated, "step: a sequence is in the batch twice");
}

template <typename T>
void prefetch(std::span<T> objects) {
  constexpr std::size_t kLineBytes = 64;
  for (std::size_t at = 0; at < objects.size_bytes(); at += kLineBytes) __builtin_prefetch(&std::as_bytes(objects)[at]);
}

/// Gives a reservation to each row that has none, and returns the pages that the step must encode.
std::vector<Ageing> prepare_calls(const LayerBatch& batch, const Layer& layer) {
  // What a row needs once for each page has long left the CPU's caches. These loads overlap, where the work's would
  // not.
  std::vector<const BatchMember*> due;
  for (const BatchMember& member : batch.members) {
    if ((*member.row)->has(Steps::kCalled) && !(*member.row)->is_ageing()) continue;
    due.push_back(&member);
    prefetch(std::span(member.row->get(), 1));
    prefetch(std::span(member.table, 1));
  }
  for (const BatchMember* member : due) {
    prefetch(std::span(member->table->prefix()));
    prefetch(std::span(member->table->hot()));
    if (const std::span cold(member->table->cold()); !cold.empty()) {
      prefetch(cold.first(1));
      prefetch(cold.last(1));
    }
  }
  for (const BatchMember* member : due) {
    for (const Span& span : member->table->hot()) {
      __builtin_prefetch(span.page.get());
      __builtin_prefetch(span.keys.buffer);
    }
  }

  std::vector<Ageing> ageings;
  Patches patches(*layer.device.backend()->device_tables());
  for (const BatchMember* member : due) {
    const auto& [table, tokens, of_device] = *member;
    DeviceRow& row = **of_device;
    if (!row.has(Steps::kCalled)) {
      require_room("step", *table, 1);
      row.begin(row.reserve(patches, layer, *table, Reservation::steps_without_waste(layer, *table), Steps::kCalled));
    }
    if (!row.is_ageing()) continue;
    const Ageing ageing = row.prepare_ageing(layer, *table);
    if (layer.cold != layer.exact) ageings.push_back(ageing);
  }
  patches.send();
  return ageings;
}

}  // namespace

bool suits_device_step(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Tensor& keys,
                       const Tensor& values) {
  const DeviceTables* device = layer.device.backend()->device_tables();
  const auto takes_one = [](const BatchMember& member) { return member.tokens == 1 && !has_replays(member); };
  return device != nullptr && layer.basis_rows == 0 && !batch.members.empty() &&
         are_on_device(layer, queries, keys, values) && have_exact_types(layer, keys, values) &&
         std::ranges::all_of(batch.members, takes_one) &&
         device->suits(layer.exact->format(), layer.cold->format(),
                       static_cast<int>(queries.shape()[1]) / layer.cold->heads(), queries.dtype());
}

void require_capturable(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Tensor& keys,
                        const Tensor& values) {
  for (const BatchMember& member : batch.members) {
    require(has_replays(member), "step: to be captured in a CUDA graph, each sequence needs a reserve() ",
            "after its last append, step or truncation");
    require(member.tokens == 1, "step: in a CUDA graph each sequence takes one token, not ", member.tokens);
  }
  const PageFormat& exact = layer.exact->format();
  require(have_exact_types(layer, keys, values),
          "step: in a CUDA graph k and v must have the types of the cache's exact tokens, ", name_of(exact.keys.dtype),
          " and ", name_of(exact.values.dtype));
  require(are_on_device(layer, queries, keys, values), "step: in a CUDA graph q, k and v must be on the GPU");
}

void device_step(const LayerBatch& batch, const Layer& layer, const Tensor& queries, const Chunk& chunk,
                 const AttendCall& scores, const Attention& result, bool is_captured) {
  require_distinct(batch, layer);
  std::vector<std::shared_ptr<Buffer>> kept;
  if (is_captured) {
    kept.push_back(batch.cache.arm_fault_flag_for_replays(layer));
    for (const BatchMember& member : batch.members) kept.push_back((*member.row)->hand_to_graph());
  }
  try {
    const std::vector<Ageing> ageings = is_captured ? std::vector<Ageing>() : prepare_calls(batch, layer);
    std::vector<StepRow> rows(batch.members.size());
    std::ranges::transform(batch.members, rows.begin(),
                           [](const BatchMember& member) { return (*member.row)->next_step(); });
    layer.device.backend()->device_tables()->step({.exact = layer.exact->format(),
                                                   .cold = layer.cold->format(),
                                                   .rows = rows,
                                                   .queries = queries,
                                                   .keys = chunk.keys,
                                                   .values = chunk.values,
                                                   .out = result.out,
                                                   .lse = result.lse.size() > 0 ? &result.lse : nullptr,
                                                   .scores = scores,
                                                   .fault_flag = is_captured ? kept[0].get() : chunk.fault_flag,
                                                   .ageings = ageings,
                                                   .kept = kept});
  } catch (...) {
    // This gives back the pages that the step has taken.
    for (const BatchMember& member : batch.members) (*member.row)->finish_calls(*member.table);
    throw;
  }
  if (is_captured) return;
  for (const BatchMember& member : batch.members) (*member.row)->count_step(*member.table);
}

}  // namespace longfold::core
