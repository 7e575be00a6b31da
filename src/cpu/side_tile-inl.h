// Brings one head of one side of a page into the form that the products take.
#if defined(LONGFOLD_CPU_SIDE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_SIDE_TILE_INL_H
#undef LONGFOLD_CPU_SIDE_TILE_INL_H
#else
#define LONGFOLD_CPU_SIDE_TILE_INL_H
#endif

#include <algorithm>

#include "core/quad_layout.h"
#include "cpu/backend.h"
#include "cpu/code_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// A page is used where it lies. The caller's tensors, and an exact page that many blocks of rows read, are first
/// copied into panels of f32, which a product reads from end to end.
class SideTile {
 public:
  static std::size_t scratch_floats(const core::SideFormat& side) {
    return std::size_t{core::kPageTokens + kLanes} * core::round_up(side.dim, kPanelColumns);
  }

  SideTile(const core::SideFormat& side, int blocks, float* scratch)
      : format(side),
        stages(side.stages()),
        layout(side),
        ahead{.passes = blocks},
        is_keys_(side.side == core::Side::kKeys),
        is_copied_(side.dense || (stages.empty() && blocks >= kBlocksWorthACopy)),
        bytes_(head_bytes(side)),
        padded_dim_(core::round_up(side.dim, kPanelColumns)),
        copy_{scratch, kPanelColumns, kPanelColumns * (is_keys_ ? padded_dim_ : core::kPageTokens)} {
    for (int stage = 0; stage < std::ssize(stages); ++stage) codes_[stage] = {layout, stage, stages[stage].grid};
  }

  void open(const core::Span& span, const core::Span& next, int kv_head) {
    if (format.dense) {
      ahead.next = reinterpret_cast<std::uintptr_t>(copy_.data);
      copy_tensor(span, *format.dense, kv_head);
      return;
    }
    head_ = span.side(format.side).host() + kv_head * bytes_;
    const std::byte* next_head = next.side(format.side).host() + kv_head * bytes_;
    ahead.next = reinterpret_cast<std::uintptr_t>(next_head);
    if (is_copied_) copy_page(span.count);
    if (stages.empty()) return;
    for (std::size_t at = layout.stages[0].scales_offset; at < bytes_; at += kLineBytes) hwy::Prefetch(next_head + at);
  }

  /// Calls body(panels) with an exact side: [dim][token] for keys, and [token][dim] for values.
  template <typename Body>
  HWY_INLINE void with_panels(const Body& body) const {
    if (is_copied_ || format.dtype == DType::kF32) {
      body(is_copied_ ? copy_ : page<float>());
    } else if (format.dtype == DType::kF16) {
      body(page<hwy::float16_t>());
    } else {
      body(page<hwy::bfloat16_t>());
    }
  }
  const Panels<float>& copy() const { return copy_; }

  template <int kRows>
  void multiply_codes(int stage, Rows<std::int32_t> pairs, std::int32_t* products) {
    codes_[stage].multiply<kRows>(pairs, head_, ahead, products);
  }
  const hwy::bfloat16_t* scales(int stage) const { return part<hwy::bfloat16_t>(layout.stages[stage].scales_offset); }
  const hwy::bfloat16_t* mean() const { return part<hwy::bfloat16_t>(layout.tail_offset); }
  const std::uint8_t* basis_rows() const { return part<std::uint8_t>(layout.tail_offset); }

  const core::SideFormat& format;
  const std::span<const core::Stage> stages;
  const core::QuadLayout layout;
  Lookahead ahead;
  bool is_finite = true;  ///< Only the values of a caller's tensor may not be.

 private:
  static constexpr int kBlocksWorthACopy = 8;

  template <typename T>
  T* part(std::size_t offset) const {
    return reinterpret_cast<T*>(head_ + offset);
  }
  template <typename T>
  Panels<T> page() const {
    return {part<T>(0), is_keys_ ? core::kPageTokens : format.dim};
  }

  HWY_NOINLINE void copy_page(int tokens) const {
    with_elements(format.dtype, head_, [&]<typename T>(T*) HWY_ATTR {
      const Panels<T> from = page<T>();
      const Panels<float> to = copy_;
      const int rows = is_keys_ ? format.dim : tokens;
      const int columns = is_keys_ ? tokens : format.dim;
      for (int column = 0; column < columns; column += kPanelColumns) {
        for (int row = 0; row < rows; ++row) {
          for (int i = 0; i < kPanelColumns; i += kLanes) store(load(from.at(row, column) + i), to.at(row, column) + i);
        }
      }
    });
  }

  HWY_NOINLINE void copy_tensor(const core::Span& span, core::Strides strides, int kv_head) {
    const auto size = static_cast<std::int64_t>(size_of(format.dtype));
    std::byte* source = span.side(format.side).host() + kv_head * strides.head * size;
    const int dim = format.dim;
    const Panels<float> to = copy_;
    float* rows = to.data + core::kPageTokens * padded_dim_;
    const auto read_token = [&](int token, float* row) HWY_ATTR {
      read_row(format.dtype, source + token * strides.token * size, strides.dim * size, dim, row);
    };
    if (!is_keys_) {
      auto any_odd = hn::MaskFalse(kFloats);
      for (int token = 0; token < span.count; ++token) {
        read_token(token, rows);
        for (int j = 0; j < dim; j += kLanes) {
          any_odd = hn::Or(any_odd, hn::Not(hn::IsFinite(load(rows + j))));
          store(load(rows + j), to.at(token, j));
        }
      }
      is_finite = hn::AllFalse(kFloats, any_odd);
      return;
    }
    for (int first = 0; first < span.count; first += kLanes) {
      for (int i = 0; i < kLanes; ++i) read_token(std::min(first + i, span.count - 1), rows + i * padded_dim_);
      for (int j = 0; j < dim; j += kLanes) {
        transpose_block([&](int i) HWY_ATTR { return load(rows + i * padded_dim_ + j); }, to.at(j, first),
                        kPanelColumns);
      }
    }
  }

  bool is_keys_;
  bool is_copied_;
  std::size_t bytes_;
  int padded_dim_;
  Panels<float> copy_;
  CodeMatrix codes_[core::kMaxStages];
  std::byte* head_ = nullptr;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
