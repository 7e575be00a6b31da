// Attention for many rows, at the speed of the tensor cores, for heads of up to 256. attend_wide.cu has the others.
//
// A block takes 64 or 128 rows through the pages. A page's values arrive while its keys are multiplied, and the next
// keys while its values are. Two blocks share a multiprocessor, so one multiplies while the other takes its softmax.
#include <algorithm>

#include "backends/cuda/attention/prefill_products.cuh"
#include "backends/cuda/attention/prefill_rows.cuh"

namespace longfold::cuda {
namespace {

using namespace prefill;

constexpr int kThreads = 4 * kWarp;

template <int kDim>
struct Shared {
  static constexpr int kSquares = kDim == 256 ? 1 : 2;

  Tile<kDim> queries[kSquares];
  Tile<kDim> keys;
  Tile<kDim> values;
  Range shares[kThreads / kWarp][kLists];
};

/// Starts to copy one side of a page, with zeros for the rows and columns that it lacks.
template <int kDim>
__device__ void copy_rows(Tile<kDim>& tile, const std::byte* head, int dim, std::int64_t token_bytes, int count) {
  constexpr int kPieces = kDim / 8;
  constexpr int kRowsAtOnce = kThreads / kPieces;
  constexpr int kSwizzles = kRowsAtOnce < 8 ? 2 : 1;
  const int piece = threadIdx.x % kPieces;
  const int first = threadIdx.x / kPieces;
  const int rows = 8 * piece < dim ? count - first : 0;
  const std::byte* source = head + first * token_bytes + 16 * piece;
#pragma unroll
  for (int i = 0; i < kPageTokens / kRowsAtOnce; ++i, source += kRowsAtOnce * token_bytes) {
    uint4* target = &tile.piece(first + i % kSwizzles * kRowsAtOnce, piece) + (i - i % kSwizzles) * kRowsAtOnce * 8;
    copy_async(target, source, i * kRowsAtOnce < rows);
  }
  end_group_of_copies();
}

template <int kDim, typename T>
__device__ void copy_queries(const Task& task, Shared<kDim>& shared) {
  constexpr int kPieces = kDim / 8;
  const int piece = threadIdx.x % kPieces;
#pragma unroll 2
  for (int i = threadIdx.x / kPieces; i < 64 * Shared<kDim>::kSquares; i += kThreads / kPieces) {
    const int row = task.first_row + i;
    copy_async(&shared.queries[i / 64].piece(i % 64, piece),
               static_cast<const T*>(task.queries()) + task.offset(task.p.queries, row) + 8 * piece,
               row < task.end_row && 8 * piece < task.p.key_dim);
  }
}

__device__ int first_row_of(const Task& task, int square) {
  return task.first_row + 64 * square + 16 * warp() + quad();
}

template <int kDim, typename T>
__global__ void __launch_bounds__(kThreads, 2) attend_prefill(const __grid_constant__ Attend p) {
  constexpr int kSquares = Shared<kDim>::kSquares;
  using Multiply = Products<kDim, kSquares, T>;
  auto& shared = *shared_memory<Shared<kDim>>();
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (blockIdx.x >= uniform(plan_of(p).blocks)) return;
  const Task task(p, Task::item_of(p, blockIdx.x), blockIdx.x, 64 * kSquares);
  const TokenBytes bytes(p);
  const Visits visits(task, shared.shares[warp()], true);
  const auto find = [&](int visit) { return visits.find(visit); };
  PagesAhead ahead;
  ahead.start(find);
  const Range plain = plain_positions(task);
  const auto await_copies = [] {
    wait_for_copies(0);
    publish_copies();
    __syncthreads();
  };

  Weights weights[kSquares][2];
  for (auto& of_square : weights) of_square[0] = of_square[1] = {kNoScore, 0};
  Square sums[kSquares][kDim / 64] = {};
  Page page{};
  if (visits.count > 0) {
    page = ahead.at(0, find);
    copy_queries<kDim, T>(task, shared);
    copy_rows(shared.keys, page.keys, p.key_dim, bytes.keys, page.count);
  }
  for (int index = 0; index < visits.count; ++index) {
    const int position = page.position;
    const int count = page.count;
    const bool is_plain =
        uniform(count == kPageTokens && position >= plain.begin && position + kPageTokens <= plain.end);
    Square scores[kSquares];
    PackedSquare packed[kSquares];
    await_copies();
    Multiply::start_scores(shared.queries, shared.keys, scores, [&] {
      copy_rows(shared.values, page.values, p.value_dim, bytes.values, count);
      if (index + 1 < visits.count) page = ahead.at(index + 1, find);
    });
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      if (!is_plain) apply_rules(task, first_row_of(task, square), position, count, scores[square]);
      weigh<T>(scores[square], is_plain ? p.scale : 1, weights[square], packed[square], [&](const auto& factors) {
#pragma unroll
        for (Square& panel : sums[square]) multiply_rows(panel, factors);
      });
      if (square == 0) {
        Multiply::await_all_scores(scores);
        await_copies();
      }
      Multiply::start_values(square, packed, shared.values, sums);
      if (square == 0 && index + 1 < visits.count) copy_rows(shared.keys, page.keys, p.key_dim, bytes.keys, page.count);
    }
    Multiply::await_values(sums);
  }
#pragma unroll
  for (int i = 0; i < 2 * kSquares; ++i) {
    write_row<T>(task, first_row_of(task, i / 2) + i % 2 * 8, weights[i / 2][i % 2], true, [&](auto visit) {
#pragma unroll
      for (int panel = 0; panel < kDim / 64; ++panel) for_each_pair(p, sums[i / 2][panel], i % 2, 64 * panel, visit);
    });
  }
}

template <int kDim>
AttendKernel kernel_for(DType dtype) {
  const auto function = dtype == DType::kF16 ? attend_prefill<kDim, __half> : attend_prefill<kDim, __nv_bfloat16>;
  return {.function = function,
          .threads = kThreads,
          .shared_bytes = sizeof(Shared<kDim>),
          .tile_rows = 64 * Shared<kDim>::kSquares,
          .blocks_per_multiprocessor = 2,
          .fixed_cost = 6};
}

}  // namespace

AttendKernel prefill_kernel(const Attend& params) {
  if (params.is_wide()) return wide_kernel(params);
  const int dim = std::max(params.key_dim, params.value_dim);
  return (dim <= 64 ? kernel_for<64> : (dim <= 128 ? kernel_for<128> : kernel_for<256>))(params.queries.dtype);
}

}  // namespace longfold::cuda
