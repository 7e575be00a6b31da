// Joins the partial results of a launch that split its keys.
//
// A block takes 128 dimensions of one row. Split s has left a reference score m_s, the total l_s of its weights
// relative to that, and its sums a_s. With m the largest m_s and w_s = 2^(m_s - m), the row's output is (sum of w_s
// a_s) / (sum of w_s l_s).
#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 8;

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
  constexpr int kAtOnce = 16;
  const int j = blockIdx.z * kThreads + threadIdx.x;
  if (uniform(j - lane()) >= p.value_dim) return;
  const int first = partial_index(p, item, kv_head, row);
  const int splits = uniform(item.splits);
  const int dim = uniform(p.value_dim);
  const float2* own_weights = p.partial_weights + first + lane();
  const float* own = p.partial_sums + std::int64_t{first} * dim + min(j, dim - 1);
  FinalRow result(p, item, kv_head, row);
  // Or the compiler would work each address out from the parameters, just before its load.
  asm volatile("" : "+l"(own_weights), "+l"(own), "+l"(result.data));
  wait_for_earlier_kernels();
  Weights state{kNoScore, 0};
  float sum = 0;
  for (int split = 0; split < splits; split += kWarp) {
    const int count = splits - split;
    const float2 weights = lane() < count ? __ldcg(own_weights + split) : float2{kNoScore, 0};
    float sums[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i == kAtOnce && i >= count) break;
      sums[i] = __ldcg(own + min(split + i, splits - 1) * dim);  // Those beyond the last have no weight.
    }
    const float top = fmaxf(state.reference, warp_max(weights.x));
    const float factor = fast_exp2(state.reference - top);
    const float weight = fast_exp2(weights.x - top);
    state = {top, state.total * factor + warp_sum(weight * weights.y)};
    sum *= factor;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      if (i == kAtOnce && i >= count) break;
      sum += __shfl_sync(kAllLanes, weight, i) * sums[i];
    }
  }
  result.weigh(state, j == 0);
  if (j < dim) result.put(j, sum);
}

/// The rows of a paged call's results, [query][head], that no item has.
struct Filling {
  __device__ explicit Filling(const AttendRules& p) {
    if (p.queries_to_fill == 0 || blockIdx.z > 0) return;
    const std::int64_t heads = p.heads * p.group;
    is_void = lacks_plan(p) || p.device_plan->is_void;
    first = (is_void ? 0 : p.device_plan->used_queries * heads) + blockIdx.y * gridDim.x + blockIdx.x;
    end = p.queries_to_fill * heads;
  }

  __device__ void run(const AttendRules& p) const {
    for (std::int64_t row = first; row < end; row += gridDim.x * gridDim.y) {
      wait_for_earlier_kernels();
      for (int j = threadIdx.x; j < p.value_dim; j += kThreads) {
        store_element(p.out.data, p.out.dtype, row * p.value_dim + j, is_void ? NAN : 0);
      }
      if (p.lse.data != nullptr && threadIdx.x == 0) static_cast<float*>(p.lse.data)[row] = is_void ? NAN : -INFINITY;
    }
  }

  std::int64_t first = 0;  ///< The block's own.
  std::int64_t end = 0;
  bool is_void = false;
};

/// The grid is [split row, KV head, 128 dimensions]. A block with nothing to do leaves at once, and the others are
/// small, since the next attention needs whole multiprocessors.
template <bool kHasTable>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) join(const __grid_constant__ Join<kHasTable> p) {
  // A later call may read a new plan before it waits for anything, so it must not start until the plan is whole.
  if (p.device_plan != nullptr && !p.is_planned) wait_for_earlier_kernels();
  wait_for_table(p);
  const Item* items = p.all_items();
  const int split_rows = uniform(plan_of(p).split_rows);
  const Filling filling(p);
  for (int index = blockIdx.x; index < split_rows; index += gridDim.x) {
    const bool is_step = p.step_tiles > 0;  // All of its rows are listed, split or not.
    const int of_step = quotient(index, p.group);
    const Item item = is_step ? step_item(p, reinterpret_cast<const StepRow*>(items)[of_step], of_step)
                              : items[last_at_most(p.items, index, [&](int i) { return items[i].first_split_row; })];
    const int row = index - (is_step ? of_step * p.group : item.first_split_row);
    if (uniform(item.splits) > 1) join_row(p, item, p.first_head + blockIdx.y, row);
  }
  filling.run(p);
  if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x > 0) return;
  wait_for_earlier_kernels();                                  // The next kernel waits for this one alone.
  if (p.queries_to_fill > 0) p.device_plan->blocks_taken = 0;  // For the next layer.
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
