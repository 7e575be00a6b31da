#include "cache/file/page_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "ops/strided.h"

namespace longfold::file {

PageRows::PageRows(const core::PagePool& pool, core::Side side, std::span<const core::Span> spans)
    : backend_(pool.backend()),
      format_(pool.format().side(side)),
      layout_(format_),
      heads_(pool.heads()),
      gain_bytes_(format_.has_gains() ? format_.gain_table().code_bytes(format_.dim) : 0),
      spans_(spans) {
  const std::size_t tokens = spans.empty() ? 0 : spans.back().end() - spans.front().position;
  rows.resize(tokens * heads_ * layout_.row_bytes());
  tails.resize(heads_ * (format_.basis ? tokens : spans.size() * format_.gains_offset()));
  all_gains.resize(spans.size() * heads_ * gain_bytes_);
}

template <typename Copy>
void PageRows::for_each_piece(std::size_t page, std::size_t head, std::byte* plain, const Copy& copy) {
  const std::size_t row_bytes = layout_.row_bytes();
  std::byte* tail = plain + layout_.tail_offset();
  for (int slot = 0; slot < spans_[page].count; ++slot) {
    const std::int64_t position = spans_[page].position + slot;
    copy(row(position, head), plain + slot * row_bytes, row_bytes);
    if (format_.basis) copy(basis_row(position, head), tail + slot, 1);
  }
  if (format_.is_centred()) copy(mean(page, head), tail, format_.gains_offset());
  if (format_.has_gains()) copy(gains(page, head).data(), tail + format_.gains_offset(), gain_bytes_);
}

std::optional<std::int64_t> PageRows::find_non_finite() const {
  const std::size_t count = rows.size() / layout_.row_bytes();
  const auto position_of = [&](std::size_t row) {
    return spans_[0].position + static_cast<std::int64_t>(row / heads_);
  };
  if (!format_.is_quantized()) {
    const Tensor elements = Tensor::view(rows.data(), format_.dtype, {static_cast<std::int64_t>(count) * format_.dim});
    const auto found = core::find_out_of_range(elements, std::numeric_limits<float>::max());
    return found ? std::optional(position_of(found->index[0] / format_.dim)) : std::nullopt;
  }
  for (std::size_t row = 0; row < count; ++row) {
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      if (!std::isfinite(layout_.scale(&rows[row * layout_.row_bytes()], stage))) return position_of(row);
    }
  }
  return std::nullopt;
}

void PageRows::download() {
  if (spans_.empty()) return;
  const std::size_t head_bytes = backend_.head_bytes(format_);
  std::vector<core::Location> sources;
  for (const core::Span& span : spans_) sources.push_back(span.side(format_.side));
  std::vector<std::byte> stored(sources.size() * heads_ * head_bytes);
  backend_.download(sources, heads_ * head_bytes, stored.data());

  std::vector<std::byte> plain(layout_.head_bytes());
  for (std::size_t page = 0; page < spans_.size(); ++page) {
    for (std::size_t head = 0; head < heads_; ++head) {
      backend_.to_plain(format_, &stored[(page * heads_ + head) * head_bytes], plain.data());
      for_each_piece(page, head, plain.data(),
                     [](std::byte* file, const std::byte* own, std::size_t bytes) { std::memcpy(file, own, bytes); });
    }
  }
}

void PageRows::pack(std::size_t page, std::byte* target) {
  std::vector<std::byte> plain(layout_.head_bytes());
  for (std::size_t head = 0; head < heads_; ++head, target += backend_.head_bytes(format_)) {
    for_each_piece(page, head, plain.data(),
                   [](const std::byte* file, std::byte* own, std::size_t bytes) { std::memcpy(own, file, bytes); });
    backend_.from_plain(format_, plain.data(), target);
  }
}

void upload(const core::PagePool& pool, std::span<const core::Span> spans, std::span<PageRows> sides) {
  const std::size_t key_bytes = pool.side_bytes(core::Side::kKeys);
  const std::size_t page_bytes = pool.page_bytes();
  std::vector<std::byte> stored(spans.size() * page_bytes);
  std::size_t first = 0;  // An upload may wait for the GPU, so pages that are neighbours in a slab share one.
  for (std::size_t page = 0; page < spans.size(); ++page) {
    for (std::size_t side = 0; side < sides.size(); ++side) {
      sides[side].pack(page, &stored[page * page_bytes + side * key_bytes]);
    }
    if (page + 1 < spans.size() && spans[page + 1].keys == spans[page].keys + page_bytes) continue;
    pool.backend().upload({&stored[first * page_bytes], (page + 1 - first) * page_bytes}, spans[first].keys);
    first = page + 1;
  }
}

std::vector<std::span<const core::Span>> in_batches(const core::PagePool& pool, std::span<const core::Span> spans) {
  constexpr std::size_t kBatchBytes = std::size_t{4} << 20;
  const std::size_t pages = std::max<std::size_t>(kBatchBytes / pool.page_bytes(), 1);
  std::vector<std::span<const core::Span>> batches;
  for (; !spans.empty(); spans = spans.subspan(batches.back().size())) {
    batches.push_back(spans.first(std::min(pages, spans.size())));
  }
  return batches;
}

}  // namespace longfold::file
