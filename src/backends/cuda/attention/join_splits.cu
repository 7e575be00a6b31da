// Joins the partial results of a launch that split its keys.
#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kThreads = 128;

/// A launch costs the host more with larger parameters, so this one leaves out the formats, and a table that it lacks.
template <bool kHasTable>
struct Join : AttendRules {
  __device__ const Item* all_items() const { return reinterpret_cast<const Item*>(large_table); }
};

template <>
struct Join<true> : AttendRules {
  __device__ const Item* all_items() const { return items_of(*this, small_table); }

  SmallTable small_table;
};

/// Adds up a row's splits in order. A thread takes a dimension, and each lane of a warp the weights of one split
/// in 32.
__device__ void join_row(const AttendRules& p, const Item& item, int kv_head, int row) {
  constexpr int kAtOnce = 8;
  const int first = partial_index(p, item, kv_head, row);
  const int splits = item.splits;
  const auto weights_of = [&](int split) {
    return split < splits ? p.partial_weights[first + split] : float2{kNoScore, 0};
  };
  const int j = blockIdx.z * kThreads + threadIdx.x;
  if (j - lane() >= p.value_dim) return;
  const float* own = p.partial_sums + std::int64_t{first} * p.value_dim + min(j, p.value_dim - 1);
  Weights state{kNoScore, 0};
  float sum = 0;
  for (int split = 0; split < splits; split += kWarp) {
    const float2 weights = weights_of(split + lane());
    float sums[kWarp];
    const int count = splits - split;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i % kAtOnce == 0 && i >= count) break;
      sums[i] = i < count ? own[(split + i) * p.value_dim] : 0;
    }
    const float top = fmaxf(state.reference, warp_max(weights.x));
    const float factor = fast_exp2(state.reference - top);
    const float weight = fast_exp2(weights.x - top);
    state = {top, state.total * factor + warp_sum(weight * weights.y)};
    sum *= factor;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i % kAtOnce == 0 && i >= count) break;
      sum += __shfl_sync(kAllLanes, weight, i) * sums[i];
    }
  }
  const FinalRow result(p, item, kv_head, row, state, j == 0);
  if (j < p.value_dim) result.put(j, sum);
}

/// Ends a paged call: fills the results that no row has, and readies the plan for the next layer.
__device__ void end_paged_call(const AttendRules& p) {
  const bool is_void = lacks_plan(p) || p.device_plan->is_void;
  const std::int64_t heads = p.heads * p.group;
  const std::int64_t first = is_void ? 0 : p.device_plan->used_queries * heads;
  const std::int64_t end = p.queries_to_fill * heads;
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  wait_for_earlier_kernels();
  if (block == 0 && threadIdx.x == 0) p.device_plan->blocks_taken = 0;
  for (std::int64_t row = first + block; row < end; row += gridDim.x * gridDim.y) {
    for (int j = threadIdx.x; j < p.value_dim; j += kThreads) {
      store_element(p.out.data, p.out.dtype, row * p.value_dim + j, is_void ? NAN : 0);
    }
    if (p.lse.data != nullptr && threadIdx.x == 0) static_cast<float*>(p.lse.data)[row] = is_void ? NAN : -INFINITY;
  }
}

/// The grid is [split row, KV head, 128 dimensions].
template <bool kHasTable>
__global__ void __launch_bounds__(kThreads) join(const __grid_constant__ Join<kHasTable> p) {
  // A later call may read a new plan before it waits for anything, so it must not start until the plan is whole.
  if (p.device_plan != nullptr && !p.is_planned) wait_for_earlier_kernels();
  wait_for_table(p);
  const Item* items = p.all_items();
  const int split_rows = plan_of(p).split_rows;
  for (int index = blockIdx.x; index < split_rows; index += gridDim.x) {
    const bool is_step = p.step_tiles > 0;  // All of its rows are listed, split or not.
    const int of_step = quotient(index, p.group);
    const Item item = is_step ? step_item(p, reinterpret_cast<const StepRow*>(items)[of_step], of_step)
                              : items[last_at_most(p.items, index, [&](int i) { return items[i].first_split_row; })];
    wait_for_earlier_kernels();
    if (item.splits > 1)
      join_row(p, item, p.first_head + blockIdx.y, index - (is_step ? of_step * p.group : item.first_split_row));
  }
  if (p.queries_to_fill > 0 && blockIdx.z == 0) end_paged_call(p);
}

}  // namespace

void join_splits(Call& call, const Attend& params, int blocks) {
  const Launch shape{.blocks = dim3(blocks, params.heads, (params.value_dim + kThreads - 1) / kThreads),
                     .threads = kThreads,
                     .starts_early = true};
  const AttendRules& rules = params;
  if (params.large_table != nullptr) return call.launch(join<false>, shape, Join<false>{rules});
  call.launch(join<true>, shape, Join<true>{rules, params.small_table});
}

}  // namespace longfold::cuda
