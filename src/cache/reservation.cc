#include "cache/reservation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/numbers.h"

namespace longfold::core {
namespace {

/// The part of `spans` before position `end`.
std::vector<Span> cut_at(std::span<const Span> spans, std::int64_t end) {
  const std::span kept = overlapping(spans, {0, end});
  std::vector<Span> cut(kept.begin(), kept.end());
  drop_from(cut, end);
  return cut;
}

}  // namespace

Reservation::Reservation(const Layer& layer, const PageTable& table, int steps)
    : layer_(layer), backend_(layer.device.backend()), start_(table.length()), steps_(steps) {
  PageTable::Contents contents = table.contents();
  prefix_ = std::move(contents.prefix);
  cold_ = std::move(contents.cold);
  hot_ = std::move(contents.hot);
  cold_at_start_ = cold_.size();
  const auto list_of = [&](std::int64_t position) -> auto& { return position < layer.exact_prefix ? prefix_ : hot_; };

  // A last page with room may be shared with a fork, so the steps fill a copy.
  std::vector<Span>& last = list_of(start_);
  const bool has_room = !last.empty() && last.back().count < kPageTokens;
  std::int64_t position = has_room ? last.back().position : start_;
  std::vector<Span> pages = layer.exact->take(ceil_div(start_ + steps - position, kPageTokens));
  if (has_room) {
    backend_->copy(last.back().keys, pages.front().keys, layer.exact->page_bytes());
    last.pop_back();
  }
  for (Span& page : pages) {
    page.position = std::exchange(position, position + kPageTokens);
    page.count = kPageTokens;
    list_of(page.position).push_back(std::move(page));
  }

  const std::size_t ageing = aged_after(steps);
  pages = layer.cold == layer.exact ? hot_ : layer.cold->take(ageing);
  for (std::size_t i = 0; i < ageing; ++i) {
    pages[i].position = hot_[i].position;
    pages[i].count = kPageTokens;
    cold_.push_back(std::move(pages[i]));
  }

  constexpr std::array<std::byte, 4> kZero{};
  counter_ = backend_->allocate(kZero.size());
  backend_->upload(kZero, {counter_.get()});
  backend_->replayer()->read_counter(*counter_);  // So that a replay finds all this done, on whatever stream.
}

Reservation::~Reservation() {
  if (is_handed_out_) backend_->replayer()->stop_counter(*counter_);
}

std::size_t Reservation::aged_after(int steps) const {
  if (hot_.empty()) return 0;
  const std::int64_t due = (start_ + steps - layer_.hot_tokens - hot_.front().position) / kPageTokens;
  return std::clamp<std::int64_t>(due, 0, steps);
}

Stretch Reservation::stretch_from(int step) const {
  const std::size_t aged = aged_after(step);
  const std::int64_t end = start_ + step + 1;
  Stretch stretch{step, 1, cut_at(prefix_, end), std::span(cold_).first(cold_at_start_ + aged),
                  cut_at(std::span(hot_).subspan(aged), end)};
  const int most = std::min(steps_ - step, kPageTokens - stretch.target().count + 1);
  while (stretch.steps < most && aged_after(step + stretch.steps) == aged) ++stretch.steps;
  const bool ages = aged_after(step + stretch.steps) > aged;
  if (ages && layer_.cold != layer_.exact) stretch.aged = &cold_[cold_at_start_ + aged];
  return stretch;
}

ReplayedSequence Reservation::hand_out() {
  ReplayedSequence sequence{counter_, {}};
  for (int step = 0; step < steps_; step += sequence.stretches.back().steps) {
    sequence.stretches.push_back(stretch_from(step));
  }
  is_handed_out_ = true;
  return sequence;
}

void Reservation::catch_up(PageTable& table) {
  if (!is_handed_out_) return;
  const int steps = backend_->replayer()->read_counter(*counter_);
  if (steps == steps_seen_) return;
  const std::size_t aged = aged_after(steps);
  const std::int64_t length = start_ + steps;
  const std::span cold = std::span(cold_).first(cold_at_start_ + aged);
  PageTable now(layer_, {.prefix = {}, .cold = {cold.begin(), cold.end()}, .hot = {}, .length = length});
  now.commit({.prefix = cut_at(prefix_, length),
              .aged = {},
              .hot = cut_at(std::span(hot_).subspan(aged), length),
              .length = length,
              .first_kept = now.plan(0, length).first_kept});
  table = std::move(now);
  steps_seen_ = steps;
}

}  // namespace longfold::core
