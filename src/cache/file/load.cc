// Reads a sequence from a file. Nothing that a kernel uses as an index, or that could hand it a NaN, goes unchecked.
#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "cache/file/description.h"
#include "cache/file/page_rows.h"
#include "cache/file/saved_options.h"
#include "cache/page_table.h"
#include "common/numbers.h"
#include "formats/latent.h"
#include "longfold/cache.h"
#include "ops/strided.h"

namespace longfold {
namespace file {
namespace {

using core::kPageTokens;

constexpr float kLargestFloat = std::numeric_limits<float>::max();

bool all_within(std::span<const std::byte> bytes, DType dtype, float range) {
  const auto count = static_cast<std::int64_t>(bytes.size() / size_of(dtype));
  return !core::find_out_of_range(Tensor::view(bytes.data(), dtype, {count}), range);
}

bool codes_are_finite(const PageRows& pages) {
  return !pages.find_non_finite() &&
         (!pages.format().is_centred() || all_within(pages.tails, DType::kBF16, kLargestFloat));
}

std::vector<std::uint8_t> full_pages(std::int64_t tokens) {
  std::vector<std::uint8_t> counts(tokens / kPageTokens, kPageTokens);
  if (tokens % kPageTokens > 0) counts.push_back(tokens % kPageTokens);
  return counts;
}

class LayerLoader {
 public:
  LayerLoader(Reader& reader, int index, const core::Layer& layer, const Extent& extent)
      : reader_(reader), index_(index), layer_(layer), extent_(extent) {}

  core::PageTable load() {
    const std::vector<std::uint8_t> page_tokens = read_page_tokens();
    for (const core::Side side : kSides)
      contents_.bases.at(static_cast<std::size_t>(side)) = read_basis(side, page_tokens);
    contents_.length = extent_.first_position;
    contents_.prefix = read_tier("prefix", *layer_.exact, full_pages(extent_.prefix));
    contents_.cold = read_tier("cold", *layer_.cold, page_tokens);
    if (is_recentred(reader_)) std::ranges::for_each(contents_.cold, core::PagePool::mark_uncut);
    contents_.hot = read_tier("hot", *layer_.exact, full_pages(extent_.hot));
    if (layer_.basis_rows > 0) {
      contents_.hot_token_ids = read_all<std::int64_t>(name_in(index_, "hot.token_ids"), extent_.hot);
    }
    return {layer_, std::move(contents_)};
  }

 private:
  template <typename T>
  std::vector<T> read_all(const std::string& name, std::size_t count) {
    std::vector<T> values(count);
    if (count > 0) reader_.read_next(name, std::as_writable_bytes(std::span(values)));
    return values;
  }

  std::vector<std::uint8_t> read_page_tokens() {
    const auto counts = read_all<std::uint8_t>(name_in(index_, "cold.page_tokens"), extent_.cold_pages);
    const int least = layer_.cold == layer_.exact ? kPageTokens : 1;
    reader_.expect(std::ranges::all_of(counts, [&](int count) { return count >= least && count <= kPageTokens; }) &&
                       std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) == extent_.cold,
                   "the pages of layer ", index_, " do not hold its cold tokens");
    return counts;
  }

  std::shared_ptr<const core::Basis> read_basis(core::Side side, std::span<const std::uint8_t> page_tokens) {
    const std::size_t count = extent_.basis_rows.at(static_cast<std::size_t>(side));
    if (count == 0) return nullptr;
    const std::string name = name_in(index_, "basis", side);
    core::Basis basis{nullptr, read_all<core::Basis::Row>(name + ".origins", count), {}};
    reader_.expect(std::ranges::is_sorted(basis.rows, {}, &core::Basis::Row::born) &&
                       basis.rows.back().born < extent_.hot_position(),
                   "the rows of ", name, " are out of order");
    basis.learned_until = find_learned_until(basis.rows, page_tokens);
    const auto elements = read_all<std::byte>(name, reader_.tensors().at(name).type.bytes());
    reader_.expect(all_within(elements, DType::kBF16, kLargestFloat), name, " is not finite");
    basis.buffer = layer_.cold->take_bytes(elements.size());
    layer_.cold->backend().upload(elements, {basis.buffer.get()});
    return std::make_shared<const core::Basis>(std::move(basis));
  }

  /// A file does not tell where the block of pages ended that a row was learned from, so this is the furthest it can
  /// be.
  std::vector<std::int64_t> find_learned_until(std::span<const core::Basis::Row> rows,
                                               std::span<const std::uint8_t> page_tokens) const {
    std::vector<std::int64_t> cuts;  // That have left their traces.
    std::int64_t position = extent_.first_position + extent_.prefix;
    for (const int count : page_tokens) {
      position += count;
      if (count < kPageTokens && !is_recentred(reader_)) cuts.push_back(position);
    }
    std::vector<std::int64_t> ends;
    for (const auto& [born, token_id] : rows) {
      const auto next = std::ranges::upper_bound(rows, born, {}, &core::Basis::Row::born);
      const std::int64_t end =
          std::min(next == rows.end() ? extent_.hot_position() : next->born,
                   std::max(born, extent_.first_position) + std::int64_t{core::BasisCall::kMaxPages} * kPageTokens);
      const auto cut = std::ranges::upper_bound(cuts, born);
      ends.push_back(cut != cuts.end() && *cut <= end ? core::Basis::kCutAway : end);
    }
    ends[0] = rows[0].born;  // That row is zeros.
    return ends;
  }

  std::vector<core::Span> read_tier(std::string_view tier, core::PagePool& pool,
                                    const std::vector<std::uint8_t>& counts) {
    std::vector<core::Span> spans = pool.take(counts.size());
    for (std::size_t page = 0; page < spans.size(); ++page) {
      spans[page].position = contents_.length;
      spans[page].count = counts[page];
      contents_.length = spans[page].end();
    }
    for (const auto batch : in_batches(pool, spans)) {
      std::vector<PageRows> sides;
      for (const core::Side side : core::stored_sides(pool.format())) {
        sides.push_back(read_side(tier, pool, side, batch));
      }
      upload(pool, batch, sides);
    }
    return spans;
  }

  PageRows read_side(std::string_view tier, const core::PagePool& pool, core::Side side,
                     std::span<const core::Span> spans) {
    const core::SideFormat& format = pool.format().side(side);
    const std::string name = name_in(index_, tier, side);
    PageRows pages(pool, side, spans);
    reader_.read_next(name, pages.rows);
    if (!pages.tails.empty()) reader_.read_next(name + tail_suffix(format), pages.tails);
    if (format.has_gains() && has_gains(reader_)) reader_.read_next(name + kGainsSuffix, pages.all_gains);
    if (format.is_quantized()) {
      reader_.expect(codes_are_finite(pages), name, " holds a number that is out of range");
    } else {
      take_exact(name, layer_.cold->format().side(side), pages.rows);
    }
    reader_.expect(!format.basis || have_their_rows(side, spans, pages.tails), name,
                   " names a row that its basis lacks");
    return pages;
  }

  /// Checks the exact tokens of a side, and rounds them to its type if the file has the other one of 16 bits.
  void take_exact(const std::string& name, const core::SideFormat& side, std::span<std::byte> elements) const {
    core::SideFormat saved = side;
    saved.dtype = static_cast<DType>(reader_.tensors().at(name).type.element);
    // An append checks the range before it rounds to the exact type.
    reader_.expect(all_within(elements, saved.dtype, std::min(1.01F * saved.range(), kLargestFloat)), name,
                   " holds a number that is out of range");
    if (saved.dtype == side.dtype) return;
    if (side.dtype == DType::kF16 && !all_within(elements, saved.dtype, side.range())) {
      reader_.fail(Cause::kMismatched,
                   name + " holds a number beyond the range of f16, in which this cache keeps its exact tokens");
    }
    for (std::size_t at = 0; at < elements.size(); at += size_of(side.dtype)) {
      core::store_element(side.dtype, &elements[at], core::load_element(saved.dtype, &elements[at]));
    }
  }

  /// A truncation drops the rows that were born after it, so no page may name one that is younger than itself.
  bool have_their_rows(core::Side side, std::span<const core::Span> spans, std::span<const std::byte> named) const {
    const auto& basis = contents_.bases.at(static_cast<std::size_t>(side));
    if (!basis) return false;
    for (const core::Span& span : spans) {
      const auto page = named.first(static_cast<std::size_t>(span.count) * layer_.cold->heads());
      if (static_cast<std::size_t>(std::ranges::max(page)) >= basis->rows_before(span.position + 1).size())
        return false;
      named = named.subspan(page.size());
    }
    return true;
  }

  Reader& reader_;
  int index_;
  const core::Layer& layer_;
  const Extent& extent_;
  core::PageTable::Contents contents_;
};

/// `dtype` is that of the file's exact tokens.
std::vector<core::PageTable> read_tables(Reader& reader, core::CacheState& cache, DType dtype, Extras* extras) {
  const bool has_tokens = !reader.tensors().empty();
  const DType choice = dtype == DType::kBF16 ? DType::kBF16 : DType::kF16;
  const core::DtypeGuard guard(cache, has_tokens ? std::optional(choice) : std::nullopt);
  const std::vector<Extent> extents = read_extents(reader, cache, dtype);
  reader.check_extras();
  std::vector<core::PageTable> tables;
  tables.reserve(extents.size());
  for (int index = 0; index < cache.layer_count(); ++index) {
    tables.push_back(LayerLoader(reader, index, cache.layer("load", index), extents[index]).load());
  }
  if (extras != nullptr) *extras = reader.read_extras();
  return tables;
}

std::shared_ptr<core::CacheState> make_cache(Reader& reader, const Device& device) {
  CacheOptions options = take_options(reader);
  try {
    core::validate(options);
  } catch (const InvalidArgument& error) {
    reader.fail(Cause::kDamaged, error.what());
  }
  for (LayerOptions& layer : options.layers) layer.device = device;
  return std::make_shared<core::CacheState>(options);
}

}  // namespace

CacheOptions saved_options(const std::string& path) {
  Reader reader(path);
  return take_options(reader);
}

}  // namespace file

Sequence Cache::load(const std::string& path, Extras* extras) const {
  file::Reader reader(path);
  const CacheOptions saved = file::take_options(reader);
  file::require_same_options(reader, saved, state_->options());
  Sequence sequence(state_);
  sequence.tables_ = file::read_tables(reader, *state_, saved.dtype.value_or(DType::kF16), extras);
  return sequence;
}

Sequence load(const std::string& path, const Device& device, Extras* extras) {
  file::Reader reader(path);
  Sequence sequence(file::make_cache(reader, device));
  core::CacheState& cache = *sequence.cache_;
  sequence.tables_ = file::read_tables(reader, cache, cache.options().dtype.value_or(DType::kF16), extras);
  return sequence;
}

}  // namespace longfold
