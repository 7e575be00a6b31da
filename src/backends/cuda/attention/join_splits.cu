// Joins the partial results of a launch that split its keys.
#include "backends/cuda/attention/attend_task.cuh"

namespace longfold::cuda {
namespace {

constexpr int kThreads = 128;

struct Join {
  Attend attend;
  int most_rows;
};

/// A block takes a row, and adds up its splits in order.
__global__ void __launch_bounds__(kThreads) join(const __grid_constant__ Join params) {
  constexpr int kAtOnce = 16;
  const Attend& p = params.attend;
  wait_for_table(p);
  const Item item = items_of(p)[blockIdx.x / params.most_rows];
  const int row = blockIdx.x % params.most_rows;
  const int kv_head = p.first_head + blockIdx.y;
  const int first = partial_index(p, item, kv_head, row);
  wait_for_earlier_kernels();
  if (item.splits == 1 || row >= item.rows) return;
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

}  // namespace

void join_splits(Call& call, const Attend& params, int most_rows) {
  call.launch(join, {.blocks = dim3(params.items * most_rows, params.heads), .threads = kThreads, .starts_early = true},
              Join{params, most_rows});
}

}  // namespace longfold::cuda
