#include "cache/device_row.h"

#include <cstddef>
#include <utility>

namespace longfold::core {

DeviceRow::Listed DeviceRow::reserve(Patches& patches, const Layer& layer, PageTable& table, int count, Steps steps) {
  if (!state_buffer_) state_buffer_ = device_.allocate_table(sizeof(RowState));
  Reservation reservation(layer, table, count);
  if (steps == Steps::kReplayed) reservation.take_aged_pages(layer, table);
  const auto entries = [&](Location first) {
    return first.buffer != nullptr ? reinterpret_cast<const PageEntry*>(device_.address_of(first)) : nullptr;
  };
  RowState state = reservation.state();
  state.cold = entries(cold_.extend(patches, table.cold(), reservation.aged()));
  state.exact = entries(exact_.list(patches, reservation.prefix(), reservation.hot()));
  state.replay_end = steps == Steps::kReplayed ? state.start + count : 0;
  std::byte* address = device_.address_of({state_buffer_.get()});
  patches.add(address, std::as_bytes(std::span(&state, 1)));
  const StepRow row{reinterpret_cast<RowState*>(address), 0, state.cold_pages,
                    static_cast<std::int32_t>(table.prefix().size() + table.hot().size() + 1)};
  return {std::move(reservation), steps, row, {cold_.buffer(), exact_.buffer()}};
}

void DeviceRow::begin(Listed listed) noexcept {
  row_ = listed.row;
  steps_left_ = listed.reservation.steps();
  steps_ = listed.steps;
  last_step_ages_ = listed.reservation.ages();
  listed_ = std::move(listed);
}

Ageing DeviceRow::prepare_ageing(const Layer& layer, PageTable& table) {
  Reservation& reservation = listed_.value().reservation;  // NOLINT(bugprone-unchecked-optional-access)
  reservation.take_aged_pages(layer, table);
  return {reservation.hot().front().keys, reservation.aged().front().keys};
}

std::shared_ptr<Buffer> DeviceRow::hand_to_graph() {
  is_in_graph_ = true;
  return state_buffer_;
}

int DeviceRow::steps_taken() {
  if (!listed_ || listed_->steps == Steps::kCalled) return row_.steps_taken;
  if (!is_in_graph_) return 0;
  const Location length = Location{state_buffer_.get()} + offsetof(RowState, length);
  return device_.read_after_replays(length) - listed_->reservation.state().start;
}

std::int64_t DeviceRow::length(const PageTable& table) {
  return listed_ ? listed_->reservation.state().start + steps_taken() : table.length();
}

void DeviceRow::catch_up(PageTable& table) {
  if (listed_) listed_->reservation.catch_up(table, steps_taken());
}

void DeviceRow::finish_calls(PageTable& table) noexcept {
  if (!listed_ || listed_->steps != Steps::kCalled) return;
  listed_->reservation.finish(table, row_.steps_taken);
  listed_.reset();
  steps_left_ = 0;
}

void DeviceRow::give_up() noexcept {
  if (is_in_graph_ && has(Steps::kReplayed)) {
    device_.clear_after_replays(Location{state_buffer_.get()} + offsetof(RowState, replay_end));
  }
  listed_.reset();
  steps_left_ = 0;
}

}  // namespace longfold::core
