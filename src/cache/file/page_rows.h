// A few pages of one side of a tier, in a file's order: token after token, with no unused slot.
#pragma once

#include <cstddef>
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

  std::vector<std::byte> rows;   ///< [tokens, heads, row]
  std::vector<std::byte> tails;  ///< Means as [pages, heads, dim], or rows of a basis as [tokens, heads].

 private:
  /// Calls `copy(in_file, in_plain, bytes)` for each piece of one head of one page.
  template <typename Copy>
  void for_each_piece(std::size_t page, std::size_t head, std::byte* plain, const Copy& copy);

  core::Backend& backend_;
  const core::SideFormat& format_;
  core::PlainLayout layout_;
  std::size_t heads_;
  std::span<const core::Span> spans_;
};

/// Fills the pages of `spans`, from which both sides were made.
void upload(const core::PagePool& pool, std::span<const core::Span> spans, PageRows& keys, PageRows& values);

/// `spans` in pieces that take a few megabytes each.
std::vector<std::span<const core::Span>> in_batches(const core::PagePool& pool, std::span<const core::Span> spans);

}  // namespace longfold::file
