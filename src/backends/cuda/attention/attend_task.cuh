// How a block of any attention kernel finds its rows and its split of the pages, and writes its results. Whole warps
// call these.
#pragma once

#include "backends/cuda/attention/page_walk.cuh"

namespace longfold::cuda {

/// The reference score of a row that has seen nothing. It is finite, so that no difference of scores is NaN.
constexpr float kNoScore = -3e38F;

/// One split of the keys, for one tile of the rows of one KV head.
struct Task {
  __device__ static const Item& item_of(const Attend& p, int block) {
    return items_of(p)[last_at_most(p.items, block, [&](int i) { return items_of(p)[i].first_block; })];
  }

  __device__ Task(const Attend& params, const Item& of_item, int block, int tile_rows) : p(params), item(of_item) {
    const int index = block - item.first_block;
    const int of_head = quotient(index, p.heads);
    const int tile = quotient(of_head, item.splits);
    kv_head = p.first_head + index - of_head * p.heads;
    split = of_head - tile * item.splits;
    first_row = ((item.rows - 1) / tile_rows - tile) * tile_rows;
    end_row = min(first_row + tile_rows, item.rows);
  }

  __device__ int head(int row) const { return (kv_head - quotient(row, p.group)) * p.group + row; }
  /// In a tensor of [queries, heads, ...].
  __device__ std::int64_t offset(const View& view, int row) const {
    return quotient(row, p.group) * view.strides[0] + head(row) * view.strides[1];
  }
  __device__ const void* queries() const { return past(p.queries_base, item.queries); }
  __device__ float query(int row, int j) const {
    return load_element(queries(), p.queries.dtype, offset(p.queries, row) + j * p.queries.strides[2]);
  }
  /// The positions that a row sees.
  __device__ Range visible(int row) const {
    const int position = item.position + quotient(row, p.group);
    return {position + 1 - p.window, p.causal ? position + 1 : kUnbounded};
  }
  __device__ float capped(float score) const { return p.softcap * tanhf(__fdividef(score, p.softcap)); }
  /// With the caller's mask, whose row begins at `row_offset`.
  __device__ float masked(float score, std::int64_t row_offset, int position) const {
    const float entry = load_element(item.mask, p.mask.dtype, row_offset + position * p.mask.strides[2]);
    if (p.mask.dtype == DType::kBool) return entry == 0 ? -INFINITY : score;
    return entry <= -1e29F ? -INFINITY : score + entry * kLog2e;
  }

  /// This split's share of the pages that the tile sees.
  __device__ Range share(int list) const {
    Range pages{0, uniform(item.lists[list].pages)};  // The list leaves out what no row of the item sees.
    if (uniform(end_row - first_row < item.rows && pages.end > 0)) {
      const auto page_with = [&, count = pages.end](int position) {
        return last_at_most(count, position, [&](int i) { return entry_of(p, item, list, i).position; });
      };
      const int first_seen = uniform(visible(first_row).begin);
      pages = {first_seen > 0 ? page_with(first_seen) : 0, page_with(visible(end_row - 1).end - 1) + 1};
    }
    // Some of the splits share these pages evenly.
    int sharers = item.splits;
    int own = split;
    if (const int apart = item.exact_splits; apart > 0) {
      const int first_apart = sharers - apart;
      const bool is_apart = split >= first_apart;
      const int middle = list == kQuantizedList ? max(pages.end - item.codes_beside_exact, pages.begin) : pages.begin;
      pages = is_apart ? Range{middle, pages.end} : Range{pages.begin, middle};
      sharers = is_apart ? apart : first_apart;
      own -= is_apart ? first_apart : 0;
    }
    const int count = max(pages.end - pages.begin, 0);
    const int each = quotient(count, sharers);
    const auto bound = [&](int index) {
      return pages.begin + each * index + quotient((count - each * sharers) * index, sharers);
    };
    return {uniform(bound(own)), uniform(bound(own + 1))};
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
  /// Finds where the row goes, which needs no result of any kernel.
  __device__ FinalRow(const AttendRules& p, const Item& item, int kv_head, int row)
      : p_(p), channels_(kv_head * p.value_dim) {
    const int query = quotient(row, p.group);
    head_ = (kv_head - query) * p.group + row;
    data = static_cast<std::byte*>(past(p.out_base, item.out)) +
           (query * p.out.strides[0] + head_ * p.out.strides[1]) * size_of(p.out.dtype);
    lse_ = past(p.lse_base, item.lse) + (query * p.lse.strides[0] + head_ * p.lse.strides[1]);
  }

  /// Comes before `put`.
  __device__ void weigh(Weights weights, bool writes_lse) {
    float of_keys = 1;
    Weights all = weights;
    if (p_.sinks.data != nullptr) {
      const float sink = load_element(p_.sinks.data, p_.sinks.dtype, head_ * p_.sinks.strides[0]) * kLog2e;
      all.reference = fmaxf(weights.reference, sink);
      of_keys = exp2f(weights.reference - all.reference);
      all.total = weights.total * of_keys + exp2f(sink - all.reference);
    }
    factor = all.total == 0 ? 0 : of_keys / all.total;
    share_of_keys_ = weights.total * factor;
    if (writes_lse && p_.lse.data != nullptr) *lse_ = (all.reference + log2f(all.total)) / kLog2e;
  }

  /// A whole row that a warp holds. The choices are made once, and not for each element.
  template <int kPerLane>
  __device__ void put(float (&sums)[kPerLane]) const {
    const bool is_plain = p_.value_scale == nullptr && p_.value_bias == nullptr && p_.suspicion == nullptr;
    const auto put_as = [&](DType dtype) {
      for_each_own(sums, p_.value_dim, [&](float own, int j) { store_element(data, dtype, j, own * factor); });
    };
    if (is_plain && p_.out.dtype == DType::kBF16) return put_as(DType::kBF16);
    if (is_plain && p_.out.dtype == DType::kF16) return put_as(DType::kF16);
    for_each_own(sums, p_.value_dim, [&](float own, int j) { put(j, own); });
  }

  __device__ void put(int j, float sum) const {
    float x = sum * factor;
    if (p_.value_scale != nullptr) x *= p_.value_scale[channels_ + j];
    if (p_.value_bias != nullptr) x += p_.value_bias[channels_ + j] * share_of_keys_;
    if (p_.suspicion != nullptr && !isfinite(x)) *p_.suspicion = 1;
    store_element(data, p_.out.dtype, j, x);
  }

  void* data;
  float factor = 0;

 private:
  const AttendRules& p_;
  int channels_;
  int head_;
  float* lse_;
  float share_of_keys_ = 0;
};

__device__ inline int partial_index(const AttendRules& p, const Item& item, int kv_head, int row) {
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
__device__ void write_result(const Task& task, int row, Weights weights, float (&sums)[kPerLane]) {
  if (task.item.is_void) weights.total = NAN;
  if (task.item.splits > 1) {
    float* partial = partial_row(task, row, weights, lane() == 0);
    for_each_own(sums, task.p.value_dim, [&](float own, int j) { partial[j] = own; });
  } else {
    FinalRow result(task.p, task.item, task.kv_head, row);
    result.weigh(weights, lane() == 0);
    result.put(sums);
  }
}

}  // namespace longfold::cuda
