// The one row-major order in which codes leave a back end, and what they mean.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/format.h"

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
  /// The vector that a row stands for. `mean` is the page's, or null where there is none.
  void decode(const std::byte* row, const std::byte* mean, std::span<double> vector) const;
  /// Without any row of a basis.
  void decode_token(const std::byte* head, int token, std::span<double> vector) const;
  /// Adds the token's row of one head of a basis, if the format has one.
  void add_basis_row(const std::byte* head, int token, const std::byte* basis, std::int64_t position,
                     std::span<double> vector) const;

 private:
  std::size_t stage_offset(int stage) const;

  SideFormat format_;
  std::size_t row_bytes_;
};

}  // namespace longfold::core
