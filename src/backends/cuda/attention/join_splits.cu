// Joins the partial results of a launch that split its keys.
#include "backends/cuda/attention/attend_task.cuh"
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

/// Adds up a row's splits in order. A thread takes some dimensions.
__device__ void join_row(const AttendRules& p, const Item& item, int kv_head, int row) {
  constexpr int kAtOnce = 25;
  const int first = partial_index(p, item, kv_head, row);
  for (int j = threadIdx.x; j < p.value_dim; j += kThreads) {
    Weights state{kNoScore, 0};
    float sum = 0;
    for (int split = 0; split < item.splits; split += kAtOnce) {
      float2 weights[kAtOnce];
      float sums[kAtOnce];
      float top = state.reference;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool exists = split + i < item.splits;
        weights[i] = exists ? p.partial_weights[first + split + i] : float2{kNoScore, 0};
        sums[i] = exists ? p.partial_sums[std::int64_t{first + split + i} * p.value_dim + j] : 0;
        top = fmaxf(top, weights[i].x);
      }
      const float factor = exp2f(state.reference - top);
      state = {top, state.total * factor};
      sum *= factor;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = exp2f(weights[i].x - top);
        state.total += weight * weights[i].y;
        sum += weight * sums[i];
      }
    }
    FinalRow(p, item, kv_head, row, state, j == 0).put(j, sum);
  }
}

/// The grid is [split row, KV head].
template <bool kHasTable>
__global__ void __launch_bounds__(kThreads) join(const __grid_constant__ Join<kHasTable> p) {
  wait_for_table(p);
  const Item* items = p.all_items();
  const int split_rows = plan_of(p).split_rows;
  for (int index = blockIdx.x; index < split_rows; index += gridDim.x) {
    const bool is_step = p.step_tiles > 0;  // All of its rows are listed, split or not.
    const Item item = is_step ? step_item(p, reinterpret_cast<const StepRow*>(items)[index / p.group], index / p.group)
                              : items[last_at_most(p.items, index, [&](int i) { return items[i].first_split_row; })];
    wait_for_earlier_kernels();
    if (item.splits > 1)
      join_row(p, item, p.first_head + blockIdx.y, is_step ? index % p.group : index - item.first_split_row);
  }
}

}  // namespace

void join_splits(Call& call, const Attend& params, int blocks) {
  const Launch shape{.blocks = dim3(blocks, params.heads), .threads = kThreads, .starts_early = true};
  const AttendRules& rules = params;
  if (params.large_table != nullptr) return call.launch(join<false>, shape, Join<false>{rules});
  call.launch(join<true>, shape, Join<true>{rules, params.small_table});
}

}  // namespace longfold::cuda
