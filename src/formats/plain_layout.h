// The one row-major order in which codes leave a back end, and what they mean.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "formats/format.h"

namespace longfold::core {

/// One head of one side of a page: 64 rows, then the tail of its format. An exact row is its
/// elements. A quantized row holds, for each stage, its codes packed from the lowest bit up and then a bf16 scale.
class PlainLayout {
 public:
  explicit PlainLayout(const SideFormat& format);

  std::size_t row_bytes() const { return row_bytes_; }
  std::size_t tail_offset() const { return kPageTokens * row_bytes_; }
  std::size_t head_bytes() const { return tail_offset() + format_.tail_bytes(); }

  /// Writes one stage of a row, from a byte for each code.
  void put_stage(std::byte* row, int stage, const std::uint8_t* codes, std::uint16_t scale) const;
  /// Reads it back, and returns its scale.
  std::uint16_t get_stage(const std::byte* row, int stage, std::uint8_t* codes) const;
  float scale(const std::byte* row, int stage) const;
  /// The vector that a row stands for, before any gains. `mean` is the page's, or null where there is none.
  void decode(const std::byte* row, const std::byte* mean, std::span<double> vector) const;
  /// With its gains, and without any row of a basis.
  void decode_token(const std::byte* head, int token, std::span<double> vector) const;
  /// Adds the token's row of one head of a basis, if the format has one.
  void add_basis_row(const std::byte* head, int token, const std::byte* basis, std::int64_t position,
                     std::span<double> vector) const;

 private:
  std::size_t stage_offset(int stage) const;

  SideFormat format_;
  std::size_t row_bytes_;
};

enum class Towards : std::uint8_t { kPlain, kDevice };

/// Copies an exact head between the plain order and one with element j of a token at `index(token, j)`.
template <Towards kTarget, typename Index>
void reorder_exact(const SideFormat& format, const std::byte* source, std::byte* target, Index index) {
  const auto copy_elements = [&, dim = format.dim](auto size) {
    for (int token = 0; token < kPageTokens; ++token) {
      for (int j = 0; j < dim; ++j) {
        const std::size_t plain = size * (token * dim + j);
        const std::size_t other = size * index(token, j);
        std::memcpy(target + (kTarget == Towards::kPlain ? plain : other),
                    source + (kTarget == Towards::kPlain ? other : plain), size);
      }
    }
  };
  if (format.dtype == DType::kF32) {
    copy_elements(std::integral_constant<std::size_t, 4>());
  } else {
    copy_elements(std::integral_constant<std::size_t, 2>());
  }
}

}  // namespace longfold::core
