// What the two kernels for many rows share: the way through the pages, and the softmax of a warp's 16 rows.
//
// A lane has two rows, `first_row` and the eighth after it. Its score i is in the latter if i / 2 is odd, and is that
// of token 8 (i / 4) + 2 (place in the quad) + i % 2.
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda::prefill {

/// A task's pages, one list after another.
class Visits {
 public:
  /// Registers are short, so its share of each list lies in shared memory. A warp that `writes` those must meet the
  /// others that read them.
  __device__ Visits(const Task& task, Range (&shares)[kLists], bool writes) : task_(task), shares_(shares) {
#pragma unroll 1
    for (int list = 0; list < kLists; ++list) {
      const Range share = task.share(list);
      if (writes && lane() == 0) shares[list] = share;
      count += share.end - share.begin;
    }
    __syncwarp();
  }

  __device__ Page find(int visit) const {
    if (visit >= count) return {};
    int list = 0;
    // Here and in `restored_page_of`, a loop that lanes left apart would cost the kernel its uniform registers.
#pragma unroll
    for (int earlier = 0; earlier < kLists - 1; ++earlier) {
      const int pages = shares_[earlier].end - shares_[earlier].begin;
      const bool is_beyond = list == earlier && visit >= pages;
      list += is_beyond ? 1 : 0;
      visit -= is_beyond ? pages : 0;
    }
    const int index = shares_[list].begin + visit;
    const Attend& p = task_.p;
    return p.restores(list) ? restored_page_of(p, task_.item, list, task_.kv_head, index)
                            : page_of(p, task_.item, list, task_.kv_head, index);
  }

  int count = 0;

 private:
  const Task& task_;
  const Range (&shares_)[kLists];
};

/// From one token of a page to the next.
struct TokenBytes {
  __device__ explicit TokenBytes(const Attend& p)
      : keys(p.is_dense ? p.layouts[kExactList].keys.token_bytes : 2 * p.key_dim),
        values(p.is_dense ? p.layouts[kExactList].values.token_bytes : 2 * p.value_dim) {}

  std::int64_t keys;
  std::int64_t values;
};

/// The positions that every row sees, and with no more than a scale.
__device__ inline Range plain_positions(const Task& task) {
  const bool has_rules = !(task.p.scale > 0) || task.p.softcap > 0 || task.item.mask != nullptr;
  return {task.visible(task.end_row - 1).begin, has_rules ? -1 : task.visible(task.first_row).end};
}

/// Turns products into scores, for `count` tokens from `position` on that need more than a positive scale.
template <int kCount>
__device__ void apply_rules(const Task& task, int first_row, int position, int count, float (&scores)[kCount]) {
  const Attend& p = task.p;
  const int first = position + 2 * place_in_quad();
  const auto row = [&](int half) { return min(first_row + 8 * half, task.end_row - 1); };
  Range seen[2];
  for (int half = 0; half < 2; ++half) {
    const Range visible = task.visible(row(half));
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
  for (int i = 0; i < kCount; ++i) scores[i] = is_seen(i) ? scores[i] : -INFINITY;
  if (task.item.mask == nullptr) return;

  const std::int64_t offsets[2] = {task.offset(p.mask, row(0)), task.offset(p.mask, row(1))};
  // The scores take turns in the first four registers, which keeps this rare code short.
#pragma unroll 1
  for (int column = 0; column < 2 * kCount; column += 8) {
    float done[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      done[i] = scores[i] == -INFINITY ? -INFINITY : task.masked(scores[i], offsets[i / 2], first + column + i % 2);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = i < kCount - 4 ? scores[(i + 4) % kCount] : done[i % 4];
  }
}

/// Leaves the weights in `packed`, as first operands. The scores are these times `scale`, which is positive. If a
/// reference rises, `rescale(factors)` must multiply the sums of the two rows.
template <typename T, int kCount, typename Rescale>
__device__ void weigh(const float (&scores)[kCount], float scale, Weights (&weights)[2],
                      unsigned (&packed)[kCount / 8][4], Rescale rescale) {
  float tops[2] = {-INFINITY, -INFINITY};
#pragma unroll
  for (int i = 0; i < kCount; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i]);
  if (__any_sync(kAllLanes, is_outgrown(weights[0], tops[0] * scale) || is_outgrown(weights[1], tops[1] * scale))) {
    const float factors[2] = {raise_reference(weights[0], tops[0] * scale),
                              raise_reference(weights[1], tops[1] * scale)};
    rescale(factors);
  }
#pragma unroll
  for (int pair = 0; pair < kCount / 2; ++pair) {
    Weights& row = weights[pair % 2];
    const float x = fast_exp2(fmaf(scores[2 * pair], scale, -row.reference));
    const float y = fast_exp2(fmaf(scores[2 * pair + 1], scale, -row.reference));
    row.total += x + y;
    packed[pair / 4][pair % 4] = pack_pair<T>(x, y);
  }
}

template <int kCount>
__device__ void multiply_rows(float (&sums)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= factors[i / 2 % 2];
}

/// Calls `visit(index, x, y)` for the lane's pairs of one of its rows, among sums that begin at column `first`.
template <int kCount, typename Visit>
__device__ void for_each_pair(const Attend& p, const float (&sums)[kCount], int half, int first, Visit visit) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float* pair = &sums[4 * i + 2 * half];
    if (first + 8 * i < p.value_dim) visit(first / 2 + 4 * i + place_in_quad(), pair[0], pair[1]);
  }
}

/// `for_all_pairs(visit)` does the last for all of the row's sums.
template <typename T, typename Pairs>
__device__ void write_row(const Task& task, int row, Weights weights, bool writes_weights, Pairs for_all_pairs) {
  const Attend& p = task.p;
  weights.total = quad_sum(weights.total);
  if (row >= task.end_row) return;
  writes_weights = writes_weights && place_in_quad() == 0;
  if (task.item.splits > 1) {
    auto* partial = reinterpret_cast<float2*>(partial_row(task, row, weights, writes_weights));
    for_all_pairs([&](int index, float x, float y) { partial[index] = {x, y}; });
    return;
  }
  FinalRow result(p, task.item, task.kv_head, row);
  result.weigh(weights, writes_weights);
  float probe = result.factor;
  for_all_pairs([&](int index, float x, float y) {
    static_cast<unsigned*>(result.data)[index] = pack_pair<T>(x * result.factor, y * result.factor);
    probe += x + y;
  });
  if (p.suspicion != nullptr && !isfinite(probe)) *p.suspicion = 1;
}

}  // namespace longfold::cuda::prefill
