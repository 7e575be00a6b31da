#include "cache/basis.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <map>
#include <random>
#include <utility>

#include "common/numbers.h"

namespace longfold::core {
namespace {

/// Of the residuals of one call to the back end, whose own workspace is somewhat larger.
constexpr std::size_t kBlockBytes = std::size_t{32} << 20;
constexpr std::size_t kMaxBlockTokens = std::size_t{BasisCall::kMaxPages} * kPageTokens;

/// The inverses of exponential variates. The largest product of one and a weight falls on each token with a chance in
/// proportion to its weight. The seeds of a block cannot see each other, so the furthest tokens would crowd one
/// cluster.
std::span<const float> draws_of(std::int64_t first_position, std::size_t tokens) {
  static const auto table = [] {
    std::array<float, 2 * kMaxBlockTokens> draws{};
    std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): the same tokens must give the same basis.
    // Twelve bits bound a draw, so that its product with the largest squared distance is finite in f32.
    for (float& x : draws) x = static_cast<float>(-1 / std::log((static_cast<double>(random() >> 20) + 0.5) / 4096));
    return draws;
  }();
  return std::span(table).subspan(first_position % kMaxBlockTokens, tokens);
}

/// The ids that are frequent enough among `token_ids` to repay a row and have none yet, most frequent first.
std::vector<std::int64_t> ids_worth_a_row(std::span<const std::int64_t> token_ids, std::span<const Basis::Row> rows) {
  std::map<std::int64_t, std::int64_t> counts;
  for (const std::int64_t id : token_ids) ++counts[id];
  counts.erase(kNoTokenId);
  for (const Basis::Row& row : rows) counts.erase(row.token_id);
  const std::int64_t least = std::min<std::int64_t>(std::ssize(token_ids) / 16, 32);
  std::vector<std::int64_t> ids;
  for (const auto& [id, count] : counts) {
    if (count >= least) ids.push_back(id);
  }
  std::ranges::sort(ids, {}, [&](std::int64_t id) { return std::pair(-counts.at(id), id); });
  return ids;
}

class BasisEncoder {
 public:
  BasisEncoder(PagePool& pool, Side side, const ColdPages& pages)
      : pool_(pool),
        backend_(pool.backend()),
        format_(pool.format().side(side)),
        pages_(pages),
        exact_bytes_(pool.heads() * backend_.head_bytes(format_.exact())),
        row_bytes_(size_of(DType::kBF16) * format_.dim) {}

  std::shared_ptr<const Basis> run(std::shared_ptr<const Basis> old, int most_rows) {
    if (old) keep_rows_of(*old);
    const std::size_t room =
        std::min<std::size_t>(most_rows, backend_.max_buffer_bytes() / (pool_.heads() * row_bytes_));
    const std::size_t rows = std::min(std::max<std::size_t>(rows_.size(), 1) + pages_.jobs.size(), room);
    const bool grows = rows > rows_.size();
    std::shared_ptr<Buffer> buffer = grows ? pool_.take_bytes(pool_.heads() * rows * row_bytes_) : old->buffer;
    basis_ = grows ? BasisRows{buffer.get(), static_cast<int>(rows)} : old->view();
    for (int head = 0; grows && !rows_.empty() && head < pool_.heads(); ++head) {
      backend_.copy(old->view().head(head, format_.dim), basis_.head(head, format_.dim), rows_.size() * row_bytes_);
    }
    encode_blocks();
    if (!grows && learned_until_ == old->learned_until) return old;
    return std::make_shared<const Basis>(Basis{std::move(buffer), std::move(rows_), std::move(learned_until_)});
  }

 private:
  void keep_rows_of(const Basis& old) {
    const std::int64_t position = pages_.jobs[0].position;
    std::ranges::copy(old.rows_before(position), std::back_inserter(rows_));
    for (const std::int64_t until : std::span(old.learned_until).first(rows_.size())) {
      learned_until_.push_back(until > position ? Basis::kCutAway : until);
    }
  }

  void encode_blocks() {
    const std::size_t page_bytes = sizeof(float) * kPageTokens * pool_.heads() * format_.dim;
    const std::size_t most = std::clamp<std::size_t>(
        std::min(kBlockBytes, backend_.max_buffer_bytes() / 2) / page_bytes, 1, BasisCall::kMaxPages);
    const std::size_t count = pages_.jobs.size();
    exact_ = backend_.allocate(std::min(count, most) * exact_bytes_);
    residuals_ = backend_.allocate(std::min(count, most) * page_bytes);

    for (std::size_t first = 0; first < count;) {
      const std::size_t size = ceil_div(count - first, ceil_div(count - first, most));
      encode_block(pages_.jobs.subspan(first, size), pages_.token_ids.subspan(first * kPageTokens, size * kPageTokens));
      first += size;
    }
  }

  void encode_block(std::span<const WriteJob> pages, std::span<const std::int64_t> token_ids) {
    gather(pages);
    const auto old_rows = static_cast<int>(rows_.size());
    const std::int64_t born = pages[0].position;
    if (rows_.empty()) {
      rows_.push_back({born});
      learned_until_.push_back(born);  // It is zeros.
    }
    const std::size_t end = std::min<std::size_t>(rows_.size() + pages.size(), basis_.rows);

    std::vector<std::int32_t> own_rows(token_ids.size(), BasisCall::kNoRow);
    for (const std::int64_t id : ids_worth_a_row(token_ids, rows_)) {
      if (rows_.size() == end) break;
      for (std::size_t token = 0; token < token_ids.size(); ++token) {
        if (token_ids[token] == id) own_rows[token] = static_cast<std::int32_t>(rows_.size());
      }
      rows_.push_back({born, id});
    }
    const auto keyed_rows = static_cast<int>(rows_.size());
    rows_.resize(end, {born});
    learned_until_.resize(end, pages.back().position + kPageTokens);
    backend_.subtract_basis({.format = format_,
                             .heads = pool_.heads(),
                             .pages = pages,
                             .exact = exact_.get(),
                             .basis = basis_,
                             .old_rows = old_rows,
                             .keyed_rows = keyed_rows,
                             .rows = static_cast<int>(end),
                             .own_rows = own_rows,
                             .draws = draws_of(born, token_ids.size()),
                             .residuals = residuals_.get()});

    SideFormat residual_format = format_;
    residual_format.dtype = DType::kF32;
    const std::size_t residual_bytes = pool_.heads() * backend_.head_bytes(residual_format.exact());
    std::vector<WriteJob> jobs(pages.begin(), pages.end());
    for (std::size_t i = 0; i < jobs.size(); ++i) jobs[i].source_page = Location{residuals_.get()} + i * residual_bytes;
    backend_.write({residual_format, pool_.heads(), nullptr, jobs});
  }

  /// Lays the tokens side by side as exact pages, wherever they come from.
  void gather(std::span<const WriteJob> pages) {
    std::vector<WriteJob> from_tensor;
    Location target{exact_.get()};
    for (const WriteJob& page : pages) {
      if (page.source_page.buffer != nullptr) {
        backend_.copy(page.source_page, target, exact_bytes_);
      } else {
        from_tensor.push_back({target, 0, kPageTokens, page.source_token});
      }
      target = target + exact_bytes_;
    }
    if (from_tensor.empty()) return;
    backend_.write(pages_.chunk.write_call(format_.exact(), pool_.heads(), true, from_tensor));
  }

  PagePool& pool_;
  Backend& backend_;
  const SideFormat& format_;
  const ColdPages& pages_;
  std::size_t exact_bytes_;
  std::size_t row_bytes_;

  std::vector<Basis::Row> rows_;
  std::vector<std::int64_t> learned_until_;
  BasisRows basis_;
  std::shared_ptr<Buffer> exact_;
  std::shared_ptr<Buffer> residuals_;
};

}  // namespace

std::shared_ptr<const Basis> encode_with_basis(PagePool& pool, Side side, std::shared_ptr<const Basis> basis,
                                               int most_rows, const ColdPages& pages) {
  return BasisEncoder(pool, side, pages).run(std::move(basis), most_rows);
}

}  // namespace longfold::core
