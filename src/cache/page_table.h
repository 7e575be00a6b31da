// One layer of one sequence: which page holds which tokens, and how tokens age from exact pages into cold ones.
#pragma once

#include <cstdint>
#include <vector>

#include "cache/cache_state.h"
#include "cache/page_writer.h"

namespace longfold::core {

/// In the last page.
std::int64_t room_in(const std::vector<Span>& spans);
/// Whether the last page has room, and anyone else holds it too.
bool last_page_is_shared(const std::vector<Span>& spans);
/// Removes the tokens from `position` on.
void drop_from(std::vector<Span>& spans, std::int64_t position) noexcept;

/// Tokens lie in three lists of spans, in this order: the exact prefix, cold pages, and the hot tier. Cold pages never
/// change, and the last page of another list is copied before a write if it is shared, so a copy of a table is a fork.
///
/// An append is planned, then prepared, which does all that can fail and shows in no table, and then committed.
class PageTable {
 public:
  /// Where the tokens of an append go, in this order, and the new pages that it takes.
  struct Plan {
    std::int64_t tokens = 0;  ///< The sum of the next five.
    std::int64_t to_prefix = 0;
    std::int64_t to_last_hot_page = 0;
    std::int64_t skipped = 0;  ///< The window has passed them.
    std::int64_t to_cold = 0;
    std::int64_t to_new_hot_pages = 0;

    bool copies_prefix = false;
    bool copies_hot = false;
    std::int64_t ageing_pages = 0;
    std::int64_t first_kept = 0;
    PageCounts pages;
  };

  struct Append {
    std::vector<Span> prefix;  ///< Replaces the table's.
    std::vector<Span> aged;    ///< Follows its cold spans.
    std::vector<Span> hot;     ///< Replaces the table's.
    std::int64_t length = 0;
    std::int64_t first_kept = 0;  ///< Pages that end here or earlier are dropped.

    /// These are only for a layer with a basis.
    Bases bases{};
    std::vector<std::int64_t> aged_token_ids{};
    std::vector<std::int64_t> hot_token_ids{};
  };

  /// All that a table holds. The spans follow each other without a gap, and an exact page is full unless it is the
  /// last of its list.
  struct Contents {
    std::vector<Span> prefix;
    std::vector<Span> cold;
    std::vector<Span> hot;
    std::int64_t length = 0;
    Bases bases{};
    std::vector<std::int64_t> hot_token_ids{};
  };

  explicit PageTable(const Layer& layer) : layer_(&layer) {}
  PageTable(const Layer& layer, Contents contents);

  Contents contents() const { return {prefix_, cold_, hot_, length_, bases_, hot_token_ids_}; }

  const std::vector<Span>& prefix() const { return prefix_; }
  const std::vector<Span>& cold() const { return cold_; }
  const std::vector<Span>& hot() const { return hot_; }
  std::int64_t length() const { return length_; }
  /// The position of the oldest token that is still stored.
  std::int64_t first_position() const;
  /// `cold_entries` is where the device lists the cold pages, if it does.
  std::vector<Run> runs(Location cold_entries = {}) const;
  /// The runs as they will be after `append`.
  std::vector<Run> runs(const Append& append, Location cold_entries) const;

  /// No query before `next_query` will read the table, so the window may drop what only those would see.
  std::int64_t first_kept(std::int64_t next_query) const { return next_query + 1 - layer_->window - layer_->rollback; }
  Plan plan(std::int64_t tokens, std::int64_t next_query) const;
  /// Takes the writer's next tokens.
  Append prepare(const Plan& plan, PageWriter& writer);
  /// So that committing so many aged pages cannot fail. `prepare` does this.
  void make_room_for_cold(std::size_t pages);
  void commit(Append append) noexcept;

  /// Whether the keys that a query at `position` sees are all still stored.
  bool serves(std::int64_t position) const;
  /// Does all of `truncate` that can fail.
  void prepare_truncation() { hot_.reserve(1); }
  void truncate(std::int64_t length) noexcept;

 private:
  std::vector<Run> runs_of(const std::vector<Span>& prefix, std::span<const Span> aged, const std::vector<Span>& hot,
                           const Bases& bases, Location cold_entries) const;
  /// Shares out `token_ids`, which end with the append's last token.
  static void keep_token_ids(Append& append, std::span<const std::int64_t> token_ids);

  const Layer* layer_;
  std::vector<Span> prefix_;
  std::vector<Span> cold_;
  std::vector<Span> hot_;
  std::int64_t length_ = 0;
  Bases bases_;
  std::vector<std::int64_t> hot_token_ids_;
};

}  // namespace longfold::core
