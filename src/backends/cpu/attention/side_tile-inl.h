// Brings one head of one side of a page into the form that the products take.
#if defined(LONGFOLD_CPU_SIDE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_SIDE_TILE_INL_H
#undef LONGFOLD_CPU_SIDE_TILE_INL_H
#else
#define LONGFOLD_CPU_SIDE_TILE_INL_H
#endif

#include <algorithm>

#include "backends/cpu/attention/code_products-inl.h"
#include "backends/cpu/backend.h"
#include "formats/quad_layout.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// One head of a page.
struct PageHead {
  const core::Span* span;
  int kv_head;
};

/// A page that few blocks of rows read is used where it lies. Otherwise it is first copied, in the order in which a
/// product reads it: exact elements as panels of f32, and codes as their levels.
class SideTile {
 public:
  static std::size_t scratch_floats(int dim) {
    return std::size_t{core::kPageTokens} * core::round_up(dim, std::max(kPanelColumns, kStripColumns));
  }

  SideTile(const core::SideFormat& side, int blocks, float* scratch)
      : format(side),
        stages(side.stages()),
        layout(side, kPacking),
        is_keys_(side.side == core::Side::kKeys),
        is_copied_(blocks >= blocks_worth_a_copy()),
        gains_offset_(layout.tail_offset + side.gains_offset()),
        head_stride_(head_stride(side)),
        padded_dim_(core::round_up(side.dim, kPanelColumns)),
        copy_{scratch, kPanelColumns, kPanelColumns * (is_keys_ ? padded_dim_ : core::kPageTokens)} {
    ahead.passes = is_copied_ && !stages.empty() ? blocks + 1 : blocks;
    if (layout.stages[1].low.first_bit != 0) ahead.passes *= 2;  // The stages read the same bytes.
    for (int stage = 0; stage < std::ssize(stages); ++stage) shapes_[stage] = {layout, stage, stages[stage].grid};
    if (stages.empty()) return;
    ahead.share = kProductsShare;
    const auto by_products = static_cast<int>(layout.stages[0].scales_offset) / kLineBytes * ahead.share;
    const int rest = static_cast<int>(layout.head_bytes) + kLineBytes - 1 - by_products;
    pause_bytes_ = core::ceil_div(rest, kPauses * blocks * static_cast<int>(stages.size()));
  }

  /// The work on `head` fetches `later`.
  void open(PageHead head, PageHead later) {
    head_ = address_of(head);
    ahead.next = reinterpret_cast<std::uintptr_t>(address_of(later));
    if (stages.empty()) {
      if (is_copied_) copy_page(head.span->count);
      return;
    }
    for (int stage = 0; is_copied_ && stage < std::ssize(stages); ++stage) {
      with_packed_levels(shapes_[stage], part<std::uint8_t>(0),
                         [&](auto packed) HWY_ATTR { unpacked(stage).fill(packed, ahead); });
    }
  }

  /// Keeps memory busy outside the products over codes. A block calls it `kPauses` times for each stage.
  HWY_INLINE void fetch_in_pause() { ahead.fetch_at_once(pause_bytes_); }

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

  template <int kRows>
  void multiply_codes(int stage, Rows<std::int32_t> pairs, std::int32_t* products) {
    const auto multiply = [&](auto levels) HWY_ATTR { multiply_levels<kRows>(pairs, levels, ahead, products); };
    if (is_copied_) return multiply(unpacked(stage));
    if constexpr (kHasShuffles) with_packed_levels(shapes_[stage], part<std::uint8_t>(0), multiply);
  }
  const hwy::bfloat16_t* scales(int stage) const { return part<hwy::bfloat16_t>(layout.stages[stage].scales_offset); }
  const hwy::bfloat16_t* mean() const { return part<hwy::bfloat16_t>(layout.tail_offset); }
  const std::byte* gains() const { return head_ + gains_offset_; }
  const std::uint8_t* basis_rows() const { return part<std::uint8_t>(layout.tail_offset); }

  const core::SideFormat& format;
  const std::span<const core::Stage> stages;
  const core::QuadLayout layout;
  Lookahead ahead;

 private:
  /// Without them, looking levels up takes many instructions, and gains nothing from sharing a loop with the products.
  static constexpr bool kHasShuffles = HWY_TARGET != HWY_SSE2;

  /// Of each line of codes. The products take about this share of the time.
  static constexpr int kProductsShare = 44;
  static constexpr int kPauses = 3;

  std::byte* address_of(PageHead head) const {
    return head.span->side(format.side).host() + head.kv_head * head_stride_;
  }

  int blocks_worth_a_copy() const {
    if (stages.empty()) return 8;
    if (!kHasShuffles) return 1;
    return layout.stages[0].low.pitch == 2 ? 2 : 3;  // Codes of two or three bits cost the most to read.
  }

  template <typename T>
  T* part(std::size_t offset) const {
    return reinterpret_cast<T*>(head_ + offset);
  }
  template <typename T>
  Panels<T> page() const {
    return {part<T>(0), is_keys_ ? core::kPageTokens : format.dim};
  }

  UnpackedLevels unpacked(int stage) const {
    const int levels = core::kPageTokens * core::round_up(format.dim, kStripColumns);
    return {shapes_[stage], reinterpret_cast<std::uint16_t*>(copy_.data) + stage * levels};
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

  bool is_keys_;
  bool is_copied_;
  int pause_bytes_ = 0;
  std::size_t gains_offset_;
  std::int64_t head_stride_;
  int padded_dim_;
  Panels<float> copy_;
  CodeShape shapes_[core::kMaxStages];
  std::byte* head_ = nullptr;
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
