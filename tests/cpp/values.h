// Floats of any shape, and the ways in which a caller may hold them as a tensor.
#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "support.h"

namespace longfold::test {

enum class Storage : std::uint8_t {
  kPacked,
  kPadded,       ///< Inside a larger buffer, with rows that begin on 16 bytes.
  kMisaligned,   ///< Likewise, but they do not.
  kColumnMajor,  ///< The last axis has the largest stride.
  kReversed,     ///< Every stride is negative.
};

/// Nothing, which is the host; and then `device` if it has memory of its own.
std::vector<std::optional<Device>> homes_for(const Device& device);

struct Values {
  explicit Values(Shape extents, float value = 0);
  /// Of a tensor of floats.
  explicit Values(const Tensor& tensor);
  static Values normal(const Shape& shape, unsigned seed, DType rounded_to = DType::kF32);

  /// Broadcasts: missing leading axes, and axes of one, take any index.
  float& at(std::initializer_list<std::int64_t> index) { return elements[offset_of(index)]; }
  const float& at(std::initializer_list<std::int64_t> index) const { return elements[offset_of(index)]; }
  /// Axis i of the result is axis `order[i]` of this. An axis that is left out must have one entry.
  Values transposed(const std::vector<std::size_t>& order) const;

  /// What lies between the elements of a tensor of floats is NaN.
  Tensor tensor(DType dtype = DType::kF32, Storage storage = Storage::kPacked,
                const std::optional<Device>& home = std::nullopt) const;

  Shape shape;
  std::vector<float> elements;

 private:
  std::size_t offset_of(std::initializer_list<std::int64_t> index) const;
};

struct ExpectedValues {
  Values out;
  Values lse;
};

/// Holds each row to the bound of its type. Rows of zeros, NaNs and a log-sum-exp of -inf must be met exactly.
::testing::AssertionResult matches(const Attention& got, const ExpectedValues& want);
bool have_same_bits(const Tensor& a, const Tensor& b);

}  // namespace longfold::test
