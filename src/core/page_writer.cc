#include "core/page_writer.h"

#include <algorithm>

namespace longfold::core {

PageWriter::PageWriter(const Chunk& chunk, PagePool& exact, PagePool& cold, PageCounts pages)
    : chunk_(chunk),
      exact_(exact),
      cold_(cold),
      exact_pages_(exact.take(pages.exact + (&cold == &exact ? pages.cold : 0))),
      cold_pages_(cold.take(&cold == &exact ? 0 : pages.cold)) {}

Span PageWriter::new_page(Tier tier) {
  const bool is_cold = tier == Tier::kCold && &cold_ != &exact_;
  return std::move(is_cold ? cold_pages_.at(cold_pages_used_++) : exact_pages_.at(exact_pages_used_++));
}

void PageWriter::skip(std::int64_t tokens) {
  next_token_ += tokens;
  position_ += tokens;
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
    key_jobs.push_back({span.keys, span.count, count, next_token_});
    value_jobs.push_back({span.values, span.count, count, next_token_});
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
  ageing_[0].push_back({.target = aged.keys, .count = kPageTokens, .source_page = span.keys});
  ageing_[1].push_back({.target = aged.values, .count = kPageTokens, .source_page = span.values});
  aged_sources_.push_back(span);
  return aged;
}

void PageWriter::write() {
  Backend& backend = exact_.backend();
  for (const auto& [source, target] : page_copies_) {
    backend.copy(source, target, exact_.side_bytes(Side::kKeys) + exact_.side_bytes(Side::kValues));
  }
  for (const int index : {0, 1}) {
    const auto side = index == 0 ? &PageFormat::keys : &PageFormat::values;
    const SideFormat& cold = cold_.format().*side;
    const auto run = [&](const SideFormat& format, const Tensor* source, const Jobs& jobs) {
      if (!jobs[index].empty()) backend.write({format, exact_.heads(), source, jobs[index], chunk_.fault_flag});
    };
    const Tensor* tensor = index == 0 ? &chunk_.keys : &chunk_.values;
    run(exact_.format().*side, tensor, to_exact_);
    run(cold, tensor, to_cold_);
    if (cold.is_quantized()) {
      run(cold, nullptr, ageing_);
    } else {
      for (const WriteJob& job : ageing_[index]) backend.copy(job.source_page, job.target, cold_.side_bytes(cold.side));
    }
  }
}

}  // namespace longfold::core
