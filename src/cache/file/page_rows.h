// A few pages of one side of a tier, in a file's order: token after token, with no unused slot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/page_pool.h"
#include "formats/plain_layout.h"

namespace longfold::file {

class PageRows {
 public:
  /// `spans` are pages of `pool`, and must outlive this.
  PageRows(const core::PagePool& pool, core::Side side, std::span<const core::Span> spans);

  void download();
  /// Writes this side of one page in the back end's order. The slots that no token fills become zeros.
  void pack(std::size_t page, std::byte* target);

  /// The position of the first token that holds NaN or inf.
  std::optional<std::int64_t> find_non_finite() const;

  const core::SideFormat& format() const { return format_; }
  std::size_t heads() const { return heads_; }
  std::span<const core::Span> spans() const { return spans_; }
  std::byte* row(std::int64_t position, std::size_t head) {
    return &rows[index_of(position, head) * layout_.row_bytes()];
  }
  /// The byte that names a token's row of the basis.
  std::byte* basis_row(std::int64_t position, std::size_t head) { return &tails[index_of(position, head)]; }
  std::byte* mean(std::size_t page, std::size_t head) {
    return &tails[(page * heads_ + head) * format_.gains_offset()];
  }
  /// Their codes, without padding. Empty for a side that has none.
  std::span<std::byte> gains(std::size_t page, std::size_t head) {
    return std::span(all_gains).subspan((page * heads_ + head) * gain_bytes_, gain_bytes_);
  }

  std::vector<std::byte> rows;       ///< [tokens, heads, row]
  std::vector<std::byte> tails;      ///< Means as [pages, heads, dim], or rows of a basis as [tokens, heads].
  std::vector<std::byte> all_gains;  ///< [pages, heads, bytes]

 private:
  std::size_t index_of(std::int64_t position, std::size_t head) const {
    return (position - spans_[0].position) * heads_ + head;
  }
  /// Calls `copy(in_file, in_plain, bytes)` for each piece of one head of one page.
  template <typename Copy>
  void for_each_piece(std::size_t page, std::size_t head, std::byte* plain, const Copy& copy);

  core::Backend& backend_;
  const core::SideFormat& format_;
  core::PlainLayout layout_;
  std::size_t heads_;
  std::size_t gain_bytes_;
  std::span<const core::Span> spans_;
};

/// Fills the pages of `spans`, from which each of the pool's stored sides was made.
void upload(const core::PagePool& pool, std::span<const core::Span> spans, std::span<PageRows> sides);

/// `spans` in pieces that take a few megabytes each.
std::vector<std::span<const core::Span>> in_batches(const core::PagePool& pool, std::span<const core::Span> spans);

}  // namespace longfold::file
