// The paged operation `attend`. Two small kernels turn the caller's tables into the items and the plans that the
// attention kernels read: one launch for the rows of few queries, and one for those that take the prefill kernel. Their
// addresses count from the start of each tensor, so that the next layer can use them too.
#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <string_view>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/paged_tables.cuh"
#include "backends/cuda/attention/planning.cuh"
#include "backends/cuda/attention/rotation_columns.h"
#include "common/numbers.h"

namespace longfold::cuda {
namespace {

constexpr int kPlanThreads = 256;
constexpr int kMostListThreads = 1024;

struct ListPages {
  PagedTables tables;
  std::int64_t query_bytes[3];  ///< From one query to the next: in the queries, the output and the log-sum-exps.
  int group;
  std::uint64_t shapes;
  DevicePlan* plan;
  Item* items;
  PageEntry* entries;  ///< [row][quantized or exact][page]
  int window;
  bool is_quantized;
};

/// A block takes a row, and sorts the pages that it sees into those read as codes and those read exact.
__global__ void __launch_bounds__(kMostListThreads) list_pages(const __grid_constant__ ListPages p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const PagedTables& tables = p.tables;
  const bool is_in_order = tables.are_starts_in_order();
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    p.plan->shapes = p.shapes;
    p.plan->used_queries = tables.starts[tables.rows];
    p.plan->is_void = !is_in_order;
  }
  const PagedTables::Row row = is_in_order ? tables.row(blockIdx.x) : PagedTables::Row{};

  const BlockTeam team;
  PageEntry* codes = p.entries + std::int64_t{2} * blockIdx.x * tables.row_pages;
  PageEntry* exact = codes + tables.row_pages;
  enum Kind { kCodes, kExact, kBad, kKinds };
  std::array<int, kKinds> counts{};
  const int end_column = (row.end + kPageTokens - 1) / kPageTokens;
  for (int first = max(row.begin + 1 - p.window, 0) / kPageTokens; first < end_column; first += blockDim.x) {
    const int column = first + threadIdx.x;
    const bool exists = column < end_column;
    const PagedTables::Page page = exists ? tables.page(row, column) : PagedTables::Page{};
    const bool is_codes = page.own != nullptr && page.exact_copy == nullptr && p.is_quantized;
    std::array<int, kKinds> ranks{is_codes, page.own != nullptr && !is_codes, exists && page.own == nullptr};
    std::array<int, kKinds> totals{};
    team.scan(ranks, totals);
    if (page.own != nullptr) {
      PageEntry* entry = is_codes ? codes + counts[kCodes] + ranks[kCodes] : exact + counts[kExact] + ranks[kExact];
      const std::ptrdiff_t offset =
          page.exact_copy != nullptr ? page.exact_copy - tables.exact_pages : page.own - tables.pages;
      *entry = {reinterpret_cast<std::byte*>(offset), column * kPageTokens, kPageTokens};
    }
    for (int kind = 0; kind < kKinds; ++kind) counts[kind] += totals[kind];
  }

  if (threadIdx.x > 0) return;
  Item item{};
  item.queries = reinterpret_cast<void*>(row.first_token * p.query_bytes[0]);
  item.out = reinterpret_cast<void*>(row.first_token * p.query_bytes[1]);
  item.lse = reinterpret_cast<float*>(row.first_token * p.query_bytes[2]);
  item.rows = row.count * p.group;
  item.position = row.begin;
  item.end = row.end;
  item.is_void = row.end == 0 || counts[kBad] > 0;
  if (!item.is_void) {
    // Entries are counted from the end of the items, so that a copy of the workspace holds a whole plan too.
    const auto* after_items = reinterpret_cast<const PageEntry*>(p.items + tables.rows);
    item.lists[kQuantizedList] = {nullptr, nullptr, static_cast<int>(codes - after_items), 0, counts[kCodes]};
    item.lists[kExactList] = {nullptr, nullptr, static_cast<int>(exact - after_items), 0, counts[kExact]};
  }
  p.items[blockIdx.x] = item;
}

struct MakePlans {
  Planned few;
  Planned prefill;  ///< Without items if there is no such launch.
  int least_prefill_rows;
  int most_restored_pages;
};

/// One block. It moves the items of many rows to the prefill launch, in order, each if there is room to restore it.
__global__ void __launch_bounds__(kPlanThreads) make_plans(const __grid_constant__ MakePlans p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  int room = p.most_restored_pages;
  for (int first = 0; first < p.prefill.count && uniform(warp()) == 0; first += kWarp) {
    const int index = first + lane();
    Item item = index < p.prefill.count ? p.few.items[index] : Item{};
    const int own_pages = p.prefill.costs.restored_pages(item);
    bool moves = false;
    for (unsigned left = __ballot_sync(kAllLanes, item.rows >= p.least_prefill_rows && !item.is_void); left != 0;
         left &= left - 1) {
      const int next = __ffs(left) - 1;
      const int pages = __shfl_sync(kAllLanes, own_pages, next);
      if (pages > room) continue;
      room -= pages;
      moves = moves || lane() == next;
    }
    if (moves) p.few.items[index].rows = 0;
    if (!moves) item.rows = 0;
    const auto as_entry = [](const Item* items) { return reinterpret_cast<const PageEntry*>(items); };
    for (PageList& list : item.lists)
      list.rest_index -= static_cast<int>(as_entry(p.prefill.items) - as_entry(p.few.items));
    if (index < p.prefill.count) p.prefill.items[index] = item;
  }
  __syncthreads();
  p.few.make_plan();
  if (p.prefill.count > 0) p.prefill.make_plan();
}

/// Of all that a plan depends on, but for the numbers in the tables.
std::uint64_t hash_of_shapes(const core::PagedAttendCall& paged, const Attend& params, const PlanningMemory& memory,
                             bool has_prefill) {
  const Tensor& exact = paged.batch.exact_pages ? *paged.batch.exact_pages : paged.batch.pages;
  const std::array<std::int64_t, 20> numbers{has_prefill,
                                             paged.rows(),
                                             paged.row_pages(),
                                             paged.pages(),
                                             paged.slots(),
                                             paged.batch.pages.strides()[0],
                                             exact.strides()[0],
                                             paged.queries.shape()[0],
                                             params.queries.strides[0],
                                             static_cast<std::int64_t>(params.queries.dtype),
                                             params.heads,
                                             params.group,
                                             params.key_dim,
                                             params.value_dim,
                                             params.window,
                                             paged.max_queries,
                                             paged.format.cold.is_quantized(),
                                             memory.costs.tile_rows,
                                             memory.costs.slots,
                                             static_cast<std::int64_t>(memory.bytes)};
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(numbers.data()), sizeof numbers});
}

std::size_t entry_bytes(std::int64_t rows, std::int64_t row_pages) {
  return core::round_up<std::size_t>(2 * rows * row_pages * sizeof(PageEntry), 256);
}

}  // namespace

// The workspace is the entries, then the planning memory of each launch, and then restored pages to its end.
std::size_t paged_workspace_bytes(const cudaDeviceProp& gpu, const core::PagedFormat& format,
                                  const PagedCapacity& capacity) {
  Attend params{};
  params.heads = format.kv_heads;
  params.key_dim = format.cold.keys.dim;
  params.value_dim = format.cold.values.dim;
  params.queries =
      params.out = {nullptr, DType::kBF16, {params.key_dim, params.key_dim, 1}};  // These restore any page.
  const Routing routing = routing_of(params, describe_pools(params, format.exact, format.cold));
  params.most_items = static_cast<int>(capacity.rows);
  std::size_t least = 0;
  for (const int most_rows : {1, kUnbounded}) {  // Either size of tile may have more partial results.
    params.most_rows = most_rows;
    least = std::max(least, PlanningMemory(gpu, params, routing.for_few_rows, capacity.rows).bytes);
  }
  least += entry_bytes(capacity.rows, capacity.row_pages);
  const int group = capacity.heads / format.kv_heads;
  constexpr int kFewestRows = kDecodeWarps + 1;
  if (routing.least_prefill_rows == Routing::kNever || capacity.queries * group < kFewestRows) return least;
  const bool is_never_restored = !format.cold.is_quantized() && format.cold.keys.dtype == format.cold.values.dtype;
  const std::int64_t tokens = is_never_restored ? 0 : *capacity.prefill_tokens;
  const std::int64_t short_pages = std::min({capacity.rows, capacity.queries * group / kFewestRows, tokens});
  const std::int64_t pages = std::min(tokens / kPageTokens + short_pages, capacity.rows * capacity.row_pages);
  return least + PlanningMemory(gpu, params, Route::kPrefill, capacity.rows).bytes +
         pages * params.restored_page_bytes();
}

void attend_paged(Call& call, const core::PagedAttendCall& paged) {
  const auto& [cold, exact, kv_heads] = paged.format;
  const std::int64_t queries = paged.queries.shape()[0];
  const core::AttendCall scores{.items = {},
                                .kv_heads = kv_heads,
                                .causal = true,
                                .window = paged.window,
                                .scale = paged.scale,
                                .softcap = paged.softcap,
                                .sink_logits = {},
                                .device_sinks = paged.sinks ? &*paged.sinks : nullptr};
  Attend few =
      describe_scores(call, scores, static_cast<int>(paged.queries.shape()[1]), cold.keys.dim, cold.values.dim);
  const auto based = [](const View& view, std::uintptr_t& base) {
    base = reinterpret_cast<std::uintptr_t>(view.data);
    return view;
  };
  few.queries = based(call.input(paged.queries), few.queries_base);
  few.out = based(call.output(paged.out), few.out_base);
  if (paged.lse) few.lse = based(call.output(*paged.lse), few.lse_base);
  const unsigned lists = describe_pools(few, exact, cold);
  if (cold.is_quantized()) few.layouts[kQuantizedList] = pool_layout(cold, paged.batch.pages);
  few.layouts[kExactList] = pool_layout(exact, paged.batch.exact_pages.value_or(paged.batch.pages));
  const Routing routing = routing_of(few, lists);
  if (routing.for_few_rows == Route::kSliced) send_columns(call, few, cold.keys);

  std::byte* const workspace = address_of(paged.workspace);
  std::size_t used = entry_bytes(paged.rows(), paged.row_pages());
  const auto place = [&](Attend& params, const PlanningMemory& memory) {
    memory.place(params, workspace + std::exchange(used, used + memory.bytes));
    return Planned(params, memory);
  };
  const std::int64_t least_rows = std::max<std::int64_t>(routing.least_prefill_rows, kDecodeWarps + 1);
  const bool has_prefill = paged.max_queries * few.group >= least_rows;
  few.most_items = paged.rows();
  // Beside prompts, the other rows are most likely of one query.
  if (!has_prefill) few.most_rows = static_cast<int>(std::min<std::int64_t>(paged.max_queries * few.group, kUnbounded));
  const PlanningMemory few_memory(call.properties(), few, routing.for_few_rows, paged.rows());
  MakePlans plans{place(few, few_memory)};

  Attend prefill = few;
  prefill.restored_lists = routing.restored_lists;
  std::optional<PlanningMemory> prefill_memory;
  if (has_prefill) {
    plans.prefill = place(prefill, prefill_memory.emplace(call.properties(), prefill, Route::kPrefill, paged.rows()));
    plans.least_prefill_rows = static_cast<int>(least_rows);
    prefill.restored = workspace + used;
    const std::int64_t room =
        (paged.workspace.size() - static_cast<std::int64_t>(used)) / prefill.restored_page_bytes();
    plans.most_restored_pages = static_cast<int>(std::min<std::int64_t>(room, kUnbounded));
  }

  few.queries_to_fill = static_cast<int>(queries);
  few.shapes = hash_of_shapes(paged, few, few_memory, has_prefill);
  few.is_planned = paged.reuse_plan && !has_prefill;
  if (!few.is_planned) {
    const auto size = static_cast<std::int64_t>(size_of(few.queries.dtype));
    const std::int64_t heads = paged.queries.shape()[1];
    const ListPages lists_of_pages{.tables = PagedTables(paged, queries),
                                   .query_bytes = {few.queries.strides[0] * size, heads * few.value_dim * size,
                                                   heads * std::int64_t{sizeof(float)}},
                                   .group = few.group,
                                   .shapes = few.shapes,
                                   .plan = few.device_plan,
                                   .items = plans.few.items,
                                   .entries = reinterpret_cast<PageEntry*>(workspace),
                                   .window = few.window,
                                   .is_quantized = cold.is_quantized()};
    const int threads = std::clamp(core::round_up(paged.row_pages(), kWarp), 4 * kWarp, kMostListThreads);
    call.launch(list_pages, {.blocks = dim3(paged.rows()), .threads = threads, .starts_early = true}, lists_of_pages);
    call.launch(make_plans, {.blocks = 1, .threads = kPlanThreads, .starts_early = true}, plans);
  }

  // Each item adds at most one tile that is not full.
  const std::int64_t rows = queries * few.group;
  const auto most_tiles = [&](const PlanningMemory& memory, std::int64_t least) {
    return rows / memory.kernel.tile_rows + std::min<std::int64_t>(paged.rows(), rows / least);
  };
  launch_as_planned(call, few, few_memory, routing.for_few_rows, most_tiles(few_memory, few.group));
  if (prefill_memory)
    launch_as_planned(call, prefill, *prefill_memory, Route::kPrefill, most_tiles(*prefill_memory, least_rows));
}

}  // namespace longfold::cuda
