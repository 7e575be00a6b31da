// Attention for many rows, at the speed of the tensor cores.
//
// A block takes 64 or 128 rows through the pages. A page's values arrive while its keys are multiplied, and the next
// keys while its values are. Two blocks share a multiprocessor, so one multiplies while the other takes its softmax.
#include <algorithm>

#include "backends/cuda/attention/prefill_products.cuh"

namespace longfold::cuda {
namespace {

constexpr int kThreads = 4 * kWarp;

template <int kDim>
struct Shared {
  static constexpr int kSquares = kDim == 256 ? 1 : 2;

  Tile<kDim> queries[kSquares];
  Tile<kDim> keys;
  Tile<kDim> values;
  Range shares[kThreads / kWarp][kLists];  ///< Registers are short.
};

/// A warp's way through a task's pages, one list after another.
class Walk {
 public:
  __device__ Walk(const Task& task, Range (&shares)[kLists]) : task_(task), shares_(shares) {
#pragma unroll 1
    for (int list = 0; list < kLists; ++list) {
      const Range share = task.share(list);
      if (lane() == 0) shares[list] = share;
      visits += share.end - share.begin;
    }
    __syncwarp();
    ahead_.start([&](int visit) { return find(visit); });
  }

  __device__ Page at(int visit) {
    return ahead_.at(visit, [&](int later) { return find(later); });
  }

  int visits = 0;

 private:
  __device__ Page find(int visit) const {
    if (visit >= visits) return {};
    int list = 0;
    for (; visit >= shares_[list].end - shares_[list].begin; ++list) visit -= shares_[list].end - shares_[list].begin;
    const int index = shares_[list].begin + visit;
    const Attend& p = task_.p;
    return p.restores(list) ? restored_page_of(p, task_.item, list, task_.kv_head, index)
                            : page_of(p, task_.item, list, task_.kv_head, index);
  }

  const Task& task_;
  const Range (&shares_)[kLists];
  PagesAhead ahead_;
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

/// `half` picks one of the two rows that a lane has of a square.
__device__ int row_of(const Task& task, int square, int half) {
  return task.first_row + 64 * square + 16 * warp() + 8 * half + quad();
}

/// Turns products into scores, for a page that needs more than a positive scale.
__device__ void apply_rules(const Task& task, int square, int position, int count, Square& scores) {
  const Attend& p = task.p;
  const int first = position + 2 * place_in_quad();
  Range seen[2];
  for (int half = 0; half < 2; ++half) {
    const Range visible = task.visible(min(row_of(task, square, half), task.end_row - 1));
    seen[half] = {visible.begin - first, min(visible.end, position + count) - first};
  }
  const auto is_seen = [&](int i) {
    const int column = i / 4 * 8 + i % 2;
    return column >= seen[i / 2 % 2].begin && column < seen[i / 2 % 2].end;
  };
#pragma unroll
  for (float& score : scores) score *= p.scale;
  if (p.softcap > 0) {
#pragma unroll
    for (float& score : scores) score = task.capped(score);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) scores[i] = is_seen(i) ? scores[i] : -INFINITY;
  if (task.item.mask == nullptr) return;

  std::int64_t offsets[2];
  for (int half = 0; half < 2; ++half)
    offsets[half] = task.offset(p.mask, min(row_of(task, square, half), task.end_row - 1));
  // The scores take turns in the first four registers, which keeps this rare code short.
#pragma unroll 1
  for (int column = 0; column < 64; column += 8) {
    float done[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      done[i] = scores[i] == -INFINITY ? -INFINITY : task.masked(scores[i], offsets[i / 2], first + column + i % 2);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = i < 28 ? scores[(i + 4) % 32] : done[i % 4];
  }
}

/// The scores are these times `scale`, which is positive.
template <typename T, int kPanels>
__device__ void weigh(const Square& scores, float scale, Weights (&weights)[2], Square (&sums)[kPanels],
                      PackedSquare& packed) {
  float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
  for (int i = 0; i < 32; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i]);
  if (__any_sync(kAllLanes, is_outgrown(weights[0], tops[0] * scale) || is_outgrown(weights[1], tops[1] * scale))) {
    const float factors[2] = {raise_reference(weights[0], tops[0] * scale),
                              raise_reference(weights[1], tops[1] * scale)};
#pragma unroll
    for (int i = 0; i < 32 * kPanels; ++i) sums[i / 32][i % 32] *= factors[i / 2 % 2];
  }
#pragma unroll
  for (int pair = 0; pair < 16; ++pair) {
    Weights& row = weights[pair % 2];
    const float x = fast_exp2(fmaf(scores[2 * pair], scale, -row.reference));
    const float y = fast_exp2(fmaf(scores[2 * pair + 1], scale, -row.reference));
    row.total += x + y;
    packed[pair / 4][pair % 4] = pack_pair<T>(x, y);
  }
}

template <typename T, int kPanels>
__device__ void write_row(const Task& task, int row, int half, Weights weights, const Square (&sums)[kPanels]) {
  const Attend& p = task.p;
  weights.total = quad_sum(weights.total);
  if (row >= task.end_row) return;
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 8 * kPanels; ++i) {
      const float* pair = &sums[i / 8][i % 8 * 4 + 2 * half];
      if (8 * i < p.value_dim) visit(4 * i + place_in_quad(), pair[0], pair[1]);
    }
  };
  if (task.item.splits > 1) {
    auto* partial = reinterpret_cast<float2*>(partial_row(task, row, weights, place_in_quad() == 0));
    for_each_pair([&](int index, float x, float y) { partial[index] = {x, y}; });
    return;
  }
  FinalRow result(p, task.item, task.kv_head, row);
  result.weigh(weights, place_in_quad() == 0);
  float probe = result.factor;
  for_each_pair([&](int index, float x, float y) {
    static_cast<unsigned*>(result.data)[index] = pack_pair<T>(x * result.factor, y * result.factor);
    probe += x + y;
  });
  if (p.suspicion != nullptr && !isfinite(probe)) *p.suspicion = 1;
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
  const std::int64_t key_bytes = p.is_dense ? p.layouts[kExactList].keys.token_bytes : 2 * p.key_dim;
  const std::int64_t value_bytes = p.is_dense ? p.layouts[kExactList].values.token_bytes : 2 * p.value_dim;
  Walk walk(task, shared.shares[warp()]);
  // The positions that every row sees, and with no more than a scale.
  Range plain{task.visible(task.end_row - 1).begin, task.visible(task.first_row).end};
  if (!(p.scale > 0) || p.softcap > 0 || task.item.mask != nullptr) plain.end = -1;
  const auto await_copies = [] {
    wait_for_copies(0);
    Multiply::publish_copies();
    __syncthreads();
  };

  Weights weights[kSquares][2];
  for (auto& of_square : weights) of_square[0] = of_square[1] = {kNoScore, 0};
  Square sums[kSquares][kDim / 64] = {};
  Page page{};
  if (walk.visits > 0) {
    page = walk.at(0);
    copy_queries<kDim, T>(task, shared);
    copy_rows(shared.keys, page.keys, p.key_dim, key_bytes, page.count);
  }
  for (int index = 0; index < walk.visits; ++index) {
    const int position = page.position;
    const int count = page.count;
    const bool is_plain =
        uniform(count == kPageTokens && position >= plain.begin && position + kPageTokens <= plain.end);
    Square scores[kSquares];
    PackedSquare packed[kSquares];
    await_copies();
    Multiply::start_scores(shared.queries, shared.keys, scores, [&] {
      copy_rows(shared.values, page.values, p.value_dim, value_bytes, count);
      if (index + 1 < walk.visits) page = walk.at(index + 1);
    });
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      if (!is_plain) apply_rules(task, square, position, count, scores[square]);
      weigh<T>(scores[square], is_plain ? p.scale : 1, weights[square], sums[square], packed[square]);
      if (square == 0) {
        Multiply::await_all_scores(scores);
        await_copies();
      }
      Multiply::start_values(square, packed, shared.values, sums);
      if (square == 0 && index + 1 < walk.visits) copy_rows(shared.keys, page.keys, p.key_dim, key_bytes, page.count);
    }
    Multiply::await_values(sums);
  }
#pragma unroll
  for (int i = 0; i < 2 * kSquares; ++i) {
    write_row<T>(task, row_of(task, i / 2, i % 2), i % 2, weights[i / 2][i % 2], sums[i / 2]);
  }
}

template <int kDim>
AttendKernel kernel_for(DType dtype) {
  const auto function = dtype == DType::kF16 ? attend_prefill<kDim, __half> : attend_prefill<kDim, __nv_bfloat16>;
  return {function, kThreads, sizeof(Shared<kDim>), 64 * Shared<kDim>::kSquares, 2, 6};
}

}  // namespace

AttendKernel prefill_kernel(const Attend& params) {
  const int dim = std::max(params.key_dim, params.value_dim);
  return (dim <= 64 ? kernel_for<64> : (dim <= 128 ? kernel_for<128> : kernel_for<256>))(params.queries.dtype);
}

}  // namespace longfold::cuda
