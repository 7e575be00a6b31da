// A cache's decoding step, planned on the GPU from the tables of ops/device_tables.h. Its launches depend on no length,
// so they are the same whether they run now or in a graph:
//
//     begin_step     stores each row's token, lists its pages, and schedules the attention
//     attention      and the join of its splits
//     write_listed   encodes the pages that age
#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/planning.cuh"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/attention/tokens.cuh"
#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/graph.h"

namespace longfold::cuda {
namespace {

constexpr int kWarps = 8;

struct Step {
  Transfer sides[2];
  const std::byte* tokens[2];
  QueryTensors queries;
  Planned planned;
  Job* ageings;  ///< One for each row; null if no page is encoded.
  int* fault_flag;
  int kv_heads;
  int window;
  bool is_quantized;
  bool is_replayed;
};

template <int kRows>
struct StepOfRows : Step {
  core::RowState* const* many_rows;  ///< Null if they fit here.
  core::RowState* few_rows[kRows];

  __device__ core::RowState* row(int index) const { return many_rows != nullptr ? many_rows[index] : few_rows[index]; }
};

__device__ PageList list_of(core::EntryRange first, core::EntryRange rest) {
  return {first.first, rest.first, 0, first.count, first.count + rest.count};
}

/// One thread does this for its block's row.
__device__ void describe_row(const Step& p, const core::RowState& state, const core::StepPages& pages) {
  Item item = p.queries.item(blockIdx.x, 1, state.length + 1);
  if (p.is_quantized) item.lists[kQuantizedList] = list_of(pages.cold, {nullptr, 0});
  item.lists[kExactList] = list_of(p.is_quantized ? pages.prefix : pages.cold, pages.hot);
  p.planned.items[blockIdx.x] = item;
  if (p.ageings == nullptr) return;
  Job job{};
  if (pages.ageing != nullptr) {
    job = {pages.aged_into->keys, {pages.ageing->keys, pages.ageing->keys + p.sides[1].target_offset}, 0, kPageTokens};
  }
  p.ageings[blockIdx.x] = job;
}

/// A block takes a row, and its warps the KV heads. The last block to have described its row makes the plan.
template <int kPerLane, int kRows>
__global__ void __launch_bounds__(kWarps* kWarp) begin_step(const __grid_constant__ StepOfRows<kRows> p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  core::RowState* row = p.row(blockIdx.x);
  const core::RowState state = *row;
  const bool has_room = !p.is_replayed || state.length < state.replay_end;
  PageEntry target{};
  if (has_room) {
    const core::StepPages pages = state.next_step(p.window);
    target = *pages.target;
    if (threadIdx.x == 0) describe_row(p, state, pages);
  } else {
    p.queries.fill(blockIdx.x, blockIdx.x + 1, NAN, NAN, threadIdx.x, blockDim.x);
    if (threadIdx.x == 0) {
      p.planned.items[blockIdx.x] = {};
      if (p.ageings != nullptr) p.ageings[blockIdx.x] = {};
      *p.fault_flag = core::StepCall::kNoRoom;
    }
  }
  bool is_last = gridDim.x == 1;
  if (threadIdx.x == 0 && !is_last) {
    __threadfence();
    is_last = atomicInc(&p.row(0)->arrivals, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  is_last = __syncthreads_or(is_last);  // Every thread has now read the length, too.
  if (has_room && threadIdx.x == 0) row->length = state.length + 1;
  if (is_last) p.planned.make_plan();

  // From the last warp down, since the first may be busy with the plan.
  for (int head = kWarps - 1 - warp(); head < p.kv_heads && has_room; head += kWarps) {
    if (store_token<kPerLane>(p.sides, p.tokens, blockIdx.x, head, target.keys, state.length - target.position)) {
      *p.fault_flag = 1;
    }
  }
}

template <int kRows>
void launch_begin(Call& call, const Step& step, std::span<core::RowState* const> rows) {
  StepOfRows<kRows> params{step, nullptr, {}};
  if (rows.size() <= kRows) {
    std::copy(rows.begin(), rows.end(), params.few_rows);
  } else {
    params.many_rows = call.table(rows);
  }
  const bool is_narrow = std::max(step.sides[0].source.dim, step.sides[1].source.dim) <= 4 * kWarp;
  call.launch(is_narrow ? begin_step<4, kRows> : begin_step<kMostPerLane, kRows>,
              {.blocks = dim3(rows.size()), .threads = kWarps * kWarp, .starts_early = true}, params);
}

}  // namespace

void step(Call& call, const core::StepCall& step) {
  if (!step.kept.empty()) keep_with_graph(call.stream(), {step.kept.begin(), step.kept.end()});
  const auto rows = static_cast<int>(step.rows.size());
  Attend params = describe_scores(call, step.scores, static_cast<int>(step.queries.shape()[1]), step.cold.keys.dim,
                                  step.cold.values.dim);
  Step begin{};
  begin.queries = QueryTensors(call, params, step.queries, step.out, step.lse);
  const Route route = routing_of(params, describe_pools(params, step.exact, step.cold)).for_few_rows;
  const PlanningMemory memory(call.properties(), params, route, rows);
  memory.place(params, call.scratch<std::byte>(memory.bytes));

  const ListLayout& exact = params.layouts[kExactList];
  const View keys = call.input(step.keys);
  const View values = call.input(step.values);
  begin.sides[0] = {layout_of(keys, params.key_dim), exact.keys, 0, step.cold.keys.range()};
  begin.sides[1] = {layout_of(values, params.value_dim), exact.values, exact.values_offset, step.cold.values.range()};
  begin.tokens[0] = static_cast<const std::byte*>(keys.data);
  begin.tokens[1] = static_cast<const std::byte*>(values.data);
  begin.planned = Planned(params, memory);
  begin.is_quantized = step.cold.is_quantized();
  begin.ageings = begin.is_quantized && step.may_age ? call.scratch<Job>(rows) : nullptr;
  begin.fault_flag = reinterpret_cast<int*>(address_of({step.fault_flag}));
  begin.kv_heads = params.heads;
  begin.window = params.window;
  begin.is_replayed = !step.kept.empty();
  constexpr int kFewRows = 16;
  constexpr int kManyRows = 384;  // As many as leave the parameters under 4 KiB.
  (rows <= kFewRows ? launch_begin<kFewRows> : launch_begin<kManyRows>)(call, begin, step.rows);

  const int tiles_of_row = (params.group + memory.kernel.tile_rows - 1) / memory.kernel.tile_rows;
  launch_as_planned(call, params, memory, route, std::int64_t{rows} * tiles_of_row);
  if (begin.ageings == nullptr) return;
  const ListLayout& cold = params.layouts[kQuantizedList];
  const Write ageing{
      .sides = {{exact.keys, cold.keys, 0, FLT_MAX}, {exact.values, cold.values, cold.values_offset, FLT_MAX}},
      .codecs = {params.codecs[0], params.codecs[1]}};
  write_listed(call, ageing, begin.ageings, rows, params.heads);
}

}  // namespace longfold::cuda
