#include "cache/page_table.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/numbers.h"

namespace longfold::core {
namespace {

void drop_before(std::vector<Span>& spans, std::int64_t position) noexcept {
  spans.erase(spans.begin(), std::ranges::partition_point(spans, [&](const Span& s) { return s.end() <= position; }));
}

}  // namespace

std::int64_t room_in(const std::vector<Span>& spans) { return spans.empty() ? 0 : kPageTokens - spans.back().count; }

bool last_page_is_shared(const std::vector<Span>& spans) {
  if (room_in(spans) == 0) return false;
  // Reading the count orders nothing. Dropping this copy afterwards does: whatever another thread did with the page
  // before it let go then precedes our writes.
  const std::shared_ptr<void> copy = spans.back().page;
  return copy.use_count() > 2;
}

void drop_from(std::vector<Span>& spans, std::int64_t position) noexcept {
  while (!spans.empty() && spans.back().position >= position) spans.pop_back();
  if (!spans.empty() && spans.back().end() > position)
    spans.back().count = static_cast<int>(position - spans.back().position);
}

PageTable::PageTable(const Layer& layer, Contents contents)
    : layer_(&layer),
      prefix_(std::move(contents.prefix)),
      cold_(std::move(contents.cold)),
      hot_(std::move(contents.hot)),
      length_(contents.length),
      bases_(std::move(contents.bases)),
      hot_token_ids_(std::move(contents.hot_token_ids)) {}

std::int64_t PageTable::first_position() const {
  for (const std::vector<Span>* spans : {&prefix_, &cold_, &hot_}) {
    if (!spans->empty()) return spans->front().position;
  }
  return length_;
}

std::vector<Run> PageTable::runs(Location cold_entries) const {
  return runs_of(prefix_, {}, hot_, bases_, cold_entries);
}

std::vector<Run> PageTable::runs(const Append& append, Location cold_entries) const {
  return runs_of(append.prefix, append.aged, append.hot, append.bases, cold_entries);
}

std::vector<Run> PageTable::runs_of(const std::vector<Span>& prefix, std::span<const Span> aged,
                                    const std::vector<Span>& hot, const Bases& bases, Location cold_entries) const {
  const PageFormat* exact = &layer_->exact->format();
  const PageFormat* cold = &layer_->cold->format();
  const std::array rows{bases[0] ? bases[0]->view() : BasisRows(), bases[1] ? bases[1]->view() : BasisRows()};
  std::vector<Run> runs{{exact, prefix}, {cold, cold_, rows, cold_entries}, {cold, aged, rows}, {exact, hot}};
  std::erase_if(runs, [](const Run& run) { return run.spans.empty(); });
  return runs;
}

PageTable::Plan PageTable::plan(std::int64_t tokens, std::int64_t next_query) const {
  const std::int64_t end = length_ + tokens;
  const std::int64_t cold_until = end - layer_->hot_tokens;
  std::int64_t position = length_;
  const auto advance = [&](std::int64_t count) {
    count = std::clamp<std::int64_t>(count, 0, end - position);
    position += count;
    return count;
  };
  const auto whole_pages_until = [&](std::int64_t until) { return (until - position) / kPageTokens * kPageTokens; };

  Plan plan{.tokens = tokens, .pages = {}};
  plan.first_kept = first_kept(next_query);
  plan.to_prefix = advance(layer_->exact_prefix - length_);
  plan.to_last_hot_page = advance(room_in(hot_));
  plan.skipped = advance(whole_pages_until(std::min(plan.first_kept, cold_until)));
  plan.to_cold = advance(whole_pages_until(cold_until));
  plan.to_new_hot_pages = advance(tokens);

  plan.copies_prefix = plan.to_prefix > 0 && last_page_is_shared(prefix_);
  plan.copies_hot = plan.to_last_hot_page > 0 && last_page_is_shared(hot_);
  plan.ageing_pages =
      std::ranges::count_if(hot_, [&](const Span& span) { return span.position + kPageTokens <= cold_until; });
  plan.pages.exact = (plan.copies_prefix ? 1 : 0) + (plan.copies_hot ? 1 : 0) +
                     ceil_div(plan.to_prefix - room_in(prefix_), kPageTokens) +
                     ceil_div(plan.to_new_hot_pages, kPageTokens);
  plan.pages.cold = plan.to_cold / kPageTokens + (layer_->cold == layer_->exact ? 0 : plan.ageing_pages);
  return plan;
}

PageTable::Append PageTable::prepare(const Plan& plan, PageWriter& writer) {
  Append append{
      .prefix = prefix_, .aged = {}, .hot = hot_, .length = 0, .first_kept = plan.first_kept, .bases = bases_};
  if (plan.copies_prefix) writer.unshare(append.prefix.back());
  if (plan.copies_hot) writer.unshare(append.hot.back());

  std::vector<std::int64_t> token_ids = hot_token_ids_;
  if (layer_->basis_rows > 0) writer.append_token_ids(plan.tokens, token_ids);

  writer.seek(length_);
  writer.fill(Tier::kExact, append.prefix, plan.to_prefix);
  writer.fill(Tier::kExact, append.hot, plan.to_last_hot_page);
  for (const Span& span : std::span(append.hot).first(plan.ageing_pages)) append.aged.push_back(writer.age(span));
  append.hot.erase(append.hot.begin(), append.hot.begin() + plan.ageing_pages);
  writer.skip(plan.skipped);
  writer.fill(Tier::kCold, append.aged, plan.to_cold);
  writer.fill(Tier::kExact, append.hot, plan.to_new_hot_pages);
  append.length = writer.position();
  if (layer_->basis_rows > 0) keep_token_ids(append, token_ids);

  make_room_for_cold(append.aged.size());
  return append;
}

void PageTable::make_room_for_cold(std::size_t pages) {
  const std::size_t spans = cold_.size() + pages;
  if (spans > cold_.capacity()) cold_.reserve(spans + spans / 2);
}

void PageTable::keep_token_ids(Append& append, std::span<const std::int64_t> token_ids) {
  const auto copy = [&](const std::vector<Span>& spans, std::vector<std::int64_t>& kept) {
    for (const Span& span : spans) {
      const auto first = token_ids.end() - (append.length - span.position);
      kept.insert(kept.end(), first, first + span.count);
    }
  };
  copy(append.aged, append.aged_token_ids);
  copy(append.hot, append.hot_token_ids);
}

void PageTable::commit(Append append) noexcept {
  prefix_ = std::move(append.prefix);
  std::ranges::move(append.aged, std::back_inserter(cold_));
  hot_ = std::move(append.hot);
  length_ = append.length;
  bases_ = std::move(append.bases);
  hot_token_ids_ = std::move(append.hot_token_ids);
  for (std::vector<Span>* spans : {&prefix_, &cold_, &hot_}) drop_before(*spans, append.first_kept);
}

bool PageTable::serves(std::int64_t position) const {
  return std::max<std::int64_t>(position + 1 - layer_->window, 0) >= first_position();
}

void PageTable::truncate(std::int64_t length) noexcept {
  const std::int64_t dropped = std::max<std::int64_t>(length_ - length, 0);
  length_ -= dropped;
  hot_token_ids_.resize(std::max<std::int64_t>(std::ssize(hot_token_ids_) - dropped, 0));
  for (std::vector<Span>* spans : {&prefix_, &cold_, &hot_}) drop_from(*spans, length_);
  if (cold_.empty()) bases_ = {};
  // An exact page that was cut can be filled again. A quantized one stays short.
  if (layer_->cold == layer_->exact && !cold_.empty() && cold_.back().count < kPageTokens) {
    hot_.push_back(std::move(cold_.back()));
    cold_.pop_back();
  }
}

}  // namespace longfold::core
