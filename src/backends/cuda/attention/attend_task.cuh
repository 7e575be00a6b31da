// How a block of any attention kernel finds its rows and pages, and hands in its results. Whole warps call these.
#pragma once

#include "backends/cuda/attention/attend_params.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

/// The reference score of a row that has seen nothing. It is finite, so that no difference of scores is NaN.
constexpr float kNoScore = -3e38F;

__device__ inline const Item* items_of(const Attend& p) {
  return reinterpret_cast<const Item*>(p.large_table != nullptr ? p.large_table : p.small_table);
}

__device__ inline const Extent* extents_of(const Attend& p, const PageList& list) {
  return reinterpret_cast<const Extent*>(items_of(p) + p.items) + list.first_extent;
}

/// A table in the parameters may be read while earlier kernels still run.
__device__ inline void wait_for_table(const Attend& p) {
  let_later_kernels_start();
  if (p.large_table != nullptr) wait_for_earlier_kernels();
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

struct Range {
  int begin;
  int end;
};

struct Page {
  const std::byte* keys;
  const std::byte* values;
  int position;
  int count;
};

/// One KV head's view of a list. It keeps the extent that it last met.
class PageCursor {
 public:
  __device__ PageCursor(const Attend& p, const PageList& list, const ListLayout& layout, int kv_head)
      : extents_(extents_of(p, list)), count_(uniform(list.extents)), layout_(layout), kv_head_(kv_head) {}

  __device__ Page at(int page) {
    if (page < known_.begin || page >= known_.end) {
      extent_ = extents_[last_at_most(count_, page, [&](int i) { return extents_[i].first_page; })];
      known_ = {uniform(extent_.first_page), uniform(extent_.first_page + extent_.pages)};
      extent_.keys += kv_head_ * layout_.keys.head_bytes;
      extent_.values += kv_head_ * layout_.values.head_bytes;
    }
    const int index = page - known_.begin;
    return {extent_.keys + index * extent_.key_step, extent_.values + index * extent_.value_step,
            extent_.position + index * kPageTokens, min(extent_.tokens - index * kPageTokens, kPageTokens)};
  }

 private:
  const Extent* extents_;
  int count_;
  const ListLayout& layout_;
  int kv_head_;
  Extent extent_{};
  Range known_{};
};

/// One split of the keys, for one tile of the rows of one KV head.
struct Task {
  __device__ Task(const Attend& params, int block, int tile_rows)
      : p(params), item(items_of(p)[last_at_most(p.items, block, [&](int i) { return items_of(p)[i].first_block; })]) {
    const int index = block - item.first_block;
    kv_head = p.first_head + index % p.heads;
    split = index / p.heads % item.splits;
    first_row = ((item.rows - 1) / tile_rows - index / p.heads / item.splits) * tile_rows;
    end_row = min(first_row + tile_rows, item.rows);
  }

  __device__ int head(int row) const { return kv_head * p.group + row % p.group; }
  /// In a tensor of [queries, heads, ...].
  __device__ std::int64_t offset(const View& view, int row) const {
    return row / p.group * view.strides[0] + head(row) * view.strides[1];
  }
  __device__ float query(int row, int j) const {
    return load_element(item.queries, p.queries.dtype, offset(p.queries, row) + j * p.queries.strides[2]);
  }
  /// The positions that a row sees.
  __device__ Range sight(int row) const {
    const int position = item.position + row / p.group;
    return {position + 1 - p.window, p.causal ? position + 1 : 1 << 30};
  }
  __device__ float capped(float score) const { return p.softcap * tanhf(__fdividef(score, p.softcap)); }
  /// With the caller's mask, whose row begins at `row_offset`.
  __device__ float masked(float score, std::int64_t row_offset, int position) const {
    const float entry = load_element(item.mask, p.mask.dtype, row_offset + position * p.mask.strides[2]);
    if (p.mask.dtype == DType::kBool) return entry == 0 ? -INFINITY : score;
    return entry <= -1e29F ? -INFINITY : score + entry * kLog2e;
  }

  /// This split's share of the pages that the tile sees.
  __device__ Range share(int list_index) const {
    const PageList& list = item.lists[list_index];
    Range pages{0, list.pages};  // The host has left out what no row of the item sees.
    if (uniform(end_row - first_row < item.rows && list.pages > 0)) {
      const Extent* extents = extents_of(p, list);
      const auto pages_before = [&](int position, int rounding) {
        const Extent& extent =
            extents[last_at_most(uniform(list.extents), position, [&](int i) { return extents[i].position; })];
        const int tokens = max(position, extent.position) - extent.position;
        return extent.first_page + min((tokens + rounding) / kPageTokens, extent.pages);
      };
      pages = {pages_before(sight(first_row).begin, 0), pages_before(sight(end_row - 1).end, kPageTokens - 1)};
    }
    const int count = max(pages.end - pages.begin, 0);
    const auto bound = [&](int index) {
      return pages.begin + count / item.splits * index + count % item.splits * index / item.splits;
    };
    return {uniform(bound(split)), uniform(bound(split + 1))};
  }

  const Attend& p;
  const Item& item;
  int kv_head;
  int split;
  int first_row;
  int end_row;
};

/// A row's weights are exp2(score - reference), and add up to `total`.
struct Weights {
  float reference;
  float total;
};

/// Makes a row's output from its sum of weighted values over all keys.
class FinalRow {
 public:
  __device__ FinalRow(const Attend& p, const Item& item, int kv_head, int row, Weights weights, bool writes_lse)
      : p_(p), channels_(kv_head * p.value_dim) {
    const int query = row / p.group;
    const int head = kv_head * p.group + row % p.group;
    const float sink = p.sink_logits != nullptr ? p.sink_logits[head] * kLog2e : -INFINITY;
    const float top = fmaxf(weights.reference, sink);
    const float of_keys = exp2f(weights.reference - top);
    const float total = weights.total * of_keys + exp2f(sink - top);
    factor = total == 0 ? 0 : of_keys / total;
    share_of_keys_ = weights.total * factor;
    data =
        static_cast<std::byte*>(item.out) + (query * p.out.strides[0] + head * p.out.strides[1]) * size_of(p.out.dtype);
    if (writes_lse && item.lse != nullptr) {
      item.lse[query * p.lse.strides[0] + head * p.lse.strides[1]] = (top + log2f(total)) / kLog2e;
    }
  }

  __device__ void put(int j, float sum) const {
    float x = sum * factor;
    if (p_.value_scale != nullptr) x *= p_.value_scale[channels_ + j];
    if (p_.value_bias != nullptr) x += p_.value_bias[channels_ + j] * share_of_keys_;
    if (p_.suspicion != nullptr && !isfinite(x)) *p_.suspicion = 1;
    store_element(data, p_.out.dtype, j, x);
  }

  void* data;
  float factor;

 private:
  const Attend& p_;
  int channels_;
  float share_of_keys_;
};

__device__ inline int partial_index(const Attend& p, const Item& item, int kv_head, int row) {
  return item.first_partial + ((kv_head - p.first_head) * item.rows + row) * item.splits;
}

/// Stores a split's weights for a row, and returns where its sums go.
__device__ inline float* partial_row(const Task& task, int row, Weights weights, bool writes_weights) {
  const int index = partial_index(task.p, task.item, task.kv_head, row) + task.split;
  if (writes_weights) task.p.partial_weights[index] = {weights.reference, weights.total};
  return task.p.partial_sums + std::int64_t{index} * task.p.value_dim;
}

/// For a row whose sums a warp holds.
template <int kPerLane>
__device__ void hand_in(const Task& task, int row, Weights weights, float (&sums)[kPerLane]) {
  if (task.item.splits > 1) {
    float* partial = partial_row(task, row, weights, lane() == 0);
    for_each_own(sums, task.p.value_dim, [&](float own, int j) { partial[j] = own; });
  } else {
    const FinalRow result(task.p, task.item, task.kv_head, row, weights, lane() == 0);
    for_each_own(sums, task.p.value_dim, [&](float own, int j) { result.put(j, own); });
  }
}

}  // namespace longfold::cuda
