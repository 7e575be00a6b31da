// The pages for the next steps of one layer of a sequence, set aside so that a device can take them without the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/page_table.h"
#include "ops/device_tables.h"

namespace longfold::core {

/// No page is used twice, and no token is overwritten, so the table may be read and forked between the steps.
class Reservation {
 public:
  static constexpr int kMaxSteps = 1 << 16;

  /// The steps from now on that need no page before an ordinary step would take it. The last of them fills the last
  /// page, ages one, or moves the window past one.
  static int steps_without_waste(const Layer& layer, const PageTable& table);

  Reservation(const Layer& layer, const PageTable& table, int steps);
  /// Before the first step that ages a page.
  void take_aged_pages(const Layer& layer, PageTable& table);

  int steps() const { return steps_; }
  bool ages() const { return state_.aged_at(state_.start + steps_) > 0; }
  /// Every page that a step will see, as if it were full. The cold pages of the table come before the aged ones.
  std::span<const Span> prefix() const { return prefix_; }
  std::span<const Span> hot() const { return hot_; }
  std::span<const Span> aged() const { return aged_; }
  /// Before the first step, and without the addresses of the lists.
  const RowState& state() const { return state_; }

  /// Brings the table to where so many steps have got.
  void catch_up(PageTable& table, int taken);
  /// The same, as the last use.
  void finish(PageTable& table, int taken) noexcept;

 private:
  int steps_;
  int steps_seen_ = 0;  ///< By the table.
  RowState state_{};
  std::vector<Span> prefix_;
  std::vector<Span> hot_;
  std::vector<Span> aged_;
};

}  // namespace longfold::core
