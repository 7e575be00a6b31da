#include "cache/page_writer.h"

#include <algorithm>

#include "formats/latent.h"

namespace longfold::core {

PageWriter::PageWriter(const Chunk& chunk, PagePool& exact, PagePool& cold, PageCounts pages)
    : chunk_(chunk),
      exact_(exact),
      cold_(cold),
      exact_pages_(exact.take(pages.exact + (&cold == &exact ? pages.cold : 0), pages.sequences)),
      cold_pages_(cold.take(&cold == &exact ? 0 : pages.cold, pages.sequences)) {}

Span PageWriter::new_page(Tier tier) {
  const bool is_cold = tier == Tier::kCold && &cold_ != &exact_;
  return std::move(is_cold ? cold_pages_.at(cold_pages_used_++) : exact_pages_.at(exact_pages_used_++));
}

void PageWriter::skip(std::int64_t tokens) {
  next_token_ += tokens;
  position_ += tokens;
}

void PageWriter::append_token_ids(std::int64_t tokens, std::vector<std::int64_t>& ids) const {
  ids.resize(ids.size() + tokens, kNoTokenId);
  if (!chunk_.token_ids.empty()) std::ranges::copy(chunk_.token_ids.subspan(next_token_, tokens), ids.end() - tokens);
}

void PageWriter::fill(Tier tier, std::vector<Span>& spans, std::int64_t tokens) {
  auto& [key_jobs, value_jobs] = tier == Tier::kCold && &cold_ != &exact_ ? to_cold_ : to_exact_;
  while (tokens > 0) {
    if (spans.empty() || spans.back().count == kPageTokens) {
      spans.push_back(new_page(tier));
      spans.back().position = position_;
    }
    Span& span = spans.back();
    const auto count = static_cast<int>(std::min<std::int64_t>(kPageTokens - span.count, tokens));
    key_jobs.push_back({span.keys, span.count, count, next_token_, {}, position_});
    value_jobs.push_back({span.values, span.count, count, next_token_, {}, position_});
    span.count += count;
    tokens -= count;
    skip(count);
  }
}

void PageWriter::unshare(Span& span) {
  Span copy = new_page(Tier::kExact);
  copy.position = span.position;
  copy.count = span.count;
  page_copies_.emplace_back(span.keys, copy.keys);
  span = std::move(copy);
}

Span PageWriter::age(const Span& span) {
  if (&cold_ == &exact_) return span;
  Span aged = new_page(Tier::kCold);
  aged.position = span.position;
  aged.count = span.count;
  to_cold_[0].push_back({aged.keys, 0, kPageTokens, 0, span.keys, span.position});
  to_cold_[1].push_back({aged.values, 0, kPageTokens, 0, span.values, span.position});
  aged_sources_.push_back(span);
  return aged;
}

void PageWriter::write() {
  Backend& backend = exact_.backend();
  for (const auto& [source, target] : page_copies_) {
    backend.copy(source, target, exact_.side_bytes(Side::kKeys) + exact_.side_bytes(Side::kValues));
  }
  for (const Side side : stored_sides(cold_.format())) {
    const auto index = static_cast<std::size_t>(side);
    const SideFormat& cold = cold_.format().side(side);
    const auto run = [&](const SideFormat& format, bool from_chunk, std::span<const WriteJob> jobs) {
      if (!jobs.empty()) backend.write(chunk_.write_call(format, exact_.heads(), from_chunk, jobs));
    };
    run(exact_.format().side(side), true, to_exact_[index]);
    if (cold.basis) continue;
    std::vector<WriteJob> ageing;
    std::vector<WriteJob> fresh;
    for (const WriteJob& job : to_cold_[index]) (job.source_page.buffer != nullptr ? ageing : fresh).push_back(job);
    run(cold, true, fresh);
    if (cold.is_quantized()) {
      run(cold, false, ageing);
    } else {
      for (const WriteJob& job : ageing) backend.copy(job.source_page, job.target, cold_.side_bytes(cold.side));
    }
  }
}

void PageWriter::write_with_bases(Bases& bases, int most_rows, std::span<const std::int64_t> token_ids) {
  const std::size_t count = token_ids.size() / kPageTokens;
  for (const int index : {0, 1}) {
    const SideFormat& cold = index == 0 ? cold_.format().keys : cold_.format().values;
    if (!cold.basis || count == 0) continue;
    const ColdPages pages{std::span(to_cold_[index]).subspan(cold_pages_written_, count), token_ids, chunk_};
    bases[index] = encode_with_basis(cold_, cold.side, bases[index], most_rows, pages);
  }
  cold_pages_written_ += count;
}

}  // namespace longfold::core
