// Writes a sequence to a file.
#include <algorithm>
#include <array>
#include <vector>

#include "cache/file/description.h"
#include "cache/file/page_rows.h"
#include "cache/page_table.h"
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

void write_tier(Writer& writer, int layer, std::string_view tier, const core::PagePool& pool,
                const std::vector<core::Span>& spans) {
  for (const core::Side side : kSides) {
    const std::string name = name_in(layer, tier, side);
    for (const auto batch : in_batches(pool, spans)) {
      PageRows pages(pool, side, batch);
      pages.download();
      writer.write(name, pages.rows);
      if (!pages.tails.empty()) writer.write(name + tail_suffix(pool.format().side(side)), pages.tails);
    }
  }
}

void write_basis(Writer& writer, const std::string& name, const core::PagePool& pool, int dim, const core::Basis& basis,
                 std::int64_t rows) {
  std::vector<core::Location> heads(pool.heads());
  for (int head = 0; head < pool.heads(); ++head) heads[head] = basis.view().head(head, dim);
  const std::size_t head_bytes = rows * dim * size_of(DType::kBF16);
  std::vector<std::byte> elements(heads.size() * head_bytes);
  pool.backend().download(heads, head_bytes, elements.data());
  writer.write(name, elements);
  writer.write(name + ".origins", std::as_bytes(std::span(basis.rows).first(rows)));
}

void write_layer(Writer& writer, int index, const core::Layer& layer, const Contents& contents, const Extent& extent) {
  write_tier(writer, index, "prefix", *layer.exact, contents.prefix);
  write_tier(writer, index, "cold", *layer.cold, contents.cold);
  write_tier(writer, index, "hot", *layer.exact, contents.hot);

  std::vector<std::byte> page_tokens(contents.cold.size());
  std::ranges::transform(contents.cold, page_tokens.begin(),
                         [](const core::Span& span) { return static_cast<std::byte>(span.count); });
  if (!page_tokens.empty()) writer.write(name_in(index, "cold.page_tokens"), page_tokens);
  if (layer.basis_rows > 0 && extent.hot > 0) {
    writer.write(name_in(index, "hot.token_ids"), std::as_bytes(std::span(contents.hot_token_ids).last(extent.hot)));
  }
  for (const core::Side side : kSides) {
    const auto at = static_cast<std::size_t>(side);
    if (extent.basis_rows.at(at) == 0) continue;
    write_basis(writer, name_in(index, "basis", side), *layer.cold, layer.cold->format().side(side).dim,
                *contents.bases.at(at), extent.basis_rows.at(at));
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
  cache_->check();
  const core::DtypeGuard guard(*cache_, std::nullopt);
  std::vector<file::Extent> extents(tables_.size());
  std::ranges::transform(tables_, extents.begin(), file::extent_of);
  file::TensorTypes types = file::layer_tensors(*cache_, guard.dtype(), extents);
  for (const auto& [name, tensor] : extras) {
    core::require(tensor.dtype() <= DType::kBool, "save: the extra ", file::quote(name), " is ",
                  name_of(tensor.dtype()), ", but extras are floats, int8 or bool");
    types[file::extra_name(name)] = {file::element_of(tensor.dtype()), tensor.shape()};
  }

  file::Writer writer(path, std::move(types), file::describe(*cache_, guard.dtype(), extents));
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
