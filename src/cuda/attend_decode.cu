// Attention for up to eight rows, at the speed of the memory.
//
// A block's warps are dealt out among the lists of pages, and never meet until the end. Each loads its next keys as
// soon as it has multiplied the last, and likewise its values. Queries and weights enter the products as two 16-bit
// numbers each, which tensor cores have time for here, and which makes the result nearly as exact as f32's.
#include <algorithm>

#include "cuda/decode_readers.cuh"
#include "cuda/rotation.cuh"

namespace longfold::cuda {
namespace {

constexpr int kRows = kDecodeWarps;
constexpr int kExactPagesAhead = 4;

template <int kDim>
struct Shared {
  static constexpr int kSteps = kDim / 16;

  union {
    PairTable table;
    float sums[kDecodeWarps][kRows][kDim + 4];
  };
  /// As first operands: rows 0 to 7 are the queries rounded, and rows 8 to 15 what that left over.
  uint4 queries[kLists][kSteps][kWarp];
  float scales[kRows];
  Weights weights[kDecodeWarps][kRows];
};

template <typename T>
__device__ uint2 in_two_parts(float x, float y) {
  const unsigned rounded = pack_pair<T>(x, y);
  const float2 kept = unpack_pair<T>(rounded);
  return {rounded, pack_pair<T>(x - kept.x, y - kept.y)};
}

/// Warp r prepares row r for each list. A power of two brings the query into the range of f16.
template <int kDim>
__device__ void place_queries(const Task& task, Shared<kDim>& shared) {
  const Attend& p = task.p;
  const int row = task.first_row + warp();
  float q[kDim / kWarp] = {};
  for_each_own(q, row < task.end_row ? p.key_dim : 0, [&](float& own, int j) { own = task.query(row, j); });
  float largest = 0;
  for (const float x : q) largest = fmaxf(largest, fabsf(x));
  const unsigned exponent = min(max(__reduce_max_sync(kAllLanes, __float_as_uint(largest)) >> 23, 16U), 238U);
  for (float& x : q) x *= __uint_as_float((254 - exponent) << 23);
  if (lane() == 0) shared.scales[warp()] = p.scale * __uint_as_float(exponent << 23);

#pragma unroll 1
  for (int list = kLists - 1; list >= 0; --list) {
    if (p.first_warps[list] == p.first_warps[list + 1]) continue;
    if (list == kQuantizedList) rotate(p.codecs[0].stages[0], q, kDim, nullptr);
    const bool is_f16 = list != kQuantizedList && p.layouts[list].keys.dtype == DType::kF16;
#pragma unroll
    for (int i = 0; i < kDim / kWarp; ++i) {
      const float next = __shfl_down_sync(kAllLanes, q[i], 1);
      const uint2 parts = is_f16 ? in_two_parts<__half>(q[i], next) : in_two_parts<__nv_bfloat16>(q[i], next);
      uint4& operand = shared.queries[list][2 * i + lane() / 4 % 2][4 * warp() + lane() / 8];
      if (lane() % 2 == 0) reinterpret_cast<uint2*>(&operand)[lane() / 2 % 2] = parts;
    }
  }
}

/// One warp's attention. A lane has the scores of row `quad()`, and the sums of rows 2 t and 2 t + 1, where t is its
/// place in the quad: so the scores, as they come, are the second operand of the product with the values.
template <int kDim>
class WarpAttention {
 public:
  __device__ WarpAttention(const Task& task, Shared<kDim>& shared, int list)
      : task_(task),
        shared_(shared),
        list_(list),
        warps_(task.p.first_warps[list + 1] - task.p.first_warps[list]),
        rank_(uniform(warp()) - task.p.first_warps[list]),
        pages_(task.share(list)),
        cursor_(task.p, task.item.lists[list], task.p.layouts[list], task.kv_head) {}

  /// Starts the memory on what the warps read first. L2 is coherent, so earlier kernels need not have ended.
  __device__ void prefetch_first_page() {
    const int index = pages_.begin + rank_;
    if (index >= pages_.end || (list_ != kQuantizedList && rank_ >= kExactPagesAhead)) return;
    const Page page = cursor_.at(index);
    const auto fetch = [&](const std::byte* head, const SideLayout& side) {
      if (side.is_quantized || side.token_bytes == 2 * side.dim)
        prefetch(head, side.is_quantized ? side.head_bytes : page.count * side.token_bytes);
    };
    fetch(page.keys, task_.p.layouts[list_].keys);
    fetch(page.values, task_.p.layouts[list_].values);
  }

  template <typename Reader>
  __device__ void run(Reader reader) {
    constexpr int kTokens = 16 * Reader::kTiles;
    constexpr int kParts = kPageTokens / kTokens;

    const auto unit_at = [&](int index) { return Unit{cursor_.at(index / kParts), index % kParts * kTokens}; };
    const Range sight = task_.sight(min(task_.first_row + quad(), task_.end_row - 1));
    const int end = pages_.end * kParts;
    int index = pages_.begin * kParts + rank_;
    if (index >= end) return;
    Unit unit = unit_at(index);
    reader.load_keys(unit);
    reader.load_values(unit);

    const float scale = shared_.scales[quad()];
    while (index < end) {
      const int first = unit.page.position + unit.first;
      const Range seen{sight.begin - first, min(sight.end, unit.page.position + unit.page.count) - first};

      index += warps_;
      if (index < end) unit = unit_at(index);
      float2 scores[kTokens / 8];
      multiply_keys(reader, scale, scores);
      if (index < end) reader.load_keys(unit);
      weigh(seen, scores);
      add_values(reader, scores);
      if (index < end) reader.load_values(unit);
    }
  }

  /// Over the table, so every warp must have finished with that.
  __device__ void publish() const {
    const float total = quad_sum(weights_.total);
    if (place_in_quad() == 0) shared_.weights[warp()][quad()] = {weights_.reference, total};
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<float4*>(&shared_.sums[warp()][2 * place_in_quad() + i][value_dimension(step)]) = {
            sums_[step][i], sums_[step][2 + i], sums_[step + 1][i], sums_[step + 1][2 + i]};
      }
    }
  }

 private:
  static constexpr int kSteps = kDim / 16;

  template <typename Reader, int kEights>
  __device__ void multiply_keys(Reader& reader, float scale, float2 (&scores)[kEights]) const {
    using T = typename Reader::Element;
    float products[kEights][4] = {};
    float with_mean[4] = {};
    if constexpr (Reader::kIsQuantized) reader.keys.spread(reader.key_bits);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      unsigned q[4];
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"  // Volatile, or they would all be kept in registers.
                   : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])
                   : "r"(static_cast<unsigned>(__cvta_generic_to_shared(&shared_.queries[list_][step][lane()]))));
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
      for (int i = 0; i < 4 * kSteps; ++i) sums_[i / 4][i % 4] *= factors[i % 2];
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
        multiply_add<T>(sums_[step], values, parts[0].x, parts[1].x);
        multiply_add<T>(sums_[step], values, parts[0].y, parts[1].y);
      }
    }
  }

  const Task& task_;
  Shared<kDim>& shared_;
  int list_;
  int warps_;
  int rank_;  ///< Among the warps of the list.
  Range pages_;
  PageCursor cursor_;
  Weights weights_{kNoScore, 0};
  float sums_[kSteps][4] = {};
};

/// Warp r adds up row r, and rotates back what came from codes.
template <int kDim>
__device__ void join_warps(const Task& task, const Shared<kDim>& shared) {
  Weights joined{kNoScore, 0};
  for (const auto& of_warp : shared.weights) joined.reference = fmaxf(joined.reference, of_warp[warp()].reference);
  float sums[kDim / kWarp] = {};
  float rotated[kDim / kWarp] = {};
  const int code_warps = task.p.first_warps[kQuantizedList + 1];
#pragma unroll
  for (int other = 0; other < kDecodeWarps; ++other) {
    const Weights& weights = shared.weights[other][warp()];
    const float factor = fast_exp2(weights.reference - joined.reference);
    joined.total += factor * weights.total;
#pragma unroll
    for (int i = 0; i < kDim / kWarp; ++i) {
      const float sum = factor * shared.sums[other][warp()][i * kWarp + lane()];
      rotated[i] += other < code_warps ? sum : 0;
      sums[i] += other < code_warps ? 0 : sum;
    }
  }
  if (code_warps > 0) rotate_back(task.p.codecs[1].stages[0], rotated, kDim, nullptr);
#pragma unroll
  for (int i = 0; i < kDim / kWarp; ++i) sums[i] += rotated[i];
  hand_in(task, task.first_row + warp(), joined, sums);
}

template <int kDim>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, 1) attend_decode(const __grid_constant__ Attend p) {
  auto& shared = *shared_memory<Shared<kDim>>();
  wait_for_table(p);
  const Task task(p, blockIdx.x, kRows);
  int list = 0;
  for (int i = 1; i < kLists; ++i) list += uniform(warp()) >= p.first_warps[i] ? 1 : 0;

  WarpAttention<kDim> attention(task, shared, list);
  attention.prefetch_first_page();
  if (p.first_warps[kQuantizedList + 1] > 0) shared.table.fill(p.codecs);
  wait_for_earlier_kernels();
  place_queries(task, shared);
  __syncthreads();
  if (list != kQuantizedList && p.layouts[list].keys.dtype == DType::kF16) {
    attention.run(ExactReader<kDim, __half>(p.layouts[list]));
  } else if (list != kQuantizedList) {
    attention.run(ExactReader<kDim, __nv_bfloat16>(p.layouts[list]));
  } else if (p.codecs[0].stages[0].bits < 8) {
    attention.run(CodeReader<kDim, false, false>(p, shared.table));
  } else if constexpr (kDim <= kWidestWithBytes) {
    if (p.codecs[1].stages[0].bits < 8) {
      attention.run(CodeReader<kDim, true, false>(p, shared.table));
    } else {
      attention.run(CodeReader<kDim, true, true>(p, shared.table));
    }
  }
  __syncthreads();
  attention.publish();
  __syncthreads();
  if (uniform(task.first_row + warp() < task.end_row)) join_warps(task, shared);
}

template <int kDim>
AttendKernel kernel_for() {
  return {attend_decode<kDim>, kDecodeWarps * kWarp, sizeof(Shared<kDim>), kRows, 1, 3};
}

}  // namespace

AttendKernel decode_kernel(const Attend& params) {
  const int dim = std::max(params.key_dim, params.value_dim);
  return dim <= 64 ? kernel_for<64>() : (dim <= 128 ? kernel_for<128>() : kernel_for<256>());
}

}  // namespace longfold::cuda
