// What a device knows of one layer of a sequence, and how it finds a step's pages from that. Kernels run this code.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/format.h"
#include "ops/page_entry.h"

namespace longfold::core {

/// What the fault flag is set to by a captured step without room, which touches no page and outputs NaN.
constexpr std::int32_t kNoRoomFault = 2;

/// Consecutive entries.
struct EntryRange {
  const PageEntry* first;
  int count;
};

/// What one step reads and writes. Exact pages are listed as if they were full.
struct StepPages {
  EntryRange prefix;
  EntryRange cold;
  EntryRange hot;              ///< The token goes to the last of these, or else to the last of the prefix.
  const PageEntry* ageing;     ///< If set, the step ends by encoding this hot page
  const PageEntry* aged_into;  ///< into this cold one.
};

/// One layer of one sequence. It stays at its address, which a captured step holds.
struct alignas(16) RowState {
  const PageEntry* cold;    ///< The cold pages at `start`, and for replays those that the hot ones will age into.
  const PageEntry* exact;   ///< The pages of the prefix, and then the hot ones.
  std::int32_t length;      ///< Replays count it up. The host counts the steps that it calls.
  std::int32_t replay_end;  ///< A captured step has room while the length is below this.
  std::int32_t start;       ///< The length when the pages were listed.
  std::int32_t cold_pages;  ///< At that length.
  std::int32_t prefix_pages;
  std::int32_t cold_position;  ///< Of the first page of each list; `AttendCall::kUnbounded` if it has none.
  std::int32_t prefix_position;
  std::int32_t hot_position;
  std::int32_t hot_tokens;
  std::uint32_t arrivals;  ///< For a replay's kernels, which leave it zero.

  /// How many of the hot pages have aged once the row has so many tokens. A step ages one at most.
  constexpr int aged_at(int tokens) const {
    const int due = std::max(tokens - hot_position, 0) - hot_tokens;
    return std::clamp(due / kPageTokens, 0, tokens - start);
  }

  /// For the token at position `at`. No page that the window has left is named, since it may have been freed.
  constexpr StepPages pages_of_step(int at, int window) const {
    const int first_seen = std::max(at + 1 - window, 0);
    const auto before_window = [&](int position) { return std::max(first_seen - position, 0) / kPageTokens; };
    const auto begun = [&](int position) { return at < position ? 0 : (at - position) / kPageTokens + 1; };
    const auto range = [](const PageEntry* list, int begin, int end) {
      return EntryRange{list + std::min(begin, end), std::max(end - begin, 0)};
    };
    const PageEntry* hot = exact + prefix_pages;
    const int aged = aged_at(at);
    const int prefix_end = std::min(begun(prefix_position), prefix_pages);
    const int hot_end = begun(hot_position);
    const int cold_end = cold_pages + aged;
    int cold_begin = before_window(cold_position);  // Too early by as much as the pages before it were cut short.
    while (first_seen > cold_position && cold_begin < cold_end &&
           cold[cold_begin].position + cold[cold_begin].count <= first_seen) {
      ++cold_begin;
    }
    const bool ages = aged_at(at + 1) > aged;
    return {range(exact, before_window(prefix_position), prefix_end), range(cold, cold_begin, cold_end),
            range(hot, std::max(before_window(hot_position), aged), hot_end), ages ? hot + aged : nullptr,
            cold + cold_end};
  }
};

}  // namespace longfold::core
