// Integer helpers, and scalar conversions between f32 and the 16-bit types.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "longfold/tensor.h"

namespace longfold::core {

template <typename T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <typename T>
T read_as(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <typename T>
void write_as(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

inline float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

/// Rounds to nearest, ties to even.
inline std::uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float from_f16(std::uint16_t bits) {
  const std::uint32_t rest = bits & 0x7FFFU;
  float magnitude = static_cast<float>(rest) * 0x1p-24F;
  if (rest >= 0x7C00) {
    magnitude = std::bit_cast<float>(0x7F800000U | rest << 13);
  } else if (rest >= 0x0400) {
    magnitude = std::bit_cast<float>((rest << 13) + ((127U - 15U) << 23));
  }
  // A branch on the sign would be mispredicted half of the time.
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) | (bits & 0x8000U) << 16);
}

/// Rounds to nearest, ties to even.
inline std::uint16_t to_f16(float value) {
  const float magnitude = std::abs(value);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  std::uint32_t rest = 0x7C00;
  if (std::isnan(value)) {
    rest = 0x7E00;
  } else if (magnitude < 0x1p-14F) {
    rest = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else if (magnitude < 65520.0F) {
    rest = (bits - ((127U - 15U) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(rest | (std::signbit(value) ? 0x8000U : 0U));
}

inline float load_element(DType dtype, const std::byte* at) {
  if (dtype == DType::kF32) return read_as<float>(at);
  if (dtype == DType::kI32) return static_cast<float>(read_as<std::int32_t>(at));
  if (dtype == DType::kU8) return read_as<std::uint8_t>(at);
  if (!is_float(dtype)) return read_as<std::int8_t>(at);
  return dtype == DType::kF16 ? from_f16(read_as<std::uint16_t>(at)) : from_bf16(read_as<std::uint16_t>(at));
}

inline void store_element(DType dtype, std::byte* at, float value) {
  if (dtype == DType::kF32) {
    write_as(at, value);
  } else {
    write_as(at, dtype == DType::kF16 ? to_f16(value) : to_bf16(value));
  }
}

/// A decoded element may exceed the largest float by its format's error. NaN stays.
inline float saturated(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::abs(value) > kLargest ? std::copysign(kLargest, value) : value);
}

inline float round_to(DType dtype, float value) {
  if (dtype == DType::kF32) return value;
  return dtype == DType::kF16 ? from_f16(to_f16(value)) : from_bf16(to_bf16(value));
}

}  // namespace longfold::core
