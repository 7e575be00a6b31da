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
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kWidestWithRegistersToSpare = 128;  ///< For integers, codes of eight bits, or a basis.
constexpr int kFewRows = 4;
constexpr int kReservedSharedBytes = 1 << 10;  ///< By the driver, for each block.
constexpr int blocks_per_multiprocessor(int rows) { return rows == kFewRows ? 3 : 1; }

using integers::kOddDim;

enum class Way { kIntegers, kTable, kTableAndBasis };

template <int kDimOfCodes, Way kWayOfCodes, int kRowsAndWarps = kDecodeWarps>
struct BlockMemory {
  static constexpr int kCodeDim = kDimOfCodes;
  static constexpr int kDim = kCodeDim == kOddDim ? 128 : kCodeDim;
  static constexpr Way kWay = kWayOfCodes;
  static constexpr int kRows = kRowsAndWarps;
  static constexpr bool kHasBasis = kWay == Way::kTableAndBasis;
  /// If a warp reads every list, the sums of its codes come first, and the unrotated rest second.
  static constexpr int kSpaces = kWay == Way::kTable ? 1 : 2;
  static constexpr int kSpacesOfWeights = kWay == Way::kIntegers ? 2 : 1;

  __device__ static int code_dim(const Attend& p) { return kCodeDim == kOddDim ? p.key_dim : kDim; }

  union {
    std::conditional_t<kWay == Way::kIntegers, std::byte, PairTable> table;
    float sums[kSpaces][kRows][kRows][kDim + 4];  ///< [space][warp][row]
  };
  union {
    uint4 queries[kLists + (kHasBasis ? 1 : 0)][kDim / 16][4 * kRows];  ///< As `place_query` leaves them.
    float rotated[kRows][kDim];  ///< For integers, in the place of the quantized list's.
  };
  float unrotated[kRows][kDim + 1];  ///< The queries, for gains.
  float scales[kRows];
  unsigned first_gains[kWarp];  ///< The codes of those of the split's first page, which the placed queries have.
  Weights weights[kSpacesOfWeights][kRows][kRows];
  RateTable<kHasBasis ? kDim : 8> rates;
  std::conditional_t<kWay == Way::kIntegers, integers::Int4Notes, std::byte> notes[kRows];
  BlockStep step;
  int next_block;
};

/// Whether the split may have any.
__device__ bool has_pages(const Task& task, int list) {
  const Item& item = task.item;
  const bool is_left_out =
      list != kQuantizedList && item.exact_splits > 0 && task.split < item.splits - item.exact_splits;
  return uniform(item.lists[list].pages > 0 && !is_left_out);
}

/// Warp r prepares row r for each list. `first_keys` are those of the split's first page of codes, if it has one.
/// `meanwhile` runs once the query has been loaded, and may start loads that its rotation then hides.
template <typename Shared, typename Meanwhile>
__device__ void place_queries(const Task& task, Shared& shared, const QuerySource& source, const std::byte* first_keys,
                              Meanwhile meanwhile) {
  constexpr int kDim = Shared::kDim;
  const Attend& p = task.p;
  const SideCodec& codec = p.codecs[0];
  const int row = task.first_row + warp();
  unsigned gains = 0;
  load_gains(gains, first_keys + codec.gains_offset, codec.gain_words, first_keys != nullptr);
  float q[kDim / kWarp] = {};
  source.load(q);
  meanwhile();
  const float factor = normalise(q);
  for_each_own(q, kDim, [&](float own, int j) { shared.unrotated[warp()][j] = own; });
  if (lane() == 0) shared.scales[warp()] = p.scale * inverse_power_of_two(factor);

  if constexpr (Shared::kHasBasis) {
    float pairs[kDim / kWarp] = {};
    for_each_own(pairs, row < task.end_row ? kDim : 0, [&](float& own, int j) {
      const int2 both = dimensions_of(p.codecs[0].basis, j / 2);
      own = factor * task.query(row, j % 2 == 0 ? both.x : both.y);
    });
    place_query(pairs, false, warp(), Shared::kRows, shared.queries[kBasisQueries][0]);
  }

#pragma unroll
  for (int list = kExactList; list < kLists; ++list) {
    if (!has_pages(task, list)) continue;
    place_query(q, p.layouts[list].keys.dtype == DType::kF16, warp(), Shared::kRows, shared.queries[list][0]);
  }

  if (uniform(first_keys == nullptr)) return;
  if (warp() == 0) shared.first_gains[lane()] = gains;
  if (__any_sync(kAllLanes, gains != 0)) {
#pragma unroll
    for (int i = 0; i < kDim / kWarp; ++i) q[i] *= gain_in(codec.gain_table, gains, i * kWarp + lane());
  }
  if (uniform(row < task.end_row)) rotate(codec.stages[0], q, Shared::code_dim(p), shared.rotated[warp()]);
  if constexpr (Shared::kWay == Way::kIntegers) {
    __syncwarp();
    for_each_own(q, kDim, [&](float own, int j) { shared.rotated[warp()][j] = own; });
  } else {
    place_query(q, false, warp(), Shared::kRows, shared.queries[kQuantizedList][0]);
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

struct Nothing {
  __device__ void operator()() const {}
};

/// What a block does before it reads pages. `codes` is its share of the quantized list. The warps meet at its end.
template <typename Shared, typename Meanwhile = Nothing>
__device__ void begin_block(const Task& task, Shared& shared, Range codes, Meanwhile meanwhile = {}) {
  const Attend& p = task.p;
  const bool has_codes = codes.begin < codes.end;
  const std::byte* first_keys =
      has_codes ? page_of(p, task.item, kQuantizedList, task.kv_head, codes.begin).keys : nullptr;
  const QuerySource source(task, task.first_row + warp());
  if constexpr (Shared::kWay != Way::kIntegers) {
    if (has_codes) shared.table.fill(p.codecs);
  }
  wait_for_earlier_kernels();
  if constexpr (Shared::kHasBasis) shared.rates.fill(p.codecs[0].basis);
  if (uniform(p.step_tiles > 0 && warp() == Shared::kRows - 1 && task.split == task.item.splits - 1)) {
    shared.step.template store_token<Shared::kDim / kWarp>(p, task.kv_head);
  }
  place_queries(task, shared, source, first_keys, meanwhile);
  __syncthreads();
}

template <typename Shared>
__device__ void read_exact_lists(const Task& task, FloatAttention<Shared>& attention, Walk& first) {
  static_assert(kLists == kExactList + 2);
#pragma unroll 1
  for (Walk& walk = first;; walk = walk_of<Shared>(task, kExactList + 1)) {
    if (!walk.is_empty()) attention.run_exact(walk);
    if (walk.list > kExactList || !has_pages(task, kExactList + 1)) return;
  }
}

/// Each `run_warps` leaves the sums of every warp in shared memory, and says which kinds there are. It must be
/// inlined, or it would reach the parameters and shared memory through generic addresses.
struct Spaces {
  bool has_codes;
  bool has_rest;
};

template <int kColumnTiles, typename Shared>
__device__ void begin_and_read_int4(const Task& task, Shared& shared, Walk& walk) {
  auto& own_sums = shared.sums[0][warp()];
  // Its columns lie where the sums of its exact pages go later.
  auto* columns = reinterpret_cast<float (*)[Shared::kDim]>(shared.sums[1][warp()]);
  integers::Int4Attention<Shared::kDim, Shared::kCodeDim, kColumnTiles, Shared::kRows> codes(
      task, {shared.unrotated, shared.rotated, shared.scales, shared.first_gains}, own_sums[0], columns,
      shared.notes[warp()]);
  codes.list_first_pages(walk);
  constexpr bool kHasRegistersToSpare = Shared::kRows > kFewRows;
  begin_block(task, shared, walk.pages, [&] {
    if (kHasRegistersToSpare) codes.start();
  });
  if (walk.is_empty()) return;
  if (!kHasRegistersToSpare) codes.start();
  codes.run(walk);
  codes.publish(shared.weights[0][warp()], own_sums);
}

template <int kDim, int kRows>
__device__ __forceinline__ Spaces run_warps(const Task& task, BlockMemory<kDim, Way::kIntegers, kRows>& shared) {
  using Shared = BlockMemory<kDim, Way::kIntegers, kRows>;
  Walk codes = walk_of<Shared>(task, kQuantizedList);
  Walk exact = walk_of<Shared>(task, kExactList);
  if (!codes.is_empty()) codes.prefetch_first_page();
  // Exact pages that wait behind more codes would leave L2 before their turn, and be read twice.
  const bool is_exact_next = !exact.is_empty() && codes.pages.end - codes.pages.begin <= kRows;
  // For the same reason a small block fetches one of them, and not one for each warp.
  if (is_exact_next && (kRows > kFewRows || exact.rank == 0)) exact.prefetch_first_page();
  if (kRows == kFewRows || uniform(task.end_row - task.first_row) <= kFewRows) {
    begin_and_read_int4<1>(task, shared, codes);
  } else if constexpr (kRows > kFewRows) {
    begin_and_read_int4<2>(task, shared, codes);
  }
  const Spaces spaces{!codes.is_empty(), !exact.is_empty() || has_pages(task, kExactList + 1)};
  if (spaces.has_rest) {
    FloatAttention attention(task, shared);
    read_exact_lists(task, attention, exact);
    attention.publish(1, false);
  }
  return spaces;
}

template <int kDim>
__device__ __forceinline__ Spaces run_warps(const Task& task, BlockMemory<kDim, Way::kTable>& shared) {
  const Attend& p = task.p;
  const std::uint8_t* first_warps = task.item.first_warps;
  int list = 0;
  for (int i = 1; i < kLists; ++i) list += warp() >= first_warps[i] ? 1 : 0;
  list = uniform(list);
  Walk walk =
      walk_of<BlockMemory<kDim, Way::kTable>>(task, list, uniform(first_warps[list]), uniform(first_warps[list + 1]));
  walk.prefetch_first_page();
  begin_block(task, shared, task.share(kQuantizedList));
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
  attention.publish(0, list == kQuantizedList);
  return {has_pages(task, kQuantizedList), true};
}

template <int kDim>
__device__ __forceinline__ Spaces run_warps(const Task& task, BlockMemory<kDim, Way::kTableAndBasis>& shared) {
  Walk walk = walk_of<BlockMemory<kDim, Way::kTableAndBasis>>(task, kQuantizedList);
  walk.prefetch_first_page();
  begin_block(task, shared, walk.pages);
  FloatAttention attention(task, shared);
  attention.run(walk, BasisReader<kDim>(task, shared.table));
  Walk exact = walk_of<BlockMemory<kDim, Way::kTableAndBasis>>(task, kExactList);
  read_exact_lists(task, attention, exact);
  __syncthreads();  // The sums go over the table.
  attention.publish(0, true);
  return {has_pages(task, kQuantizedList), true};
}

/// Warp r adds up row r, and rotates back what came from codes.
template <typename Shared>
__device__ void join_warps(const Task& task, Shared& shared, Spaces spaces) {
  constexpr int kDim = Shared::kDim;
  constexpr int kRows = Shared::kRows;
  // Lane kRows s + w has the weights of warp w in space s.
  const bool is_there = Shared::kWay == Way::kIntegers
                            ? lane() < 2 * kRows && (lane() < kRows ? spaces.has_codes : spaces.has_rest)
                            : lane() < kRows;
  const Weights own = is_there ? shared.weights[lane() / kRows][lane() % kRows][warp()] : Weights{kNoScore, 0};
  const float reference = warp_max(own.reference);
  const float factor = fast_exp2(own.reference - reference);
  const float total = warp_sum(factor * own.total);

  float sums[kDim / kWarp] = {};
  const auto add = [&](int space, int other) {
    const float its = __shfl_sync(kAllLanes, factor, space % Shared::kSpacesOfWeights * kRows + other);
#pragma unroll
    for (int i = 0; i < kDim / kWarp; ++i) sums[i] += its * shared.sums[space][other][warp()][i * kWarp + lane()];
  };
  // Dealt out, the warps of codes come first. Otherwise all have both spaces.
  constexpr bool kIsDealt = Shared::kWay == Way::kTable;
  const int code_warps = kIsDealt ? uniform(task.item.first_warps[kQuantizedList + 1]) : kRows;
  if (spaces.has_codes) {
#pragma unroll
    for (int other = 0; other < kRows; ++other) {
      if (other < code_warps) add(0, other);
    }
    rotate_back(task.p.codecs[1].stages[0], sums, Shared::code_dim(task.p), shared.unrotated[warp()]);
  }
  if (spaces.has_rest) {
#pragma unroll
    for (int other = 0; other < kRows; ++other) {
      if (!kIsDealt || other >= code_warps) add(Shared::kSpaces - 1, other);
    }
  }
  write_result(task, task.first_row + warp(), {reference, total}, sums);
}

/// With more blocks in the plan than in the grid, each takes the next that is left when it has finished one.
template <typename Shared>
__global__ void __launch_bounds__(Shared::kRows* kWarp, blocks_per_multiprocessor(Shared::kRows))
    attend_decode(const __grid_constant__ Attend p) {
  auto& shared = *shared_memory<Shared>();
  wait_for_table(p);
  const int blocks = uniform(plan_of(p).blocks);
  if (blocks == 0) wait_for_earlier_kernels();  // The next kernel waits for this one alone.
  for (int block = blockIdx.x; block < blocks; block = uniform(shared.next_block)) {
    const Task task(p, shared.step.begin(p, block), block, Shared::kRows);
    const Spaces spaces = run_warps(task, shared);
    const bool are_blocks_left = blocks > gridDim.x;
    if (are_blocks_left && threadIdx.x == 0) shared.next_block = gridDim.x + atomicAdd(&p.device_plan->blocks_taken, 1);
    __syncthreads();
    if (uniform(task.first_row + warp() < task.end_row)) join_warps(task, shared, spaces);
    if (p.step_tiles > 0 && threadIdx.x == blockDim.x - 1) shared.step.end(p);
    if (!are_blocks_left) return;
    __syncthreads();
  }
}

template <int kDim, Way kWay, int kRows = kDecodeWarps>
AttendKernel kernel_for() {
  using Shared = BlockMemory<kDim, kWay, kRows>;
  // Ada's shared memory holds all the blocks, and on other GPUs they leave L1 room for their loads.
  static_assert(blocks_per_multiprocessor(kRows) * (sizeof(Shared) + kReservedSharedBytes) <=
                kLeastSharedBytes + kReservedSharedBytes);
  constexpr int kFixedCost = kRows == kFewRows ? 2 : 3;  // Blocks that share a multiprocessor take longer for a page.
  return {.function = attend_decode<Shared>,
          .threads = kRows * kWarp,
          .shared_bytes = sizeof(Shared),
          .tile_rows = kRows,
          .blocks_per_multiprocessor = blocks_per_multiprocessor(kRows),
          .fixed_cost = kFixedCost,
          .detour = kWay == Way::kIntegers ? kFixedCost : 0,
          .deals_warps = kWay == Way::kTable};
}

template <Way kWay, int kRows = kDecodeWarps>
AttendKernel narrow_kernel_for(int dim) {
  if constexpr (kWay == Way::kIntegers) {
    if (dim > 64 && dim <= kOddDim) return kernel_for<kOddDim, kWay, kRows>();
  }
  return dim <= 64 ? kernel_for<64, kWay, kRows>() : kernel_for<128, kWay, kRows>();
}

}  // namespace

bool can_decode_codes(const Attend& params) {
  const int dim = params.key_dim;
  const auto& [keys, values] = params.codecs;
  if (keys.stage_count != 1 || values.stage_count != 1) return false;
  if (dim != params.value_dim) return false;
  if (!has_planes(dim)) return dim > 64 && dim <= kOddDim && params.has_int4();
  const bool keys_have_bytes = keys.stages[0].bits == 8;
  const bool values_have_bytes = values.stages[0].bits == 8;
  if (params.has_basis()) return dim <= kWidestWithRegistersToSpare && !keys_have_bytes && !values_have_bytes;
  return keys_have_bytes ? dim <= kWidestWithRegistersToSpare : !values_have_bytes;
}

AttendKernel decode_kernel(const Attend& params) {
  const int dim = std::max(params.key_dim, params.value_dim);
  const bool has_codes = can_decode_codes(params);
  if (dim > kWidestWithRegistersToSpare) return kernel_for<256, Way::kTable>();
  if (has_codes && params.has_basis()) return narrow_kernel_for<Way::kTableAndBasis>(dim);
  if (has_codes && !params.has_int4()) return narrow_kernel_for<Way::kTable>(dim);
  // One large block ends sooner than small ones. These share a batch of many rows out more evenly. Exact pages need a
  // larger batch for that to pay, since their blocks spend less of their time on starting.
  const int least_blocks = has_codes ? 65 : 1024;
  const bool is_small = params.most_rows <= kFewRows && std::int64_t{params.most_items} * params.heads >= least_blocks;
  AttendKernel kernel =
      is_small ? narrow_kernel_for<Way::kIntegers, kFewRows>(dim) : narrow_kernel_for<Way::kIntegers>(dim);
  if (has_codes) kernel.least_load = 1;  // A warp then seldom has both a page of codes and exact tokens to read.
  return kernel;
}

}  // namespace longfold::cuda
