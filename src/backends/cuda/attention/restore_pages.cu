// Decodes pages for the prefill kernel, which would otherwise decode each again for every tile of its rows.
#include <algorithm>

#include "backends/cuda/attention/page_side.cuh"
#include "backends/cuda/attention/rotation.cuh"

namespace longfold::cuda {
namespace {

struct Restore {
  Attend attend;
  int list;
  std::byte* target;
};

constexpr int kWarps = 8;

/// The grid is [page, head, side], and a warp takes a token at a time.
template <int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarp) restore(const __grid_constant__ Restore params) {
  const Attend& p = params.attend;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const Item& item = items_of(p)[0];
  const int kv_head = p.first_head + blockIdx.y;
  const Page page = PageCursor(p, item.lists[params.list], p.layouts[params.list], kv_head).at(blockIdx.x);
  const Side side(p, item, params.list, blockIdx.z, kv_head, page);
  const int dim = side.layout.dim;
  float* buffer = shared_memory<float>() + warp() * dim;
  const auto unpacked = [&](int index) {
    return reinterpret_cast<UnpackedStage*>(shared_memory<std::byte>() + kWarps * dim * sizeof(float) +
                                            index * UnpackedStage::bytes(dim));
  };
  for (int index = 0; index < side.stage_count(); ++index) unpacked(index)->fill(side.codec, index, dim, side.head);
  float mean[kPerLane] = {};
  if (side.layout.is_quantized && side.codec.is_centred)
    for_each_own(mean, dim, [&](float& own, int j) { own = side.mean(j); });
  __syncthreads();

  const std::int64_t first = kPageTokens * (std::int64_t{blockIdx.x} * p.heads * (p.key_dim + p.value_dim) +
                                            blockIdx.z * p.heads * p.key_dim + blockIdx.y * dim);
  const float range = p.queries.dtype == DType::kF16 ? 65504.0F : 3.38e38F;
  for (int token = warp(); token < page.count; token += kWarps) {
    float x[kPerLane] = {};
    if (!side.layout.is_quantized) for_each_own(x, dim, [&](float& own, int j) { own = side.exact(token, j); });
#pragma unroll 1
    for (int index = side.stage_count() - 1; index >= 0; --index) {
      for_each_own(x, dim, [&](float& own, int j) { own += unpacked(index)->at(token, j, dim); });
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) x[i] += index == 0 ? mean[i] : 0;
      rotate_back(side.codec.stages[index], x, dim, buffer);
    }
    if (side.has_basis()) for_each_own(x, dim, [&](float& own, int j) { own += side.basis_row(token, j); });
    for_each_own(x, dim, [&](float own, int j) {
      store_element(params.target, p.queries.dtype, first + token * dim + j, fminf(fmaxf(own, -range), range));
    });
  }
}

}  // namespace

void restore_pages(Call& call, const Attend& params, int list, int pages, std::byte* target) {
  const int dim = std::max(params.key_dim, params.value_dim);
  const int stages = std::max(params.codecs[0].stage_count, params.codecs[1].stage_count);
  const int shared_bytes = kWarps * dim * sizeof(float) + stages * UnpackedStage::bytes(dim);
  call.launch(dim <= 128 ? restore<4> : restore<8>, {dim3(pages, params.heads, 2), kWarps * kWarp, shared_bytes, true},
              Restore{params, list, target});
}

}  // namespace longfold::cuda
