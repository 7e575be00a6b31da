// How every attention kernel finds a launch's items, and walks their pages. Whole warps call these.
#pragma once

#include "backends/cuda/attention/attend_params.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

struct Range {
  int begin;
  int end;
};

__device__ inline const Item* items_of(const AttendRules& p, const SmallTable& small) {
  return reinterpret_cast<const Item*>(p.large_table != nullptr ? p.large_table : small.bytes);
}
__device__ inline const Item* items_of(const Attend& p) { return items_of(p, p.small_table); }
__device__ inline bool lacks_plan(const AttendRules& p) { return p.is_planned && p.device_plan->shapes != p.shapes; }
__device__ inline Plan plan_of(const AttendRules& p) {
  if (p.device_plan == nullptr) return p.host_plan;
  const Plan plan = *p.device_plan;
  return lacks_plan(p) ? Plan{} : plan;
}

template <typename T>
__device__ T* past(std::uintptr_t base, T* offset) {
  return reinterpret_cast<T*>(base + reinterpret_cast<std::uintptr_t>(offset));
}

/// A table in the parameters may be read while earlier kernels still run, and so may the entries that it points to, and
/// the plan of an earlier call.
__device__ inline void wait_for_table(const AttendRules& p) {
  let_later_kernels_start();
  if (p.large_table != nullptr && !p.is_planned) wait_for_earlier_kernels();
}

/// The last of `count` rising keys that is at most `value`, or else the first. Each round of loads tries 32.
template <typename Key>
__device__ int last_at_most(int count, int value, Key key) {
  int first = 0;
  while (count > 1) {
    const int step = (count + kWarp - 1) / kWarp;
    const int index = lane() * step;
    const int skipped =
        step * max(__popc(__ballot_sync(kAllLanes, index < count && key(first + index) <= value)) - 1, 0);
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

/// One KV head of a page.
struct Page {
  const std::byte* keys;
  const std::byte* values;
  int position;
  int count;
};

__device__ inline const std::byte* of_lane(const std::byte* own, int source) {
  return reinterpret_cast<const std::byte*>(__shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(own), source));
}

__device__ inline Page of_lane(const Page& own, int source) {
  return {of_lane(own.keys, source), of_lane(own.values, source), __shfl_sync(kAllLanes, own.position, source),
          __shfl_sync(kAllLanes, own.count, source)};
}

__device__ inline bool has_gains(const SideCodec& codec, const std::byte* keys) {
  unsigned codes = 0;
  for (int i = lane(); i < codec.gain_words; i += kWarp)
    codes |= reinterpret_cast<const unsigned*>(keys + codec.gains_offset)[i];
  return __any_sync(kAllLanes, codes != 0);
}

__device__ inline float gain_of(const SideCodec& codec, const std::byte* keys, int channel) {
  return power_of_two(codec.gain_table.exponent_at(keys + codec.gains_offset, channel));
}

/// Lanes may ask for different pages, here and in `page_of`.
__device__ inline PageEntry entry_of(const Attend& p, const Item& item, int list_index, int index) {
  if (p.is_dense) return {nullptr, item.begin + index * kPageTokens, kPageTokens};
  const PageList& list = item.lists[list_index];
  if (index < list.first_pages) return list.first[index];
  const PageEntry* rest = list.rest != nullptr ? list.rest : reinterpret_cast<const PageEntry*>(items_of(p) + p.items);
  return rest[list.rest_index + index - list.first_pages];
}

__device__ inline Page page_of(const Attend& p, const Item& item, int list, int kv_head, int index) {
  const ListLayout& layout = p.layouts[list];
  const PageEntry entry = entry_of(p, item, list, index);
  const std::int64_t token = index * kPageTokens;
  const std::byte* keys = p.is_dense ? item.dense[0] + token * layout.keys.token_bytes : past(layout.base, entry.keys);
  const std::byte* values =
      p.is_dense ? item.dense[1] + token * layout.values.token_bytes : keys + layout.values_offset;
  return {keys + kv_head * layout.keys.head_stride, values + kv_head * layout.values.head_stride, entry.position,
          min(entry.count, item.end - entry.position)};
}

/// Where a page of a list with a bit in `Attend::restored_lists` is restored to.
__device__ inline Page restored_page_of(const Attend& p, const Item& item, int list, int kv_head, int index) {
  Page page = page_of(p, item, list, kv_head, index);
#pragma unroll
  for (int earlier = 0; earlier < kLists - 1; ++earlier) {
    index += earlier < list && p.restores(earlier) ? item.lists[earlier].pages : 0;
  }
  const std::byte* first = p.restored + (item.first_restored + index) * p.restored_page_bytes();
  constexpr int kBytesPerDim = 2 * kPageTokens;
  const int head = kv_head - p.first_head;
  page.keys = first + kBytesPerDim * head * p.key_dim;
  page.values = p.is_latent ? page.keys : first + kBytesPerDim * (p.heads * p.key_dim + head * p.value_dim);
  return page;
}

/// The next 32 pages that a warp will visit, one in each lane. So the entries cost one round of loads for 32 visits,
/// and none lies between a visit and its own loads.
class PagesAhead {
 public:
  /// `find(visit)` gives a visit's page, and must also take those beyond the last.
  template <typename Find>
  __device__ void start(Find find) {
    own_ = find(lane());
  }

  /// Visits count from zero, and none is left out.
  template <typename Find>
  __device__ Page at(int visit, Find find) {
    if (visit % kWarp == 0 && visit > 0) own_ = find(visit + lane());
    return held(visit);
  }

  /// One of the 32 visits that the lanes hold now.
  __device__ Page held(int visit) const { return of_lane(own_, visit); }
  __device__ const Page& own() const { return own_; }

 private:
  Page own_{};
};

}  // namespace longfold::cuda
