// Joins partial results: those of a call's own splits, and those that a caller brings.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/parallel.h"
#include "ops/strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention/merge.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/runtime/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// sum = weight * term, plus what it held unless `is_first`. The two may be the same.
void accumulate(float* sum, bool is_first, float weight, const float* term, int dim) {
  for (int j = 0; j < dim; j += kLanes) {
    store(hn::MulAdd(load(term + j), splat(weight), is_first ? hn::Zero(kFloats) : load(sum + j)), sum + j);
  }
}

void merge_partials(const core::AttendCall& call, const AttendTask& task, float* partials, int count,
                    std::size_t stride) {
  const int dim = call.value_dim();
  const core::AttendItem& item = *task.item;
  const core::Channels& channels = call.channels;
  const auto partial = [&](int split) { return Partial(partials + split * stride, task.rows, dim); };
  for (int row = 0; row < task.rows; ++row) {
    const auto [query, head] = task.query_and_head(row, call.group());
    const float sink = call.sink_logits.empty() ? -INFINITY : call.sink_logits[head] * kLog2E;
    float top = sink;
    for (int split = 0; split < count; ++split) top = std::max(top, partial(split).tops[row]);
    if (top == -INFINITY) top = 0;

    float of_keys = 0;
    float* merged = partial(0).sums + row * Partial::stride(dim);
    for (int split = 0; split < count; ++split) {
      const float weight = std::exp2(partial(split).tops[row] - top);
      of_keys += weight * partial(split).totals[row];
      accumulate(merged, split == 0, weight, partial(split).sums + row * Partial::stride(dim), dim);
    }
    const int first_channel = task.kv_head * dim;
    for (int j = 0; j < dim && !channels.value_scale.empty(); ++j) merged[j] *= channels.value_scale[first_channel + j];
    for (int j = 0; j < dim && !channels.value_bias.empty(); ++j)
      merged[j] += of_keys * channels.value_bias[first_channel + j];

    const float total = of_keys + std::exp2(sink - top);
    write_row(merged, total == 0 ? 0 : 1 / total, dim, item.out.dtype(), core::row_of(item.out, query, head));
    if (item.lse) core::write_as(core::row_of(*item.lse, query, head), top / kLog2E + std::log(total));
  }
}

void merge_rows(const core::MergeCall& call, std::int64_t begin, std::int64_t end) {
  const Tensor& out = call.result.out;
  const auto dim = static_cast<int>(out.shape()[1]);
  HWY_ALIGN float term[core::kMaxDim];
  HWY_ALIGN float sum[core::kMaxDim];
  for (std::int64_t row = begin; row < end; ++row) {
    const auto lse_of = [&](const Attention& part) { return core::read_as<float>(core::row_of(part.lse, row)); };
    float top = -INFINITY;
    for (const Attention& part : call.parts) top = std::max(top, lse_of(part));
    float total = 0;
    std::fill_n(sum, Partial::stride(dim), 0.0F);
    for (const Attention& part : call.parts) {
      if (lse_of(part) == -INFINITY) continue;
      const float weight = std::exp(lse_of(part) - top);
      read_row(part.out.dtype(), core::row_of(part.out, row), core::byte_stride(part.out, 1), dim, term);
      accumulate(sum, false, weight, term, dim);
      total += weight;
    }
    write_row(sum, total == 0 ? 0 : 1 / total, dim, out.dtype(), core::row_of(out, row));
    core::write_as(core::row_of(call.result.lse, row), top + std::log(total));
  }
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(merge_partials);
HWY_EXPORT(merge_rows);

void merge_partials(const core::AttendCall& call, const AttendTask& task, float* partials, int count,
                    std::size_t stride) {
  HWY_DYNAMIC_DISPATCH(merge_partials)(call, task, partials, count, stride);
}

void merge(const core::MergeCall& call) {
  constexpr std::int64_t kRowsAtOnce = 256;
  const std::int64_t rows = call.result.out.shape()[0];
  parallel_for(core::ceil_div(rows, kRowsAtOnce), call.result.out.size() * std::ssize(call.parts), [&](std::int64_t i) {
    HWY_DYNAMIC_DISPATCH(merge_rows)(call, i * kRowsAtOnce, std::min((i + 1) * kRowsAtOnce, rows));
  });
}

}  // namespace longfold::cpu
#endif
