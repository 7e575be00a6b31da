// Fills pages. The encoder puts one token in each lane, so that rotation and the search for a step are all vertical.
#include <algorithm>
#include <cstring>

#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/parallel.h"
#include "backends/cpu/runtime/scratch.h"
#include "formats/quad_layout.h"
#include "ops/strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention/write.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention/page_strips-inl.h"
#include "backends/cpu/attention/rotation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

using core::kPageTokens;

std::byte* source_head(const core::WriteCall& call, const core::WriteJob& job, int head) {
  const auto packed = static_cast<std::int64_t>(size_of(call.format.dtype)) * kPageTokens * call.format.dim;
  return job.source_page.host() + head * call.source_head_stride.value_or(packed);
}

/// Reads one token of a job, rounded to the format's type.
void read_token(const core::WriteCall& call, const core::WriteJob& job, int head, int token, float* row) {
  const core::SideFormat& format = call.format;
  if (call.source == nullptr) {
    const ExactStrides strides(format);
    std::byte* page = source_head(call, job, head);
    read_row(format.dtype, page + token * strides.token, static_cast<std::int64_t>(strides.dim), format.dim, row);
    return;
  }
  const Tensor& source = *call.source;
  read_row(source.dtype(), core::row_of(source, job.source_token + token, head), core::byte_stride(source, 2),
           format.dim, row);
  if (source.dtype() == format.dtype || format.dtype == DType::kF32) return;
  HWY_ALIGN std::byte rounded[2 * core::kMaxDim];
  write_row(row, 1, format.dim, format.dtype, rounded);
  read_row(format.dtype, rounded, 2, format.dim, row);
}

/// Reads a token into each lane of a strip, which has room for a whole number of vectors of dimensions.
void read_strip(const core::WriteCall& call, const core::WriteJob& job, int head, int first, float* strip) {
  const core::SideFormat& format = call.format;
  if (call.source == nullptr && format.side == core::Side::kKeys) {
    with_elements(format.dtype, source_head(call, job, head), [&](const auto* keys) HWY_ATTR {
      for (int j = 0; j < format.dim; ++j) store(load(keys + j * kPageTokens + first), strip + j * kLanes);
    });
    return;
  }
  thread_local Scratch<float> scratch;
  const int stride = core::round_up(format.dim, kLanes);
  float* rows = scratch.get(kLanes * stride);
  for (int i = 0; i < kLanes; ++i) read_token(call, job, head, first + i, rows + i * stride);
  rows_to_lanes(rows, kLanes, stride, format.dim, strip, kLanes);
}

void store_exact(const core::WriteCall& call, const core::WriteJob& job, int head, std::byte* page) {
  const core::SideFormat& format = call.format;
  const ExactStrides strides(format);
  HWY_ALIGN float row[core::kMaxDim];
  HWY_ALIGN std::byte elements[4 * core::kMaxDim];
  int token = 0;
  for (; format.side == core::Side::kKeys && token + kLanes <= job.count; token += kLanes) {
    thread_local Scratch<float> scratch;
    float* strip = scratch.get(kLanes * core::round_up(format.dim, kLanes));
    read_strip(call, job, head, token, strip);
    with_elements(format.dtype, page, [&](auto* keys) HWY_ATTR {
      for (int j = 0; j < format.dim; ++j)
        store_first(load(strip + j * kLanes), keys + j * kPageTokens + job.slot + token, kLanes);
    });
  }
  for (; token < job.count; ++token) {
    std::byte* target = page + (job.slot + token) * strides.token;
    read_token(call, job, head, token, row);
    write_row(row, 1, format.dim, format.dtype, format.side == core::Side::kKeys ? elements : target);
    if (format.side == core::Side::kValues) continue;
    with_elements(format.dtype, elements, [&](const auto* typed) {
      for (int j = 0; j < format.dim; ++j) std::memcpy(target + j * strides.dim, typed + j, sizeof *typed);
    });
  }
}

/// A grid with half() positive values, rounding a vector of magnitudes at a time. kHalf is zero for a uniform grid.
template <int kHalf>
class Rounder {
 public:
  explicit Rounder(const core::Grid& grid)
      : last_index_(static_cast<float>(grid.half() - 1)), first_(grid.magnitude(0)) {
    for (int k = 1; k < kHalf; ++k) {
      thresholds_[k] = grid.threshold(k);
      magnitudes_[k] = grid.magnitude(k);
    }
  }

  /// The k of the nearest `Grid::magnitude(k)`.
  HWY_INLINE Floats index(Floats steps) const {
    if constexpr (kHalf == 0) return hn::Floor(hn::Min(steps, splat(last_index_)));
    Floats index = hn::Zero(kFloats);
    for (int k = 1; k < kHalf; ++k)
      index = hn::IfThenElse(hn::Ge(steps, splat(thresholds_[k])), splat(static_cast<float>(k)), index);
    return index;
  }

  HWY_INLINE Floats magnitude(Floats steps) const {
    if constexpr (kHalf == 0) return hn::Add(index(steps), splat(0.5F));
    Floats nearest = splat(first_);
    for (int k = 1; k < kHalf; ++k)
      nearest = hn::IfThenElse(hn::Ge(steps, splat(thresholds_[k])), splat(magnitudes_[k]), nearest);
    return nearest;
  }

 private:
  float last_index_;
  float first_;
  float thresholds_[kHalf + 1] = {};
  float magnitudes_[kHalf + 1] = {};
};

HWY_INLINE Floats divide_or_zero(Floats a, Floats b) { return hn::IfThenElseZero(hn::Gt(b, splat(0)), hn::Div(a, b)); }

class PageEncoder : public PageStrips {
 public:
  PageEncoder(const core::SideFormat& format, std::byte* page)
      : PageStrips(format.dim), format_(format), dim_(format.dim), layout_(format, kPacking), page_(page) {
    thread_local Scratch<std::int32_t> quads;
    quads_ = quads.get(kPageTokens * dim_ / 4);
  }

  void encode() {
    const bool has_bad_keys = format_.side == core::Side::kKeys && clear_bad_keys();
    if (format_.dtype != DType::kF16) make_room();
    std::byte* tail = page_ + layout_.tail_offset;
    if (format_.has_gains()) take_gains(format_, tail + format_.gains_offset());
    for (int index = 0; index < std::ssize(format_.stages()); ++index) {
      const core::Stage& stage = format_.stages()[index];
      for (int s = 0; s < kStrips; ++s) rotate_strip(stage.rotation, strip(s));
      if (index == 0 && format_.is_centred()) centre(reinterpret_cast<hwy::bfloat16_t*>(tail));
      if (stage.grid.uniform) {
        quantize<0>(index);
      } else if (stage.grid.bits == 2) {
        quantize<2>(index);
      } else if (stage.grid.bits == 3) {
        quantize<4>(index);
      } else {
        quantize<8>(index);
      }
      pack(layout_.stages[index].low, 0);
      pack(layout_.stages[index].high, layout_.stages[index].low.width);
    }
    for (int token = 0; has_bad_keys && token < kPageTokens; ++token) {
      if (is_bad(token)) core::write_as(page_ + layout_.stages[0].scales_offset + 2 * token, core::to_bf16(NAN));
    }
  }

 private:
  struct Choice {
    Floats inverse_step;
    Floats scale;
  };

  /// Returns a power of two for each token, times which its squares are in range, and makes `energy` their sum.
  Floats normalise(int s, Floats peak, Floats& energy) const {
    const Floats norm = hn::IfThenElse(hn::Gt(peak, splat(0x1p50F)), splat(0x1p-64F),
                                       hn::IfThenElse(hn::Lt(peak, splat(0x1p-40F)), splat(0x1p40F), splat(1)));
    if (hn::AllTrue(kFloats, hn::Eq(norm, splat(1)))) return norm;
    energy = hn::Zero(kFloats);
    for (int j = 0; j < dim_; ++j) {
      const Floats y = hn::Mul(coordinate(s, j), norm);
      energy = hn::MulAdd(y, y, energy);
    }
    return norm;
  }

  /// For each token, the step whose grid point makes the smallest angle with it.
  template <int kHalf>
  Choice search(const core::Stage& stage, const Rounder<kHalf>& rounder, int s) const {
    Floats energy = hn::Zero(kFloats);
    Floats peak = hn::Zero(kFloats);
    for (int j = 0; j < dim_; ++j) {
      energy = hn::MulAdd(coordinate(s, j), coordinate(s, j), energy);
      peak = hn::Max(peak, hn::Abs(coordinate(s, j)));
    }
    const Floats norm = normalise(s, peak, energy);
    const Floats size =
        stage.grid.never_clips ? hn::Mul(peak, norm) : hn::Sqrt(hn::Div(energy, splat(static_cast<float>(dim_))));
    Choice best{hn::Zero(kFloats), hn::Zero(kFloats)};
    Floats best_projection = splat(-1);
    for (const float step : stage.grid.steps) {
      const Floats inverse_step =
          divide_or_zero(hn::Mul(norm, splat(1 / step)), hn::IfThenElseZero(hn::Gt(energy, splat(0)), size));
      Floats dot = hn::Zero(kFloats);
      Floats grid_energy = hn::Zero(kFloats);
      for (int j = 0; j < dim_; ++j) {
        const Floats y = hn::Abs(coordinate(s, j));
        const Floats c = rounder.magnitude(hn::Mul(y, inverse_step));
        dot = hn::MulAdd(y, c, dot);
        grid_energy = hn::MulAdd(c, c, grid_energy);
      }
      dot = hn::Mul(dot, norm);
      Floats scale = hn::Div(dot, grid_energy);
      const Floats projection = hn::Mul(dot, scale);
      if (stage.fit == core::Fit::kKeepNorm) scale = hn::Sqrt(hn::Div(energy, grid_energy));
      if (stage.fit == core::Fit::kUnbiased) scale = divide_or_zero(energy, dot);
      const auto better = hn::Gt(projection, best_projection);
      best = {hn::IfThenElse(better, inverse_step, best.inverse_step), hn::IfThenElse(better, scale, best.scale)};
      best_projection = hn::Max(best_projection, projection);
    }
    return {best.inverse_step, hn::Div(best.scale, norm)};
  }

  /// Stores a stage's scales, fills `quads_` with its codes, and leaves the residual in the strips.
  template <int kHalf>
  void quantize(int index) {
    const core::Stage& stage = format_.stages()[index];
    const Rounder<kHalf> rounder(stage.grid);
    const Ints half = hn::Set(kInts, stage.grid.half());
    auto* scales = reinterpret_cast<hwy::bfloat16_t*>(page_ + layout_.stages[index].scales_offset);
    for (int s = 0; s < kStrips; ++s) {
      const Choice choice = search(stage, rounder, s);
      const Floats scale = store_rounded(choice.scale, scales + s * kLanes, kLanes);
      for (int j = 0; j < dim_; ++j) {
        const Floats y = coordinate(s, j);
        const Floats steps = hn::Mul(hn::Abs(y), choice.inverse_step);
        const Ints k = hn::ConvertInRangeTo(kInts, rounder.index(steps));
        put_codes(s, j, hn::Add(half, hn::Xor(k, hn::BroadcastSignBit(hn::BitCast(kInts, y)))));  // ~k = -1 - k
        store(hn::NegMulAdd(scale, hn::CopySignToAbs(rounder.magnitude(steps), y), y), strip(s) + j * kLanes);
      }
    }
  }

  HWY_INLINE void put_codes(int s, int j, Ints codes) {
    if (format_.side == core::Side::kKeys) {
      std::int32_t* quad = quads_ + j / 4 * kPageTokens + s * kLanes;
      hn::StoreU(j % 4 == 0 ? codes : hn::Or(hn::LoadU(kInts, quad), hn::ShiftLeftSame(codes, 8 * (j % 4))), kInts,
                 quad);
      return;
    }
    const hn::Rebind<std::uint8_t, decltype(kInts)> narrow;
    std::uint8_t bytes[kLanes];
    hn::StoreU(hn::DemoteTo(narrow, codes), narrow, bytes);
    for (int i = 0; i < kLanes / 4; ++i) std::memcpy(quads_ + (s * kLanes / 4 + i) * dim_ + j, bytes + 4 * i, 4);
  }

  void pack(core::QuadLayout::Plane plane, int first_bit) {
    if (plane.width == 0) return;
    const std::uint32_t mask = 0x01010101U * ((1U << plane.width) - 1);
    const int columns = layout_.columns;
    auto* words = reinterpret_cast<std::uint32_t*>(page_ + plane.offset);
    if (plane.first_bit == 0) std::fill_n(words, plane.rows * columns, 0);
    for (int slice = 0; slice < layout_.slices; ++slice) {
      std::uint32_t* HWY_RESTRICT row = words + plane.row_of(slice) * columns;
      const std::int32_t* HWY_RESTRICT quads = quads_ + slice * columns;
      const int shift = plane.shift_of(slice);
      for (int c = 0; c < columns; ++c) row[c] |= (static_cast<std::uint32_t>(quads[c]) >> first_bit & mask) << shift;
    }
  }

  const core::SideFormat& format_;
  int dim_;
  core::QuadLayout layout_;
  std::byte* page_;
  std::int32_t* quads_;  ///< [slice][column], a byte for each code.
};

void write_head(const core::WriteCall& call, const core::WriteJob& job, int head) {
  std::byte* page = job.target.host() + head * head_stride(call.format);
  if (!call.format.is_quantized()) {
    store_exact(call, job, head, page);
    return;
  }
  PageEncoder encoder(call.format, page);
  for (int s = 0; s < kStrips; ++s) read_strip(call, job, head, s * kLanes, encoder.strip(s));
  encoder.encode();
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(write_head);

void write(const core::WriteCall& call) {
  std::int64_t elements = 0;
  for (const core::WriteJob& job : call.jobs) elements += std::int64_t{job.count} * call.heads * call.format.dim;
  parallel_for(
      std::ssize(call.jobs) * call.heads, elements * (call.format.is_quantized() ? 100 : 10), [&](std::int64_t index) {
        HWY_DYNAMIC_DISPATCH(write_head)(call, call.jobs[index / call.heads], static_cast<int>(index % call.heads));
      });
}

}  // namespace longfold::cpu
#endif
