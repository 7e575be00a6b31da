// One layer of one sequence: which page holds which tokens, and how tokens age from exact pages into cold ones.
#pragma once

#include <cstdint>
#include <vector>

#include "core/cache_state.h"

namespace longfold::core {

/// New tokens, validated.
struct Chunk {
  const Tensor& keys;
  const Tensor& values;
  Buffer* fault_flag;  ///< Null if both are on the host.

  std::int64_t tokens() const { return keys.shape()[0]; }
  const Tensor& side(Side which) const { return which == Side::kKeys ? keys : values; }
};

/// Writes a whole chunk into new pages of an exact pool.
std::vector<Span> store_chunk(PagePool& pool, const Chunk& chunk, std::int64_t position);

/// Tokens lie in three lists of spans, in this order: the exact prefix, cold pages, and the hot tier. Cold pages never
/// change, and the last page of another list is copied before a write if it is shared, so a copy of a table is a fork.
///
/// An append is prepared, which does all that can fail and shows in no table, and then committed.
class PageTable {
 public:
  struct Append {
    std::vector<Span> prefix;  ///< Replaces the table's.
    std::vector<Span> aged;    ///< Follows its cold spans.
    std::vector<Span> hot;     ///< Replaces the table's.
    std::int64_t length = 0;
    std::int64_t first_kept = 0;  ///< Pages that end here or earlier are dropped.
  };

  explicit PageTable(const Layer& layer) : layer_(&layer) {}

  std::int64_t length() const { return length_; }
  /// The position of the oldest token that is still stored.
  std::int64_t first_position() const;
  std::vector<Run> runs() const;
  /// The runs as they will be after `append`.
  std::vector<Run> runs(const Append& append) const;

  /// No query before `next_query` will read the table, so the window may drop what only those would see.
  Append prepare(const Chunk& chunk, std::int64_t next_query);
  void commit(Append append) noexcept;

  /// Whether the keys that a query at `position` sees are all still stored.
  bool serves(std::int64_t position) const;
  void truncate(std::int64_t length);

 private:
  std::vector<Run> runs_of(const std::vector<Span>& prefix, std::span<const Span> aged,
                           const std::vector<Span>& hot) const;

  const Layer* layer_;
  std::vector<Span> prefix_;
  std::vector<Span> cold_;
  std::vector<Span> hot_;
  std::int64_t length_ = 0;
};

}  // namespace longfold::core
