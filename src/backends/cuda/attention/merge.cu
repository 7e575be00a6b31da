// Joins the caller's partial results. A warp takes a row.
#include <vector>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {
namespace {

constexpr int kWarps = 4;

struct Part {
  View out;
  View lse;
};

struct Merge {
  const Part* parts;
  int count;
  int dim;
  std::int64_t rows;
  Part result;
};

__global__ void merge_rows(const Merge merge) {
  const std::int64_t row = std::int64_t{blockIdx.x} * kWarps + warp();
  if (row >= merge.rows) return;
  const auto lse = [&](const Part& part) -> float& {
    return static_cast<float*>(part.lse.data)[row * part.lse.strides[0]];
  };
  float top = -FLT_MAX;
  for (int i = lane(); i < merge.count; i += kWarp) top = fmaxf(top, lse(merge.parts[i]));
  top = warp_max(top);
  float total = 0;
  for (int i = lane(); i < merge.count; i += kWarp) total += expf(lse(merge.parts[i]) - top);
  total = warp_sum(total);
  if (lane() == 0) lse(merge.result) = top + logf(total);

  for (int j = lane(); j < merge.dim; j += kWarp) {
    float sum = 0;
    for (int i = 0; i < merge.count; ++i) {
      const Part& part = merge.parts[i];
      if (lse(part) == -INFINITY) continue;  // An empty part may hold anything.
      const std::int64_t index = row * part.out.strides[0] + j * part.out.strides[1];
      sum += expf(lse(part) - top) * load_element(part.out.data, part.out.dtype, index);
    }
    const View& out = merge.result.out;
    store_element(out.data, out.dtype, row * out.strides[0] + j, total == 0 ? 0 : sum / total);
  }
}

}  // namespace

void merge(Call& call, const core::MergeCall& merge) {
  std::vector<Part> parts;
  for (const Attention& part : merge.parts) parts.push_back({call.input(part.out), call.input(part.lse)});
  const Shape& shape = merge.result.out.shape();
  const Merge params{call.table<Part>(parts), static_cast<int>(parts.size()), static_cast<int>(shape[1]), shape[0],
                     Part{call.output(merge.result.out), call.output(merge.result.lse)}};
  call.launch(merge_rows, {.blocks = dim3((shape[0] + kWarps - 1) / kWarps), .threads = kWarps * kWarp}, params);
}

}  // namespace longfold::cuda
