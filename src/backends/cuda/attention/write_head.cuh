// A block stores or encodes one side of one head of a page.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/key_statistics.cuh"
#include "backends/cuda/attention/rotation.cuh"

namespace longfold::cuda::writing {

/// Tokens are encoded at this part of their size, so that no sum or rotation of the largest numbers overflows.
constexpr float kHeadroom = 0x1p-12F;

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
        const float c = nearest(magnitude);
        trial.yc += magnitude * c;
        trial.cc += c * c;
      }
    }
  };
  if (stage.uniform) {
    // As `nearest_uniform`, but the multiplication also does the clipping.
    const float top = (1 << (stage.bits - 1)) - 1;
    const float per_top = trial.per_step / fmaxf(top, 1);
    add_up(
        [&](float magnitude) { return __fmaf_rz(__saturatef(magnitude * per_top), top, 0x1p23F) - (0x1p23F - 0.5F); });
  } else {
    add_up([&](float magnitude) { return grid.nearest_in_table(magnitude * trial.per_step).value; });
  }
  trial = {trial.per_step, quad_sum(trial.yc), quad_sum(trial.cc)};
  const unsigned closeness = __float_as_uint(trial.yc * rsqrtf(trial.cc));
  const int best = __ffs(__ballot_sync(kAllLanes, closeness == __reduce_max_sync(kAllLanes, closeness))) - 1;
  const auto of_best = [&](float x) { return __shfl_sync(kAllLanes, x, best); };
  return {of_best(trial.per_step), of_best(trial.yc), of_best(trial.cc)};
}

/// Rounds y, which has `kHeadroom`, to the grid. Leaves in it what is left over, and returns the scale to store.
template <int kPerLane>
__device__ __nv_bfloat16 quantize(const StageCodec& stage, float (&y)[kPerLane], int dim, float* buffer,
                                  std::uint8_t* codes) {
  const Magnitudes grid(stage);
  float largest = 0;
  for_each_own(y, dim, [&](float own, int) { largest = fmaxf(largest, fabsf(own)); });
  largest = warp_max_of_positive(largest);
  const float unit = inverse_power_of_two(largest);  // The search runs on numbers near one, whose squares are safe.
  float yy = 0;
  __syncwarp();
  for_each_own(y, dim, [&](float own, int j) { yy += square(buffer[j] = own * unit); });
  __syncwarp();
  yy = warp_sum(yy);
  const Trial best = search(stage, grid, buffer, dim, stage.never_clips ? largest * unit : sqrtf(yy / dim));

  float fitted = stage.fit == core::Fit::kLeastSquares ? best.yc / best.cc : yy / best.yc;
  if (stage.fit == core::Fit::kKeepNorm) fitted = sqrtf(yy / best.cc);
  const __nv_bfloat16 scale = __float2bfloat16_rn(yy > 0 ? fitted * inverse_power_of_two(unit) / kHeadroom : 0);
  for_each_own(y, dim, [&](float& own, int j) {
    const auto [rank, value] = grid.nearest(fabsf(own) * unit * best.per_step);
    codes[j] = grid.code(rank, own < 0);
    own -= __bfloat162float(scale) * kHeadroom * (own < 0 ? -value : value);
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

  float factors[kPerLane];
  for (float& factor : factors) factor = kHeadroom;
  float centre[kPerLane] = {};
  if (codec.is_keys) find_gains_and_mean(tokens, codec, dim, buffers, factors, centre);
  if (codec.is_centred) {
    rotate(codec.stages[0], centre, dim, buffer);
    for_each_own(centre, dim, [&](float& own, int j) {
      const __nv_bfloat16 stored =
          __float2bfloat16_rn(fminf(fmaxf(own / kHeadroom, -core::kLargestBf16), core::kLargestBf16));
      if (warp() == 0) reinterpret_cast<__nv_bfloat16*>(head + codec.tail_offset)[j] = stored;
      own = __bfloat162float(stored) * kHeadroom;
    });
  }
#pragma unroll 1
  for (int token = uniform(warp()); token < kPageTokens; token += kWarps) {
    float y[kPerLane] = {};
    const bool is_nan = tokens.load(token, y) && codec.is_keys;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) y[i] *= factors[i];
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
    Bundle::numbered(i % (2 * dim), dim, stage.bits, codec.is_keys)
        .pack(codes + index * kPageTokens * pitch, pitch, reinterpret_cast<std::uint32_t*>(head + stage.offset));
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
