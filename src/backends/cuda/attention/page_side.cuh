// Reads the elements of a page of any format, slowly and plainly.
#pragma once

#include "backends/cuda/attention/attend_task.cuh"
#include "backends/cuda/attention/turning.cuh"

namespace longfold::cuda {

/// A stage of a page in shared memory, with a byte for each code.
struct UnpackedStage {
  static constexpr int bytes(int dim) { return sizeof(UnpackedStage) + kPageTokens * (dim + 4); }

  /// The whole block calls this, and must meet before it reads.
  __device__ void fill(const SideCodec& codec, int index, int dim, const std::byte* head) {
    const StageCodec& stage = codec.stages[index];
    for (int bundle = threadIdx.x; bundle < 2 * dim; bundle += blockDim.x) {
      Bundle::numbered(bundle, dim, stage.bits, codec.is_keys)
          .unpack(reinterpret_cast<const std::uint32_t*>(head + stage.offset),
                  reinterpret_cast<std::uint8_t*>(this + 1), dim + 4);
    }
    for (int code = threadIdx.x; code < 1 << stage.bits; code += blockDim.x) {
      levels[code] = stage.bits == 8 ? code - 127.5F : stage.levels[code];
    }
    if (const int token = threadIdx.x; token < kPageTokens) {
      scales[token] = load_element(head + stage.scales_offset(dim), DType::kBF16, scale_slot(token));
    }
  }

  __device__ float at(int token, int j, int dim) const {
    return scales[token] * levels[reinterpret_cast<const std::uint8_t*>(this + 1)[token * (dim + 4) + j]];
  }

  float levels[256];
  float scales[kPageTokens];
};

/// One head of one side of a page.
struct Side {
  __device__ Side(const Attend& p, const Item& item, int list, int side, int kv_head, const Page& page)
      : layout(side == 0 ? p.layouts[list].keys : p.layouts[list].values),
        codec(p.codecs[side]),
        head(side == 0 ? page.keys : page.values),
        basis(static_cast<const __nv_bfloat162*>(item.bases[side]) +
              std::int64_t{kv_head} * item.basis_rows[side] * (layout.dim / 2)),
        position(page.position) {}

  __device__ int stage_count() const { return layout.is_quantized ? codec.stage_count : 0; }
  __device__ bool has_basis() const { return layout.is_quantized && codec.basis.rates != nullptr; }
  __device__ float exact(int token, int j) const {
    return load_element(head + token * layout.token_bytes, layout.dtype, j * layout.step);
  }
  __device__ float mean(int j) const { return load_element(head + codec.tail_offset, DType::kBF16, j); }
  /// Whole warps call this.
  __device__ bool has_gains() const { return layout.is_quantized && cuda::has_gains(codec, head); }
  __device__ float gain(int j) const { return gain_of(codec, head, j); }
  __device__ float basis_row(int token, int j) const {
    const int row = static_cast<int>(head[codec.tail_offset + token]);
    return turned_element(codec.basis, basis + row * (layout.dim / 2), j, position + token);
  }

  /// Calls `visit(space, element)` in the whole block, where `element(token, j)` gives a part's elements.
  template <typename Visit>
  __device__ void for_each_part(UnpackedStage& unpacked, Visit visit) const {
    if (!layout.is_quantized) visit(0, [&](int token, int j) { return exact(token, j); });
    if (has_basis()) visit(0, [&](int token, int j) { return basis_row(token, j); });
    for (int index = 0; index < stage_count(); ++index) {
      __syncthreads();
      unpacked.fill(codec, index, layout.dim, head);
      __syncthreads();
      visit(1 + index, [&](int token, int j) { return unpacked.at(token, j, layout.dim); });
    }
  }

  const SideLayout& layout;
  const SideCodec& codec;
  const std::byte* head;
  const __nv_bfloat162* basis;
  int position;
};

}  // namespace longfold::cuda
