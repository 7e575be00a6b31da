// One head of one side of the caller's own tensor, 64 tokens at a time.
#if defined(LONGFOLD_CPU_DENSE_SIDE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_DENSE_SIDE_INL_H
#undef LONGFOLD_CPU_DENSE_SIDE_INL_H
#else
#define LONGFOLD_CPU_DENSE_SIDE_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>
#include <utility>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/attention/products-inl.h"
#include "backends/cpu/attention/row_codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Rows that a codec can read are used where they lie, if few blocks of queries want them. Otherwise the page is first
/// copied, as panels of f32.
class DenseSide {
 public:
  static std::size_t scratch_floats(int dim) {
    return std::size_t{core::kPageTokens + kLanes} * core::round_up(dim, kPanelColumns);
  }

  DenseSide(const core::SideFormat& format, core::Strides strides, const AttendTask& task, float* scratch)
      : format_(format),
        is_keys_(format.side == core::Side::kKeys),
        blocks_(is_keys_ ? task.foreign.keys : task.foreign.values),
        indices_(task.foreign.indices),
        token_step_(strides.token * static_cast<std::int64_t>(size_of(format.dtype))),
        element_step_(strides.dim * static_cast<std::int64_t>(size_of(format.dtype))),
        head_offset_(task.kv_head * strides.head * static_cast<std::int64_t>(size_of(format.dtype))),
        padded_dim_(core::round_up(format.dim, kPanelColumns)),
        has_codec_(blocks_ != Blocks::kNone ||
                   (is_float(format.dtype) && strides.dim == 1 && format.dim == padded_dim_)),
        copy_{scratch, kPanelColumns, kPanelColumns * (is_keys_ ? padded_dim_ : core::kPageTokens)} {
    row_bytes_ = strides.dim == 1 ? format.dim * element_step_ : 0;
    if (blocks_ != Blocks::kNone) with_rows([&](auto rows) { row_bytes_ = rows.bytes_of(format.dim); });
    is_one_stretch_ = token_step_ == task.heads * row_bytes_;
    if (task.heads > 1) share_offset_ = task.kv_head * row_bytes_ * core::kPageTokens - head_offset_;
  }

  /// `readers` blocks of rows see the page.
  void open(const core::Span& span, const core::Span& next, int readers) {
    count_ = span.count;
    is_copied_ = false;
    is_in_place = has_codec_ && readers < kBlocksWorthACopy;
    for_each_row(span, core::kPageTokens, [&](int slot, std::byte* row) { rows_[slot] = row; });
    if (is_in_place && is_one_stretch_) {
      for_each_row(next, 1, [&](int, std::byte* row) {
        ahead = {reinterpret_cast<std::uintptr_t>(row) + share_offset_, readers};
      });
      return;
    }
    ahead = {reinterpret_cast<std::uintptr_t>(copy_.data), core::kPageTokens * readers};  // It all but stands still.
    for_each_row(next, row_bytes_ > 0 ? next.count : 0, [&](int, const std::byte* row) {
      for (std::int64_t at = 0; at < row_bytes_; at += kLineBytes) hwy::Prefetch(row + at);
      hwy::Prefetch(row + row_bytes_ - 1);
    });
  }

  /// Calls body(rows) with the `CodedRows` of the open page. The last token also stands in the slots after it.
  template <typename Body>
  HWY_INLINE void with_rows(const Body& body) const {
    if (blocks_ == Blocks::kQ8) return body(CodedRows<Q8Codec>{rows_});
    if (blocks_ == Blocks::kQ4) return body(CodedRows<Q4Codec>{rows_});
    with_elements(format_.dtype, nullptr, [&]<typename T>(T*) HWY_ATTR { body(CodedRows<PlainCodec<T>>{rows_}); });
  }

  /// [dim][token] for keys, and [token][dim] for values.
  Panels<float> copy() {
    if (!std::exchange(is_copied_, true)) is_keys_ ? copy_keys() : copy_values();
    return copy_;
  }

  Lookahead ahead;
  bool is_in_place = false;
  bool is_finite = true;  ///< Of values that were copied.

 private:
  static constexpr int kBlocksWorthACopy = 4;

  template <typename Visit>
  HWY_INLINE void for_each_row(const core::Span& span, int slots, const Visit& visit) const {
    std::byte* head = span.side(format_.side).host() + head_offset_;
    const std::int64_t step = token_step_;
    const int last = span.count - 1;
    if (indices_ == nullptr) {
      for (int slot = 0; slot < slots; ++slot) visit(slot, head + std::min(slot, last) * step);
      return;
    }
    const std::int32_t* indices = indices_ + span.position;
    for (int slot = 0; slot < slots; ++slot) visit(slot, head + std::max(indices[std::min(slot, last)], 0) * step);
  }

  /// Calls body(first token, rows) for each `kLanes` tokens. Those that no codec reads go through the scratch.
  template <typename Body>
  HWY_INLINE void for_each_group(const Body& body) const {
    for (int first = 0; first < count_; first += kLanes) {
      if (has_codec_) {
        with_rows([&](auto rows) HWY_ATTR { body(first, rows.from(first)); });
        continue;
      }
      float* scratch = copy_.data + core::kPageTokens * padded_dim_;
      const std::byte* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        read_row(format_.dtype, rows_[first + i], element_step_, format_.dim, scratch + i * padded_dim_);
        rows[i] = reinterpret_cast<const std::byte*>(scratch + i * padded_dim_);
      }
      body(first, CodedRows<PlainCodec<float>>{rows});
    }
  }

  HWY_NOINLINE void copy_keys() const {
    const Panels<float> to = copy_;
    for_each_group([to, dim = format_.dim](int first, auto rows) HWY_ATTR {
      for (int j = 0; j < dim; j += kLanes) {
        const auto row = [&](int i) HWY_ATTR { return rows.from(i).template strip<kLanes>(j).vector(0); };
        transpose_block(row, to.at(j, first), kPanelColumns);
      }
    });
  }

  HWY_NOINLINE void copy_values() {
    const Panels<float> to = copy_;
    auto any_odd = hn::MaskFalse(kFloats);
    for_each_group([&any_odd, to, dim = format_.dim](int first, auto rows) HWY_ATTR {
      for (int j = 0; j < dim; j += kLanes) {
        auto strip = rows.template strip<kLanes>(j);
        float* panel = to.at(first, j);
        for (int i = 0; i < kLanes; ++i, strip.next_row()) {
          const Floats vector = strip.vector(0);
          any_odd = hn::Or(any_odd, hn::Not(hn::IsFinite(vector)));
          store(vector, panel + i * kPanelColumns);
        }
      }
    });
    is_finite = hn::AllFalse(kFloats, any_odd);
  }

  const core::SideFormat& format_;
  bool is_keys_;
  Blocks blocks_;
  const std::int32_t* indices_;
  std::int64_t token_step_;  ///< In bytes, like the next two.
  std::int64_t element_step_;
  std::int64_t head_offset_;
  int padded_dim_;
  bool has_codec_;
  Panels<float> copy_;
  std::int64_t row_bytes_;         ///< Zero if the elements lie apart.
  bool is_one_stretch_;            ///< Whether the task's heads of a page are all of a stretch of memory.
  std::int64_t share_offset_ = 0;  ///< From this head's first row to the part of that stretch which it fetches.

  std::byte* rows_[core::kPageTokens];
  int count_ = 0;
  bool is_copied_ = false;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
