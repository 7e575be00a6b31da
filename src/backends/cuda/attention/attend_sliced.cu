// Attention for a few rows, for heads of any size and for latents.
//
// A block takes one split of the pages for 8 or 16 rows, and has a warp for each slice of 64 dimensions. It reads runs
// of pages that have the same format and gains, as sliced_block.cuh says, or of int4 whose gains change in few
// channels. Between runs each warp takes whole rows: it folds the last run's sums into the row's own, and prepares the
// row's query for the next.
//
//   Run of             Query    Its sums s become
//   exact pages        q        s
//   codes              R G q    R' s, after the last such run, since values have no gains
//   codes of latents   R G q    G R' s, where s includes the pages' means

#define LONGFOLD_REREADS_THREAD_INDEX  // runtime/warps.cuh says why.

#include <algorithm>

#include "backends/cuda/attention/sliced_floats.cuh"
#include "backends/cuda/attention/sliced_gains.cuh"
#include "backends/cuda/attention/sliced_int4.cuh"
#include "backends/cuda/attention/step_item.cuh"

namespace longfold::cuda {
namespace {

constexpr int kFewRows = 8;
constexpr int kManyRows = 16;
constexpr float kDetour = 0.5F;  ///< Placing the queries once more, and folding the sums.

/// Each quarter of a multiprocessor has registers for three warps, or for two that take many rows and both sides.
constexpr int warps_per_multiprocessor(int rows, bool is_latent) { return rows == kManyRows && !is_latent ? 8 : 12; }

/// A lane's part of its warp's rows, one row after another. Five warps have the most: four rows of 18.
using OwnSums = float[4 * kMostPerLane];

/// Calls `visit(row, x, first)` for each of the warp's rows. x is a vector of zeros that is at least as wide as the
/// block, and `first` is the row's place in `OwnSums`.
template <int kRows, typename Visit>
__device__ void for_own_rows(Visit visit) {
  const auto with = [&](auto per_lane) {
#pragma unroll 1
    for (int row = uniform(warp()), first = 0; row < kRows; row += slice_count(), first += per_lane) {
      float x[per_lane] = {};
      visit(row, x, first);
    }
  };
  if (slice_count() <= 2) return with(std::integral_constant<int, 4>());
  if (slice_count() <= 4) return with(std::integral_constant<int, 8>());
  with(std::integral_constant<int, kMostPerLane>());
}

template <int kRows>
__device__ __forceinline__ void place_queries(const Task& task, SlicedMemory<kRows>& shared, int list,
                                              bool takes_integers) {
  const Attend& p = task.p;
  for_own_rows<kRows>([&](int row, auto& q, int) {
    QuerySource(task, task.first_row + row).load(q);
    if (takes_integers) for_each_changing(shared, row, q, [&](float own, float& entry) { entry = own * p.scale; });
    const float factor = normalise(q);
    if (lane() == 0) shared.scales[row] = p.scale * inverse_power_of_two(factor);
    if (list == kQuantizedList && uniform(task.first_row + row < task.end_row)) {
      multiply_by_gains(shared, q);
      rotate(p.codecs[0].stages[0], q, p.key_dim, shared.buffer());
    }
    if (takes_integers) integers::place_digits(q, row, shared);
    const bool is_f16 = list != kQuantizedList && p.layouts[list].keys.dtype == DType::kF16;
    place_query(q, is_f16, row, kRows, shared.queries(), shared.width() / 16);
  });
}

/// Codes are the first list, so the sums of those that are no latents can stay rotated until `ends_list`.
template <int kRows, bool kIsLatent>
__device__ __forceinline__ void fold_sums(const Task& task, SlicedMemory<kRows>& shared, int list, bool ends_list,
                                          OwnSums& sums) {
  const Attend& p = task.p;
  for_own_rows<kRows>([&](int row, auto& x, int at) {
    if (uniform(task.first_row + row >= task.end_row)) return;
    const float reference = shared.totals[row].reference;
    const float factor = fast_exp2(shared.folded_reference[row] - reference);
    const bool is_first = shared.folded_reference[row] == kNoScore;
    const auto add_earlier = [&] {
      if (!is_first) for_each_own(x, p.value_dim, [&](float& own, int j) { own += factor * sums[at + j / kWarp]; });
    };
    for_each_own(x, p.value_dim, [&](float& own, int j) { own = shared.sums(row)[j]; });
    if (!kIsLatent) add_earlier();
    if (list == kQuantizedList && (kIsLatent || ends_list)) {
      rotate_back(p.codecs[1].stages[0], x, p.value_dim, shared.buffer());
      if (kIsLatent) multiply_by_gains(shared, x);
      if (kIsLatent) for_each_changing(shared, row, x, [](float& own, float lacking) { own += lacking; });
    }
    if (kIsLatent) add_earlier();
    for_each_own(x, p.value_dim, [&](float own, int j) { sums[at + j / kWarp] = own; });
    __syncwarp();
    if (lane() == 0) shared.folded_reference[row] = reference;
  });
}

template <int kRows, bool kIsLatent, bool kIsRegular>
__device__ __forceinline__ int read_int4(const Task& task, SlicedMemory<kRows>& shared, Range pages,
                                         integers::GainChanges<kRows, kIsLatent>& changes) {
  if (uniform(shared.changing) > 0) {
    return integers::SlicedInt4<kRows, kRows / integers::kTileRows, kIsLatent, kIsRegular, true>(task, shared, changes)
        .run(pages);
  }
  if constexpr (kRows == kFewRows) {
    if (uniform(task.end_row - task.first_row) <= integers::kTileRows)
      return integers::SlicedInt4<kRows, 1, false, kIsRegular>(task, shared, changes).run(pages);
  }
  return integers::SlicedInt4<kRows, kRows / integers::kTileRows, kIsLatent, kIsRegular>(task, shared, changes)
      .run(pages);
}

template <int kRows, bool kIsLatent>
__device__ __forceinline__ int read_run(const Task& task, SlicedMemory<kRows>& shared, int list, Range pages,
                                        bool takes_integers) {
  const auto read = [&](auto reader) {
    return SlicedFloats<kRows, kIsLatent, decltype(reader)>(task, shared, reader).run(list, pages);
  };
  const ListLayout& layout = task.p.layouts[list];
  if (takes_integers) {
    integers::GainChanges<kRows, kIsLatent> changes;
    changes.begin_run();
    const int end = integers::is_regular(task.p) ? read_int4<kRows, kIsLatent, true>(task, shared, pages, changes)
                                                 : read_int4<kRows, kIsLatent, false>(task, shared, pages, changes);
    if constexpr (kIsLatent) {
      if (uniform(shared.changing) > 0) {
        __syncthreads();
        changes.publish_sums();
      }
    }
    return end;
  }
  if (list == kQuantizedList) return read(CodeSlice<kIsLatent>(task.p));
  if (layout.keys.dtype == DType::kF16) return read(ExactSlice<__half, kIsLatent>(layout));
  return read(ExactSlice<__nv_bfloat16, kIsLatent>(layout));
}

template <int kRows, bool kIsLatent>
__device__ __forceinline__ void run_task(const Task& task, SlicedMemory<kRows>& shared) {
  const Attend& p = task.p;
  OwnSums sums;
  if (const int row = threadIdx.x; row < kRows) {
    shared.totals[row] = {kNoScore, 0};
    shared.folded_reference[row] = kNoScore;
    shared.visible[row] = task.visible(min(task.first_row + row, task.end_row - 1));
  }
  __syncthreads();
  int next_try = 0;
#pragma unroll 1
  for (int list = 0; list < kLists; ++list) {
    for (Range pages = task.share(list); pages.begin < pages.end;) {
      const Page own = page_of(p, task.item, list, task.kv_head, min(pages.begin + lane(), pages.end - 1));
      if (uniform(warp()) == 0) shared.pages[lane()] = pages.begin + lane() < pages.end ? own : Page{};
      if (list == kQuantizedList && p.has_int4()) {
        prefetch_gains(p, own.keys, kMostBatchPages);  // They are needed first.
        prefetch(of_lane(own.keys, warp()), p.layouts[list].keys.head_bytes);
      } else if (uniform(warp()) == 0) {
        prefetch_page(p.layouts[list], of_lane(own, 0));
      }
      wait_for_earlier_kernels();
      Range run = pages;
      const bool takes_integers = list == kQuantizedList && list_gains(p, shared, own.keys, run, next_try);
      place_queries(task, shared, list, takes_integers);
      __syncthreads();
      pages.begin = read_run<kRows, kIsLatent>(task, shared, list, run, takes_integers);
      __syncthreads();
      fold_sums<kRows, kIsLatent>(task, shared, list, pages.begin == pages.end, sums);
      __syncthreads();
    }
  }
  wait_for_earlier_kernels();  // It may have had no page.
  for_own_rows<kRows>([&](int row, auto& x, int at) {
    if (task.first_row + row >= task.end_row) return;
    if (shared.folded_reference[row] != kNoScore) {
      for_each_own(x, p.value_dim, [&](float& own, int j) { own = sums[at + j / kWarp]; });
    }
    write_result(task, task.first_row + row, shared.totals[row], x);
  });
}

template <int kRows, bool kIsLatent>
__global__ void __launch_bounds__(warps_per_multiprocessor(kRows, kIsLatent) * kWarp)
    attend_sliced(const __grid_constant__ Attend p) {
  __shared__ BlockStep step;
  auto& shared = *shared_memory<SlicedMemory<kRows>>();
  wait_for_table(p);
  const int blocks = uniform(plan_of(p).blocks);
  if (blocks == 0) wait_for_earlier_kernels();  // The next kernel waits for this one alone.
  for (int block = blockIdx.x; block < blocks; block = uniform(shared.next_block)) {
    const Task task(p, step.begin(p, block), block, kRows);
    step.store_any_token(task);
    run_task<kRows, kIsLatent>(task, shared);
    if (p.step_tiles > 0 && threadIdx.x == 0) step.end(p);
    if (blocks <= gridDim.x) return;
    if (threadIdx.x == 0) shared.next_block = gridDim.x + atomicAdd(&p.device_plan->blocks_taken, 1);
    __syncthreads();
  }
}

template <int kRows, bool kIsLatent>
AttendKernel kernel_for(int warps) {
  static_assert(SlicedMemory<kRows>::bytes(kMostSlices) + sizeof(BlockStep) <= kLeastSharedBytes);
  return {.function = attend_sliced<kRows, kIsLatent>,
          .threads = warps * kWarp,
          .shared_bytes = SlicedMemory<kRows>::bytes(warps),
          .tile_rows = kRows,
          .blocks_per_multiprocessor = warps_per_multiprocessor(kRows, kIsLatent) / warps,
          .fixed_cost = 2,
          .least_load = 1,
          .detour = kDetour};
}

}  // namespace

AttendKernel sliced_kernel(const Attend& params) {
  const int warps = (std::max(params.key_dim, params.value_dim) + kSliceDim - 1) / kSliceDim;
  if (params.is_latent) return kernel_for<kManyRows, true>(warps);
  const bool takes_many = params.most_rows > kFewRows && warps <= warps_per_multiprocessor(kManyRows, false);
  return takes_many ? kernel_for<kManyRows, false>(warps) : kernel_for<kFewRows, false>(warps);
}

}  // namespace longfold::cuda
