#include "cache/device_row.h"

#include <cstddef>
#include <utility>

namespace longfold::core {

DeviceRow::Listed DeviceRow::reserve(Patches& patches, const Layer& layer, PageTable& table, int count, Steps steps) {
  if (!state_buffer_) {
    state_buffer_ = device_.allocate_table(sizeof(RowState));
    state_ = reinterpret_cast<RowState*>(device_.address_of({state_buffer_.get()}));
  }
  Reservation reservation(layer, table, count);
  const auto entries = [&](Location first) {
    return first.buffer != nullptr ? reinterpret_cast<const PageEntry*>(device_.address_of(first)) : nullptr;
  };
  RowState state = reservation.state();
  state.cold = entries(cold_.list(patches, table.cold(), reservation.aged()));
  state.exact = entries(exact_.list(patches, reservation.prefix(), reservation.hot()));
  state.replay_end = steps == Steps::kReplayed ? state.start + count : 0;
  patches.add(reinterpret_cast<std::byte*>(state_), std::as_bytes(std::span(&state, 1)));
  return {std::move(reservation), steps, {cold_.buffer(), exact_.buffer()}};
}

void DeviceRow::begin(Listed listed) noexcept {
  listed_ = std::move(listed);
  steps_called_ = 0;
}

void DeviceRow::count_step(PageTable& table) noexcept {
  if (listed_ && ++steps_called_ == listed_->reservation.steps()) finish_calls(table);
}

std::shared_ptr<Buffer> DeviceRow::hand_to_graph() {
  is_in_graph_ = true;
  return state_buffer_;
}

int DeviceRow::steps_taken() {
  if (!listed_ || listed_->steps == Steps::kCalled) return steps_called_;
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
  listed_->reservation.finish(table, steps_called_);
  listed_.reset();
}

void DeviceRow::give_up() noexcept {
  if (is_in_graph_ && has(Steps::kReplayed)) {
    device_.clear_after_replays(Location{state_buffer_.get()} + offsetof(RowState, replay_end));
  }
  listed_.reset();
}

}  // namespace longfold::core
