// Learns rows of a basis and subtracts them, by the steps of `core::BasisCall`. The grid's second axis is the head.
#include <vector>

#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/turning.cuh"
#include "backends/cuda/runtime/context.h"

namespace longfold::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

struct Page {
  std::byte* target;
  std::int64_t position;
};

struct Learning {
  const Page* pages;
  const std::byte* exact;
  DType dtype;
  int tokens;
  int pairs;
  Turning turning;
  __nv_bfloat162* basis;
  int basis_rows;
  float2* vectors;  ///< [head][token][pair], before RoPE.
  int* nearest;     ///< [head][token], as are the squared distances.
  float* distances;
  const int* own_rows;
  const float* draws;
  float* residuals;
  std::int64_t head_bytes;
  int tail_offset;
  /// The rows that a kernel sets, or among which it finds the nearest.
  int first_row;
  int end_row;

  __device__ int slot(int token) const { return blockIdx.y * tokens + token; }
  __device__ float2* vector(int token) const { return vectors + std::int64_t{slot(token)} * pairs; }
  __device__ __nv_bfloat162* row(int index) const {
    return basis + (std::int64_t{blockIdx.y} * basis_rows + index) * pairs;
  }
  __device__ std::int64_t position(int token) const {
    return pages[token / kPageTokens].position + token % kPageTokens;
  }
  /// Of a token in exact pages that lie side by side.
  __device__ std::int64_t first_element(int token) const {
    return ((std::int64_t{token / kPageTokens} * gridDim.y + blockIdx.y) * kPageTokens + token % kPageTokens) * 2 *
           pairs;
  }
  __device__ bool is_bad(int token) const { return isnan(load_element(exact, dtype, first_element(token))); }
};

__device__ int token_of_warp() { return blockIdx.x * kWarps + warp(); }

__global__ void turn_back(const Learning p) {
  const int token = token_of_warp();
  const bool is_bad = p.is_bad(token);
  const auto element = [&](int j) { return is_bad ? 0 : load_element(p.exact, p.dtype, p.first_element(token) + j); };
  for (int pair = lane(); pair < p.pairs; pair += kWarp) {
    const int2 j = dimensions_of(p.turning, pair);
    p.vector(token)[pair] = turned(p.turning, pair, -p.position(token), {element(j.x), element(j.y)});
  }
}

__global__ void find_nearest(const Learning p) {
  const int token = token_of_warp();
  float least = INFINITY;
  int nearest = 0;
  for (int row = 0; row < p.end_row; ++row) {
    float distance = 0;
    for (int pair = lane(); pair < p.pairs; pair += kWarp) {
      const float2 x = p.vector(token)[pair];
      const float2 y = __bfloat1622float2(p.row(row)[pair]);
      distance += square(x.x - y.x) + square(x.y - y.y);
    }
    distance = warp_sum(distance);
    if (distance < least) nearest = row;
    least = fminf(least, distance);
  }
  if (lane() != 0) return;
  p.nearest[p.slot(token)] = nearest;
  p.distances[p.slot(token)] = least;
}

/// A block takes a row. Its tokens are those whose own row it is if `kByIds`, and else those to which it is nearest.
template <bool kByIds>
__global__ void move_to_means(const Learning p) {
  const int row = p.first_row + blockIdx.x;
  const int* rows_of_tokens = kByIds ? p.own_rows : p.nearest + p.slot(0);
  for (int first_pair = warp() * kWarp; first_pair < p.pairs; first_pair += kThreads) {
    const int pair = min(first_pair + lane(), p.pairs - 1);
    float2 sum{};
    int count = 0;
    for (int first = 0; first < p.tokens; first += kWarp) {
      unsigned members = __ballot_sync(kAllLanes, rows_of_tokens[first + lane()] == row);
      for (; members != 0; members &= members - 1, ++count) {
        const float2 x = p.vector(first + __ffs(members) - 1)[pair];
        sum = {sum.x + x.x, sum.y + x.y};
      }
    }
    if (first_pair + lane() >= p.pairs || (count == 0 && !kByIds)) continue;
    p.row(row)[pair] = __floats2bfloat162_rn(sum.x / max(count, 1), sum.y / max(count, 1));
  }
}

__global__ void seed_rows(const Learning p) {
  const int rows = p.end_row - p.first_row;
  const int end = p.tokens * (blockIdx.x + 1) / rows;
  int chosen = 0;
  float most = -1;
  for (int token = p.tokens * blockIdx.x / rows; token < end; ++token) {
    const float claim = p.draws[token] * p.distances[p.slot(token)];
    if (claim > most) chosen = token;
    most = fmaxf(most, claim);
  }
  for (int pair = threadIdx.x; pair < p.pairs; pair += kThreads) {
    p.row(p.first_row + blockIdx.x)[pair] = __float22bfloat162_rn(p.vector(chosen)[pair]);
  }
}

__global__ void subtract_nearest(const Learning p) {
  const int token = token_of_warp();
  const int row = p.nearest[p.slot(token)];
  std::byte* head = p.pages[token / kPageTokens].target + blockIdx.y * p.head_bytes;
  if (lane() == 0) head[p.tail_offset + token % kPageTokens] = static_cast<std::byte>(row);
  const bool is_bad = p.is_bad(token);
  float* residual = p.residuals + p.first_element(token);
  for (int pair = lane(); pair < p.pairs; pair += kWarp) {
    const float2 x = p.vector(token)[pair];
    const float2 y = __bfloat1622float2(p.row(row)[pair]);
    const float2 rest = turned(p.turning, pair, p.position(token), {x.x - y.x, x.y - y.y});
    const int2 j = dimensions_of(p.turning, pair);
    residual[j.x] = is_bad ? NAN : rest.x;
    residual[j.y] = is_bad ? NAN : rest.y;
  }
}

}  // namespace

void subtract_basis(Call& call, const core::BasisCall& basis) {
  std::vector<Page> pages;
  for (const core::WriteJob& page : basis.pages) pages.push_back({address_of(page.target), page.position});
  const std::size_t vectors = std::size_t{1} * basis.heads * basis.tokens();
  const int pairs = basis.format.dim / 2;
  Learning params{.pages = call.table<Page>(pages),
                  .exact = address_of({basis.exact}),
                  .dtype = basis.format.dtype,
                  .tokens = basis.tokens(),
                  .pairs = pairs,
                  .turning = turning_of(call, *basis.format.basis),
                  .basis = reinterpret_cast<__nv_bfloat162*>(address_of({basis.basis.buffer})),
                  .basis_rows = basis.basis.rows,
                  .vectors = call.scratch<float2>(vectors * pairs),
                  .nearest = call.scratch<int>(vectors),
                  .distances = call.scratch<float>(vectors),
                  .own_rows = call.table(basis.own_rows),
                  .draws = call.table(basis.draws),
                  .residuals = reinterpret_cast<float*>(address_of({basis.residuals})),
                  .head_bytes = layout_of(basis.format).head_bytes,
                  .tail_offset = codec_of(basis.format).tail_offset};
  const auto on_tokens = [&](void (*kernel)(Learning), int end_row = 0) {
    params.end_row = end_row;
    call.launch(kernel, {.blocks = dim3(basis.tokens() / kWarps, basis.heads), .threads = kThreads}, params);
  };
  const auto on_rows = [&](void (*kernel)(Learning), int first_row, int end_row) {
    params.first_row = first_row;
    params.end_row = end_row;
    call.launch(kernel, {.blocks = dim3(end_row - first_row, basis.heads), .threads = kThreads}, params);
  };

  on_tokens(turn_back);
  if (basis.old_rows < basis.keyed_rows) on_rows(move_to_means<true>, basis.old_rows, basis.keyed_rows);
  if (basis.keyed_rows < basis.rows) {
    on_tokens(find_nearest, basis.keyed_rows);
    on_rows(seed_rows, basis.keyed_rows, basis.rows);
    for (int step = 0; step < core::BasisCall::kSteps; ++step) {
      on_tokens(find_nearest, basis.rows);
      on_rows(move_to_means<false>, basis.keyed_rows, basis.rows);
    }
  }
  on_tokens(find_nearest, basis.rows);
  on_tokens(subtract_nearest);
}

}  // namespace longfold::cuda
