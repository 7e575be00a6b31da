// Attention for many rows, for heads of over 256 and for latents.
//
// The sums of 64 such rows fill half of a multiprocessor's registers. So a block has two parts of four warps, which
// each keep the queries and the sums of half of the dimensions; wide_products.cuh has which. For a unit of 32 tokens:
//
//   1. Each part multiplies its half of the queries with that of the keys, and leaves these partial scores for the
//   other.
//   2. Both add them up and take the same softmax.
//   3. Each multiplies the weights with its half of the values.
//
// There are two tiles. One takes the values during step 1, and the other the next keys after it. A latent is its own
// value, so its units take the tiles in turn. prefill_rows.cuh says which rows and tokens a lane has.
#include <algorithm>

#include "backends/cuda/attention/prefill_rows.cuh"
#include "backends/cuda/attention/step_item.cuh"
#include "backends/cuda/attention/wide_products.cuh"

namespace longfold::cuda {
namespace {

using namespace prefill;
using namespace wide;

constexpr int kRows = 16 * kPartWarps;
constexpr int kPartThreads = kPartWarps * kWarp;
constexpr int kThreads = kParts * kPartThreads;
static_assert(kThreads == kRowPieces * kUnitTokens, "A thread looks after one piece of each panel of a unit.");

template <bool kHasTail>
struct Shared {
  Tile<kTailDim> tail_queries;
  UnitTile<kHasTail> tiles[2];
  float4 scores[kUnitTokens / 8][kThreads];
  Page pages[kWarp];  ///< The next ones, round and round.
  Range shares[kLists];
  BlockStep step;
};

/// Starts to copy one side of a unit, with zeros for the rows and columns that it lacks.
template <int kDim>
__device__ void copy_rows(Tile<kDim, kUnitTokens>& tile, const std::byte* head, int dim, std::int64_t token_bytes,
                          int first, int count) {
  const int piece = threadIdx.x % kRowPieces;
  const int row = threadIdx.x / kRowPieces;
  const int columns = first + row < count ? dim - kPieceDim * piece : 0;
  const uint4* source = reinterpret_cast<const uint4*>(head + (first + row) * token_bytes) + piece;
#pragma unroll
  for (int panel = 0; panel < kDim / kPanelDim; ++panel) {
    copy_async(&tile.piece(row, piece) + panel * kUnitTokens * kRowPieces, source + kRowPieces * panel,
               kPanelDim * panel < columns);
  }
  end_group_of_copies();
}

/// A bad latent is NaN, which a weight of zero would not hide from the rows that do not see it.
template <typename T, int kDim>
__device__ void hide_nan(Tile<kDim, kUnitTokens>& tile) {
#pragma unroll 1
  for (int panel = 0; panel < kDim / kPanelDim; ++panel) {
    uint4& own = tile.panels[panel][threadIdx.x / kRowPieces][threadIdx.x % kRowPieces];
    own = {without_nan<T>(own.x), without_nan<T>(own.y), without_nan<T>(own.z), without_nan<T>(own.w)};
  }
}

__device__ int first_row_of(const Task& task) { return task.first_row + warp() % kPartWarps * 16 + quad(); }

template <typename T, bool kHasTail>
__device__ void load_queries(const Task& task, Products<T, kHasTail>& products, Tile<kTailDim>& tail) {
  const auto query = [&](int row) { return static_cast<const T*>(task.queries()) + task.offset(task.p.queries, row); };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row_of(task) + 8 * half;
    const int first = kPartDim * products.part;
    const int columns = row < task.end_row ? task.p.key_dim - first : 0;
    const auto* pairs = reinterpret_cast<const unsigned*>(query(row) + first) + place_in_quad();
#pragma unroll
    for (int i = 0; i < kPartDim / 8; ++i)
      products.queries[i / 2][i % 2 * 2 + half] = 8 * i < columns ? pairs[4 * i] : 0;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < kRows * kTailDim / 8 && kHasTail; i += kThreads) {
    const int row = task.first_row + i / 8;
    const int column = kBodyDim + i % 8 * 8;
    copy_async(&tail.piece(i / 8, i % 8), query(row) + column, row < task.end_row && column < task.p.key_dim);
  }
}

template <typename T, bool kHasTail>
__device__ __forceinline__ void run_task(const Task& task, Shared<kHasTail>& shared) {
  const Attend& p = task.p;
  const TokenBytes bytes(p);
  const Visits visits(task, shared.shares, warp() == 0);
  if (uniform(warp()) == 0) shared.pages[lane()] = visits.find(lane());
  const Range plain = plain_positions(task);
  wait_for_earlier_kernels();
  Products<T, kHasTail> products{uniform(warp() / kPartWarps)};
  Weights weights[2] = {{kNoScore, 0}, {kNoScore, 0}};
  const auto copy_keys = [&](UnitTile<kHasTail>& tile, int visit, int first) {
    const Page& page = shared.pages[visit % kWarp];
    if (visit < visits.count) copy_rows(tile, page.keys, p.key_dim, bytes.keys, first, page.count);
  };
  const auto await_copies = [](int newest) {
    wait_for_copies(newest);
    publish_copies();
    __syncthreads();
  };
  __syncthreads();
  copy_keys(shared.tiles[0], 0, 0);
  if (visits.count > 0) load_queries(task, products, shared.tail_queries);
  end_group_of_copies();

  for (int visit = 0, first = 0, turn = 0; visit < visits.count;) {
    await_copies(0);
    const Page& page = shared.pages[visit % kWarp];
    const int position = page.position + first;
    const int count = min(page.count - first, kUnitTokens);
    const bool ends_page = uniform(first + kUnitTokens >= page.count);
    const int next_visit = visit + (ends_page ? 1 : 0);
    const int next_first = ends_page ? 0 : first + kUnitTokens;
    const bool is_plain = uniform(count == kUnitTokens && position >= plain.begin && position + count <= plain.end);
    Scores scores;
    products.find_scores(shared.tail_queries, shared.tiles[turn], scores, [&] {
      if (p.is_latent) return copy_keys(shared.tiles[turn ^ 1], next_visit, next_first);
      copy_rows(shared.tiles[1], page.values, p.value_dim, bytes.values, first, page.count);
    });
#pragma unroll
    for (int i = 0; i < kUnitTokens / 8; ++i) {
      shared.scores[i][threadIdx.x] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    }
    __syncthreads();

    if (!p.is_latent) copy_keys(shared.tiles[0], next_visit, next_first);
#pragma unroll
    for (int i = 0; i < kUnitTokens / 8; ++i) {
      const float4 other = shared.scores[i][threadIdx.x ^ kPartThreads];
      scores[4 * i] += other.x;
      scores[4 * i + 1] += other.y;
      scores[4 * i + 2] += other.z;
      scores[4 * i + 3] += other.w;
    }
    if (!is_plain) apply_rules(task, first_row_of(task), position, count, scores);
    PackedWeights packed;
    weigh<T>(scores, is_plain ? p.scale : 1, weights, packed, [&](const auto& factors) {
#pragma unroll
      for (auto& panel : products.sums) multiply_rows(panel, factors);
      if (kHasTail) multiply_rows(products.tail_sums, factors);
    });
    if (p.is_latent && !is_plain) hide_nan<T>(shared.tiles[turn]);
    if (!p.is_latent || !is_plain) await_copies(next_visit < visits.count ? 1 : 0);
    products.add_values(packed, shared.tiles[p.is_latent ? turn : 1]);

    // Half of the list is renewed at a time, away from where it is read.
    constexpr int kHalf = kWarp / 2;
    if (ends_page && next_visit % kHalf == 0 && uniform(warp()) == 0) {
      const int later = next_visit + kHalf + lane() % kHalf;
      const Page found = visits.find(later);
      if (lane() < kHalf) shared.pages[later % kWarp] = found;
    }
    visit = next_visit;
    first = next_first;
    if (p.is_latent) turn ^= 1;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (task.item.is_void) weights[half].total = NAN;
    write_row<T>(task, first_row_of(task) + 8 * half, weights[half], products.part == 0, [&](auto visit) {
#pragma unroll
      for (int panel = 0; panel < kPartPanels; ++panel) {
        for_each_pair(p, products.sums[panel], half, kPartDim * products.part + 64 * panel, visit);
      }
      if (kHasTail) for_each_pair(p, products.tail_sums, half, kBodyDim + kPartTailDim * products.part, visit);
    });
  }
}

template <typename T, bool kHasTail>
__global__ void __launch_bounds__(kThreads) attend_wide(const __grid_constant__ Attend p) {
  auto& shared = *shared_memory<Shared<kHasTail>>();
  wait_for_table(p);
  if (uniform(blockIdx.x >= plan_of(p).blocks)) return wait_for_earlier_kernels();
  const Task task(p, shared.step.begin(p, blockIdx.x), blockIdx.x, kRows);
  shared.step.store_any_token(task);
  run_task<T>(task, shared);
  if (p.step_tiles > 0 && threadIdx.x == 0) shared.step.end(p);
}

template <bool kHasTail>
AttendKernel kernel_for(DType dtype) {
  static_assert(sizeof(Shared<kHasTail>) <= kLeastSharedBytes);
  return {.function = dtype == DType::kF16 ? attend_wide<__half, kHasTail> : attend_wide<__nv_bfloat16, kHasTail>,
          .threads = kThreads,
          .shared_bytes = sizeof(Shared<kHasTail>),
          .tile_rows = kRows,
          .blocks_per_multiprocessor = 1,
          .fixed_cost = 3,
          .least_load = 1};
}

}  // namespace

AttendKernel wide_kernel(const Attend& params) {
  static_assert(kBodyDim + kTailDim >= core::kMaxDim);
  const bool has_tail = std::max(params.key_dim, params.value_dim) > kBodyDim;
  return (has_tail ? kernel_for<true> : kernel_for<false>)(params.queries.dtype);
}

}  // namespace longfold::cuda
