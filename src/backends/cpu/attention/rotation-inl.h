// `core::Rotation` on rows, and on a strip: one vector in each lane, coordinate j at strip[j * kLanes].
#if defined(LONGFOLD_CPU_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_ROTATION_INL_H
#undef LONGFOLD_CPU_ROTATION_INL_H
#else
#define LONGFOLD_CPU_ROTATION_INL_H
#endif

#include <algorithm>

#include "backends/cpu/runtime/vectors-inl.h"
#include "formats/format.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

enum class Direction : std::uint8_t { kApply, kUndo };

/// With one block there is no Hartley pass to carry a round's normalisation, so the flips do.
inline float flip_size(const core::Rotation& rotation) {
  return rotation.blocks() == 1 ? static_cast<float>(rotation.hartley()[0]) : 1.0F;
}

/// The Walsh-Hadamard transform of each `block` floats before `end`, over whole vectors and with no lane moved.
template <typename Tag>
HWY_INLINE void hadamard_of_vectors(Tag tag, int block, float* begin, const float* end) {
  constexpr int kWidth = hn::MaxLanes(Tag());
  int gap = kWidth;
  for (; 4 * gap <= block; gap *= 4) {
    for (float* start = begin; start < end; start += 4 * gap) {
      for (float* x = start; x < start + gap; x += kWidth) {
        const auto sum_ab = hn::Add(hn::LoadU(tag, x), hn::LoadU(tag, x + gap));
        const auto difference_ab = hn::Sub(hn::LoadU(tag, x), hn::LoadU(tag, x + gap));
        const auto sum_cd = hn::Add(hn::LoadU(tag, x + 2 * gap), hn::LoadU(tag, x + 3 * gap));
        const auto difference_cd = hn::Sub(hn::LoadU(tag, x + 2 * gap), hn::LoadU(tag, x + 3 * gap));
        hn::StoreU(hn::Add(sum_ab, sum_cd), tag, x);
        hn::StoreU(hn::Add(difference_ab, difference_cd), tag, x + gap);
        hn::StoreU(hn::Sub(sum_ab, sum_cd), tag, x + 2 * gap);
        hn::StoreU(hn::Sub(difference_ab, difference_cd), tag, x + 3 * gap);
      }
    }
  }
  if (gap == block) return;
  for (float* start = begin; start < end; start += 2 * gap) {
    for (float* x = start; x < start + gap; x += kWidth) {
      const auto difference = hn::Sub(hn::LoadU(tag, x), hn::LoadU(tag, x + gap));
      hn::StoreU(hn::Add(hn::LoadU(tag, x), hn::LoadU(tag, x + gap)), tag, x);
      hn::StoreU(difference, tag, x + gap);
    }
  }
}

/// Across the rotation's blocks, of `block` floats each.
template <typename Tag>
void hartley_of_vectors(Tag tag, const core::Rotation& rotation, int block, float* begin) {
  const int blocks = rotation.blocks();
  hn::Vec<Tag> before[core::kMaxDim / 8];
  for (float* x = begin; x < begin + block; x += hn::MaxLanes(tag)) {
    for (int b = 0; b < blocks; ++b) before[b] = hn::LoadU(tag, x + b * block);
    for (int a = 0; a < blocks; ++a) {
      auto sum = hn::Zero(tag);
      for (int b = 0, angle = 0; b < blocks; ++b, angle += angle + a < blocks ? a : a - blocks) {
        sum = hn::MulAdd(hn::Set(tag, static_cast<float>(rotation.hartley()[angle])), before[b], sum);
      }
      hn::StoreU(sum, tag, x + a * block);
    }
  }
}

inline void rotate_strip(const core::Rotation& rotation, float* strip) {
  const float signed_size[2] = {flip_size(rotation), -flip_size(rotation)};
  const int block = rotation.block_size() * kLanes;
  for (int round = 0; round < core::Rotation::kRounds; ++round) {
    float* x = strip;
    for (const std::uint8_t flips : rotation.flips()) {
      store(hn::Mul(load(x), splat(signed_size[flips >> round & 1])), x);
      x += kLanes;
    }
    hadamard_of_vectors(kFloats, block, strip, x);
    if (rotation.blocks() > 1) hartley_of_vectors(kFloats, rotation, block, strip);
  }
}

/// The Walsh-Hadamard transform of one vector's lanes.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> hadamard_of_lanes(Tag tag, hn::Vec<Tag> x) {
  const auto join = [&](int gap, hn::Vec<Tag> swapped) HWY_ATTR {
    const hn::RebindToSigned<Tag> ints;
    const auto is_upper = hn::RebindMask(tag, hn::TestBit(hn::Iota(ints, 0), hn::Set(ints, gap)));
    x = hn::MulAdd(x, hn::IfThenElse(is_upper, hn::Set(tag, -1), hn::Set(tag, 1)), swapped);
  };
  join(1, hn::Reverse2(tag, x));
  join(2, hn::Shuffle1032(x));
  if constexpr (hn::MaxLanes(Tag()) >= 8) join(4, hn::SwapAdjacentBlocks(x));
  if constexpr (hn::MaxLanes(Tag()) == 16) join(8, hn::ConcatLowerUpper(tag, x, x));
  return x;
}

/// A vector of `tag` must fit a block of the rotation.
template <typename Tag>
HWY_INLINE void rotate_rows_by(Tag tag, const core::Rotation& rotation, Direction direction, float* rows, int count,
                               int stride) {
  const int dim = rotation.dim();
  const int block = rotation.block_size();
  const auto size = hn::Set(tag, flip_size(rotation));
  // Replaces each vector x by change(x, its signed sizes for this round).
  const auto for_each_vector = [&](int round, const auto& change) HWY_ATTR {
    for (int j = 0; j < dim; j += hn::MaxLanes(tag)) {
      const auto flips = hn::PromoteTo(hn::RebindToUnsigned<Tag>(),
                                       hn::LoadU(hn::Rebind<std::uint8_t, Tag>(), rotation.flips().data() + j));
      const auto signs = hn::CopySignToAbs(size, hn::BitCast(tag, hn::ShiftLeftSame(flips, 31 - round)));
      for (float* x = rows + j; x < rows + count * stride; x += stride) {
        hn::StoreU(change(hn::LoadU(tag, x), signs), tag, x);
      }
    }
  };
  const auto mix_vectors = [&]() HWY_ATTR {
    for (float* row = rows; row < rows + count * stride; row += stride) {
      hadamard_of_vectors(tag, block, row, row + dim);
      if (block < dim) hartley_of_vectors(tag, rotation, block, row);
    }
  };
  for (int round = 0; round < core::Rotation::kRounds; ++round) {
    if (direction == Direction::kApply) {
      for_each_vector(round, [&](auto x, auto signs) HWY_ATTR { return hadamard_of_lanes(tag, hn::Mul(x, signs)); });
    }
    mix_vectors();
    if (direction == Direction::kUndo) {
      for_each_vector(core::Rotation::kRounds - 1 - round,
                      [&](auto x, auto signs) HWY_ATTR { return hn::Mul(hadamard_of_lanes(tag, x), signs); });
    }
  }
}

/// Rotates `count` rows in place.
HWY_NOINLINE inline void rotate_rows(const core::Rotation& rotation, Direction direction, float* rows, int count,
                                     int stride) {
  constexpr int kRowsAtOnce = 8;  // They stay in the L1 cache.
  for (; count > 0; count -= kRowsAtOnce, rows += kRowsAtOnce * stride) {
    if (kLanes <= 8 || rotation.block_size() >= kLanes) {
      rotate_rows_by(kFloats, rotation, direction, rows, std::min(count, kRowsAtOnce), stride);
    } else {
      rotate_rows_by(hn::CappedTag<float, 8>(), rotation, direction, rows, std::min(count, kRowsAtOnce), stride);
    }
  }
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
