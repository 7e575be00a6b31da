// Decodes pages for the prefill kernel, which would otherwise decode each again for every tile of its rows.
#include <algorithm>

#include "backends/cuda/attention/page_side.cuh"
#include "backends/cuda/attention/rotation.cuh"

namespace longfold::cuda {
namespace {

constexpr int kWarps = 8;
constexpr float kLargestF16 = 65504;

/// One side of one head of a page. A warp takes a token at a time.
template <int kPerLane>
__device__ void restore_side(const Attend& p, const Item& item, int list, int index) {
  const int kv_head = p.first_head + blockIdx.y;
  const Side side(p, item, list, blockIdx.z, kv_head, page_of(p, item, list, kv_head, index));
  const Page page = restored_page_of(p, item, list, kv_head, index);
  void* target = const_cast<std::byte*>(blockIdx.z == 0 ? page.keys : page.values);
  const int dim = side.layout.dim;
  float* buffer = shared_memory<float>() + warp() * dim;
  const auto unpacked = [&](int stage) {
    return reinterpret_cast<UnpackedStage*>(shared_memory<std::byte>() + kWarps * dim * sizeof(float) +
                                            stage * UnpackedStage::bytes(dim));
  };
  for (int stage = 0; stage < side.stage_count(); ++stage) unpacked(stage)->fill(side.codec, stage, dim, side.head);
  float mean[kPerLane] = {};
  if (side.layout.is_quantized && side.codec.is_centred)
    for_each_own(mean, dim, [&](float& own, int j) { own = side.mean(j); });
  float gains[kPerLane] = {};
  const bool has_gains = side.has_gains();
  if (has_gains) for_each_own(gains, dim, [&](float& own, int j) { own = side.gain(j); });
  __syncthreads();

  const float range = p.queries.dtype == DType::kF16 ? kLargestF16 : core::kLargestBf16;
  for (int token = warp(); token < page.count; token += kWarps) {
    float x[kPerLane] = {};
    if (!side.layout.is_quantized) for_each_own(x, dim, [&](float& own, int j) { own = side.exact(token, j); });
#pragma unroll 1
    for (int stage = side.stage_count() - 1; stage >= 0; --stage) {
      for_each_own(x, dim, [&](float& own, int j) { own += unpacked(stage)->at(token, j, dim); });
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) x[i] += stage == 0 ? mean[i] : 0;
      rotate_back(side.codec.stages[stage], x, dim, buffer);
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) x[i] *= has_gains ? gains[i] : 1;
    if (side.has_basis()) for_each_own(x, dim, [&](float& own, int j) { own += side.basis_row(token, j); });
    for_each_own(x, dim, [&](float own, int j) {
      store_element(target, p.queries.dtype, token * dim + j,
                    fabsf(own) > range ? copysignf(range, own) : own);  // Keeps NaN.
    });
  }
}

/// The grid is [restored page, KV head, side].
template <int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarp) restore(const __grid_constant__ Attend p) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const Item* items = items_of(p);
  const int pages = plan_of(p).restored_pages;
  for (int page = blockIdx.x; page < pages; page += gridDim.x) {
    const Item& item = items[last_at_most(p.items, page, [&](int i) { return items[i].first_restored; })];
    int index = page - item.first_restored;
    int list = 0;
    for (; !p.restores(list) || index >= item.lists[list].pages; ++list) {
      if (p.restores(list)) index -= item.lists[list].pages;
    }
    restore_side<kPerLane>(p, item, uniform(list), index);
    __syncthreads();
  }
}

}  // namespace

void restore_pages(Call& call, const Attend& params, int blocks) {
  const int dim = std::max(params.key_dim, params.value_dim);
  const int stages = std::max(params.codecs[0].stage_count, params.codecs[1].stage_count);
  const int shared_bytes = kWarps * dim * sizeof(float) + stages * UnpackedStage::bytes(dim);
  const auto kernel = dim <= 4 * kWarp ? restore<4> : (dim <= 8 * kWarp ? restore<8> : restore<kMostPerLane>);
  const dim3 grid(blocks, params.heads, params.is_latent ? 1 : 2);
  call.launch(kernel, {grid, kWarps * kWarp, shared_bytes, true}, params);
}

}  // namespace longfold::cuda
