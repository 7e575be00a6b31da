// A cache's decoding step. It is one launch of an attention kernel, whose blocks find their pages in the tables of
// ops/device_tables.h and store the new tokens, as step_item.cuh says. The host only chooses the splits. A join follows
// if there are any, and the encoder if a page may age.
#include <algorithm>
#include <limits>
#include <vector>

#include "backends/cuda/attention/attend_launch.h"
#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/rotation_columns.h"
#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/graph.h"
#include "common/numbers.h"

namespace longfold::cuda {
namespace {

/// A graph's splits cannot change as its rows grow, so they are chosen as if each had this many more pages.
constexpr int kPagesToCome = 128;
/// In exact pages. Outside a graph, splitting shorter rows saves a full GPU less than their join costs the host.
constexpr float kShortLoad = 16;

std::vector<StepRow> split_rows(const core::StepCall& step, const Attend& params, const Costs& costs) {
  const int to_come = params.is_replayed ? std::min(kPagesToCome, params.window / kPageTokens) : 0;
  const int cold_list = params.step.cold_list;
  const float cold_load = costs.page_loads.at(cold_list);
  std::vector<StepRow> rows(step.rows.size());
  float total = 0;
  float most = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const core::StepRow& row = step.rows[i];
    rows[i] = {row.state, static_cast<int>(i), 1, static_cast<std::int16_t>(row.steps_taken)};
    const float load = cold_load * static_cast<float>(row.cold_pages + to_come) + static_cast<float>(row.exact_pages);
    total += load;
    most = std::max(most, load);
  }
  // A large batch of similar rows does without the scheduler, whose time would outweigh a better last wave.
  const int blocks_of_a_split = params.heads * params.step_tiles;
  if (costs.splits(most, total * static_cast<float>(blocks_of_a_split), kMostWaves) == 1) return rows;
  if (!params.is_replayed && most < kShortLoad && std::ssize(rows) * blocks_of_a_split >= costs.slots) return rows;

  std::vector<Item> items(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    items[i].rows = params.group;
    items[i].lists[kExactList].pages = step.rows[i].exact_pages;
    items[i].lists[cold_list].pages += step.rows[i].cold_pages + to_come;
  }
  TeamOfOne team;
  schedule(team, items.data(), static_cast<int>(items.size()), costs);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    rows[i].first_split = items[i].first_block / blocks_of_a_split;
    rows[i].splits = static_cast<std::int16_t>(items[i].splits);
  }
  return rows;
}

/// From exact pages into cold ones.
Write ageing_of(const Attend& params) {
  constexpr float kAny = std::numeric_limits<float>::max();
  const ListLayout& exact = params.layouts[kExactList];
  const ListLayout& cold = params.layouts[kQuantizedList];
  return {{{exact.keys, cold.keys, 0, kAny}, {exact.values, cold.values, cold.values_offset, kAny}},
          {params.codecs[0], params.codecs[1]},
          0,
          false,
          nullptr};
}

}  // namespace

void step(Call& call, const core::StepCall& step) {
  if (!step.kept.empty()) keep_with_graph(call.stream(), {step.kept.begin(), step.kept.end()});
  Attend params = describe_scores(call, step.scores, static_cast<int>(step.queries.shape()[1]), step.cold.keys.dim,
                                  step.cold.values.dim);
  params.queries = call.input(step.queries);
  params.out = call.output(step.out);
  if (step.lse != nullptr) params.lse = call.output(*step.lse);
  params.items = params.most_items = static_cast<int>(step.rows.size());
  const Route route = routing_of(params, describe_pools(params, step.exact, step.cold)).step_route(params.group);
  const AttendKernel kernel = kernel_of(route, params);
  if (route == Route::kSliced) send_columns(call, params, step.cold.keys);
  params.step_tiles = core::ceil_div(params.group, kernel.tile_rows);
  params.is_replayed = !step.kept.empty();
  const Costs costs = costs_of(call.properties(), params, kernel);
  const View keys = call.input(step.keys);
  const View values = call.input(step.values);
  params.step = {.tokens = {static_cast<const std::byte*>(keys.data), static_cast<const std::byte*>(values.data)},
                 .sources = {layout_of(keys, params.key_dim), layout_of(values, params.value_dim)},
                 .ranges = {step.cold.keys.range(), step.cold.values.range()},
                 .fault_flag = reinterpret_cast<int*>(address_of({step.fault_flag})),
                 .ageings = params.is_replayed && step.cold.is_quantized() ? call.scratch<Job>(params.items) : nullptr,
                 .cold_list = step.cold.is_quantized() ? kQuantizedList : kExactList,
                 .deals_warps = kernel.deals_warps,
                 .cold_load = costs.page_loads[kQuantizedList],
                 .detour = kernel.detour};

  const std::vector<StepRow> rows = split_rows(step, params, costs);
  set_table(call, params, std::as_bytes(std::span(rows)));
  const int splits = rows.back().first_split + rows.back().splits;
  params.host_plan.blocks = splits * params.heads * params.step_tiles;
  if (splits > params.items) {
    const std::size_t partials = std::size_t{1} * splits * params.heads * params.group;
    params.partial_weights = call.scratch<float2>(partials);
    params.partial_sums = call.scratch<float>(partials * params.value_dim);
    params.host_plan.split_rows = params.items * params.group;
  }
  call.launch(kernel.function, {dim3(params.host_plan.blocks), kernel.threads, kernel.shared_bytes, true}, params);
  if (splits > params.items) join_splits(call, params, params.host_plan.split_rows);

  const int sides = params.is_latent ? 1 : 2;
  if (params.step.ageings != nullptr)
    write_listed(call, ageing_of(params), params.step.ageings, dim3(params.items, params.heads, sides));
  if (step.ageings.empty()) return;
  std::vector<Job> jobs;
  jobs.reserve(step.ageings.size());
  for (const auto& [exact, cold] : step.ageings) {
    const std::byte* source = address_of(exact);
    jobs.push_back({address_of(cold), {source, source + params.layouts[kExactList].values_offset}, 0, kPageTokens});
  }
  write_jobs(call, ageing_of(params), jobs, dim3(jobs.size(), params.heads, sides));
}

}  // namespace longfold::cuda
