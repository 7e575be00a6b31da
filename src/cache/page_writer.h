// Deals new tokens out to pages, for all the sequences of a call, and then writes them with a few kernel launches.
#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "cache/basis.h"

namespace longfold::core {

using Bases = std::array<std::shared_ptr<const Basis>, 2>;  ///< By side; null where there is none.

enum class Tier : std::uint8_t { kExact, kCold };

struct PageCounts {
  std::int64_t exact = 0;
  std::int64_t cold = 0;
  std::size_t sequences = 1;  ///< That share them out.
};

class PageWriter {
 public:
  /// Takes all the pages that the call will need at once, so that they lie in few slabs. The pools may be the same.
  PageWriter(const Chunk& chunk, PagePool& exact, PagePool& cold, PageCounts pages);

  /// Sets the position of the chunk's next token in its sequence.
  void seek(std::int64_t position) { position_ = position; }
  std::int64_t position() const { return position_; }
  void skip(std::int64_t tokens);
  /// Of the next tokens; `kNoTokenId` if the chunk has none.
  void append_token_ids(std::int64_t tokens, std::vector<std::int64_t>& ids) const;
  /// Gives the next tokens to the room left in the last of `spans`, and then to new pages.
  void fill(Tier tier, std::vector<Span>& spans, std::int64_t tokens);
  /// Moves an exact span to a copy of its page.
  void unshare(Span& span);
  /// The cold form of a full exact page.
  Span age(const Span& span);

  /// Does all of the above, but for the cold pages of a side with a basis.
  void write();
  /// After that, encodes those of the next sequence, which has 64 `token_ids` for each, and replaces its `bases`.
  void write_with_bases(Bases& bases, int most_rows, std::span<const std::int64_t> token_ids);

 private:
  using Jobs = std::array<std::vector<WriteJob>, 2>;  ///< For the keys, and for the values.

  Span new_page(Tier tier);

  const Chunk& chunk_;
  PagePool& exact_;
  PagePool& cold_;
  std::vector<Span> exact_pages_;
  std::vector<Span> cold_pages_;
  std::size_t exact_pages_used_ = 0;
  std::size_t cold_pages_used_ = 0;
  std::int64_t next_token_ = 0;
  std::int64_t position_ = 0;

  std::vector<std::pair<Location, Location>> page_copies_;
  Jobs to_exact_;
  Jobs to_cold_;  ///< From exact pages, or from the chunk.
  std::size_t cold_pages_written_ = 0;
  std::vector<Span> aged_sources_;  ///< Held until they have been read.
};

}  // namespace longfold::core
