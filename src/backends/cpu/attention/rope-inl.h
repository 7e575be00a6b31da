// RoPE with angles that are made as they are needed. Included once for each instruction set.
#if defined(LONGFOLD_CPU_ROPE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_ROPE_INL_H
#undef LONGFOLD_CPU_ROPE_INL_H
#else
#define LONGFOLD_CPU_ROPE_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <numbers>

#include "backends/cpu/attention/side_tile-inl.h"
#include "formats/format.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

constexpr int kMaxPairs = core::kMaxDim / 2;
static_assert(kMaxPairs % kLanes == 0);

struct Pair {
  Floats x;
  Floats y;
};

/// `by` is a cosine and a sine.
HWY_INLINE Pair turn(Pair pair, Pair by) {
  return {hn::NegMulAdd(pair.y, by.y, hn::Mul(pair.x, by.x)), hn::MulAdd(pair.x, by.y, hn::Mul(pair.y, by.x))};
}

HWY_INLINE Pair turn_back(Pair pair, Pair by) {
  return {hn::MulAdd(pair.y, by.y, hn::Mul(pair.x, by.x)), hn::NegMulAdd(pair.x, by.y, hn::Mul(pair.y, by.x))};
}

/// A pair of bf16 is moved as one word, until this.
HWY_INLINE Pair split_words(Floats words) {
  const Ints bits = hn::BitCast(kInts, words);
  return {hn::BitCast(kFloats, hn::ShiftLeft<16>(bits)), hn::BitCast(kFloats, hn::And(bits, hn::Set(kInts, ~0xFFFF)))};
}

/// In units of 2^-32 turns, at any position.
HWY_INLINE std::int32_t short_phase(const core::Rotary& rotary, int pair, std::int64_t position,
                                    bool plus_half = false) {
  return static_cast<std::int32_t>((rotary.phase(pair, position) + (plus_half ? rotary.phase(pair, 1) / 2 : 0)) >> 32);
}

/// Of one vector of such phases.
HWY_INLINE void store_angles(const std::int32_t* phases, float* cosines, float* sines) {
  const Floats radians =
      hn::Mul(hn::ConvertTo(kFloats, hn::Load(kInts, phases)), splat(std::numbers::pi_v<float> * 0x1p-31F));
  Pair angle{};
  hn::SinCos(kFloats, radians, angle.y, angle.x);
  store(angle.x, cosines);
  store(angle.y, sines);
}

/// Of every pair, and no turn up to a whole vector.
HWY_NOINLINE inline void store_angles(const core::Rotary& rotary, std::int64_t position, float* cosines, float* sines,
                                      bool plus_half = false) {
  const int pairs = rotary.pairs();
  HWY_ALIGN std::int32_t phases[kMaxPairs];
  hn::Store(hn::Zero(kInts), kInts, phases + (pairs - 1) / kLanes * kLanes);
  for (int pair = 0; pair < pairs; ++pair) phases[pair] = short_phase(rotary, pair, position, plus_half);
  for (int pair = 0; pair < pairs; pair += kLanes) store_angles(phases + pair, cosines + pair, sines + pair);
}

/// For a strip of consecutive tokens, one in each lane. A token's angle is that of the strip plus that of its lane.
class StripRope {
 public:
  static std::size_t table_floats(int dim) { return std::size_t{1} * dim * kLanes; }

  StripRope(const core::Rotary& rotary, float* table) : rotary_(rotary), table_(table) {
    for (int pair = 0; pair < rotary.pairs(); ++pair, table += 2 * kLanes) {
      HWY_ALIGN std::int32_t phases[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) phases[lane] = short_phase(rotary, pair, lane);
      store_angles(phases, table, table + kLanes);
    }
  }

  /// Calls body(pair, its two dimensions, cosines and sines) for the strip that begins at `position`.
  template <typename Body>
  HWY_INLINE void for_each_angle(std::int64_t position, const Body& body) const {
    const int pairs = rotary_.pairs();
    HWY_ALIGN float cosines[kMaxPairs] = {};
    HWY_ALIGN float sines[kMaxPairs] = {};
    store_angles(rotary_, position, cosines, sines);
    const float* lanes = table_;
    const auto visit = [&](int pair, int first, int second) HWY_ATTR {
      const float* lane = lanes + 2 * pair * kLanes;
      body(pair, first, second, turn({load(lane), load(lane + kLanes)}, {splat(cosines[pair]), splat(sines[pair])}));
    };
    const int split = rotary_.split_pairs();
    for (int pair = 0; pair < split; ++pair) visit(pair, pair, pair + split);
    for (int pair = split; pair < pairs; ++pair) visit(pair, 2 * pair, 2 * pair + 1);
  }

  /// Fills `tile`, [dim][token], with the rows of one head's basis that a page's tail names, each at its position.
  HWY_NOINLINE void turn_rows(const std::byte* basis, const std::uint8_t* tail, std::int64_t position,
                              float* tile) const {
    const int pairs = rotary_.pairs();
    for (int slot = 0; slot < core::kPageTokens; slot += kLanes) {
      HWY_ALIGN float words[kMaxPairs][kLanes];
      for (int pair = 0; pair < pairs; pair += kLanes) {
        const auto row = [&](int lane) HWY_ATTR {
          return load(reinterpret_cast<const float*>(basis) + tail[slot + lane] * pairs + pair);
        };
        transpose_block(row, words[pair], kLanes);
      }
      float* strip = tile + slot;
      for_each_angle(position + slot, [&, strip](int pair, int first, int second, Pair angle) HWY_ATTR {
        const Pair turned = turn(split_words(load(words[pair])), angle);
        store(turned.x, strip + first * core::kPageTokens);
        store(turned.y, strip + second * core::kPageTokens);
      });
    }
  }

 private:
  const core::Rotary& rotary_;
  const float* table_;  ///< [pair][cosine, sine][lane]
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
