#include "core/page_table.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/numbers.h"

namespace longfold::core {
namespace {

/// Deals the tokens of a chunk out to pages, in order.
class ChunkWriter {
 public:
  ChunkWriter(const Chunk& chunk, std::int64_t position) : chunk_(chunk), start_(position), position_(position) {}

  std::int64_t position() const { return position_; }
  void skip(std::int64_t tokens) { position_ += tokens; }

  /// Writes the next `tokens` tokens into the room left in the last of `spans`, and then into new pages.
  void fill(PagePool& pool, std::vector<Span>& spans, std::int64_t tokens) {
    if (tokens == 0) return;
    const std::int64_t end = position_ + tokens;
    const std::int64_t room = spans.empty() ? 0 : kPageTokens - spans.back().count;
    std::size_t next = spans.size() - (room > 0 ? 1 : 0);
    std::ranges::move(pool.take(ceil_div(std::max<std::int64_t>(tokens - room, 0), kPageTokens)),
                      std::back_inserter(spans));
    std::vector<WriteJob> key_jobs;
    std::vector<WriteJob> value_jobs;
    for (; position_ < end; ++next) {
      Span& span = spans[next];
      const auto count = static_cast<int>(std::min<std::int64_t>(kPageTokens - span.count, end - position_));
      key_jobs.push_back({span.keys, span.count, count, position_ - start_});
      value_jobs.push_back({span.values, span.count, count, position_ - start_});
      span.position = position_ - span.count;
      span.count += count;
      position_ += count;
    }
    pool.backend().write({pool.format().keys, pool.heads(), &chunk_.keys, key_jobs, chunk_.fault_flag});
    pool.backend().write({pool.format().values, pool.heads(), &chunk_.values, value_jobs, chunk_.fault_flag});
  }

 private:
  const Chunk& chunk_;
  std::int64_t start_;
  std::int64_t position_;
};

/// The same tokens in new pages of `pool`, from exact pages.
std::vector<Span> convert(std::span<const Span> sources, PagePool& pool) {
  std::vector<Span> targets = pool.take(sources.size());
  for (const SideFormat* format : {&pool.format().keys, &pool.format().values}) {
    std::vector<WriteJob> jobs;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      targets[i].position = sources[i].position;
      targets[i].count = sources[i].count;
      const Location source = sources[i].side(format->side);
      const Location target = targets[i].side(format->side);
      if (format->is_quantized()) {
        jobs.push_back({.target = target, .count = kPageTokens, .source_page = source});
      } else {
        pool.backend().copy(source, target, pool.side_bytes(format->side));
      }
    }
    if (!jobs.empty()) pool.backend().write({*format, pool.heads(), nullptr, jobs});
  }
  return targets;
}

/// A copy of `spans` whose last page may be written to, if `will_write`.
std::vector<Span> writable(const std::vector<Span>& spans, PagePool& pool, bool will_write) {
  const bool must_copy =
      will_write && !spans.empty() && spans.back().count < kPageTokens && spans.back().page.use_count() > 1;
  std::vector<Span> copy = spans;
  if (must_copy) copy.back() = convert({&spans.back(), 1}, pool).front();
  return copy;
}

void drop_before(std::vector<Span>& spans, std::int64_t position) noexcept {
  spans.erase(spans.begin(), std::ranges::partition_point(spans, [&](const Span& s) { return s.end() <= position; }));
}

void drop_from(std::vector<Span>& spans, std::int64_t position) noexcept {
  while (!spans.empty() && spans.back().position >= position) spans.pop_back();
  if (!spans.empty() && spans.back().end() > position)
    spans.back().count = static_cast<int>(position - spans.back().position);
}

}  // namespace

std::vector<Span> store_chunk(PagePool& pool, const Chunk& chunk, std::int64_t position) {
  std::vector<Span> spans;
  ChunkWriter(chunk, position).fill(pool, spans, chunk.tokens());
  return spans;
}

std::int64_t PageTable::first_position() const {
  for (const std::vector<Span>* spans : {&prefix_, &cold_, &hot_}) {
    if (!spans->empty()) return spans->front().position;
  }
  return length_;
}

std::vector<Run> PageTable::runs() const { return runs_of(prefix_, {}, hot_); }

std::vector<Run> PageTable::runs(const Append& append) const { return runs_of(append.prefix, append.aged, append.hot); }

std::vector<Run> PageTable::runs_of(const std::vector<Span>& prefix, std::span<const Span> aged,
                                    const std::vector<Span>& hot) const {
  const PageFormat* exact = &layer_->exact->format();
  const PageFormat* cold = &layer_->cold->format();
  std::vector<Run> runs{{exact, prefix}, {cold, cold_}, {cold, aged}, {exact, hot}};
  std::erase_if(runs, [](const Run& run) { return run.spans.empty(); });
  return runs;
}

PageTable::Append PageTable::prepare(const Chunk& chunk, std::int64_t next_query) {
  PagePool& exact = *layer_->exact;
  PagePool& cold = *layer_->cold;
  const std::int64_t end = length_ + chunk.tokens();
  const std::int64_t prefix_tokens = std::clamp<std::int64_t>(layer_->exact_prefix - length_, 0, chunk.tokens());
  const std::int64_t cold_until = end - layer_->hot_tokens;
  Append append{.prefix = writable(prefix_, exact, prefix_tokens > 0),
                .aged = {},
                .hot = writable(hot_, exact, chunk.tokens() > prefix_tokens),
                .length = end,
                .first_kept = next_query + 1 - layer_->window - layer_->rollback};

  ChunkWriter writer(chunk, length_);
  writer.fill(exact, append.prefix, prefix_tokens);
  if (!append.hot.empty()) {
    writer.fill(exact, append.hot,
                std::min<std::int64_t>(kPageTokens - append.hot.back().count, end - writer.position()));
  }

  const auto first_hot =
      std::ranges::find_if(append.hot, [&](const Span& span) { return span.position + kPageTokens > cold_until; });
  if (&cold == &exact) {
    append.aged.assign(append.hot.begin(), first_hot);
  } else {
    append.aged = convert({append.hot.begin(), first_hot}, cold);
  }
  append.hot.erase(append.hot.begin(), first_hot);

  // Pages that would age within this call go straight to their cold form, or nowhere if the window has passed them.
  const auto whole_pages_until = [&](std::int64_t position) {
    return std::max<std::int64_t>(position - writer.position(), 0) / kPageTokens * kPageTokens;
  };
  writer.skip(whole_pages_until(std::min(append.first_kept, cold_until)));
  writer.fill(cold, append.aged, whole_pages_until(cold_until));
  writer.fill(exact, append.hot, end - writer.position());

  const std::size_t cold_spans = cold_.size() + append.aged.size();
  if (cold_spans > cold_.capacity()) cold_.reserve(cold_spans + cold_spans / 2);  // So that commit cannot fail.
  return append;
}

void PageTable::commit(Append append) noexcept {
  prefix_ = std::move(append.prefix);
  std::ranges::move(append.aged, std::back_inserter(cold_));
  hot_ = std::move(append.hot);
  length_ = append.length;
  for (std::vector<Span>* spans : {&prefix_, &cold_, &hot_}) drop_before(*spans, append.first_kept);
}

bool PageTable::serves(std::int64_t position) const {
  return std::max<std::int64_t>(position + 1 - layer_->window, 0) >= first_position();
}

void PageTable::truncate(std::int64_t length) {
  hot_.reserve(1);
  length_ = std::min(length_, length);
  for (std::vector<Span>* spans : {&prefix_, &cold_, &hot_}) drop_from(*spans, length_);
  // An exact page that was cut can be filled again. A quantized one stays short.
  if (layer_->cold == layer_->exact && !cold_.empty() && cold_.back().count < kPageTokens) {
    hot_.push_back(std::move(cold_.back()));
    cold_.pop_back();
  }
}

}  // namespace longfold::core
