#include "ops/host_paged.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <limits>
#include <utility>
#include <vector>

#include "ops/host_backend.h"
#include "ops/strided.h"

namespace longfold::core {
namespace {

constexpr std::array kSides{Side::kKeys, Side::kValues};
constexpr std::int32_t kNoSlot = -1;

std::int32_t number_at(const Tensor& table, std::int64_t index) { return read_as<std::int32_t>(row_of(table, index)); }

/// One of the caller's pools.
class Pool {
 public:
  Pool(const Backend& backend, PageFormat pages, const Tensor& tensor)
      : format(std::move(pages)),
        buffer_(tensor.data()),
        page_stride_(tensor.strides()[0]),
        key_bytes_(backend.head_bytes(format.keys)) {
    format.keys.head_stride = format.values.head_stride = tensor.strides()[1];
  }

  Location side(std::int64_t page, Side which) {
    return Location{&buffer_, page * page_stride_} + (which == Side::kKeys ? 0 : key_bytes_);
  }

  PageFormat format;

 private:
  BorrowedHostBuffer buffer_;
  std::int64_t page_stride_;
  std::size_t key_bytes_;
};

/// A row's new tokens are at positions [begin, end), and from `first_token` on in a call's tensors.
struct Row {
  int index;
  std::int64_t first_token;
  std::int64_t begin;
  std::int64_t end;
};

struct Page {
  std::int32_t number;
  std::int32_t slot;
};

class Tables {
 public:
  Tables(const Backend& backend, const PagedCall& call)
      : cold(backend, call.format.cold, call.batch.pages),
        exact(backend, call.format.exact, call.batch.exact_pages.value_or(call.batch.pages)),
        call_(call) {}

  /// Those with new tokens, or nothing if the query starts are out of order or pass `tokens`.
  std::optional<std::vector<Row>> rows(std::int64_t tokens) const {
    std::vector<Row> found;
    std::int64_t start = 0;
    if (number_at(call_.batch.query_starts, 0) != 0) return std::nullopt;
    for (int index = 0; index < call_.rows(); ++index) {
      const std::int64_t next = number_at(call_.batch.query_starts, index + 1);
      if (next < start || next > tokens) return std::nullopt;
      const std::int64_t length = number_at(call_.batch.lengths, index);
      if (next > start) found.push_back({index, start, length - (next - start), length});
      start = next;
    }
    return found;
  }

  bool fits(const Row& row) const { return row.begin >= 0 && row.end <= std::int64_t{call_.row_pages()} * kPageTokens; }

  /// Calls `visit(page, begin, end)` for each page's part of the positions from `from` to the end of a row that fits,
  /// unless the page or its slot is out of range. Returns whether none was.
  template <typename Visit>
  bool for_each_page(const Row& row, std::int64_t from, Visit visit) const {
    bool is_sound = true;
    for (std::int64_t column = from / kPageTokens; column * kPageTokens < row.end; ++column) {
      Page page{read_as<std::int32_t>(row_of(call_.batch.block_table, row.index, column)), kNoSlot};
      const bool exists = page.number >= 0 && page.number < call_.pages();
      if (exists && call_.batch.exact_slots) page.slot = number_at(*call_.batch.exact_slots, page.number);
      if (exists && page.slot >= kNoSlot && page.slot < call_.slots()) {
        visit(page, std::max(column * kPageTokens, from), std::min((column + 1) * kPageTokens, row.end));
      } else {
        is_sound = false;
      }
    }
    return is_sound;
  }

  Pool cold;
  Pool exact;

 private:
  const PagedCall& call_;
};

void fill(const Tensor& rows, float value) {
  const std::size_t size = size_of(rows.dtype());
  for (std::int64_t i = 0; i < rows.size(); ++i) store_element(rows.dtype(), rows.data() + i * size, value);
}

/// By side. Where a head of a token cannot be stored, copies in which its key is NaN and its value zeros.
std::array<Tensor, 2> storable(const PageFormat& format, const Tensor& keys, const Tensor& values) {
  const auto is_bad = [&](const Tensor& of_keys, const Tensor& of_values) {
    return find_out_of_range(of_keys, format.keys.range()) || find_out_of_range(of_values, format.values.range());
  };
  if (!is_bad(keys, values)) return {keys, values};
  std::array copies{keys.to_host(), values.to_host()};
  for (std::int64_t token = 0; token < keys.shape()[0]; ++token) {
    for (std::int64_t head = 0; head < keys.shape()[1]; ++head) {
      const Tensor key = entry(entry(copies[0], token), head);
      const Tensor value = entry(entry(copies[1], token), head);
      if (!is_bad(key, value)) continue;
      fill(key, NAN);
      fill(value, 0);
    }
  }
  return copies;
}

}  // namespace

std::size_t HostPaged::head_bytes(const PageFormat& format) const {
  // Vector loads may stray up to a line past a row that is not a whole number of vectors.
  const std::size_t slack = (format.keys.dim | format.values.dim) % 64 == 0 ? 0 : kCacheLineBytes;
  const std::size_t bytes = backend_.head_bytes(format.keys) + backend_.head_bytes(format.values) + slack;
  return round_up<std::size_t>(bytes, kPoolAlignment);
}

std::string_view HostPaged::kernel(const PagedFormat& /*format*/, int /*heads*/, std::int64_t /*queries*/,
                                   DType /*dtype*/) const {
  return backend_.info().backend;
}

void HostPaged::store(const PagedCall& call, const Tensor& keys, const Tensor& values) {
  Tables tables(backend_, call);
  const std::vector<Row> rows = tables.rows(keys.shape()[0]).value_or(std::vector<Row>());
  if (rows.empty()) return;
  const std::int64_t used = number_at(call.batch.query_starts, call.rows());
  const std::array<Tensor, 2> sources = storable(call.format.cold, slice(keys, 0, used), slice(values, 0, used));
  const bool is_quantized = call.format.cold.is_quantized();
  for (const Side side : kSides) {
    std::vector<WriteJob> to_exact;
    std::vector<WriteJob> to_cold;
    std::vector<WriteJob> to_spoil;
    for (const Row& row : rows) {
      if (!tables.fits(row)) continue;
      tables.for_each_page(row, row.begin, [&](Page page, std::int64_t begin, std::int64_t end) {
        const auto job = [&](Pool& pool, std::int32_t number) {
          return WriteJob{pool.side(number, side), static_cast<int>(begin % kPageTokens), static_cast<int>(end - begin),
                          row.first_token + begin - row.begin};
        };
        if (page.slot != kNoSlot) {
          to_exact.push_back(job(tables.exact, page.slot));
        } else if (!is_quantized || end - begin == kPageTokens) {
          to_cold.push_back(job(tables.cold, page.number));
        } else {
          to_spoil.push_back({tables.cold.side(page.number, side), 0, kPageTokens});
        }
      });
    }
    const auto write = [&](const Pool& pool, const Tensor& source, std::span<const WriteJob> jobs) {
      if (!jobs.empty()) backend_.write({pool.format.side(side), call.format.kv_heads, &source, jobs});
    };
    const Tensor& source = sources.at(static_cast<std::size_t>(side));
    write(tables.exact, source, to_exact);
    write(tables.cold, source, to_cold);
    const float spoilt = side == Side::kKeys ? NAN : 0;
    write(tables.cold,
          Tensor::view(&spoilt, DType::kF32, {kPageTokens, call.format.kv_heads, source.shape()[2]}, {0, 0, 0}),
          to_spoil);
  }
}

void HostPaged::encode(const PagedCall& call) {
  Tables tables(backend_, call);
  std::vector<Page> full;
  for (const Row& row : tables.rows(std::numeric_limits<std::int32_t>::max()).value_or(std::vector<Row>())) {
    if (!tables.fits(row)) continue;
    tables.for_each_page(row, row.begin, [&](Page page, std::int64_t /*begin*/, std::int64_t end) {
      if (page.slot != kNoSlot && end % kPageTokens == 0) full.push_back(page);
    });
  }
  if (full.empty()) return;
  for (const Side side : kSides) {
    const SideFormat& format = tables.cold.format.side(side);
    std::vector<WriteJob> jobs;
    jobs.reserve(full.size());
    for (const Page page : full) {
      jobs.push_back({tables.cold.side(page.number, side), 0, kPageTokens, 0, tables.exact.side(page.slot, side)});
    }
    backend_.write({.format = format,
                    .heads = call.format.kv_heads,
                    .source = nullptr,
                    .jobs = jobs,
                    .source_head_stride = tables.exact.format.keys.head_stride});
  }
}

void HostPaged::attend(const PagedAttendCall& call) {
  const auto fill_results = [&](std::int64_t first, std::int64_t count, float out, float lse) {
    fill(slice(call.out, first, count), out);
    if (call.lse) fill(slice(*call.lse, first, count), lse);
  };
  Tables tables(backend_, call);
  const std::int64_t queries = call.queries.shape()[0];
  const std::optional<std::vector<Row>> rows = tables.rows(queries);
  if (!rows) {
    fill_results(0, queries, NAN, NAN);
    return;
  }
  const std::int64_t used = number_at(call.batch.query_starts, call.rows());
  fill_results(used, queries - used, 0, -INFINITY);

  std::deque<std::vector<Span>> spans;
  std::vector<AttendItem> items;
  for (const Row& row : *rows) {
    const auto own = [&](const Tensor& tensor) { return slice(tensor, row.first_token, row.end - row.begin); };
    AttendItem item{own(call.queries), own(call.out), std::nullopt, std::nullopt, row.begin, {}};
    if (call.lse) item.lse = own(*call.lse);
    const auto add = [&](Page page, std::int64_t begin, std::int64_t end) {
      Pool& pool = page.slot == kNoSlot ? tables.cold : tables.exact;
      if (item.runs.empty() || item.runs.back().format != &pool.format) {
        item.runs.push_back({&pool.format, {}});
        spans.emplace_back();
      }
      const std::int32_t number = page.slot == kNoSlot ? page.number : page.slot;
      spans.back().push_back({pool.side(number, Side::kKeys), pool.side(number, Side::kValues), begin,
                              static_cast<int>(end - begin), nullptr});
      item.runs.back().spans = spans.back();
    };
    const std::int64_t first_seen = std::max<std::int64_t>(row.begin + 1 - call.window, 0);
    if (tables.fits(row) && tables.for_each_page(row, first_seen / kPageTokens * kPageTokens, add)) {
      items.push_back(std::move(item));
    } else {
      fill_results(row.first_token, row.end - row.begin, NAN, NAN);
    }
  }
  if (items.empty()) return;
  const std::vector<float> sinks = call.sinks ? floats_of(*call.sinks) : std::vector<float>();
  backend_.attend({.items = items,
                   .kv_heads = call.format.kv_heads,
                   .causal = true,
                   .window = call.window,
                   .scale = call.scale,
                   .softcap = call.softcap,
                   .sink_logits = sinks});
}

}  // namespace longfold::core
