// The copy of one layer of a sequence's page table on a device that has `DeviceTables`, and the steps that the device
// takes from it. While it has a reservation, the host's table may lag behind those steps.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "cache/entry_list.h"
#include "cache/reservation.h"

namespace longfold::core {

class DeviceRow {
 public:
  /// Who takes the steps of a reservation: calls, which the host counts, or a graph's replays, which only the device
  /// does.
  enum class Steps : std::uint8_t { kCalled, kReplayed };

  /// A reservation whose lists are among some patches.
  struct Listed {
    Reservation reservation;
    Steps steps;
    std::array<std::shared_ptr<Buffer>, 2> buffers;  ///< The steps read these, whatever becomes of the lists.
  };

  explicit DeviceRow(const Layer& layer) : backend_(layer.device.backend()), device_(*backend_->device_tables()) {}
  DeviceRow(const DeviceRow&) = delete;
  DeviceRow& operator=(const DeviceRow&) = delete;
  ~DeviceRow() { give_up(); }

  /// The table's cold pages, for a call that the host plans.
  Location list_cold(Patches& patches, const PageTable& table) { return cold_.list(patches, table.cold()); }

  /// Does all that can fail. Then, in this order: `give_up` any earlier one, send the patches, and `begin`.
  Listed reserve(Patches& patches, const Layer& layer, PageTable& table, int count, Steps steps);
  void begin(Listed listed) noexcept;
  bool has(Steps steps) const { return listed_ && listed_->steps == steps; }

  RowState* state() const { return state_; }
  /// Counts a step that was called. The last of a reservation brings the table up to date.
  void count_step(PageTable& table) noexcept;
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

  std::optional<Listed> listed_;
  int steps_called_ = 0;
  RowState* state_ = nullptr;
  bool is_in_graph_ = false;

  std::shared_ptr<Backend> backend_;  ///< For the destructor, which may run after the layer's.
  DeviceTables& device_;
  std::shared_ptr<Buffer> state_buffer_;
  EntryList cold_;
  EntryList exact_;
};

}  // namespace longfold::core
