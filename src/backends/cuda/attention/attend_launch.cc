#include "backends/cuda/attention/attend_launch.h"

#include <algorithm>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::cuda {
namespace {

constexpr std::size_t kMostPartialBytes = std::size_t{64} << 20;
/// Memory that a kernel plans with is taken whether it is used or not.
constexpr std::size_t kMostPlannedPartialBytes = std::size_t{8} << 20;
constexpr std::size_t kMostPlannedPrefillPartialBytes = std::size_t{18} << 20;
constexpr std::size_t kAlignment = 256;

std::size_t partial_bytes(const Attend& params) { return sizeof(float2) + params.value_dim * sizeof(float); }

/// On one multiprocessor. Ada has less shared memory than Ampere and Hopper, and may hold fewer.
int blocks_at_once(const cudaDeviceProp& gpu, const AttendKernel& kernel) {
  const std::size_t fitting = gpu.sharedMemPerMultiprocessor / (kernel.shared_bytes + gpu.reservedSharedMemPerBlock);
  return std::clamp(static_cast<int>(fitting), 1, kernel.blocks_per_multiprocessor);
}

/// Schedules the works, and puts them and their entries where kernels find them. Returns the partial results.
int send_schedule(Call& call, Attend& params, std::span<const Work> works, const Costs& costs) {
  std::vector<Item> items;
  std::vector<PageEntry> entries;
  items.reserve(works.size());
  std::int64_t blocks = 0;
  for (const Work& work : works) {
    Item& item = items.emplace_back(work.item);
    for (int list = 0; list < kLists; ++list) {
      item.lists[list].rest_index = static_cast<int>(entries.size());
      entries.insert(entries.end(), work.rest.at(list).begin(), work.rest.at(list).end());
    }
    blocks += std::int64_t{costs.heads} * core::ceil_div(item.rows, costs.tile_rows);
  }
  core::require(blocks < kUnbounded, "attention on CUDA: too many queries and heads for one call");
  TeamOfOne team;
  params.items = static_cast<int>(items.size());
  const Schedule made = schedule(team, items.data(), params.items, costs);
  params.host_plan = made.plan;

  std::vector<std::byte> table(items.size() * sizeof(Item) + entries.size() * sizeof(PageEntry));
  std::ranges::copy(std::as_bytes(std::span(entries)),
                    std::ranges::copy(std::as_bytes(std::span(items)), table.begin()).out);
  set_table(call, params, table);
  return made.partials;
}

void launch(Call& call, const Attend& params, const AttendKernel& kernel, std::int64_t blocks) {
  call.launch(kernel.function, {dim3(blocks), kernel.threads, kernel.shared_bytes, true}, params);
}

}  // namespace

void set_table(Call& call, Attend& params, std::span<const std::byte> table) {
  const bool fits = table.size() <= SmallTable::kBytes;
  params.large_table = fits ? nullptr : call.table(table);
  if (fits) std::ranges::copy(table, std::begin(params.small_table.bytes));
}

Costs costs_of(const cudaDeviceProp& gpu, const Attend& params, const AttendKernel& kernel) {
  Costs costs{.page_loads = {1, 1, 1},
              .heads = params.heads,
              .tile_rows = kernel.tile_rows,
              .slots = gpu.multiProcessorCount * blocks_at_once(gpu, kernel),
              .fixed_cost = kernel.fixed_cost,
              .least_load = kernel.least_load,
              .detour = kernel.detour,
              .most_partials = static_cast<int>(kMostPartialBytes / partial_bytes(params)),
              .restored_lists = params.restored_lists};
  const SideLayout& keys = params.layouts[kQuantizedList].keys;
  const SideLayout& values = params.layouts[kQuantizedList].values;
  if (keys.is_quantized && values.is_quantized && !params.restores(kQuantizedList)) {
    costs.page_loads[kQuantizedList] = static_cast<float>(keys.head_bytes + values.head_bytes) /
                                       static_cast<float>(2 * kPageTokens * (params.key_dim + params.value_dim));
  }
  return costs;
}

void launch_attention(Call& call, Attend& params, std::span<const Work> works, const AttendKernel& kernel) {
  const int partials = send_schedule(call, params, works, costs_of(call.properties(), params, kernel));
  const Plan& plan = params.host_plan;
  params.partial_weights = call.scratch<float2>(partials);
  params.partial_sums = call.scratch<float>(static_cast<std::size_t>(partials) * params.value_dim);
  if (plan.restored_pages > 0) {
    params.restored = call.scratch<std::byte>(plan.restored_pages * params.restored_page_bytes());
    restore_pages(call, params, plan.restored_pages);
  }
  launch(call, params, kernel, plan.blocks);
  if (plan.split_rows > 0) join_splits(call, params, plan.split_rows);
}

void launch_repair(Call& call, Attend& params, std::span<const Work> works) {
  const AttendKernel kernel = general_kernel(params);
  Costs costs = costs_of(call.properties(), params, kernel);
  costs.most_partials = 0;
  send_schedule(call, params, works, costs);
  launch(call, params, kernel, std::min(params.host_plan.blocks, 2 * call.properties().multiProcessorCount));
}

PlanningMemory::PlanningMemory(const cudaDeviceProp& gpu, const Attend& params, Route route, std::int64_t item_count)
    : kernel(kernel_of(route, params)), costs(costs_of(gpu, params, kernel)), items(static_cast<int>(item_count)) {
  const std::size_t most_bytes = route == Route::kPrefill ? kMostPlannedPrefillPartialBytes : kMostPlannedPartialBytes;
  costs.most_partials =
      std::min(kMostWaves * costs.slots * costs.tile_rows, static_cast<int>(most_bytes / partial_bytes(params)));
  bytes = 0;
  const auto take = [&](std::size_t size) { return std::exchange(bytes, bytes + core::round_up(size, kAlignment)); };
  take(sizeof(DevicePlan));
  items_offset_ = take(items * sizeof(Item));
  weights_offset_ = take(costs.most_partials * sizeof(float2));
  sums_offset_ = take(sizeof(float) * costs.most_partials * params.value_dim);
}

void PlanningMemory::place(Attend& params, std::byte* memory) const {
  params.items = items;
  params.device_plan = reinterpret_cast<DevicePlan*>(memory);
  params.large_table = memory + items_offset_;
  params.partial_weights = reinterpret_cast<float2*>(memory + weights_offset_);
  params.partial_sums = reinterpret_cast<float*>(memory + sums_offset_);
}

void launch_as_planned(Call& call, const Attend& params, const PlanningMemory& memory, Route route,
                       std::int64_t most_tiles) {
  // A small kernel's blocks all run at once, and cost little if they find nothing to do.
  constexpr int kSmallBlocksPerMultiprocessor = 4;
  const int small_blocks =
      core::ceil_div(kSmallBlocksPerMultiprocessor * call.properties().multiProcessorCount, params.heads);
  const Costs& costs = memory.costs;
  if (route == Route::kPrefill) {
    if (params.restored_lists != 0) restore_pages(call, params, small_blocks);
    launch(call, params, memory.kernel, most_tiles * params.heads + std::int64_t{kMostWaves} * costs.slots);
  } else {
    launch(call, params, memory.kernel, costs.slots);
  }
  const std::int64_t most_rows = std::min<std::int64_t>(most_tiles * costs.tile_rows, small_blocks);
  join_splits(call, params, static_cast<int>(most_rows));
}

}  // namespace longfold::cuda
