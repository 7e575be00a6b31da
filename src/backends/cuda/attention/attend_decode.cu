// Attention for a few rows, at the speed of the memory.
//
// A block takes one split of the pages of one KV head, and has a warp for each of its rows. Warp r prepares query r.
// Then each warp walks its share of the pages for all rows, and meets no other until warp r adds up row r.
//
//   Way              Codes                   Rows     Who reads which list
//   kIntegers        int4, or none           4 or 8   Every warp reads each list in turn.
//   kTable           any grid, and int8      8        The warps are dealt out among the lists.
//   kTableAndBasis   residuals to a basis    8        Every warp reads each list in turn.
//
// Three blocks of four rows share a multiprocessor, so that one starts or ends while the others read.
#include <algorithm>

#include "backends/cuda/attention/decode_floats.cuh"
#include "backends/cuda/attention/decode_int4.cuh"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kWidestWithRegistersToSpare = 128;  ///< For integers, codes of eight bits, or a basis.
constexpr int kFewRows = 4;
constexpr int blocks_per_multiprocessor(int rows) { return rows == kFewRows ? 3 : 1; }

enum class Way { kIntegers, kTable, kTableAndBasis };

template <int kDimensions, Way kWayOfCodes, int kRowsAndWarps = kDecodeWarps>
struct BlockMemory {
  static constexpr int kDim = kDimensions;
  static constexpr Way kWay = kWayOfCodes;
  static constexpr int kRows = kRowsAndWarps;
  static constexpr bool kHasBasis = kWay == Way::kTableAndBasis;
  static constexpr int kBasisQueries = kLists;  ///< In the order of RoPE's pairs, after the queries of the lists.
  /// If a warp reads every list, the sums of its codes come first, and the unrotated rest second.
  static constexpr int kSpaces = kWay == Way::kTable ? 1 : 2;
  static constexpr int kSpacesOfWeights = kWay == Way::kIntegers ? 2 : 1;

  union {
    std::conditional_t<kWay == Way::kIntegers, std::byte, PairTable> table;
    float sums[kSpaces][kRows][kRows][kDim + 4];  ///< [space][warp][row]
  };
  union {
    /// As first operands: rows 0 to 7 are the queries rounded, and rows 8 to 15 what that left over.
    uint4 queries[kLists + (kHasBasis ? 1 : 0)][kDim / 16][4 * kRows];
    float rotated[kRows][kDim];  ///< For integers, in the place of the quantized list's.
  };
  float unrotated[kRows][kDim + 1];  ///< The queries, for gains.
  float scales[kRows];
  Weights weights[kSpacesOfWeights][kRows][kRows];
  RateTable<kHasBasis ? kDim : 8> rates;
  BlockStep step;
  int next_block;
};

__device__ bool has_pages(const Task& task, int list) { return uniform(task.item.lists[list].pages) > 0; }

template <int kPerLane, int kLanes>
__device__ void place_query(const float (&q)[kPerLane], bool is_f16, uint4 (&operands)[2 * kPerLane][kLanes]) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float next = __shfl_down_sync(kAllLanes, q[i], 1);
    const uint2 parts = is_f16 ? in_two_parts<__half>(q[i], next) : in_two_parts<__nv_bfloat16>(q[i], next);
    uint4& operand = operands[2 * i + lane() / 4 % 2][4 * warp() + lane() / 8];
    if (lane() % 2 == 0) reinterpret_cast<uint2*>(&operand)[lane() / 2 % 2] = parts;
  }
}

/// Warp r prepares row r for each list. A power of two brings the query into the range of f16.
template <typename Shared>
__device__ void place_queries(const Task& task, Shared& shared) {
  constexpr int kDim = Shared::kDim;
  const Attend& p = task.p;
  const int row = task.first_row + warp();
  float q[kDim / kWarp] = {};
  for_each_own(q, row < task.end_row ? p.key_dim : 0, [&](float& own, int j) { own = task.query(row, j); });
  float largest = 0;
  for (const float x : q) largest = fmaxf(largest, fabsf(x));
  const float factor = inverse_power_of_two(warp_max_of_positive(largest));
  for_each_own(q, kDim, [&](float& own, int j) { shared.unrotated[warp()][j] = own *= factor; });
  if (lane() == 0) shared.scales[warp()] = p.scale * inverse_power_of_two(factor);

  if constexpr (Shared::kHasBasis) {
    float pairs[kDim / kWarp] = {};
    for_each_own(pairs, row < task.end_row ? kDim : 0, [&](float& own, int j) {
      const int2 both = dimensions_of(p.codecs[0].basis, j / 2);
      own = factor * task.query(row, j % 2 == 0 ? both.x : both.y);
    });
    place_query(pairs, false, shared.queries[Shared::kBasisQueries]);
  }

#pragma unroll 1
  for (int list = kLists - 1; list >= 0; --list) {
    if (!has_pages(task, list)) continue;
    if (list == kQuantizedList) rotate(p.codecs[0].stages[0], q, kDim, nullptr);
    if (Shared::kWay == Way::kIntegers && list == kQuantizedList) {
      for_each_own(q, kDim, [&](float own, int j) { shared.rotated[warp()][j] = own; });
      break;
    }
    place_query(q, list != kQuantizedList && p.layouts[list].keys.dtype == DType::kF16, shared.queries[list]);
  }
}

/// Warps [first_warp, end_warp) share a list.
template <typename Shared>
__device__ Walk walk_of(const Task& task, int list, int first_warp = 0, int end_warp = Shared::kRows) {
  constexpr int kDim = Shared::kDim;
  int tiles = task.p.codecs[0].stages[0].bits < 8 ? CodeReader<kDim, 2, 2>::kTiles : CodeReader<kDim, 8, 8>::kTiles;
  if (Shared::kWay == Way::kIntegers) tiles = kPageTokens / 16;
  if (Shared::kHasBasis) tiles = CodeReader<kDim, 1, 1>::kTiles;
  return Walk(task, list, first_warp, end_warp, list == kQuantizedList ? tiles : ExactReader<kDim, __half>::kTiles);
}

/// What a block does before it reads pages. The warps meet at its end.
template <typename Shared>
__device__ void begin_block(const Task& task, Shared& shared) {
  const Attend& p = task.p;
  if constexpr (Shared::kWay != Way::kIntegers) {
    if (has_pages(task, kQuantizedList)) shared.table.fill(p.codecs);
  }
  wait_for_earlier_kernels();
  if constexpr (Shared::kHasBasis) shared.rates.fill(p.codecs[0].basis);
  if (uniform(p.step_tiles > 0 && warp() == Shared::kRows - 1 && task.split == task.item.splits - 1)) {
    shared.step.template store_token<Shared::kDim / kWarp>(p, task.kv_head);
  }
  place_queries(task, shared);
  __syncthreads();
}

template <typename Shared>
__device__ void read_exact_lists(const Task& task, FloatAttention<Shared>& attention) {
#pragma unroll 1
  for (int list = kExactList; list < kLists; ++list) {
    if (!has_pages(task, list)) continue;
    Walk walk = walk_of<Shared>(task, list);
    attention.run_exact(walk);
  }
}

// Each of the next three leaves the sums of every warp in shared memory.

template <int kDim, int kRows>
__device__ void run_warps(const Task& task, BlockMemory<kDim, Way::kIntegers, kRows>& shared) {
  using Shared = BlockMemory<kDim, Way::kIntegers, kRows>;
  Walk walk = walk_of<Shared>(task, kQuantizedList);
  walk.prefetch_first_page();
  walk_of<Shared>(task, kExactList).prefetch_first_page();
  begin_block(task, shared);
  if (has_pages(task, kQuantizedList)) {
    auto& own_sums = shared.sums[0][warp()];
    Int4Attention<kDim, kRows / 4> codes(task, {shared.unrotated, shared.rotated, shared.scales}, own_sums[0]);
    codes.run(walk);
    codes.publish(shared.weights[0][warp()], own_sums);
  }
  FloatAttention exact(task, shared);
  read_exact_lists(task, exact);
  exact.publish(1);
}

template <int kDim>
__device__ void run_warps(const Task& task, BlockMemory<kDim, Way::kTable>& shared) {
  const Attend& p = task.p;
  const std::uint8_t* first_warps = task.item.first_warps;
  int list = 0;
  for (int i = 1; i < kLists; ++i) list += warp() >= first_warps[i] ? 1 : 0;
  list = uniform(list);
  Walk walk =
      walk_of<BlockMemory<kDim, Way::kTable>>(task, list, uniform(first_warps[list]), uniform(first_warps[list + 1]));
  walk.prefetch_first_page();
  begin_block(task, shared);
  FloatAttention attention(task, shared);
  if (list != kQuantizedList) {
    attention.run_exact(walk);
  } else if (p.codecs[0].stages[0].bits < 8) {
    attention.run(walk, CodeReader<kDim, 2, 2>(p, shared.table));
  } else if constexpr (kDim <= kWidestWithRegistersToSpare) {
    if (p.codecs[1].stages[0].bits < 8) {
      attention.run(walk, CodeReader<kDim, 8, 2>(p, shared.table));
    } else {
      attention.run(walk, CodeReader<kDim, 8, 8>(p, shared.table));
    }
  }
  __syncthreads();  // The sums go over the table.
  attention.publish(0);
}

template <int kDim>
__device__ void run_warps(const Task& task, BlockMemory<kDim, Way::kTableAndBasis>& shared) {
  Walk walk = walk_of<BlockMemory<kDim, Way::kTableAndBasis>>(task, kQuantizedList);
  walk.prefetch_first_page();
  begin_block(task, shared);
  FloatAttention attention(task, shared);
  attention.run(walk, BasisReader<kDim>(task, shared.table));
  read_exact_lists(task, attention);
  __syncthreads();  // The sums go over the table.
  attention.publish(0);
}

/// Warp r adds up row r, and rotates back what came from codes.
template <typename Shared>
__device__ void join_warps(const Task& task, const Shared& shared) {
  constexpr int kDim = Shared::kDim;
  constexpr int kRows = Shared::kRows;
  const bool has_codes = has_pages(task, kQuantizedList);
  const int code_warps = Shared::kWay == Way::kTable ? uniform(task.item.first_warps[kQuantizedList + 1]) : kRows;
  // A part is one space of one warp.
  const int first_part = Shared::kWay == Way::kIntegers && !has_codes ? kRows : 0;
  const auto weights_of = [&](int part) {
    return shared.weights[part / kRows % Shared::kSpacesOfWeights][part % kRows][warp()];
  };
  Weights joined{kNoScore, 0};
#pragma unroll
  for (int part = 0; part < Shared::kSpacesOfWeights * kRows; ++part) {
    if (part >= first_part) joined.reference = fmaxf(joined.reference, weights_of(part).reference);
  }
  float sums[kDim / kWarp] = {};
  float rotated[kDim / kWarp] = {};
#pragma unroll
  for (int part = 0; part < Shared::kSpaces * kRows; ++part) {
    if (part < first_part) continue;
    const float factor = fast_exp2(weights_of(part).reference - joined.reference);
    if (part < Shared::kSpacesOfWeights * kRows) joined.total += factor * weights_of(part).total;
#pragma unroll
    for (int i = 0; i < kDim / kWarp; ++i) {
      const float sum = factor * shared.sums[part / kRows][part % kRows][warp()][i * kWarp + lane()];
      rotated[i] += part < code_warps ? sum : 0;
      sums[i] += part < code_warps ? 0 : sum;
    }
  }
  if (has_codes) rotate_back(task.p.codecs[1].stages[0], rotated, kDim, nullptr);
#pragma unroll
  for (int i = 0; i < kDim / kWarp; ++i) sums[i] += rotated[i];
  hand_in(task, task.first_row + warp(), joined, sums);
}

/// With more blocks in the plan than in the grid, each takes the next that is left when it has finished one.
template <typename Shared>
__global__ void __launch_bounds__(Shared::kRows* kWarp, blocks_per_multiprocessor(Shared::kRows))
    attend_decode(const __grid_constant__ Attend p) {
  auto& shared = *shared_memory<Shared>();
  wait_for_table(p);
  const Plan& plan = plan_of(p);
  for (int block = blockIdx.x; block < uniform(plan.blocks); block = uniform(shared.next_block)) {
    const Task task(p, p.step_tiles > 0 ? shared.step.begin(p, block) : Task::item_of(p, block), block, Shared::kRows);
    run_warps(task, shared);
    const bool are_blocks_left = uniform(plan.blocks) > gridDim.x;
    if (are_blocks_left && threadIdx.x == 0) shared.next_block = gridDim.x + atomicAdd(&p.device_plan->blocks_taken, 1);
    __syncthreads();
    if (uniform(task.first_row + warp() < task.end_row)) join_warps(task, shared);
    if (p.step_tiles > 0 && threadIdx.x == blockDim.x - 1) shared.step.end(p);
    if (!are_blocks_left) return;
    __syncthreads();
  }
}

int tune(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}  // TUNE

template <int kDim, Way kWay, int kRows = kDecodeWarps>
AttendKernel kernel_for() {
  using Shared = BlockMemory<kDim, kWay, kRows>;
  constexpr int kBlocks = blocks_per_multiprocessor(kRows);
  constexpr int kFixedCost = 3 / kBlocks;  // Blocks that share a multiprocessor take longer for a page.
  static const int blocks = kRows == 4 ? tune("LF_BLOCKS", kBlocks) : kBlocks,
                   fixed = tune("LF_FIXED", kFixedCost);  // TUNE
  return {attend_decode<Shared>, kRows * kWarp, sizeof(Shared), kRows, blocks, fixed};
}

template <Way kWay, int kRows = kDecodeWarps>
AttendKernel narrow_kernel_for(int dim) {
  return dim <= 64 ? kernel_for<64, kWay, kRows>() : kernel_for<128, kWay, kRows>();
}

}  // namespace

bool can_decode_codes(const Attend& params) {
  const int dim = params.key_dim;
  const auto& [keys, values] = params.codecs;
  if (keys.stage_count != 1 || values.stage_count != 1) return false;
  if (dim != params.value_dim || (dim != 64 && dim != 128 && dim != 256)) return false;
  const bool keys_have_bytes = keys.stages[0].bits == 8;
  const bool values_have_bytes = values.stages[0].bits == 8;
  if (params.has_basis()) return dim <= kWidestWithRegistersToSpare && !keys_have_bytes && !values_have_bytes;
  return keys_have_bytes ? dim <= kWidestWithRegistersToSpare : !values_have_bytes;
}

AttendKernel decode_kernel(const Attend& params) {
  const int dim = std::max(params.key_dim, params.value_dim);
  const auto is_int4 = [](const SideCodec& codec) { return codec.stages[0].uniform && codec.stages[0].bits == 4; };
  const bool has_codes = can_decode_codes(params);
  if (dim > kWidestWithRegistersToSpare) return kernel_for<256, Way::kTable>();
  if (has_codes && params.has_basis()) return narrow_kernel_for<Way::kTableAndBasis>(dim);
  if (has_codes && !std::ranges::all_of(params.codecs, is_int4)) return narrow_kernel_for<Way::kTable>(dim);
  static const int few = tune("LF_FEW", kFewRows);  // TUNE
  if (params.most_rows <= few) return narrow_kernel_for<Way::kIntegers, kFewRows>(dim);
  return narrow_kernel_for<Way::kIntegers>(dim);
}

}  // namespace longfold::cuda
