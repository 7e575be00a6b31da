// The copy of one layer of a sequence's page table on a device that has `DeviceTables`, and the steps that the device
// takes from it. While it has a reservation, the host's table may lag behind those steps.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "cache/entry_list.h"
#include "cache/reservation.h"

namespace longfold::core {

/// What a step needs of it lies in its first cache line, since a large batch has thousands of these.
class alignas(64) DeviceRow {
 public:
  /// Who takes the steps of a reservation: calls, which the host counts, or a graph's replays, which only the device
  /// does.
  enum class Steps : std::uint8_t { kCalled, kReplayed };

  /// A reservation whose lists are among some patches.
  struct Listed {
    Reservation reservation;
    Steps steps;
    StepRow row;
    std::array<std::shared_ptr<Buffer>, 2> buffers;  ///< The steps read these, whatever becomes of the lists.
  };

  explicit DeviceRow(const Layer& layer) : backend_(layer.device.backend()), device_(*backend_->device_tables()) {}
  DeviceRow(const DeviceRow&) = delete;
  DeviceRow& operator=(const DeviceRow&) = delete;
  ~DeviceRow() { give_up(); }

  /// The table's cold pages, for a call that the host plans.
  Location list_cold(Patches& patches, const PageTable& table) { return cold_.extend(patches, table.cold()); }
  /// After the table has lost tokens.
  void note_truncation() noexcept { cold_.distrust(); }

  /// Does all that can fail. Then, in this order: `give_up` any earlier one, send the patches, and `begin`.
  Listed reserve(Patches& patches, const Layer& layer, PageTable& table, int count, Steps steps);
  void begin(Listed listed) noexcept;
  bool has(Steps steps) const { return steps_left_ > 0 && steps_ == steps; }

  const StepRow& next_step() const { return row_; }
  /// Whether the next step that is called ages a page.
  bool is_ageing() const { return steps_left_ == 1 && last_step_ages_; }
  /// Before such a step.
  Ageing prepare_ageing(const Layer& layer, PageTable& table);
  /// Counts a step that was called. The last of a reservation brings the table up to date.
  void count_step(PageTable& table) noexcept {
    ++row_.steps_taken;
    if (--steps_left_ == 0) finish_calls(table);
  }
  /// Returns whether the mark was set before. It serves to find a sequence that is in a batch twice.
  bool mark(bool is_marked) noexcept { return std::exchange(is_marked_, is_marked); }
  /// From now on a graph may take the steps of any reservation for replays. It must keep the buffer.
  std::shared_ptr<Buffer> hand_to_graph();

  /// These two wait for the device if a graph may have taken steps.
  std::int64_t length(const PageTable& table);
  void catch_up(PageTable& table);
  /// Ends a reservation for calls, with the table up to date.
  void finish_calls(PageTable& table) noexcept;
  /// Ends any reservation, whose steps the table has caught up with. Replays then find no room.
  void give_up() noexcept;

 private:
  int steps_taken();

  StepRow row_{};
  int steps_left_ = 0;  ///< Replays do not count it down.
  Steps steps_ = Steps::kCalled;
  bool last_step_ages_ = false;
  bool is_marked_ = false;
  bool is_in_graph_ = false;

  std::optional<Listed> listed_;
  std::shared_ptr<Backend> backend_;  ///< For the destructor, which may run after the layer's.
  DeviceTables& device_;
  std::shared_ptr<Buffer> state_buffer_;
  EntryList cold_;
  EntryList exact_;
};

}  // namespace longfold::core
