// Attention for up to eight rows, at the speed of the memory.
//
// A block's warps are dealt out among the lists of pages, and never meet until the end. Each loads its next keys as
// soon as it has multiplied the last, and likewise its values. Queries and weights enter the products as two 16-bit
// numbers each, which tensor cores have time for here, and which makes the result nearly as exact as f32's.
//
// A basis makes the kernel bound by its instructions instead. No warp may then stand idle, so all walk every list.
#include <algorithm>

#include "backends/cuda/attention/decode_basis.cuh"
#include "backends/cuda/attention/decode_gains.cuh"
#include "backends/cuda/attention/decode_int4.cuh"
#include "backends/cuda/attention/rotation.cuh"
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kRows = kDecodeWarps;
constexpr int kWidestWithRegistersToSpare = 128;  ///< For codes of eight bits, or for a basis.
constexpr int kBasisQueries = kLists;             ///< In the order of RoPE's pairs, after the queries of the lists.

/// How a kernel reads codes.
enum class Way { kIntegers, kTable, kTableAndBasis };

template <int kDim, Way kWay>
struct Shared {
  static constexpr bool kHasBasis = kWay == Way::kTableAndBasis;
  static constexpr int kSteps = kDim / 16;
  static constexpr int kSpaces = kHasBasis ? 2 : 1;  ///< With a basis: the sums of codes, and the unrotated rest.

  union {
    std::conditional_t<kWay == Way::kIntegers, std::byte, PairTable> table;
    float sums[kSpaces][kDecodeWarps][kRows][kDim + 4];
  };
  union {
    /// As first operands: rows 0 to 7 are the queries rounded, and rows 8 to 15 what that left over.
    uint4 queries[kLists + kSpaces - 1][kSteps][kWarp];
    float rotated[kRows][kDim];  ///< For integers, in the place of the quantized list's.
  };
  float unrotated[kRows][kDim + 1];  ///< The queries, for gains.
  float scales[kRows];
  Weights weights[kDecodeWarps][kRows];
  RateTable<kHasBasis ? kDim : 8> rates;
  BlockStep step;
  int next_block;
};

template <int kPerLane>
__device__ void place_query(const float (&q)[kPerLane], bool is_f16, uint4 (&operands)[2 * kPerLane][kWarp]) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float next = __shfl_down_sync(kAllLanes, q[i], 1);
    const uint2 parts = is_f16 ? in_two_parts<__half>(q[i], next) : in_two_parts<__nv_bfloat16>(q[i], next);
    uint4& operand = operands[2 * i + lane() / 4 % 2][4 * warp() + lane() / 8];
    if (lane() % 2 == 0) reinterpret_cast<uint2*>(&operand)[lane() / 2 % 2] = parts;
  }
}

/// Warp r prepares row r for each list. A power of two brings the query into the range of f16.
template <int kDim, Way kWay>
__device__ void place_queries(const Task& task, Shared<kDim, kWay>& shared) {
  const Attend& p = task.p;
  const int row = task.first_row + warp();
  float q[kDim / kWarp] = {};
  for_each_own(q, row < task.end_row ? p.key_dim : 0, [&](float& own, int j) { own = task.query(row, j); });
  float largest = 0;
  for (const float x : q) largest = fmaxf(largest, fabsf(x));
  const float factor = inverse_power_of_two(warp_max_of_positive(largest));
  for_each_own(q, kDim, [&](float& own, int j) { shared.unrotated[warp()][j] = own *= factor; });
  if (lane() == 0) shared.scales[warp()] = p.scale * inverse_power_of_two(factor);

  if constexpr (kWay == Way::kTableAndBasis) {
    float pairs[kDim / kWarp] = {};
    for_each_own(pairs, row < task.end_row ? kDim : 0, [&](float& own, int j) {
      const int2 both = dimensions_of(p.codecs[0].basis, j / 2);
      own = factor * task.query(row, j % 2 == 0 ? both.x : both.y);
    });
    place_query(pairs, false, shared.queries[kBasisQueries]);
  }

#pragma unroll 1
  for (int list = kLists - 1; list >= 0; --list) {
    if (uniform(task.item.first_warps[list] == task.item.first_warps[list + 1])) continue;
    if (list == kQuantizedList) rotate(p.codecs[0].stages[0], q, kDim, nullptr);
    if (kWay == Way::kIntegers && list == kQuantizedList) {
      for_each_own(q, kDim, [&](float own, int j) { shared.rotated[warp()][j] = own; });
      break;
    }
    place_query(q, list != kQuantizedList && p.layouts[list].keys.dtype == DType::kF16, shared.queries[list]);
  }
}

/// The `kTiles` of the reader that a list gets.
template <int kDim, Way kWay>
__device__ int unit_tiles_of(const Attend& p, int list) {
  if (list != kQuantizedList) return ExactReader<kDim, __half>::kTiles;
  if (kWay == Way::kIntegers) return kPageTokens / 16;
  if (kWay == Way::kTableAndBasis) return CodeReader<kDim, 1, 1>::kTiles;
  return p.codecs[0].stages[0].bits < 8 ? CodeReader<kDim, 2, 2>::kTiles : CodeReader<kDim, 8, 8>::kTiles;
}

/// One warp's attention. A lane has the scores of row `quad()`, and the sums of rows 2 t and 2 t + 1, where t is its
/// place in the quad: so the scores, as they come, are the second operand of the product with the values.
template <int kDim, Way kWay>
class WarpAttention {
 public:
  __device__ WarpAttention(const Task& task, Shared<kDim, kWay>& shared) : task_(task), shared_(shared) {}

  __device__ void run_exact(Walk& walk) {
    const ListLayout& layout = task_.p.layouts[walk.list];
    if (layout.keys.dtype == DType::kF16) {
      run(walk, ExactReader<kDim, __half>(layout));
    } else {
      run(walk, ExactReader<kDim, __nv_bfloat16>(layout));
    }
  }

  template <typename Reader>
  __device__ void run(Walk& walk, Reader reader) {
    constexpr int kTokens = 16 * Reader::kTiles;
    constexpr int kParts = kPageTokens / kTokens;

    int visit = 0;
    const auto unit_at = [&](int index) { return Unit{walk.at(visit++), index % kParts * kTokens}; };
    const Range sight = task_.sight(min(task_.first_row + quad(), task_.end_row - 1));
    const int end = walk.pages.end * kParts;
    int index = walk.pages.begin * kParts + walk.rank;
    if (index >= end) return;
    Unit unit = unit_at(index);
    reader.load_keys(unit);
    reader.load_values(unit, true);

    const float scale = shared_.scales[quad()];
    while (index < end) {
      const int first = unit.page.position + unit.first;
      const Range seen{sight.begin - first, min(sight.end, unit.page.position + unit.page.count) - first};

      index += walk.warps;
      if (index < end) unit = unit_at(index);
      float2 scores[kTokens / 8];
      multiply_keys(reader, walk.list, scale, scores);
      if constexpr (Reader::kHasBasis) {
        if (reader.key_basis.exists) add_basis_keys(reader.key_basis, first, scale, scores);
      }
      if (index < end) reader.load_keys(unit);
      weigh(seen, scores);
      if constexpr (Reader::kHasBasis) {
        if (reader.value_basis.exists) add_basis_values(reader.value_basis, scores);
      }
      add_values(reader, scores);
      reader.load_values(unit, index < end);
    }
  }

  /// Over the table, so every warp must have finished with that.
  __device__ void publish() const {
    const float total = quad_sum(weights_.total);
    if (place_in_quad() == 0) shared_.weights[warp()][quad()] = {weights_.reference, total};
#pragma unroll
    for (int step = 0; step < kSpaces * kSteps; step += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float* row = shared_.sums[step / kSteps][warp()][2 * place_in_quad() + i];
        *reinterpret_cast<float4*>(row + value_dimension(step % kSteps)) = {sums_[step][i], sums_[step][2 + i],
                                                                            sums_[step + 1][i], sums_[step + 1][2 + i]};
      }
    }
  }

 private:
  static constexpr bool kHasBasis = kWay == Way::kTableAndBasis;
  static constexpr int kSteps = kDim / 16;
  static constexpr int kSpaces = Shared<kDim, kWay>::kSpaces;

  __device__ void load_queries(int list, int step, unsigned (&q)[4]) const {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"  // Volatile, or they would all be kept in registers.
                 : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                 : "r"(static_cast<unsigned>(__cvta_generic_to_shared(&shared_.queries[list][step][lane()]))));
  }

  template <typename Reader, int kEights>
  __device__ void multiply_keys(Reader& reader, int list, float scale, float2 (&scores)[kEights]) const {
    if constexpr (Reader::kIsQuantized) {
      reader.keys.spread(reader.key_bits);
      if (__any_sync(kAllLanes, reader.gain != 0)) {
        const PageGains<kDim> gains(reader.gain, shared_.unrotated[quad()], task_.p.columns);
        return multiply_keys(reader, gains, list, scale, scores);
      }
    }
    multiply_keys(reader, NoGains(), list, scale, scores);
  }

  template <typename Reader, typename Gains, int kEights>
  __device__ void multiply_keys(Reader& reader, const Gains& gains, int list, float scale,
                                float2 (&scores)[kEights]) const {
    using T = typename Reader::Element;
    float products[kEights][4] = {};
    float with_mean[4] = {};
    unsigned of_two_steps[2][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % 2 == 0) {
        load_queries(list, step, of_two_steps[0]);
        load_queries(list, step + 1, of_two_steps[1]);
        gains.apply(step / 2, of_two_steps);
      }
      const auto& q = of_two_steps[step % 2];
      if constexpr (Reader::kIsQuantized) {
        multiply_add<T>(with_mean, q, reader.mean_operand(step, 0), reader.mean_operand(step, 1));
      }
#pragma unroll
      for (int tile = 0; tile < Reader::kTiles; ++tile) {
        unsigned keys[4];
        reader.key_operands(tile, step, keys);
        multiply_add<T>(products[2 * tile], q, keys[0], keys[1]);
        multiply_add<T>(products[2 * tile + 1], q, keys[2], keys[3]);
      }
    }
    float offset = 0;
    if constexpr (Reader::kIsQuantized) offset = quad_sum(with_mean[0] + with_mean[1] + (with_mean[2] + with_mean[3]));
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      float2 both{products[i][0] + products[i][2], products[i][1] + products[i][3]};
      if constexpr (Reader::kIsQuantized) {
        const float2 own = unpack_pair<T>(reader.keys.scales[i]);
        both = {fmaf(both.x, own.x, offset), fmaf(both.y, own.y, offset)};
      }
      scores[i] = {__fmul_rn(both.x, scale), __fmul_rn(both.y, scale)};
    }
  }

  /// A turned row has more bits than bf16, so it enters in two parts as well.
  template <int kEights>
  __device__ void add_basis_keys(const BasisSide<kDim>& basis, int position, float scale,
                                 float2 (&scores)[kEights]) const {
    using T = __nv_bfloat16;
    const uint4* rows[kEights];
    unsigned words[2][kEights][4];
#pragma unroll
    for (int i = 0; i < kEights; ++i) load_cached(words[0][i], rows[i] = basis.row_of(8 * i + quad()));
    float products[kEights][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < (step % 2 == 1 && step + 1 < kSteps ? kEights : 0); ++i) {
        load_cached(words[(step + 1) / 2 % 2][i], rows[i] + 2 * (step + 1));
      }
      unsigned q[4];
      load_queries(kBasisQueries, step, q);
      Turner turners[2] = {{shared_.rates.entries[2 * step][place_in_quad()], position + quad()},
                           {shared_.rates.entries[2 * step + 1][place_in_quad()], position + quad()}};
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        uint2 parts[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const float2 pair = turners[j].turn_next(words[step / 2 % 2][i][step % 2 * 2 + j]);
          parts[j] = in_two_parts<T>(pair.x, pair.y);
        }
        multiply_add<T>(products[i], q, parts[0].x, parts[1].x);
        multiply_add<T>(products[i], q, parts[0].y, parts[1].y);
      }
    }
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      scores[i].x += (products[i][0] + products[i][2]) * scale;
      scores[i].y += (products[i][1] + products[i][3]) * scale;
    }
  }

  /// Turns scores into weights. `seen` counts from the unit's first token.
  template <int kEights>
  __device__ void weigh(Range seen, float2 (&scores)[kEights]) {
    if (task_.p.softcap > 0) {
#pragma unroll
      for (float2& both : scores) both = {task_.capped(both.x), task_.capped(both.y)};
    }
    if (__any_sync(kAllLanes, seen.begin > 0 || seen.end < 8 * kEights)) {
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const int token = 8 * i + 2 * place_in_quad();
        if (token < seen.begin || token >= seen.end) scores[i].x = -INFINITY;
        if (token + 1 < seen.begin || token + 1 >= seen.end) scores[i].y = -INFINITY;
      }
    }
    float top = -INFINITY;
#pragma unroll
    for (const float2& both : scores) top = fmaxf(top, fmaxf(both.x, both.y));
    if (__any_sync(kAllLanes, is_outgrown(weights_, top))) {
      const float own = raise_reference(weights_, top);
      const float factors[2] = {__shfl_sync(kAllLanes, own, 8 * place_in_quad()),
                                __shfl_sync(kAllLanes, own, 8 * place_in_quad() + 4)};
#pragma unroll
      for (int i = 0; i < 4 * kSpaces * kSteps; ++i) sums_[i / 4][i % 4] *= factors[i % 2];
    }
#pragma unroll
    for (float2& both : scores) {
      both = {fast_exp2(both.x - weights_.reference), fast_exp2(both.y - weights_.reference)};
      weights_.total += both.x + both.y;
    }
  }

  template <typename Reader, int kEights>
  __device__ void add_values(Reader& reader, const float2 (&weights)[kEights]) {
    using T = typename Reader::Element;
    constexpr int kFirstSum = kHasBasis && !Reader::kIsQuantized ? kSteps : 0;
    if constexpr (Reader::kIsQuantized) reader.values.spread(reader.value_bits);
#pragma unroll
    for (int tile = 0; tile < Reader::kTiles; ++tile) {
      uint2 parts[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float2 own{1, 1};
        if constexpr (Reader::kIsQuantized) own = unpack_pair<T>(reader.values.scales[2 * tile + i]);
        parts[i] = in_two_parts<T>(weights[2 * tile + i].x * own.x, weights[2 * tile + i].y * own.y);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        unsigned values[4];
        reader.value_operand(tile, step, values);
        multiply_add<T>(sums_[kFirstSum + step], values, parts[0].x, parts[1].x);
        multiply_add<T>(sums_[kFirstSum + step], values, parts[0].y, parts[1].y);
      }
    }
  }

  template <int kEights>
  __device__ void add_basis_values(const BasisSide<kDim>& basis, const float2 (&weights)[kEights]) {
    using T = __nv_bfloat16;
#pragma unroll
    for (int tile = 0; tile < kEights / 2; ++tile) {
      unsigned rows[4][kSteps];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4* row = basis.row_of(value_token(4 * tile + i));
#pragma unroll
        for (int step = 0; step < kSteps; step += 4) load_cached(&rows[i][step], row + 2 * step);
      }
      const uint2 parts[2] = {in_two_parts<T>(weights[2 * tile].x, weights[2 * tile].y),
                              in_two_parts<T>(weights[2 * tile + 1].x, weights[2 * tile + 1].y)};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        unsigned values[4];
        operand_of_rows(rows, step, values);
        multiply_add<T>(sums_[kSteps + step], values, parts[0].x, parts[1].x);
        multiply_add<T>(sums_[kSteps + step], values, parts[0].y, parts[1].y);
      }
    }
  }

  const Task& task_;
  Shared<kDim, kWay>& shared_;
  Weights weights_{kNoScore, 0};
  float sums_[kSpaces * kSteps][4] = {};
};

/// Warp r adds up row r, and rotates back what came from codes.
template <int kDim, Way kWay>
__device__ void join_warps(const Task& task, const Shared<kDim, kWay>& shared) {
  constexpr bool kHasBasis = kWay == Way::kTableAndBasis;
  Weights joined{kNoScore, 0};
  for (const auto& of_warp : shared.weights) joined.reference = fmaxf(joined.reference, of_warp[warp()].reference);
  float sums[kDim / kWarp] = {};
  float rotated[kDim / kWarp] = {};
  const int code_warps = kHasBasis ? kDecodeWarps : uniform(task.item.first_warps[kQuantizedList + 1]);
#pragma unroll
  for (int other = 0; other < kDecodeWarps; ++other) {
    const Weights& weights = shared.weights[other][warp()];
    const float factor = fast_exp2(weights.reference - joined.reference);
    joined.total += factor * weights.total;
#pragma unroll
    for (int i = 0; i < kDim / kWarp; ++i) {
      const float sum = factor * shared.sums[0][other][warp()][i * kWarp + lane()];
      if constexpr (kHasBasis) sums[i] += factor * shared.sums[1][other][warp()][i * kWarp + lane()];
      rotated[i] += other < code_warps ? sum : 0;
      sums[i] += other < code_warps ? 0 : sum;
    }
  }
  if (code_warps > 0) rotate_back(task.p.codecs[1].stages[0], rotated, kDim, nullptr);
#pragma unroll
  for (int i = 0; i < kDim / kWarp; ++i) sums[i] += rotated[i];
  hand_in(task, task.first_row + warp(), joined, sums);
}

template <int kColumnTiles, int kDim>
__device__ void run_int4(const Task& task, Shared<kDim, Way::kIntegers>& shared, Walk& walk) {
  auto& own_sums = shared.sums[0][warp()];
  Int4Attention<kDim, kColumnTiles> attention(task, {shared.unrotated, shared.rotated, shared.scales}, own_sums[0]);
  attention.run(walk);
  attention.publish(shared.weights[warp()], own_sums);
}

/// Leaves the sums of each warp in shared memory.
template <int kDim, Way kWay>
__device__ void run_warps(const Task& task, Shared<kDim, kWay>& shared) {
  const Attend& p = task.p;
  constexpr bool kHasBasis = kWay == Way::kTableAndBasis;
  int list = 0;
  for (int i = 1; i < kLists && !kHasBasis; ++i) list += warp() >= task.item.first_warps[i] ? 1 : 0;
  list = uniform(list);

  Walk walk(task, list, uniform(task.item.first_warps[list]),
            kHasBasis ? kDecodeWarps : uniform(task.item.first_warps[list + 1]), unit_tiles_of<kDim, kWay>(p, list));
  walk.prefetch_first_page();
  if constexpr (kWay != Way::kIntegers) {
    if (uniform(task.item.first_warps[kQuantizedList + 1]) > 0) shared.table.fill(p.codecs);
  }
  wait_for_earlier_kernels();
  if constexpr (kHasBasis) shared.rates.fill(p.codecs[0].basis);
  if (uniform(p.step_tiles > 0 && warp() == kDecodeWarps - 1 && task.split == task.item.splits - 1)) {
    shared.step.template store_token<kDim / kWarp>(p, task.kv_head);
  }
  place_queries(task, shared);
  __syncthreads();
  WarpAttention<kDim, kWay> attention(task, shared);
  if constexpr (kHasBasis) {
    attention.run(walk, BasisReader<kDim>(task, shared.table));
#pragma unroll 1
    for (list = kQuantizedList + 1; list < kLists; ++list) {
      Walk exact(task, list, 0, kDecodeWarps, unit_tiles_of<kDim, kWay>(p, list));
      attention.run_exact(exact);
    }
  } else if (list != kQuantizedList) {
    attention.run_exact(walk);
  } else if constexpr (kWay == Way::kIntegers) {
    return uniform(task.end_row - task.first_row) <= 4 ? run_int4<1>(task, shared, walk)
                                                       : run_int4<2>(task, shared, walk);
  } else if (p.codecs[0].stages[0].bits < 8) {
    attention.run(walk, CodeReader<kDim, 2, 2>(p, shared.table));
  } else if constexpr (kDim <= kWidestWithRegistersToSpare) {
    if (p.codecs[1].stages[0].bits < 8) {
      attention.run(walk, CodeReader<kDim, 8, 2>(p, shared.table));
    } else {
      attention.run(walk, CodeReader<kDim, 8, 8>(p, shared.table));
    }
  }
  if constexpr (kWay != Way::kIntegers) __syncthreads();
  attention.publish();
}

/// With more blocks in the plan than in the grid, each takes the next that is left when it has finished one.
template <int kDim, Way kWay>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, 1) attend_decode(const __grid_constant__ Attend p) {
  auto& shared = *shared_memory<Shared<kDim, kWay>>();
  wait_for_table(p);
  const Plan& plan = plan_of(p);
  for (int block = blockIdx.x; block < uniform(plan.blocks); block = uniform(shared.next_block)) {
    const Task task(p, p.step_tiles > 0 ? shared.step.begin(p, block) : Task::item_of(p, block), block, kRows);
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

template <int kDim, Way kWay>
AttendKernel kernel_for() {
  return {attend_decode<kDim, kWay>, kDecodeWarps * kWarp, sizeof(Shared<kDim, kWay>), kRows, 1, 3};
}

template <Way kWay>
AttendKernel narrow_kernel_for(int dim) {
  return dim <= 64 ? kernel_for<64, kWay>() : kernel_for<128, kWay>();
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
  return narrow_kernel_for<Way::kIntegers>(dim);
}

}  // namespace longfold::cuda
