#include "cache/reservation.h"

#include <algorithm>
#include <utility>

#include "common/numbers.h"

namespace longfold::core {
namespace {

std::int32_t first_position(std::span<const Span> spans) {
  return static_cast<std::int32_t>(spans.empty() ? AttendCall::kUnbounded : spans.front().position);
}

/// Whether the token at `position` goes to the prefix, and not to the hot tier.
bool is_in_prefix(const Layer& layer, std::int64_t position) { return position < layer.exact_prefix; }

}  // namespace

int Reservation::steps_without_waste(const Layer& layer, const PageTable& table) {
  const std::int64_t length = table.length();
  const std::int64_t room = room_in(is_in_prefix(layer, length) ? table.prefix() : table.hot());
  std::int64_t steps = std::min(room > 0 ? room : kPageTokens, AttendCall::kUnbounded - 1 - length);
  if (!is_in_prefix(layer, length)) {
    const std::int64_t oldest = table.hot().empty() ? length : table.hot().front().position;
    steps = std::clamp<std::int64_t>(oldest + kPageTokens + layer.hot_tokens - length, 1, steps);
  }
  for (const std::vector<Span>* spans : {&table.prefix(), &table.cold(), &table.hot()}) {
    if (spans->empty() || layer.window == AttendCall::kUnbounded) continue;
    steps = std::clamp<std::int64_t>(spans->front().end() - table.first_kept(length), 1, steps);
  }
  return static_cast<int>(steps);
}

Reservation::Reservation(const Layer& layer, const PageTable& table, int steps) : steps_(steps) {
  const std::int64_t start = table.length();
  const bool copies = last_page_is_shared(is_in_prefix(layer, start) ? table.prefix() : table.hot());
  prefix_ = table.prefix();
  hot_ = table.hot();
  std::vector<Span>& last = is_in_prefix(layer, start) ? prefix_ : hot_;
  std::int64_t position = start + room_in(last) - (copies ? kPageTokens : 0);
  std::vector<Span> pages = layer.exact->take(ceil_div(start + steps - position, kPageTokens));
  if (copies) {
    layer.device.backend()->copy(last.back().keys, pages.front().keys, layer.exact->page_bytes());
    last.pop_back();
  } else if (!last.empty()) {
    last.back().count = kPageTokens;
  }
  for (Span& page : pages) {
    page.position = std::exchange(position, position + kPageTokens);
    page.count = kPageTokens;
    (is_in_prefix(layer, page.position) ? prefix_ : hot_).push_back(std::move(page));
  }

  state_.length = state_.start = static_cast<std::int32_t>(start);
  state_.cold_pages = static_cast<std::int32_t>(table.cold().size());
  state_.prefix_pages = static_cast<std::int32_t>(prefix_.size());
  state_.prefix_position = first_position(prefix_);
  state_.hot_position = first_position(hot_);
  state_.cold_position = first_position(table.cold().empty() ? hot_ : table.cold());
  state_.hot_tokens = static_cast<std::int32_t>(layer.hot_tokens);
}

void Reservation::take_aged_pages(const Layer& layer, PageTable& table) {
  const int ageing = state_.aged_at(state_.start + steps_);
  table.make_room_for_cold(ageing);
  aged_ = layer.cold == layer.exact ? std::vector(hot_.begin(), hot_.begin() + ageing) : layer.cold->take(ageing);
  for (int i = 0; i < ageing; ++i) {
    aged_[i].position = hot_[i].position;
    aged_[i].count = kPageTokens;
  }
}

void Reservation::catch_up(PageTable& table, int taken) {
  if (taken == steps_seen_) return;
  Reservation(*this).finish(table, taken);
  steps_seen_ = taken;
}

void Reservation::finish(PageTable& table, int taken) noexcept {
  if (taken == steps_seen_) return;
  const int length = state_.start + taken;
  const int aged = state_.aged_at(length);
  aged_.erase(aged_.begin() + aged, aged_.end());
  aged_.erase(aged_.begin(), aged_.begin() + state_.aged_at(state_.start + steps_seen_));
  hot_.erase(hot_.begin(), hot_.begin() + aged);
  drop_from(prefix_, length);
  drop_from(hot_, length);
  table.commit({.prefix = std::move(prefix_),
                .aged = std::move(aged_),
                .hot = std::move(hot_),
                .length = length,
                .first_kept = table.first_kept(length)});
}

}  // namespace longfold::core
