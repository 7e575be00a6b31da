// The paged operations `store` and `encode`, which find their work in the caller's tables.
#include <climits>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/page_walk.cuh"
#include "backends/cuda/attention/paged_tables.cuh"
#include "backends/cuda/attention/write_head.cuh"
#include "common/numbers.h"

namespace longfold::cuda {
namespace {

using writing::kThreads;
using writing::kWarps;

struct StoreTokens {
  PagedTables tables;
  Transfer sides[2];
  const std::byte* tensors[2];
  int heads;
  bool is_quantized;
};

/// Into an exact page, by one warp.
template <int kPerLane>
__device__ void store_head(const StoreTokens& p, int token, int head) {
  const PagedTables& tables = p.tables;
  if (token >= tables.starts[tables.rows]) return;
  const PagedTables::Row row = tables.row(last_at_most(tables.rows, token, [&](int i) { return tables.starts[i]; }));
  if (row.end == 0) return;
  const int position = row.begin + token - row.first_token;
  const PagedTables::Page page = tables.page(row, position / kPageTokens);
  std::byte* target = p.is_quantized ? page.exact_copy : page.own;
  if (target != nullptr) store_token<kPerLane>(p.sides, p.tensors, token, head, target, position % kPageTokens);
}

template <int kPerLane>
__global__ void __launch_bounds__(kThreads) store_tokens(const __grid_constant__ StoreTokens p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (!p.tables.are_starts_in_order()) return;
  const int index = uniform(blockIdx.x * kWarps + warp());
  const int token = quotient(index, p.heads);
  store_head<kPerLane>(p, token, index - token * p.heads);
}

struct EncodePages {
  PagedTables tables;
  Write write;
  const std::byte* tensors[2];  ///< Null to encode exact copies.
  std::int64_t exact_values_offset;
  StoreTokens few_tokens;  ///< Blocks with a third index of 2 store these, which saves a decoding step a launch.
};

/// The pages that new tokens touch are numbered, with gaps, so that no sum over the rows is needed: a row's begin here.
/// A row of n new tokens touches at most n / 64 + 2.
__device__ int first_candidate(const PagedTables& tables, int row) {
  return tables.starts[row] / kPageTokens + 2 * row;
}

__device__ Job job_of(const EncodePages& p, int candidate) {
  const PagedTables& tables = p.tables;
  int index = 0;
  for (int count = tables.rows; count > 1; count -= count / 2) {
    if (first_candidate(tables, index + count / 2) <= candidate) index += count / 2;
  }
  const PagedTables::Row row = tables.row(index);
  const int column = row.begin / kPageTokens + candidate - first_candidate(tables, index);
  if (column >= (row.end + kPageTokens - 1) / kPageTokens) return {};
  const PagedTables::Page page = tables.page(row, column);
  const int position = column * kPageTokens;
  const bool is_full = position + kPageTokens <= row.end;
  if (p.tensors[0] == nullptr) {
    if (page.exact_copy == nullptr || !is_full) return {};
    return {page.own, {page.exact_copy, page.exact_copy + p.exact_values_offset}, 0, kPageTokens};
  }
  if (page.own == nullptr || page.exact_copy != nullptr) return {};
  if (position < row.begin || !is_full) return {page.own, {}, 0, kPageTokens};
  const auto first_token = [&](int side) {
    return p.tensors[side] + (row.first_token + position - row.begin) * p.write.sides[side].source.token_bytes;
  };
  return {page.own, {first_token(0), first_token(1)}, 0, kPageTokens};
}

/// The grid is [share of the candidates, head, side]. Few of them need work in a decoding step, so threads look at
/// one each, and then the block encodes those that do.
template <int kPerLane>
__global__ void __launch_bounds__(kThreads, writing::kBlocksPerMultiprocessor<kPerLane>)
    encode_pages(const __grid_constant__ EncodePages p) {
  constexpr int kAtOnce = kThreads / 2;  // More would not fit beside the widest codes in Ada's shared memory.
  __shared__ Job jobs[kAtOnce];
  __shared__ int job_count;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (!p.tables.are_starts_in_order()) return;
  if (blockIdx.z == 2) return store_head<kPerLane>(p.few_tokens, uniform(blockIdx.x * kWarps + warp()), blockIdx.y);
  const int candidates = first_candidate(p.tables, p.tables.rows);
  for (int first = blockIdx.x; first < candidates; first += gridDim.x * kAtOnce) {
    if (threadIdx.x == 0) job_count = 0;
    __syncthreads();
    const int candidate = first + threadIdx.x * gridDim.x;
    const Job own = threadIdx.x < kAtOnce && candidate < candidates ? job_of(p, candidate) : Job{};
    if (own.count > 0) jobs[atomicAdd(&job_count, 1)] = own;
    __syncthreads();
    const int count = uniform(job_count);
    for (int i = 0; i < count; ++i) {
      writing::write_head<kPerLane>(p.write, jobs[i]);
      __syncthreads();
    }
    __syncthreads();
  }
}

/// As many as run at once.
int shares_of_candidates(const Call& call, int heads) {
  return std::max(writing::kBlocksPerMultiprocessor<4> * call.properties().multiProcessorCount / (2 * heads), 1);
}

void launch_encode(Call& call, const EncodePages& params, dim3 blocks) {
  const int dim = writing::widest(params.write);
  call.launch(dim <= 128 ? encode_pages<4> : (dim <= 256 ? encode_pages<8> : encode_pages<kMostPerLane>),
              writing::launch_of(params.write, blocks), params);
}

Write into_codes(const core::PagedCall& paged, const SideLayout& keys, const SideLayout& values) {
  const core::PageFormat& format = paged.format.cold;
  const ListLayout cold = pool_layout(format, paged.batch.pages);
  return {.sides = {{keys, cold.keys, 0, format.keys.range()},
                    {values, cold.values, cold.values_offset, format.values.range()}},
          .codecs = {codec_of(format.keys), codec_of(format.values)}};
}

}  // namespace

void store_paged(Call& call, const core::PagedCall& paged, const Tensor& keys, const Tensor& values) {
  const auto& [cold, exact, heads] = paged.format;
  const PagedTables tables(paged, keys.shape()[0]);
  const SideLayout key_layout = layout_of(call.input(keys), cold.keys.dim);
  const SideLayout value_layout = layout_of(call.input(values), cold.values.dim);
  const bool has_exact_pages = !cold.is_quantized() || paged.batch.exact_pages;
  const ListLayout target = pool_layout(exact, paged.batch.exact_pages.value_or(paged.batch.pages));
  const StoreTokens store{tables,
                          {{key_layout, target.keys, 0, cold.keys.range()},
                           {value_layout, target.values, target.values_offset, cold.values.range()}},
                          {address_of(keys), address_of(values)},
                          heads,
                          cold.is_quantized()};
  const int shares = shares_of_candidates(call, heads);
  const int blocks_of_tokens = core::ceil_div(tables.tokens, kWarps);
  const bool is_one_launch = cold.is_quantized() && has_exact_pages && blocks_of_tokens <= shares;
  if (has_exact_pages && !is_one_launch) {
    call.launch(
        std::max(cold.keys.dim, cold.values.dim) <= 128 ? store_tokens<4> : store_tokens<kMostPerLane>,
        {.blocks = dim3(core::ceil_div(tables.tokens * heads, kWarps)), .threads = kThreads, .starts_early = true},
        store);
  }
  if (!cold.is_quantized()) return;
  EncodePages params{
      tables, into_codes(paged, key_layout, value_layout), {address_of(keys), address_of(values)}, 0, store};
  params.write.checks_values = true;
  launch_encode(call, params, is_one_launch ? dim3(blocks_of_tokens, heads, 3) : dim3(shares, heads, 2));
}

void encode_paged(Call& call, const core::PagedCall& paged) {
  const ListLayout exact = pool_layout(paged.format.exact, *paged.batch.exact_pages);
  EncodePages params{PagedTables(paged, INT_MAX), into_codes(paged, exact.keys, exact.values), {}, exact.values_offset};
  // Rounding to the exact type may have carried a number just past the range that `store` has checked.
  params.write.sides[0].range = params.write.sides[1].range = FLT_MAX;
  const int heads = paged.format.kv_heads;
  launch_encode(call, params, dim3(shares_of_candidates(call, heads), heads, 2));
}

}  // namespace longfold::cuda
