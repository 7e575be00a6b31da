// `core::Rotation` on a strip: one vector in each lane, coordinate j at strip[j * kLanes], so that nothing is shuffled.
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

/// With one block there is no Hartley pass to carry the round's normalisation, so the flips do.
inline void flip_strip(const core::Rotation& rotation, int round, float* strip) {
  const float gain = rotation.blocks() == 1 ? static_cast<float>(rotation.hartley()[0]) : 1.0F;
  const float signed_gain[2] = {gain, -gain};
  for (const std::uint8_t flips : rotation.flips()) {
    store(hn::Mul(load(strip), splat(signed_gain[flips >> round & 1])), strip);
    strip += kLanes;
  }
}

inline void hadamard_strip(int dim, int block_size, float* strip) {
  const int end = dim * kLanes;
  int gap = kLanes;
  for (; 4 * gap <= block_size * kLanes; gap *= 4) {
    for (int start = 0; start < end; start += 4 * gap) {
      for (float* x = strip + start; x < strip + start + gap; x += kLanes) {
        const Floats sum_ab = hn::Add(load(x), load(x + gap));
        const Floats difference_ab = hn::Sub(load(x), load(x + gap));
        const Floats sum_cd = hn::Add(load(x + 2 * gap), load(x + 3 * gap));
        const Floats difference_cd = hn::Sub(load(x + 2 * gap), load(x + 3 * gap));
        store(hn::Add(sum_ab, sum_cd), x);
        store(hn::Add(difference_ab, difference_cd), x + gap);
        store(hn::Sub(sum_ab, sum_cd), x + 2 * gap);
        store(hn::Sub(difference_ab, difference_cd), x + 3 * gap);
      }
    }
  }
  if (gap == block_size * kLanes) return;
  for (int start = 0; start < end; start += 2 * gap) {
    for (float* x = strip + start; x < strip + start + gap; x += kLanes) {
      const Floats difference = hn::Sub(load(x), load(x + gap));
      store(hn::Add(load(x), load(x + gap)), x);
      store(difference, x + gap);
    }
  }
}

inline void hartley_strip(const core::Rotation& rotation, float* strip) {
  const int blocks = rotation.blocks();
  const int gap = rotation.block_size() * kLanes;
  Floats before[core::kMaxDim / 8];
  for (float* x = strip; x < strip + gap; x += kLanes) {
    for (int b = 0; b < blocks; ++b) before[b] = load(x + b * gap);
    for (int a = 0; a < blocks; ++a) {
      Floats sum = hn::Zero(kFloats);
      for (int b = 0, angle = 0; b < blocks; ++b, angle += angle + a < blocks ? a : a - blocks) {
        sum = hn::MulAdd(splat(static_cast<float>(rotation.hartley()[angle])), before[b], sum);
      }
      store(sum, x + a * gap);
    }
  }
}

inline void rotate_strip(const core::Rotation& rotation, Direction direction, float* strip) {
  for (int round = 0; round < core::Rotation::kRounds; ++round) {
    if (direction == Direction::kApply) flip_strip(rotation, round, strip);
    hadamard_strip(rotation.dim(), rotation.block_size(), strip);
    if (rotation.blocks() > 1) hartley_strip(rotation, strip);
    if (direction == Direction::kUndo) flip_strip(rotation, core::Rotation::kRounds - 1 - round, strip);
  }
}

/// Rotates `count` rows in place, through `strip`.
HWY_NOINLINE inline void rotate_rows(const core::Rotation& rotation, Direction direction, float* rows, int count,
                                     int stride, float* strip) {
  for (; count > 0; count -= kLanes, rows += kLanes * stride) {
    const int lanes = std::min(count, kLanes);
    rows_to_lanes(rows, lanes, stride, rotation.dim(), strip, kLanes);
    rotate_strip(rotation, direction, strip);
    for (int j = 0; j < rotation.dim(); j += kLanes) {
      HWY_ALIGN float block[kLanes][kLanes];
      transpose_block([&](int i) HWY_ATTR { return load(strip + (j + i) * kLanes); }, block[0], kLanes);
      for (int lane = 0; lane < lanes; ++lane) store(load(block[lane]), rows + lane * stride + j);
    }
  }
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
