// Fills pages. A block takes one head of one job, and each of its warps takes a token at a time.
#include <algorithm>
#include <vector>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/runtime/context.h"
#include "ops/strided.h"

namespace longfold::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kJobsInParameters = 32;

struct Write {
  SideLayout source;
  SideLayout target;
  SideCodec codec;
  float range;
  int* fault_flag;
  const Job* many_jobs;  ///< Null if they are few.
  Job few_jobs[kJobsInParameters];
};

/// The tokens of a block, as exact pages would hold them.
class Tokens {
 public:
  __device__ explicit Tokens(const Write& write) : write_(write) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    job = write.many_jobs != nullptr ? write.many_jobs[blockIdx.x] : write.few_jobs[blockIdx.x];
    job.source += blockIdx.y * write.source.head_bytes;
    job.target += blockIdx.y * write.target.head_bytes;
  }

  /// Into a warp. The loads leave together, before any is looked at.
  template <int kPerLane>
  __device__ void load(int token, float (&x)[kPerLane]) const {
    const SideLayout& source = write_.source;
    const auto load_as = [&](DType dtype) {
      const std::byte* row = job.source + token * source.token_bytes;
      for_each_own(x, source.dim, [&](float& own, int j) { own = load_element(row, dtype, j * source.step); });
    };
    if (source.dtype == DType::kF16) load_as(DType::kF16);
    if (source.dtype == DType::kBF16) load_as(DType::kBF16);
    if (source.dtype == DType::kF32) load_as(DType::kF32);
    bool is_faulty = false;
    for (float& own : x) {
      is_faulty = is_faulty || !(fabsf(own) <= write_.range);
      own = fabsf(own) <= write_.range ? own : 0;
    }
    if (is_faulty && write_.fault_flag != nullptr) *write_.fault_flag = 1;
    if (source.dtype == write_.target.dtype || write_.target.dtype == DType::kF32) return;
    for (float& own : x) {
      own = write_.target.dtype == DType::kF16 ? __half2float(__float2half_rn(own))
                                               : __bfloat162float(__float2bfloat16_rn(own));
    }
  }

  Job job;

 private:
  const Write& write_;
};

template <int kPerLane>
__global__ void __launch_bounds__(kThreads) store(const __grid_constant__ Write write) {
  const Tokens tokens(write);
  const SideLayout& target = write.target;
  for (int token = warp(); token < tokens.job.count; token += kWarps) {
    float x[kPerLane] = {};
    tokens.load(token, x);
    std::byte* row = tokens.job.target + (tokens.job.slot + token) * target.token_bytes;
    for_each_own(x, target.dim, [&](float own, int j) { store_element(row, target.dtype, j, own); });
  }
}

/// The mean without outliers, in every warp. A rotation changes no distance, so it is taken before the tokens are
/// rotated. `buffers` is a vector for each warp.
template <int kPerLane>
__device__ void find_mean(const Tokens& tokens, int dim, float* buffers, float (&mean)[kPerLane]) {
  __shared__ float distances[kPageTokens];
  enum Pass { kAverage, kMeasure, kAverageNear, kDone };
  std::uint64_t outliers = 0;
#pragma unroll 1
  for (int pass = kAverage; pass != kDone && (pass != kAverageNear || outliers != 0); ++pass) {
    float sum[kPerLane] = {};
#pragma unroll 1
    for (int token = uniform(warp()); token < kPageTokens; token += kWarps) {
      if ((outliers >> token & 1) != 0) continue;
      float x[kPerLane] = {};
      tokens.load(token, x);
      float distance = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        sum[i] += x[i];
        distance += square(x[i] - mean[i]);
      }
      if (pass != kMeasure) continue;
      distance = warp_sum(distance);
      if (lane() == 0) distances[token] = distance;
    }
    for_each_own(sum, dim, [&](float own, int j) { buffers[warp() * dim + j] = own; });
    __syncthreads();
    if (pass == kMeasure) {
      const float low = distances[lane()];
      const float high = distances[kWarp + lane()];
      const float limit = core::kOutlierDistance / kPageTokens * warp_sum(low + high);
      outliers = std::uint64_t{__ballot_sync(kAllLanes, high > limit)} << kWarp | __ballot_sync(kAllLanes, low > limit);
    } else {
      const float share = 1.0F / (kPageTokens - __popcll(outliers));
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
__device__ Trial search(const StageCodec& stage, const Magnitudes& grid, const float* y, int dim, float size) {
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
__global__ void __launch_bounds__(kThreads) encode(const __grid_constant__ Write write) {
  const Tokens tokens(write);
  if (tokens.job.count == 0) return;
  const SideCodec& codec = write.codec;
  const int dim = write.target.dim;
  const int pitch = dim + 4;
  std::byte* head = tokens.job.target;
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
    tokens.load(token, y);
#pragma unroll 1
    for (int index = 0; index < codec.stage_count; ++index) {
      const StageCodec& stage = codec.stages[index];
      rotate(stage, y, dim, buffer);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) y[i] -= index == 0 ? centre[i] : 0;
      const __nv_bfloat16 scale = quantize(stage, y, dim, buffer, codes + (index * kPageTokens + token) * pitch);
      if (lane() == 0) reinterpret_cast<__nv_bfloat16*>(head + stage.scales_offset(dim))[scale_slot(token)] = scale;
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

/// `source` places the call's tensor, if it has one.
Write params_of(const core::WriteCall& write, const View& source) {
  const core::SideFormat& format = write.format;
  Write params{.source = layout_of(format.exact()), .target = layout_of(format), .codec = codec_of(format)};
  params.range = INFINITY;
  if (write.source == nullptr) return params;
  const std::int64_t* strides = source.strides;
  const auto size = static_cast<std::int64_t>(size_of(source.dtype));
  params.source = {strides[1] * size, strides[0] * size, strides[2], format.dim, source.dtype, false};
  params.range = format.range();
  if (write.fault_flag != nullptr) params.fault_flag = reinterpret_cast<int*>(address_of({write.fault_flag}));
  return params;
}

void launch(Call& call, const core::WriteCall& write, const Write& params, std::size_t jobs) {
  Launch shape{.blocks = dim3(jobs, write.heads), .threads = kThreads, .starts_early = true};
  const int dim = write.format.dim;
  if (!write.format.is_quantized()) return call.launch(dim <= 128 ? store<4> : store<kMostPerLane>, shape, params);
  shape.shared_bytes = kWarps * dim * sizeof(float) + params.codec.stage_count * kPageTokens * (dim + 4);
  call.launch(dim <= 128 ? encode<4> : (dim <= 256 ? encode<8> : encode<kMostPerLane>), shape, params);
}

}  // namespace

void write_listed(Call& call, const core::WriteCall& write, const Job* jobs, std::size_t count) {
  Write params = params_of(write, write.source != nullptr ? call.input(*write.source) : View());
  params.many_jobs = jobs;
  launch(call, write, params, count);
}

void write(Call& call, const core::WriteCall& write) {
  View view;
  std::int64_t begin = 0;
  if (write.source != nullptr) {
    // Only the tokens that the jobs read need to leave the host.
    begin = write.source->shape()[0];
    std::int64_t end = 0;
    for (const core::WriteJob& job : write.jobs) {
      begin = std::min(begin, job.source_token);
      end = std::max(end, job.source_token + job.count);
    }
    view = call.input(core::slice(*write.source, begin, end - begin));
  }
  Write params = params_of(write, view);
  const auto* first_token = static_cast<const std::byte*>(view.data);

  std::vector<Job> jobs;
  for (const core::WriteJob& job : write.jobs) {
    const std::byte* source = write.source != nullptr
                                  ? first_token + (job.source_token - begin) * params.source.token_bytes
                                  : address_of(job.source_page);
    jobs.push_back({address_of(job.target), source, job.slot, job.count});
  }
  if (jobs.size() <= kJobsInParameters) {
    std::copy(jobs.begin(), jobs.end(), params.few_jobs);
  } else {
    params.many_jobs = call.table<Job>(jobs);
  }
  launch(call, write, params, jobs.size());
}

}  // namespace longfold::cuda
