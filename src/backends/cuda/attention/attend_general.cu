// Attention in f32 for any format and option.
//
// A block takes four rows. A vector is a sum of parts, each in a space of its own: the caller's (exact elements and
// rows of a basis), or a stage's. The queries are rotated into every space, and each space has its own sums of values.
#include <algorithm>
#include <utility>

#include "backends/cuda/attention/page_side.cuh"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kRows = 4;
constexpr int kThreads = kRows * kWarp;
static_assert(kThreads == 2 * kPageTokens);

struct alignas(16) Rows {
  float of[kRows];
};

struct Workspace {
  static constexpr int bytes(const Attend& p) {
    return sizeof(Rows) * (query_count(p) + sum_count(p)) + UnpackedStage::bytes(std::max(p.key_dim, p.value_dim));
  }
  static constexpr int query_count(const Attend& p) { return (1 + p.codecs[0].stage_count) * p.key_dim; }
  static constexpr int sum_count(const Attend& p) { return (1 + p.codecs[1].stage_count) * p.value_dim; }

  __device__ explicit Workspace(const Attend& p)
      : queries(shared_memory<Rows>()),
        sums(queries + query_count(p)),
        unpacked(*reinterpret_cast<UnpackedStage*>(sums + sum_count(p))) {}

  /// For a rotation, while no page is unpacked.
  __device__ float* buffer(int dim) const { return reinterpret_cast<float*>(&unpacked) + warp() * dim; }

  Rows* queries;  ///< [space][j], as are the sums.
  Rows* sums;
  UnpackedStage& unpacked;
};

/// Returns what the bias of the keys adds to the row's products.
__device__ float place_query(const Task& task, int row, const Workspace& work) {
  const Attend& p = task.p;
  const int dim = p.key_dim;
  float offset = 0;
#pragma unroll 1
  for (int j = lane(); j < dim; j += kWarp) {
    float x = task.query(row, j);
    if (p.query_bias != nullptr) x += p.query_bias[task.head(row) * dim + j];
    if (p.key_bias != nullptr) offset += x * p.key_bias[task.kv_head * dim + j];
    if (p.key_scale != nullptr) x *= p.key_scale[task.kv_head * dim + j];
    work.queries[j].of[warp()] = x;
  }
  return warp_sum(offset);
}

/// Takes a warp's query into the spaces of the stages, with the gains of a page of `keys`.
__device__ void rotate_query(const Attend& p, const Workspace& work, const Side& keys) {
  const bool has_gains = keys.has_gains();
  const int dim = p.key_dim;
  float q[kMostPerLane] = {};
#pragma unroll 1
  for (int j = lane(); j < dim; j += kWarp) {
    work.queries[dim + j].of[warp()] = work.queries[j].of[warp()] * (has_gains ? keys.gain(j) : 1);
  }
  for_each_own(q, dim, [&](float& own, int j) { own = work.queries[dim + j].of[warp()]; });
#pragma unroll 1
  for (int index = 0; index < p.codecs[0].stage_count; ++index) {
    rotate(p.codecs[0].stages[index], q, dim, work.buffer(dim));
    for_each_own(q, dim, [&](float own, int j) { work.queries[(1 + index) * dim + j].of[warp()] = own; });
  }
}

/// Two threads share a token.
__device__ void multiply_keys(const Side& keys, int count, const Workspace& work, Rows* products) {
  const int dim = keys.layout.dim;
  const int token = threadIdx.x / 2;
  const auto add = [&](Rows& sums, int space, auto element) {
#pragma unroll 4
    for (int j = threadIdx.x % 2; j < dim && token < count; j += 2) {
      const float x = element(token, j);
      const Rows q = work.queries[space * dim + j];
      for (int r = 0; r < kRows; ++r) sums.of[r] += q.of[r] * x;
    }
  };
  Rows sums{};
  keys.for_each_part(work.unpacked, [&](int space, auto element) { add(sums, space, element); });
  for (float& sum : sums.of) sum += __shfl_xor_sync(kAllLanes, sum, 1);
  if (threadIdx.x % 2 == 0) products[token] = sums;
}

/// A thread takes some dimensions. A negative weight marks a hidden token, whose value may be NaN.
__device__ void add_values(const Side& values, int count, const Workspace& work, const Rows* weights) {
  const int dim = values.layout.dim;
  values.for_each_part(work.unpacked, [&](int space, auto element) {
    for (int j = threadIdx.x; j < dim; j += kThreads) {
      Rows sums{};
      const float mean = space == 1 && values.codec.is_centred ? values.mean(j) : 0;  // Of latents.
#pragma unroll 4
      for (int token = 0; token < count; ++token) {
        const float x = element(token, j) + mean;
        const Rows weight = weights[token];
        for (int r = 0; r < kRows; ++r) sums.of[r] += weight.of[r] < 0 ? 0 : weight.of[r] * x;
      }
      for (int r = 0; r < kRows; ++r) work.sums[space * dim + j].of[r] += sums.of[r];
    }
  });
}

/// Moves the rotated sums to the caller's space, with the gains of a page of latents if there is one.
__device__ void fold_latents(const Attend& p, const Workspace& work, const Side* page) {
  const int dim = p.value_dim;
  float sums[kMostPerLane] = {};
  __syncthreads();
  for_each_own(sums, dim, [&](float& own, int j) { own = std::exchange(work.sums[dim + j].of[warp()], 0.0F); });
  rotate_back(p.codecs[1].stages[0], sums, dim, work.buffer(dim));
  for_each_own(sums, dim,
               [&](float own, int j) { work.sums[j].of[warp()] += own * (page != nullptr ? page->gain(j) : 1); });
  __syncthreads();
}

/// Turns a row's products into weights, and returns the factor for its earlier sums.
__device__ float weigh(const Task& task, int row, const Page& page, float offset, Weights& state, Rows* tokens) {
  const Range visible = task.visible(row);
  float scores[2];
  for (int i = 0; i < 2; ++i) {
    const int token = i * kWarp + lane();
    const int position = page.position + token;
    scores[i] = -INFINITY;
    if (token >= page.count || position < visible.begin || position >= visible.end) continue;
    scores[i] = (tokens[token].of[warp()] + offset) * task.p.scale;
    if (task.p.softcap > 0) scores[i] = task.capped(scores[i]);
    if (task.item.mask != nullptr) scores[i] = task.masked(scores[i], task.offset(task.p.mask, row), position);
  }
  const float top = fmaxf(state.reference, warp_max(fmaxf(scores[0], scores[1])));
  const float factor = exp2f(state.reference - top);
  float total = 0;
  for (int i = 0; i < 2; ++i) {
    const float weight = exp2f(scores[i] - top);
    total += weight;
    tokens[i * kWarp + lane()].of[warp()] = scores[i] == -INFINITY ? -1 : weight;
  }
  state = {top, state.total * factor + warp_sum(total)};
  return factor;
}

__device__ bool has_finite_output(const Task& task, int row) {
  const Attend& p = task.p;
  bool is_finite = true;
  for (int j = lane(); j < p.value_dim; j += kWarp) {
    is_finite =
        is_finite && isfinite(load_element(past(p.out_base, task.item.out), p.out.dtype, task.offset(p.out, row) + j));
  }
  return __all_sync(kAllLanes, is_finite);
}

/// Warp r looks after row r.
__device__ void run_task(const Task& task) {
  __shared__ Rows tokens[kPageTokens];
  __shared__ Rows factors;
  const Attend& p = task.p;
  const int row = min(task.first_row + warp(), task.end_row - 1);
  const bool is_wanted = row == task.first_row + warp() && (p.suspicion == nullptr || !has_finite_output(task, row));
  if (!__syncthreads_or(is_wanted)) return;

  const Workspace work(p);
  const float bias_product = place_query(task, row, work);
  for (int i = threadIdx.x; i < Workspace::sum_count(p); i += kThreads) work.sums[i] = {};
  __syncthreads();
  Weights state{kNoScore, 0};
  bool fits_plain_pages = false;  // Whether the queries have been rotated, and with no gains.
#pragma unroll 1
  for (int list = 0; list < kLists; ++list) {
    const Range share = task.share(list);
    for (int index = share.begin; index < share.end; ++index) {
      const Page page = page_of(p, task.item, list, task.kv_head, index);
      const Side keys(p, task.item, list, 0, task.kv_head, page);
      if (keys.layout.is_quantized && (!fits_plain_pages || keys.has_gains())) {
        fits_plain_pages = !keys.has_gains();
        rotate_query(p, work, keys);
        __syncthreads();
      }
      multiply_keys(keys, page.count, work, tokens);
      float mean_product = 0;
      for (int j = lane(); j < p.key_dim && keys.layout.is_quantized && keys.codec.is_centred; j += kWarp) {
        mean_product += work.queries[p.key_dim + j].of[warp()] * keys.mean(j);
      }
      __syncthreads();
      const float factor = weigh(task, row, page, bias_product + warp_sum(mean_product), state, tokens);
      if (lane() == 0) factors.of[warp()] = factor;
      __syncthreads();
      for (int space = 0; space <= p.codecs[1].stage_count; ++space) {
        for (int j = threadIdx.x; j < p.value_dim; j += kThreads) {
          for (int r = 0; r < kRows; ++r) work.sums[space * p.value_dim + j].of[r] *= factors.of[r];
        }
      }
      const Side values(p, task.item, list, 1, task.kv_head, page);
      const bool has_own_space = values.has_gains();
      if (has_own_space) fold_latents(p, work, nullptr);
      add_values(values, page.count, work, tokens);
      if (has_own_space) fold_latents(p, work, &values);
      __syncthreads();
    }
  }

  float sums[kMostPerLane] = {};
#pragma unroll 1
  for (int space = p.codecs[1].stage_count; space >= 0; --space) {
    for_each_own(sums, p.value_dim, [&](float& own, int j) { own += work.sums[space * p.value_dim + j].of[warp()]; });
    if (space > 0) rotate_back(p.codecs[1].stages[space - 1], sums, p.value_dim, work.buffer(p.value_dim));
  }
  if (is_wanted) write_result(task, row, state, sums);
}

__global__ void __launch_bounds__(kThreads, 4) attend_general(const __grid_constant__ Attend p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (p.suspicion != nullptr && *p.suspicion == 0) return;
  const int blocks = plan_of(p).blocks;
  for (int block = blockIdx.x; block < blocks; block += gridDim.x) {
    __shared__ BlockStep step;  // A step's grid has all of its blocks.
    const bool is_step = p.step_tiles > 0;
    const Task task(p, is_step ? step.begin(p, block) : Task::item_of(p, block), block, kRows);
    step.store_any_token(task);
    run_task(task);
    if (is_step && threadIdx.x == 0) step.end(p);
  }
}

}  // namespace

AttendKernel general_kernel(const Attend& params) {
  return {attend_general, kThreads, Workspace::bytes(params), kRows, 6, 1};
}

}  // namespace longfold::cuda
