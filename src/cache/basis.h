// The basis of one side of one layer of a sequence, and how it grows as pages turn cold.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "cache/chunk.h"
#include "cache/page_pool.h"

namespace longfold::core {

constexpr std::int64_t kNoTokenId = -1;

/// It never changes, so forks share it. A larger one begins with the same rows, so no page is encoded again.
struct Basis {
  /// Files hold these two numbers as they lie here.
  struct Row {
    std::int64_t born = 0;  ///< No page before this position refers to it.
    std::int64_t token_id = kNoTokenId;
  };

  static constexpr std::int64_t kCutAway = std::numeric_limits<std::int64_t>::max();

  std::shared_ptr<Buffer> buffer;
  std::vector<Row> rows;
  /// For each row, where the tokens end that it was learned from. It is `kCutAway` once other tokens have taken the
  /// place of some of those.
  std::vector<std::int64_t> learned_until;

  BasisRows view() const { return {buffer.get(), static_cast<int>(rows.size())}; }
  /// What is left for a sequence whose cold pages end at `position`: later rows have lost theirs to a truncation.
  std::span<const Row> rows_before(std::int64_t position) const {
    return {rows.begin(), std::ranges::lower_bound(rows, position, {}, &Row::born)};
  }
};

/// New cold pages of one side of one sequence, in order of position. Each comes from an exact page, or else from the
/// chunk.
struct ColdPages {
  std::span<const WriteJob> jobs;
  std::span<const std::int64_t> token_ids;  ///< 64 for each.
  const Chunk& chunk;
};

/// Encodes `pages` of `pool` against `basis`, which may be null, after giving it one more row for each while it has
/// fewer than `most_rows`. Returns the basis that they refer to.
std::shared_ptr<const Basis> encode_with_basis(PagePool& pool, Side side, std::shared_ptr<const Basis> basis,
                                               int most_rows, const ColdPages& pages);

}  // namespace longfold::core
