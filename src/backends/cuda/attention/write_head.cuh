// A block fills one side of one head of a page, and each of its warps takes a token at a time. The grid's second index
// is the head.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/rotation.cuh"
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

/// The mean without outliers and bad keys, in every warp. A rotation changes no distance, so it is taken before the
/// tokens are rotated. `buffers` is a vector for each warp.
template <int kPerLane>
__device__ void find_mean(const Tokens<kPerLane>& tokens, int dim, float* buffers, float (&mean)[kPerLane]) {
  __shared__ float distances[kPageTokens];  // Negative for a bad key.
  const auto those = [&](auto holds) {
    return std::uint64_t{__ballot_sync(kAllLanes, holds(distances[kWarp + lane()]))} << kWarp |
           __ballot_sync(kAllLanes, holds(distances[lane()]));
  };
  enum Pass { kAverage, kMeasure, kAverageNear, kDone };
  std::uint64_t left_out = 0;
#pragma unroll 1
  for (int pass = kAverage; pass != kDone && (pass != kAverageNear || left_out != 0); ++pass) {
    float sum[kPerLane] = {};
#pragma unroll 1
    for (int token = uniform(warp()); token < kPageTokens; token += kWarps) {
      if ((left_out >> token & 1) != 0) continue;
      float x[kPerLane] = {};
      const bool is_bad = tokens.load(token, x);
      float distance = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        sum[i] += x[i];
        distance += square(x[i] - mean[i]);
      }
      distance = pass == kMeasure ? warp_sum(distance) : 0;
      if (lane() == 0) distances[token] = is_bad ? -1 : distance;
    }
    for_each_own(sum, dim, [&](float own, int j) { buffers[warp() * dim + j] = own; });
    __syncthreads();
    left_out |= those([](float distance) { return distance < 0; });
    const float share = 1.0F / max(kPageTokens - __popcll(left_out), 1);
    if (pass == kMeasure) {
      const float total = warp_sum(fmaxf(distances[lane()], 0) + fmaxf(distances[kWarp + lane()], 0));
      left_out |= those([limit = core::kOutlierDistance * share * total](float distance) { return distance > limit; });
    } else {
      for_each_own(mean, dim, [&](float& own, int j) {
        own = 0;
        for (int other = 0; other < kWarps; ++other) own += share * buffers[other * dim + j];
      });
    }
    __syncthreads();
  }
}

/// The positive half of a grid.
class Magnitudes {
 public:
  __device__ explicit Magnitudes(const StageCodec& stage) : half_(1 << (stage.bits - 1)), uniform_(stage.uniform) {
#pragma unroll
    for (int k = 0; k < kMost; ++k) values_[k] = !uniform_ && k < half_ ? stage.levels[half_ + k] : INFINITY;
  }

  struct Nearest {
    int rank;
    float value;
  };

  __device__ Nearest nearest(float magnitude) const {
    return uniform_ ? nearest_uniform(magnitude) : nearest_in_table(magnitude);
  }

  __device__ Nearest nearest_uniform(float magnitude) const {
    const float whole = __fadd_rz(fminf(magnitude, half_ - 1), 0x1p23F);  // Rounds down, faster than floorf.
    return {__float_as_int(whole) & 0xFF, whole - (0x1p23F - 0.5F)};
  }

  __device__ Nearest nearest_in_table(float magnitude) const {
    Nearest found{0, values_[0]};
#pragma unroll
    for (int k = 1; k < kMost; ++k) {
      if (magnitude >= (values_[k - 1] + values_[k]) / 2) found = {k, values_[k]};
    }
    return found;
  }

  __device__ int code(int rank, bool is_negative) const { return is_negative ? half_ - 1 - rank : half_ + rank; }

 private:
  static constexpr int kMost = 8;

  int half_;
  bool uniform_;
  float values_[kMost];
};

struct Trial {
  float per_step;
  float yc;  ///< Inner products of the vector and its grid point.
  float cc;
};

/// Each quad tries one step on a vector in shared memory. The first with the smallest angle wins.
__device__ inline Trial search(const StageCodec& stage, const Magnitudes& grid, const float* y, int dim, float size) {
  Trial trial{size > 0 ? 1 / (stage.steps[min(lane() / 4, stage.step_count - 1)] * size) : 0, 0, 0};
  const auto add_up = [&](auto nearest) {
#pragma unroll 4
    for (int pair = lane() % 4; pair < dim / 2; pair += 4) {
      const float2 both = reinterpret_cast<const float2*>(y)[pair];
      for (const float magnitude : {fabsf(both.x), fabsf(both.y)}) {
        const float c = nearest(magnitude * trial.per_step).value;
        trial.yc += magnitude * c;
        trial.cc += c * c;
      }
    }
  };
  if (stage.uniform) {
    add_up([&](float magnitude) { return grid.nearest_uniform(magnitude); });
  } else {
    add_up([&](float magnitude) { return grid.nearest_in_table(magnitude); });
  }
  trial = {trial.per_step, quad_sum(trial.yc), quad_sum(trial.cc)};
  const unsigned closeness = __float_as_uint(trial.yc * rsqrtf(trial.cc));
  const int best = __ffs(__ballot_sync(kAllLanes, closeness == __reduce_max_sync(kAllLanes, closeness))) - 1;
  const auto of_best = [&](float x) { return __shfl_sync(kAllLanes, x, best); };
  return {of_best(trial.per_step), of_best(trial.yc), of_best(trial.cc)};
}

/// Rounds y to the grid, leaves in it what is left over, and returns the scale.
template <int kPerLane>
__device__ __nv_bfloat16 quantize(const StageCodec& stage, float (&y)[kPerLane], int dim, float* buffer,
                                  std::uint8_t* codes) {
  const Magnitudes grid(stage);
  float yy = 0;
  float largest = 0;
  __syncwarp();
  for_each_own(y, dim, [&](float own, int j) {
    buffer[j] = own;
    yy += square(own);
    largest = fmaxf(largest, fabsf(own));
  });
  __syncwarp();
  yy = warp_sum(yy);
  const Trial best =
      search(stage, grid, buffer, dim, stage.never_clips && yy > 0 ? warp_max(largest) : sqrtf(yy / dim));

  float fitted = stage.fit == core::Fit::kLeastSquares ? best.yc / best.cc : yy / best.yc;
  if (stage.fit == core::Fit::kKeepNorm) fitted = sqrtf(yy / best.cc);
  const __nv_bfloat16 scale = __float2bfloat16_rn(yy > 0 ? fitted : 0);
  for_each_own(y, dim, [&](float& own, int j) {
    const auto [rank, value] = grid.nearest(fabsf(own) * best.per_step);
    codes[j] = grid.code(rank, own < 0);
    own -= __bfloat162float(scale) * (own < 0 ? -value : value);
  });
  return scale;
}

/// Shared memory: a vector for each warp, and a byte for each code.
template <int kPerLane>
__device__ void encode(const Tokens<kPerLane>& tokens, const SideCodec& codec) {
  const int dim = tokens.transfer.target.dim;
  const int pitch = dim + 4;
  std::byte* head = tokens.head;
  auto* buffers = shared_memory<float>();
  float* buffer = buffers + warp() * dim;
  auto* codes = reinterpret_cast<std::uint8_t*>(buffers + kWarps * dim);

  float centre[kPerLane] = {};
  if (codec.is_centred) {
    find_mean(tokens, dim, buffers, centre);
    rotate(codec.stages[0], centre, dim, buffer);
    for_each_own(centre, dim, [&](float& own, int j) {
      const __nv_bfloat16 stored = __float2bfloat16_rn(own);
      if (warp() == 0) reinterpret_cast<__nv_bfloat16*>(head + codec.tail_offset)[j] = stored;
      own = __bfloat162float(stored);
    });
  }
#pragma unroll 1
  for (int token = uniform(warp()); token < kPageTokens; token += kWarps) {
    float y[kPerLane] = {};
    const bool is_nan = tokens.load(token, y) && codec.is_keys;
#pragma unroll 1
    for (int index = 0; index < codec.stage_count; ++index) {
      const StageCodec& stage = codec.stages[index];
      rotate(stage, y, dim, buffer);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) y[i] -= index == 0 ? centre[i] : 0;
      const __nv_bfloat16 scale = quantize(stage, y, dim, buffer, codes + (index * kPageTokens + token) * pitch);
      if (lane() == 0)
        reinterpret_cast<__nv_bfloat16*>(head + stage.scales_offset(dim))[scale_slot(token)] =
            is_nan ? __float2bfloat16_rn(NAN) : scale;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < codec.stage_count * 2 * dim; i += kThreads) {
    const int index = i / (2 * dim);
    const StageCodec& stage = codec.stages[index];
    Bundle{i % (2 * dim), dim, stage.bits, codec.is_keys}.pack(codes + index * kPageTokens * pitch, pitch,
                                                               reinterpret_cast<std::uint32_t*>(head + stage.offset));
  }
}

template <int kPerLane>
__device__ void write_head(const Write& write, const Job& job) {
  const Tokens<kPerLane> tokens(write, job);
  if (tokens.transfer.target.is_quantized) {
    encode(tokens, write.codecs[tokens.side]);
  } else {
    store(tokens, job);
  }
}

inline int widest(const Write& write) { return std::max(write.sides[0].source.dim, write.sides[1].source.dim); }

inline Launch launch_of(const Write& write, dim3 blocks) {
  const int dim = widest(write);
  const int stages = std::max(write.codecs[0].stage_count, write.codecs[1].stage_count);
  const int shared_bytes = stages == 0 ? 0 : kWarps * dim * sizeof(float) + stages * kPageTokens * (dim + 4);
  return {blocks, kThreads, shared_bytes, true};
}

}  // namespace longfold::cuda::writing
