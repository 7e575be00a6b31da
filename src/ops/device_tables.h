// Page tables that a device keeps for a cache, so that it can take a decoding step without the host's planning.
//
// The host sets pages aside for a number of steps, and lists them in the device's memory. From a row's length alone,
// the device then knows where the next token goes, which pages its query sees, and whether a page ages. A step costs
// the host a pointer for each row, and a captured step costs it nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "ops/backend.h"
#include "ops/page_entry.h"

namespace longfold::core {

/// Consecutive entries.
struct EntryRange {
  const PageEntry* first;
  int count;
};

/// What one step reads and writes. Exact pages are listed as if they were full.
struct StepPages {
  EntryRange prefix;
  EntryRange cold;
  EntryRange hot;
  const PageEntry* target;     ///< It takes the step's token.
  const PageEntry* ageing;     ///< If set, the step ends by encoding this hot page
  const PageEntry* aged_into;  ///< into this cold one.
};

/// One layer of one sequence. It stays at its address, which a captured step holds.
struct alignas(16) RowState {
  const PageEntry* cold;   ///< The cold pages at `start`, and then those that the hot ones will age into.
  const PageEntry* exact;  ///< The pages of the prefix, and then the hot ones.
  std::int32_t length;
  std::int32_t replay_end;  ///< A captured step has room while the length is below this.
  std::int32_t start;       ///< The length when the pages were listed.
  std::int32_t cold_pages;  ///< At that length.
  std::int32_t prefix_pages;
  std::int32_t cold_position;  ///< Of the first page of each list; `AttendCall::kUnbounded` if it has none.
  std::int32_t prefix_position;
  std::int32_t hot_position;
  std::int32_t hot_tokens;
  std::uint32_t arrivals;  ///< For a step's kernels, which leave it zero.

  /// How many of the hot pages have aged once the row has so many tokens. A step ages one at most.
  constexpr int aged_at(int tokens) const {
    const int due = std::max(tokens - hot_position, 0) - hot_tokens;
    return std::clamp(due / kPageTokens, 0, tokens - start);
  }

  /// For the token at position `length`. No page that the window has left is named, since it may have been freed.
  constexpr StepPages next_step(int window) const {
    const int first_seen = std::max(length + 1 - window, 0);
    const auto before_window = [&](int position) { return std::max(first_seen - position, 0) / kPageTokens; };
    const auto begun = [&](int position) { return length < position ? 0 : (length - position) / kPageTokens + 1; };
    const auto range = [](const PageEntry* list, int begin, int end) {
      return EntryRange{list + std::min(begin, end), std::max(end - begin, 0)};
    };
    const PageEntry* hot = exact + prefix_pages;
    const int aged = aged_at(length);
    const int prefix_end = std::min(begun(prefix_position), prefix_pages);
    const int hot_end = begun(hot_position);
    const int cold_end = cold_pages + aged;
    int cold_begin = before_window(cold_position);  // Too early by as much as the pages before it were cut short.
    while (first_seen > cold_position && cold_begin < cold_end &&
           cold[cold_begin].position + cold[cold_begin].count <= first_seen) {
      ++cold_begin;
    }
    const bool ages = aged_at(length + 1) > aged;
    return {range(exact, before_window(prefix_position), prefix_end),
            range(cold, cold_begin, cold_end),
            range(hot, std::max(before_window(hot_position), aged), hot_end),
            hot_end > 0 ? hot + hot_end - 1 : exact + prefix_end - 1,
            ages ? hot + aged : nullptr,
            cold + cold_end};
  }
};

/// Sixteen bytes for the device's memory.
struct Patch {
  std::byte* target;
  std::array<std::byte, 16> bytes;
};

/// One token for each row: it is stored, its query attends, and a page that is due then ages. The tensors lie on the
/// device. In both pools a page is the keys of all its heads and then their values.
struct StepCall {
  /// A captured step without room sets the fault flag to this, touches no page, and outputs NaN.
  static constexpr std::int32_t kNoRoom = 2;

  const PageFormat& exact;
  const PageFormat& cold;
  std::span<RowState* const> rows;
  const Tensor& queries;  ///< [rows, heads, key_dim]
  const Tensor& keys;     ///< [rows, kv_heads, key_dim], in the type of the exact pages, as are the values.
  const Tensor& values;
  const Tensor& out;  ///< Row-major, as is `lse`.
  const Tensor* lse;
  AttendCall scores;  ///< Without items.
  Buffer* fault_flag;
  bool may_age;
  /// Not empty if the step is being captured: the rows' states and the flag, which must live as long as the graph.
  std::span<const std::shared_ptr<Buffer>> kept;
};

class DeviceTables {
 public:
  DeviceTables() = default;
  DeviceTables(const DeviceTables&) = delete;
  DeviceTables& operator=(const DeviceTables&) = delete;
  virtual ~DeviceTables() = default;

  /// Working memory, which no `memory_limit` counts.
  virtual std::shared_ptr<Buffer> allocate_table(std::size_t bytes) = 0;
  virtual std::byte* address_of(Location location) const = 0;
  virtual void patch(std::span<const Patch> patches) = 0;

  /// Whether `step` has the fastest kernel for so many query heads on each KV head.
  virtual bool suits(const PageFormat& exact, const PageFormat& cold, int group, DType queries) const = 0;
  virtual void step(const StepCall& call) = 0;

  /// Whether this thread's work is being captured in a graph.
  virtual bool is_capturing() = 0;
  /// These three wait for all work on the device, since nothing tells where a graph is replayed.
  virtual void wait_for_replays() = 0;
  virtual std::int32_t read_after_replays(Location word) = 0;
  virtual void clear_after_replays(Location word) noexcept = 0;
};

}  // namespace longfold::core
