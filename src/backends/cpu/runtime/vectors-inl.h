// Vector types, conversions and elementary functions. Included once for each instruction set.
#if defined(LONGFOLD_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_VECTORS_INL_H
#undef LONGFOLD_CPU_VECTORS_INL_H
#else
#define LONGFOLD_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "common/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<std::int32_t> kInts;
constexpr hn::ScalableTag<std::uint8_t> kBytes;
using Floats = hn::Vec<decltype(kFloats)>;
using Ints = hn::Vec<decltype(kInts)>;
using Bytes = hn::Vec<decltype(kBytes)>;
constexpr int kLanes = hn::MaxLanes(kFloats);
static_assert(kLanes >= 4 && kLanes <= 16, "the kernels need fixed-size vectors of 128 to 512 bits");

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

/// Stops the compiler from rewriting how a vector is made or loaded.
template <typename Vector>
HWY_INLINE void keep_in_register([[maybe_unused]] Vector& vector) {
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL && HWY_TARGET != HWY_EMU128
  asm("" : "+v"(vector.raw));
#endif
}

/// From f16 or bf16.
template <typename Halves>
HWY_INLINE Floats widen(Halves halves) {
  const Floats wide = hn::PromoteTo(kFloats, halves);
  constexpr bool kIsEmulated = HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128 || HWY_TARGET == HWY_WASM;
  if constexpr (kIsEmulated && std::is_same_v<hn::TFromV<Halves>, hwy::float16_t>) {
    // Highway's emulation takes the exponent of inf and NaN for an ordinary one.
    return hn::Or(wide, hn::IfThenElseZero(hn::Ge(hn::Abs(wide), splat(65536)), splat(INFINITY)));
  }
  return wide;
}

template <typename T>
HWY_INLINE Floats load(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(kFloats, from);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<T, decltype(kFloats)>(), from)));
  } else {
    return widen(hn::LoadU(hn::Rebind<T, decltype(kFloats)>(), from));
  }
}

HWY_INLINE void store(Floats value, float* to) { hn::StoreU(value, kFloats, to); }

/// Loads the first `count` lanes, if fewer than all, and zeros for the rest.
template <typename T>
HWY_INLINE Floats load_first(const T* from, int count) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadN(kFloats, from, count);
  } else {
    const hn::Rebind<std::uint16_t, decltype(kFloats)> words;
    const auto bits = hn::LoadN(words, reinterpret_cast<const std::uint16_t*>(from), count);
    return widen(hn::BitCast(hn::Rebind<T, decltype(kFloats)>(), bits));
  }
}

/// Rounds to nearest, ties to even, and stores the first `count` lanes.
template <typename T>
HWY_INLINE void store_first(Floats value, T* to, int count) {
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreN(value, kFloats, to, count);
  } else {
    const hn::Rebind<std::uint16_t, decltype(kFloats)> words;
    hn::StoreN(hn::BitCast(words, hn::DemoteTo(hn::Rebind<T, decltype(kFloats)>(), value)), words,
               reinterpret_cast<std::uint16_t*>(to), count);
  }
}

/// Calls body(pointer) with `at` as a pointer to elements of `dtype`, a float type.
template <typename Body>
HWY_INLINE void with_elements(DType dtype, std::byte* at, const Body& body) {
  if (dtype == DType::kF32) {
    body(reinterpret_cast<float*>(at));
  } else if (dtype == DType::kF16) {
    body(reinterpret_cast<hwy::float16_t*>(at));
  } else {
    body(reinterpret_cast<hwy::bfloat16_t*>(at));
  }
}

/// Reads `count` elements that lie `step` bytes apart, and writes them with zeros up to a whole vector.
inline void read_row(DType dtype, std::byte* from, std::int64_t step, int count, float* to) {
  if (step != static_cast<std::int64_t>(size_of(dtype))) {
    store(hn::Zero(kFloats), to + (count - 1) / kLanes * kLanes);
    for (int j = 0; j < count; ++j) to[j] = core::load_element(dtype, from + j * step);
    return;
  }
  if (!is_float(dtype)) {
    const auto* bytes = reinterpret_cast<const std::int8_t*>(from);
    int j = 0;
    for (; j + kLanes <= count; j += kLanes) store(load(bytes + j), to + j);
    if (j < count) store(hn::Zero(kFloats), to + j);
    std::copy(bytes + j, bytes + count, to + j);
    return;
  }
  with_elements(dtype, from, [&](const auto* elements) HWY_ATTR {
    int j = 0;
    for (; j + kLanes <= count; j += kLanes) store(load(elements + j), to + j);
    if (j < count) store(load_first(elements + j, count - j), to + j);
  });
}

/// Writes `count` consecutive elements, each times `gain`. `from` is readable up to a whole vector.
inline void write_row(const float* from, float gain, int count, DType dtype, std::byte* to) {
  with_elements(dtype, to, [&](auto* elements) HWY_ATTR {
    int j = 0;
    for (; j + kLanes <= count; j += kLanes) store_first(hn::Mul(load(from + j), splat(gain)), elements + j, kLanes);
    if (j < count) store_first(hn::Mul(load(from + j), splat(gain)), elements + j, count - j);
  });
}

/// 2^x for x < 128, to 3e-7. Below -100 it is zero, so that no product with it is subnormal. NaN stays NaN.
HWY_INLINE Floats exp2(Floats x) {
  // After adding 1.5 * 2^23, the low bits of the sum are the nearest integer; 127 more makes it a biased exponent.
  const Floats shift = splat(0x1.8p23F + 127);
  const Floats shifted = hn::Add(x, shift);
  const Floats fraction = hn::Sub(x, hn::Sub(shifted, shift));
  Floats power = hn::MulAdd(splat(0.00132764722F), fraction, splat(0.00967554133F));
  power = hn::MulAdd(power, fraction, splat(0.0555071327F));
  power = hn::MulAdd(power, fraction, splat(0.240221197F));
  power = hn::MulAdd(power, fraction, splat(0.693146967F));
  power = hn::MulAdd(power, fraction, splat(1.00000007F));
  const Floats whole = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-100)), hn::Mul(power, whole));
}

/// kLanes by kLanes floats, by as many perfect shuffles as kLanes has factors of two. row(i) loads one.
template <typename Row>
HWY_INLINE void transpose_block(const Row& row, float* to, int to_stride) {
  Floats rows[kLanes];
  for (int i = 0; i < kLanes; ++i) rows[i] = row(i);
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2) {
    Floats mixed[kLanes];
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(kFloats, rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, rows[i], rows[i + kLanes / 2]);
    }
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kLanes; ++i) store(rows[i], to + i * to_stride);
}

/// Element j of each of `count` rows goes to a lane of the vector at to[j * to_stride]; the last row fills the rest.
/// `dim` counts up to a whole vector on both sides.
inline void rows_to_lanes(const float* rows, int count, int stride, int dim, float* to, int to_stride) {
  for (int j = 0; j < dim; j += kLanes) {
    const auto row = [&](int lane) HWY_ATTR { return load(rows + std::min(lane, count - 1) * stride + j); };
    transpose_block(row, to + j * to_stride, to_stride);
  }
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
