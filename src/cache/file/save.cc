// Writes a sequence to a file.
#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "cache/file/description.h"
#include "cache/file/page_rows.h"
#include "cache/file/recentre.h"
#include "cache/page_table.h"
#include "formats/latent.h"
#include "longfold/cache.h"

namespace longfold {
namespace file {
namespace {

using Contents = core::PageTable::Contents;

std::int64_t tokens_in(const std::vector<core::Span>& spans) {
  return spans.empty() ? 0 : spans.back().end() - spans.front().position;
}

Extent extent_of(const core::PageTable& table) {
  const Contents contents = table.contents();
  Extent extent{table.first_position(), tokens_in(contents.prefix), tokens_in(contents.cold), std::ssize(contents.cold),
                tokens_in(contents.hot)};
  for (std::size_t side = 0; side < kSides.size(); ++side) {
    if (const auto& basis = contents.bases.at(side)) {
      extent.basis_rows.at(side) = std::ssize(basis->rows_before(extent.hot_position()));
    }
  }
  return extent;
}

PageRows download(int layer, const core::PagePool& pool, core::Side side, std::span<const core::Span> spans) {
  PageRows pages(pool, side, spans);
  pages.download();
  const std::optional<std::int64_t> bad = pages.find_non_finite();
  core::require(!bad, "save: token ", bad.value_or(0), " of layer ", layer,
                " came with NaN, inf or a value beyond its format's range; truncate the sequence before it");
  return pages;
}

void write_pages(Writer& writer, const std::string& name, const PageRows& pages) {
  if (!pages.rows.empty()) writer.write(name, pages.rows);
  if (!pages.tails.empty()) writer.write(name + tail_suffix(pages.format()), pages.tails);
  if (!pages.all_gains.empty()) writer.write(name + kGainsSuffix, pages.all_gains);
}

void write_side(Writer& writer, int layer, std::string_view tier, const core::PagePool& pool, core::Side side,
                std::span<const core::Span> spans) {
  for (const auto batch : in_batches(pool, spans)) {
    PageRows pages = download(layer, pool, side, batch);
    if (pages.format().has_gains()) recentre_cut_pages(pages);
    write_pages(writer, name_in(layer, tier, side), pages);
  }
}

/// The cold tokens of one side, and their basis as far as the sequence still has it.
void write_with_basis(Writer& writer, int layer, const core::PagePool& pool, core::Side side,
                      std::span<const core::Span> spans, const core::Basis& basis, std::int64_t end) {
  std::vector<core::Basis::Row> rows;
  std::vector<bool> is_stale;  // Learned from tokens that were truncated since.
  std::int64_t first_stale = end;
  for (const auto& [born, token_id] : basis.rows_before(end)) {
    is_stale.push_back(basis.learned_until.at(rows.size()) > end);
    rows.push_back({born, is_stale.back() ? core::kNoTokenId : token_id});
    if (is_stale.back()) first_stale = std::min(first_stale, born);
  }
  const int dim = pool.format().side(side).dim;
  std::vector<core::Location> heads(pool.heads());
  for (int head = 0; head < pool.heads(); ++head) heads[head] = basis.view().head(head, dim);
  const std::size_t head_bytes = rows.size() * dim * size_of(DType::kBF16);
  std::vector<std::byte> elements(heads.size() * head_bytes);
  pool.backend().download(heads, head_bytes, elements.data());

  const auto split = std::ranges::lower_bound(spans, first_stale, {}, &core::Span::position);
  write_side(writer, layer, "cold", pool, side, {spans.begin(), split});
  PageRows later = download(layer, pool, side, {split, spans.end()});
  recentre_stale_rows(later, is_stale, elements);
  write_pages(writer, name_in(layer, "cold", side), later);
  writer.write(name_in(layer, "basis", side), elements);
  writer.write(name_in(layer, "basis", side) + ".origins", std::as_bytes(std::span(rows)));
}

void write_layer(Writer& writer, int index, const core::Layer& layer, const Contents& contents, const Extent& extent) {
  for (const core::Side side : core::stored_sides(layer.cold->format())) {
    const auto at = static_cast<std::size_t>(side);
    write_side(writer, index, "prefix", *layer.exact, side, contents.prefix);
    if (extent.basis_rows.at(at) > 0) {
      write_with_basis(writer, index, *layer.cold, side, contents.cold, *contents.bases.at(at), extent.hot_position());
    } else {
      write_side(writer, index, "cold", *layer.cold, side, contents.cold);
    }
    write_side(writer, index, "hot", *layer.exact, side, contents.hot);
  }

  std::vector<std::byte> page_tokens(contents.cold.size());
  std::ranges::transform(contents.cold, page_tokens.begin(),
                         [](const core::Span& span) { return static_cast<std::byte>(span.count); });
  if (!page_tokens.empty()) writer.write(name_in(index, "cold.page_tokens"), page_tokens);
  if (layer.basis_rows > 0 && extent.hot > 0) {
    writer.write(name_in(index, "hot.token_ids"), std::as_bytes(std::span(contents.hot_token_ids).last(extent.hot)));
  }
}

std::string extra_name(const std::string& name) {
  core::require(!name.empty() && std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; }),
                "save: the name of an extra must be printable ASCII, not ", quote(name));
  return std::string(kExtraPrefix) + name;
}

}  // namespace
}  // namespace file

void Sequence::save(const std::string& path, const Extras& extras) const {
  catch_up();
  const core::DtypeGuard guard(*cache_, std::nullopt);
  std::vector<file::Extent> extents(tables_.size());
  std::ranges::transform(tables_, extents.begin(), file::extent_of);
  file::TensorTypes types = file::layer_tensors(*cache_, guard.dtype(), extents);
  for (const auto& [name, tensor] : extras) {
    core::require(tensor.dtype() <= DType::kBool, "save: the extra ", file::quote(name), " is ",
                  name_of(tensor.dtype()), ", but extras are floats, int8 or bool");
    types[file::extra_name(name)] = {file::element_of(tensor.dtype()), tensor.shape()};
  }

  file::Writer writer(path, types, file::describe(*cache_, guard.dtype(), extents));
  for (int index = 0; index < cache_->layer_count(); ++index) {
    file::write_layer(writer, index, cache_->layer("save", index), tables_[index].contents(), extents[index]);
  }
  for (const auto& [name, tensor] : extras) {
    const Tensor packed = tensor.to_host();
    writer.write(file::extra_name(name), {packed.data(), packed.size() * size_of(packed.dtype())});
  }
  writer.commit();
}

}  // namespace longfold
