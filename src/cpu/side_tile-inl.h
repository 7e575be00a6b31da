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
#include "cpu/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// One stage of one head as [slices][column][4] levels: `tile`, or the page itself if its codes are already bytes.
inline const std::uint8_t* unpack_levels(const core::QuadLayout& layout, int stage, const core::Grid& grid,
                                         const std::byte* head, std::uint8_t* tile) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(head);
  const core::QuadLayout::Plane low = layout.stages[stage].low;
  const core::QuadLayout::Plane high = layout.stages[stage].high;
  if (grid.bits == 8) return bytes + low.offset;

  HWY_ALIGN std::uint8_t table_bytes[16] = {};
  std::ranges::copy(grid.levels, table_bytes);
  const Bytes table = hn::LoadDup128(kBytes, table_bytes);
  const Bytes low_mask = hn::Set(kBytes, (1U << low.width) - 1);
  const std::size_t row_bytes = layout.row_bytes();
  const int slices = layout.slices;
  const auto shifted = [](const std::uint8_t* from, int shift) HWY_ATTR {
    const auto words = hn::BitCast(hn::ScalableTag<std::uint16_t>(), hn::LoadU(kBytes, from));
    return hn::BitCast(kBytes, hn::ShiftRightSame(words, shift));
  };
  // A last vector that overhangs its slice is overwritten by the next slice.
  for (int slice = 0; slice < slices; ++slice) {
    const std::uint8_t* low_row = bytes + low.offset + low.row_of(slice) * row_bytes;
    const std::uint8_t* high_row = bytes + high.offset + high.row_of(slice) * row_bytes;
    for (std::size_t i = 0; i < row_bytes; i += sizeof(Bytes)) {
      Bytes codes = hn::And(shifted(low_row + i, low.shift_of(slice)), low_mask);
      if (high.width != 0) {
        const Bytes bit = hn::Set(kBytes, 1U << high.shift_of(slice));
        codes =
            hn::Or(codes, hn::IfThenElseZero(hn::TestBit(hn::LoadU(kBytes, high_row + i), bit), hn::Set(kBytes, 4)));
      }
      hn::StoreU(hn::TableLookupBytes(table, codes), kBytes, tile + slice * row_bytes + i);
    }
  }
  return tile;
}

/// An exact page is used where it lies. Codes are unpacked into levels, and the caller's tensors converted to f32.
struct SideTile {
  SideTile(const core::SideFormat& side, std::byte* tile_scratch)
      : format(side),
        stages(side.stages()),
        layout(side),
        dtype(side.dense ? DType::kF32 : side.dtype),
        row_stride(side.dense ? core::round_up(side.dim, kLanes) : side.dim),
        bytes(head_bytes(side)),
        scratch(tile_scratch) {}

  static std::size_t level_bytes(int dim) { return std::size_t{core::kPageTokens} * dim + 64; }
  static std::size_t scratch_bytes(const core::SideFormat& side) {
    if (side.dense) return sizeof(float) * (core::kPageTokens + kLanes) * core::round_up(side.dim, 16);
    return side.stages().size() * level_bytes(side.dim);
  }

  void open(const core::Span& span, const core::Span* next, int kv_head) {
    if (format.dense) {
      convert(span, *format.dense, kv_head);
      return;
    }
    head = span.side(format.side).host() + kv_head * bytes;
    ahead = {};
    if (next != nullptr) {
      ahead.next = next->side(format.side).host() + kv_head * bytes;
      ahead.end = ahead.next + bytes;
    }
    for (int stage = 0; stage < std::ssize(stages); ++stage) {
      auto* tile = reinterpret_cast<std::uint8_t*>(scratch + stage * level_bytes(format.dim));
      levels[stage] = unpack_levels(layout, stage, stages[stage].grid, head, tile);
    }
  }

  void convert(const core::Span& span, core::Strides strides, int kv_head) {
    const auto size = static_cast<std::int64_t>(size_of(format.dtype));
    std::byte* source = span.side(format.side).host() + kv_head * strides.head * size;
    const auto read_token = [&](int token, float* row) HWY_ATTR {
      read_row(format.dtype, source + token * strides.token * size, strides.dim * size, format.dim, row);
    };
    head = scratch;
    auto* tile = reinterpret_cast<float*>(scratch);
    if (format.side == core::Side::kValues) {
      auto any_odd = hn::MaskFalse(kFloats);
      for (int token = 0; token < span.count; ++token, tile += row_stride) {
        read_token(token, tile);
        for (int j = 0; j < row_stride; j += kLanes) any_odd = hn::Or(any_odd, hn::Not(hn::IsFinite(load(tile + j))));
      }
      is_finite = hn::AllFalse(kFloats, any_odd);
      return;
    }
    float* rows = tile + core::kPageTokens * row_stride;
    for (int first = 0; first < span.count; first += kLanes) {
      for (int i = 0; i < kLanes; ++i) read_token(std::min(first + i, span.count - 1), rows + i * row_stride);
      for (int j = 0; j < row_stride; j += kLanes) {
        const auto row = [&](int i) HWY_ATTR { return load(rows + i * row_stride + j); };
        transpose_block(row, tile + j * core::kPageTokens + first, core::kPageTokens);
      }
    }
  }

  const hwy::bfloat16_t* bf16_at(std::size_t offset) const {
    return reinterpret_cast<const hwy::bfloat16_t*>(head + offset);
  }
  const hwy::bfloat16_t* scales(int stage) const { return bf16_at(layout.stages[stage].scales_offset); }
  const std::uint8_t* basis_rows() const { return reinterpret_cast<const std::uint8_t*>(head + layout.tail_offset); }
  Rows<std::uint8_t> level_rows(int stage) const { return {levels[stage], static_cast<int>(layout.row_bytes())}; }

  const core::SideFormat& format;
  std::span<const core::Stage> stages;
  core::QuadLayout layout;
  DType dtype;     ///< Of the elements at `head`, if there are no stages.
  int row_stride;  ///< Between their tokens, for values.
  std::size_t bytes;
  std::byte* scratch;

  std::byte* head = nullptr;
  bool is_finite = true;
  Lookahead ahead;
  const std::uint8_t* levels[core::kMaxStages] = {};
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
