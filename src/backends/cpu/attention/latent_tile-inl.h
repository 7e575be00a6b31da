// Turns one head of a page's keys into rows of f32, where the keys are also the values.
#if defined(LONGFOLD_CPU_LATENT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_LATENT_TILE_INL_H
#undef LONGFOLD_CPU_LATENT_TILE_INL_H
#else
#define LONGFOLD_CPU_LATENT_TILE_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "backends/cpu/attention/page_gains.h"
#include "backends/cpu/attention/products-inl.h"
#include "backends/cpu/attention/rotation-inl.h"
#include "backends/cpu/backend.h"
#include "formats/quad_layout.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Quantized keys have one stage and no basis. Their rows stay in its rotated space, with the page's mean and gains.
class LatentTile {
 public:
  /// `scratch` has room for a `SideTile` of the keys.
  LatentTile(const core::SideFormat& keys, float* scratch)
      : format_(keys), layout_(keys, kPacking), gains_(keys), rows_{scratch, core::round_up(keys.dim, kPanelColumns)} {
    if (!keys.is_quantized()) return;
    const core::Grid& grid = keys.stages()[0].grid;
    for (int code = 0; code < 1 << grid.bits; ++code) {
      levels_.at(code) = static_cast<float>(grid.levels[code]) - static_cast<float>(grid.centre());
    }
  }

  /// [token][dim]
  Panels<float> open(const core::Span& span, int kv_head) {
    std::byte* head = span.keys.host() + kv_head * head_stride(format_);
    for (int token = 0; token < core::kPageTokens; ++token) std::fill(row(token) + format_.dim, row(token + 1), 0.0F);
    if (!format_.is_quantized()) {
      transpose(head);
      return rows_;
    }
    look_up(head);
    scale_and_centre(head, span.count);
    gains_.take(head + layout_.tail_offset + format_.gains_offset());
    if (gains_.is_listed()) {
      apply_listed_gains(span.count);
    } else {
      apply_all_gains(span.count);
    }
    return rows_;
  }

 private:
  float* row(int token) const { return rows_.at(token, 0); }

  HWY_NOINLINE void transpose(std::byte* head) const {
    with_elements(format_.dtype, head, [&]<typename T>(T* elements) HWY_ATTR {
      HWY_ALIGN float channel[core::kPageTokens];
      for (int j = 0; j < format_.dim; ++j) {
        for (int token = 0; token < core::kPageTokens; token += kLanes) {
          store(load(elements + j * core::kPageTokens + token), channel + token);
        }
        for (int token = 0; token < core::kPageTokens; ++token) row(token)[j] = channel[token];
      }
    });
  }

  /// A token's row is written in order, so that its cache lines are filled one after the other.
  HWY_NOINLINE void look_up(const std::byte* head) const {
    const core::QuadLayout::StageParts parts = layout_.stages[0];
    for (int token = 0; token < core::kPageTokens; ++token) {
      const auto quad = [&](const core::QuadLayout::Plane& plane, int slice) {
        const std::byte* word = head + plane.offset + 4 * (plane.row_of(slice) * core::kPageTokens + token);
        return core::read_as<std::uint32_t>(word) >> plane.shift_of(slice) & 0x01010101U * ((1U << plane.width) - 1);
      };
      float* target = row(token);
      for (int slice = 0; slice < layout_.slices; ++slice) {
        std::uint32_t codes = quad(parts.low, slice);
        if (parts.high.width > 0) codes |= quad(parts.high, slice) << parts.low.width;
        for (int i = 0; i < 4; ++i, codes >>= 8) *target++ = levels_[codes & 0xFF];
      }
    }
  }

  HWY_NOINLINE void scale_and_centre(const std::byte* head, int tokens) const {
    const auto* scales = reinterpret_cast<const hwy::bfloat16_t*>(head + layout_.stages[0].scales_offset);
    const auto* mean = reinterpret_cast<const hwy::bfloat16_t*>(head + layout_.tail_offset);
    for (int j = 0; j < format_.dim; j += kLanes) {
      const Floats centre = load_first(mean + j, format_.dim - j);
      for (int token = 0; token < tokens; ++token) {
        float* at = row(token) + j;
        store(hn::MulAdd(load(at), splat(hwy::F32FromBF16(scales[token])), centre), at);
      }
    }
  }

  HWY_NOINLINE void apply_all_gains(int tokens) const {
    const core::Rotation& rotation = format_.stages()[0].rotation;
    rotate_rows(rotation, Direction::kUndo, row(0), tokens, rows_.row_stride);
    for (int token = 0; token < tokens; ++token) {
      float* at = row(token);
      for (int j = 0; j < format_.dim; j += kLanes) store(hn::Mul(load(at + j), load(&gains_.factors[j])), at + j);
    }
    rotate_rows(rotation, Direction::kApply, row(0), tokens, rows_.row_stride);
  }

  /// The rotated unit vectors of the channels are orthogonal, so each gain scales a row's part along its own.
  HWY_NOINLINE void apply_listed_gains(int tokens) const {
    const int dim = format_.dim;
    for (int i = 0; i < gains_.count; ++i) {
      const float* column = format_.quantizer->columns().data() + gains_.channels[i] * dim;
      for (int token = 0; token < tokens; ++token) {
        float* at = row(token);
        Floats part = hn::Zero(kFloats);
        for (int j = 0; j < dim; j += kLanes) part = hn::MulAdd(load_first(column + j, dim - j), load(at + j), part);
        part = hn::Mul(hn::SumOfLanes(kFloats, part), splat(gains_.excesses[i]));
        for (int j = 0; j < dim; j += kLanes) {
          store(hn::MulAdd(load_first(column + j, dim - j), part, load(at + j)), at + j);
        }
      }
    }
  }

  const core::SideFormat& format_;
  core::QuadLayout layout_;
  PageGains gains_;
  Panels<float> rows_;
  std::array<float, 256> levels_{};  ///< By code, less the grid's centre.
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
