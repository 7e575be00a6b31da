// The gains of a run of codes in the sliced kernel. The whole block calls these, with the keys of the run's page l in
// lane l, and of its last page in any lanes beyond. Warp w looks after the channels of slice w.
#pragma once

#include "backends/cuda/attention/sliced_block.cuh"

namespace longfold::cuda {

/// A batch of int4 takes much the same time however few its pages, so a shorter run is read as other codes are.
constexpr int kLeastBatch = 4;
constexpr int kPagesAhead = kWarp;   ///< The most that are searched for changes.
constexpr int kPagesToNextTry = 16;  ///< After a search that found too many.

/// Of a lane's channel in a page. Those beyond the last have a gain of one.
__device__ inline int exponent_in(const Attend& p, const std::byte* keys, int group) {
  const SideCodec& codec = p.codecs[0];
  const int j = first_of_group(group) + lane();
  const int exponent = codec.gain_table.exponent_at(keys + codec.gains_offset, min(j, p.key_dim - 1));
  return j < p.key_dim ? exponent : 0;
}

/// Of the first pages of int4.
__device__ inline void prefetch_gains(const Attend& p, const std::byte* own_keys, int pages) {
  const int first = p.codecs[0].gain_table.code_bytes(min(first_of_group(0), p.key_dim - 1));
  prefetch_line(own_keys + p.codecs[0].gains_offset + first, lane() < pages);
}

/// Whether the lane has found other gains in the first pages of int4, which may make one batch.
__device__ inline bool finds_change(const Attend& p, const std::byte* own_keys) {
  constexpr int kGroupWords = 4;
  static_assert(core::kFineGains.code_bytes(32) == kGroupWords * sizeof(unsigned));
  const SideCodec& codec = p.codecs[0];
  const std::byte* const first_keys = of_lane(own_keys, 0);
  const std::byte* const keys_of_batch = of_lane(own_keys, lane() % kMostBatchPages);
  unsigned difference = 0;
#pragma unroll
  for (int group = 0; group < kSliceGroups; ++group) {
    const int word = min(kGroupWords * (kSliceGroups * warp() + group), codec.gain_words - kGroupWords);
    const auto codes = [&](const std::byte* keys) {
      return __ldca(reinterpret_cast<const uint4*>(keys + codec.gains_offset + 4 * word));
    };
    const uint4 own = codes(keys_of_batch);
    const uint4 first = codes(first_keys);
    difference |= (own.x ^ first.x) | (own.y ^ first.y) | (own.z ^ first.z) | (own.w ^ first.w);
  }
  return difference != 0;
}

/// Gives a slot to each channel whose gain changes, within as many pages as leave enough slots. Returns how many pages
/// those are, or zero if they are too few for a batch.
template <int kRows>
__device__ __noinline__ int list_changes(const Attend& p, const std::byte* own_keys) {
  auto& shared = *shared_memory<SlicedMemory<kRows>>();
  prefetch_gains(p, own_keys, kPagesAhead);
  int first[kSliceGroups];
  int least[kSliceGroups];
  int first_change[kSliceGroups];
  for (int group = 0; group < kSliceGroups; ++group) {
    first[group] = least[group] = exponent_in(p, of_lane(own_keys, 0), group);
    first_change[group] = kPagesAhead;
  }
#pragma unroll 8
  for (int page = kPagesAhead - 1; page >= 0; --page) {
    const std::byte* keys = of_lane(own_keys, page);
    for (int group = 0; group < kSliceGroups; ++group) {
      const int exponent = exponent_in(p, keys, group);
      least[group] = min(least[group], exponent);
      if (exponent != first[group]) first_change[group] = page;
    }
  }

  for (int pages = kPagesAhead; pages >= kLeastBatch; pages /= 2) {
    for (int group = 0; group < kSliceGroups; ++group) {
      const unsigned bits = __ballot_sync(kAllLanes, first_change[group] < pages);
      if (lane() == 0) shared.changing_bits[kSliceGroups * warp() + group] = bits;
    }
    __syncthreads();
    const int of_group = lane() < kSliceGroups * slice_count() ? __popc(shared.changing_bits[lane()]) : 0;
    const int count = __reduce_add_sync(kAllLanes, of_group);
    for (int group = 0; group < kSliceGroups && count <= kMostChanging; ++group) {
      const int index = kSliceGroups * warp() + group;
      const int j = first_of_group(group) + lane();
      const int slot = __reduce_add_sync(kAllLanes, lane() < index ? of_group : 0) +
                       __popc(shared.changing_bits[index] & ((1U << lane()) - 1));
      const bool changes = first_change[group] < pages;
      shared.slots[j] = changes ? slot : kMostChanging;
      if (changes) shared.channels[slot] = j;
      if (changes) shared.gains[j] = power_of_two(least[group]);
      if (j == 0) shared.changing = count;
    }
    __syncthreads();
    if (count <= kMostChanging) return pages;
  }
  return 0;
}

/// Lists the gains in shared memory, and returns whether the run can be read as int4. A run lasts as long as its gains
/// unless this shortens it. Where too many have changed, the pages before `next_try` are not looked at again.
template <int kRows>
__device__ bool list_gains(const Attend& p, SlicedMemory<kRows>& shared, const std::byte* own_keys, Range& run,
                           int& next_try) {
  int exponents[kSliceGroups];
  for (int group = 0; group < kSliceGroups; ++group) exponents[group] = exponent_in(p, of_lane(own_keys, 0), group);
  const bool tries = p.has_int4() && run.begin >= next_try;
  const bool has_found = tries && finds_change(p, own_keys);
  for (int group = 0; group < kSliceGroups; ++group) {
    shared.gains[first_of_group(group) + lane()] = power_of_two(exponents[group]);
  }
  if (threadIdx.x == 0) shared.changing = 0;
  if (__syncthreads_or(has_found) != 0) {
    const int pages = uniform(list_changes<kRows>(p, own_keys));
    if (uniform(shared.changing) > 0) run.end = min(run.end, run.begin + pages);
    if (pages == 0) next_try = run.begin + kPagesToNextTry;
  }
  if (!p.has_int4()) return false;
  if (run.begin < next_try) run.end = min(run.end, next_try);
  return run.begin >= next_try;
}

template <int kRows, int kPerLane>
__device__ void multiply_by_gains(const SlicedMemory<kRows>& shared, float (&x)[kPerLane]) {
  for_each_own(x, shared.width(), [&](float& own, int j) { own *= shared.gains[j]; });
}

/// Calls `visit(x[i], entry)` for a row's channels whose gains change, with their entries of `of_changing`.
template <int kRows, int kPerLane, typename Visit>
__device__ void for_each_changing(SlicedMemory<kRows>& shared, int row, float (&x)[kPerLane], Visit visit) {
  if (uniform(shared.changing) == 0) return;
  for_each_own(x, shared.width(), [&](float& own, int j) {
    if (shared.slots[j] < kMostChanging) visit(own, shared.of_changing[row][shared.slots[j]]);
  });
}

}  // namespace longfold::cuda
