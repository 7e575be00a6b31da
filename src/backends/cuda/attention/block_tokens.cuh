// The tokens of one side of one head of a page, which a block writes. Each of its warps takes a token at a time, and
// the grid's second index is the head.
#pragma once

#include "backends/cuda/attention/tokens.cuh"

namespace longfold::cuda::writing {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
/// The encoder's chains of shuffles need many warps to hide behind, so it must not take more registers than these
/// allow.
template <int kPerLane>
constexpr int kBlocksPerMultiprocessor = kPerLane <= 4 ? 4 : (kPerLane <= 8 ? 2 : 1);

/// The tokens of a block, as exact pages would hold them.
template <int kPerLane>
class Tokens {
 public:
  static constexpr int kAtOnce = kPerLane <= 8 ? 32 / kPerLane : 1;  ///< So that a warp seldom waits for the memory.

  __device__ Tokens(const Write& write, const Job& job)
      : side(write.first_side + blockIdx.z),
        transfer(write.sides[side]),
        head(job.page + transfer.target_offset + blockIdx.y * transfer.target.head_stride),
        fault_flag_(write.fault_flag),
        source_((side == 0 ? job.sources[0] : job.sources[1]) + blockIdx.y * transfer.source.head_stride) {
    if (job.sources[0] == nullptr) {
      known_bad_ = ~0U;
    } else if (side == 0 && write.checks_values) {
      find_bad_values(write.sides[1], job);
    }
  }

  /// A warp takes every eighth token. These are its next few, as they are.
  __device__ void load_several(int first, int count, float (&x)[kAtOnce][kPerLane]) const {
    if (known_bad_ != ~0U) load_rows(transfer.source, source_, first, count, x);
  }

  __device__ bool is_bad(int token, const float (&x)[kPerLane]) const {
    const bool is_out = is_out_of_range(x, transfer.range);
    if (is_out && fault_flag_ != nullptr) *fault_flag_ = 1;
    return is_out || (known_bad_ >> token / kWarps & 1) != 0;
  }

  /// Rounded to the exact type. A bad token becomes zeros, and true is returned.
  __device__ bool load(int token, float (&x)[kPerLane]) const {
    if (known_bad_ == ~0U) return true;
    load_vector(transfer.source, source_ + token * transfer.source.token_bytes, x);
    const bool is_cleared = is_bad(token, x);
    const DType dtype = transfer.target.dtype;
    const bool rounds = transfer.source.dtype != dtype && dtype != DType::kF32;
    for (float& own : x) {
      if (rounds)
        own = dtype == DType::kF16 ? __half2float(__float2half_rn(own)) : __bfloat162float(__float2bfloat16_rn(own));
      if (is_cleared) own = 0;
    }
    return is_cleared;
  }

  const int side;
  const Transfer& transfer;
  std::byte* const head;

 private:
  /// The type is chosen once, so that no branch lies between the loads.
  __device__ static void load_rows(SideLayout layout, const std::byte* rows, int first, int count,
                                   float (&x)[kAtOnce][kPerLane]) {
    const auto load_as = [&](DType dtype) {
      layout.dtype = dtype;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        load_vector(layout, rows + min(first + i * kWarps, count - 1) * layout.token_bytes, x[i]);
    };
    if (layout.dtype == DType::kF16) return load_as(DType::kF16);
    if (layout.dtype == DType::kBF16) return load_as(DType::kBF16);
    load_as(DType::kF32);
  }

  __device__ void find_bad_values(const Transfer& values, const Job& job) {
    const std::byte* rows = job.sources[1] + blockIdx.y * values.source.head_stride;
#pragma unroll 1
    for (int turn = 0; turn * kWarps < job.count; turn += kAtOnce) {
      float x[kAtOnce][kPerLane] = {};
      load_rows(values.source, rows, turn * kWarps + warp(), job.count, x);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) known_bad_ |= is_out_of_range(x[i], values.range) ? 1U << (turn + i) : 0;
    }
  }

  int* fault_flag_;
  const std::byte* source_;
  unsigned known_bad_ = 0;  ///< A bit for each of the warp's turns, or all of them if there is no source.
};

template <int kPerLane>
__device__ void store(const Tokens<kPerLane>& tokens, const Job& job) {
  const SideLayout& target = tokens.transfer.target;
  constexpr int kAtOnce = Tokens<kPerLane>::kAtOnce;
  for (int first = uniform(warp()); first < job.count; first += kAtOnce * kWarps) {
    float x[kAtOnce][kPerLane] = {};
    tokens.load_several(first, job.count, x);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int token = first + i * kWarps;
      if (token >= job.count) break;
      store_vector(target, tokens.head + (job.slot + token) * target.token_bytes, x[i], tokens.is_bad(token, x[i]),
                   tokens.side);
    }
  }
}

}  // namespace longfold::cuda::writing
