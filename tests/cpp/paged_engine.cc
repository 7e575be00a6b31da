#include "paged_engine.h"

namespace longfold::test {
namespace {

constexpr int kPage = PagedKernels::kPageTokens;
constexpr std::int32_t kNoSlot = -1;
constexpr std::byte kJunk{0xFF};
constexpr std::int64_t kGuardBytes = 4096;

bool is_host(const Device& device) { return device.info().backend == "cpu" || device.info().backend == "reference"; }

Tensor byte_tensor(const std::vector<std::byte>& bytes) {
  return Tensor::view(bytes.data(), DType::kU8, {std::ssize(bytes)});
}

std::vector<std::byte> bytes_of(const Tensor& tensor) {
  const Tensor copy = tensor.to_host();
  return {copy.data(), copy.data() + copy.size()};
}

std::int32_t any_but(const std::vector<bool>& is_taken, std::mt19937& random) {
  std::vector<std::int32_t> free;
  for (std::int32_t i = 0; i < std::ssize(is_taken); ++i) {
    if (!is_taken[i]) free.push_back(i);
  }
  if (free.empty()) throw std::logic_error("the test's pool is too small");
  return free[random() % free.size()];
}

PagedOptions options_of(const PagedSetup& setup, const Device& device) {
  return {setup.kv_heads,    setup.dim,  setup.value_dim, setup.keys, setup.values.value_or(setup.keys),
          setup.exact_dtype, setup.seed, device};
}

CacheOptions decoder_of(const PagedOptions& options) {
  return all_cold({.layers = {{.keys = options.keys, .values = options.values, .device = options.device}},
                   .kv_heads = options.kv_heads,
                   .head_dim = options.head_dim,
                   .value_dim = options.value_dim,
                   .dtype = options.dtype,
                   .seed = options.seed});
}

/// CUDA picks its kernels by the formats, the head size and the type of the queries, so it takes more of these.
std::vector<PagedVariant> variants(const std::string& device) {
  using enum Format;
  using enum PoolLayout;
  std::vector<PagedVariant> list{
      {"int4", {.dim = 64, .dtype = DType::kF16, .layout = kPadded}},
      {"f16", {.keys = kF16, .group = 2, .dim = 64, .layout = kHeadMajor}},
      {"odd", {.keys = kTq3Qjl, .values = kBF16, .kv_heads = 3, .group = 1, .dim = 24, .value_dim = 40}},
  };
  // A software GPU takes seconds to compile each shader, and the case list has the odd sizes.
  if (device.starts_with("webgpu")) list.resize(device == "webgpu" ? 2 : 1);
  if (device != "cuda") return list;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const Format exact = dtype == DType::kF16 ? kF16 : kBF16;
    for (const int dim : {64, 128, 256}) {
      for (const auto& [keys, values] : {std::pair{exact, exact}, {kInt4, kInt4}, {kInt8, kTq3}}) {
        const int turn = static_cast<int>(list.size());
        list.push_back(
            {std::string(name_of(keys)) + "_dim" + std::to_string(dim) + "_in_" + std::string(name_of(dtype)),
             {.keys = keys,
              .values = values,
              .group = std::array{4, 1, 7, 8}.at(turn % 4),
              .dim = dim,
              .dtype = dtype,
              .exact_dtype = dtype,
              .layout = static_cast<PoolLayout>((turn + turn / 3) % 3)}});
      }
    }
  }
  return list;
}

}  // namespace

GuardedPool::GuardedPool(const Device& device, PoolLayout layout, int pages, int heads, std::int64_t head_bytes)
    : is_writable_(pages) {
  Shape strides{heads * head_bytes, head_bytes, 1};
  if (layout == PoolLayout::kPadded) strides = {heads * (head_bytes + 48) + 80, head_bytes + 48, 1};
  if (layout == PoolLayout::kHeadMajor) strides = {head_bytes, pages * head_bytes + 16, 1};
  if (layout != PoolLayout::kPacked) {
    first_ = kGuardBytes + 16;
  } else if (!is_host(device)) {
    first_ = kGuardBytes;
  }
  on_host_.assign(2 * first_ + (pages - 1) * strides[0] + (heads - 1) * strides[1] + head_bytes, kJunk);
  whole_ = is_host(device) ? byte_tensor(on_host_) : byte_tensor(on_host_).to(device);
  tensor_ = whole_.as_strided({pages, heads, head_bytes}, strides, first_);
}

std::vector<std::byte> GuardedPool::bytes() const { return bytes_of(whole_); }

bool GuardedPool::is_otherwise_untouched() const {
  std::vector<std::byte> all = bytes();
  for (std::int64_t page = 0; page < tensor_.shape()[0]; ++page) {
    for (std::int64_t head = 0; head < tensor_.shape()[1] && is_writable_[page]; ++head) {
      std::fill_n(&all[first_ + page * tensor_.strides()[0] + head * tensor_.strides()[1]], tensor_.shape()[2], kJunk);
    }
  }
  return all == std::vector(all.size(), kJunk);
}

PagedEngine::PagedEngine(const PagedSetup& given, const Device& device, int row_count)
    : setup(given),
      kernels(options_of(given, device)),
      random(given.seed),
      decoder_(decoder_of(options_of(given, device))),
      pages_(device, given.layout, given.pages, given.kv_heads, static_cast<std::int64_t>(kernels.head_bytes())),
      exact_slots_(given.pages, kNoSlot) {
  rows.assign(row_count, {random_tokens(0)});
  if (!setup.has_codes() || setup.slots == 0) return;
  exact_pages_.emplace(device, setup.layout, setup.slots, setup.kv_heads,
                       static_cast<std::int64_t>(kernels.exact_head_bytes()));
}

Tokens PagedEngine::random_tokens(std::int64_t count) {
  const auto normal = [&](int dim) {
    return Array::normal(count, setup.kv_heads, dim, static_cast<unsigned>(random())).rounded(setup.dtype);
  };
  return {normal(setup.dim), normal(setup.value_dim.value_or(setup.dim))};
}

std::int32_t PagedEngine::take_page() {
  std::vector<bool> is_taken(setup.pages);
  for (const PagedRow& row : rows) {
    for (const std::int32_t page : row.pages) is_taken[page] = true;
  }
  for (int page = 0; page < setup.pages; ++page) {
    if (!is_taken[page]) exact_slots_[page] = kNoSlot;
  }
  return any_but(is_taken, random);
}

std::int32_t PagedEngine::take_slot() {
  std::vector<bool> is_taken(setup.slots);
  for (const std::int32_t slot : exact_slots_) {
    if (slot != kNoSlot) is_taken[slot] = true;
  }
  return any_but(is_taken, random);
}

void PagedEngine::extend(int row, const Tokens& more, bool exact) {
  PagedRow& own = rows[row];
  own.tokens = own.tokens.followed_by(more);
  own.fresh += more.count();
  while (std::ssize(own.pages) * kPage < own.tokens.count()) {
    const std::int32_t page = own.pages.emplace_back(take_page());
    pages_.allow_writes_to(page);
    if (!exact_pages_ || (!exact && std::ssize(own.pages) * kPage <= own.tokens.count())) continue;
    GuardedPool& pool = *exact_pages_;
    exact_slots_[page] = take_slot();
    pool.allow_writes_to(exact_slots_[page]);
  }
}

void PagedEngine::cut(int row, std::int64_t length) {
  PagedRow& own = rows[row];
  own.fresh = std::max<std::int64_t>(own.fresh - (own.tokens.count() - length), 0);
  own.tokens = own.tokens.slice(0, length);
  own.pages.resize((length + kPage - 1) / kPage);
}

void PagedEngine::share(int row, int source, int pages) {
  rows[row] = rows[source];
  cut(row, pages * kPage);
}

PagedTables PagedEngine::tables() const {
  PagedTables made{{}, {}, {0}, exact_slots_};
  std::size_t columns = 1;
  for (const PagedRow& row : rows) columns = std::max(columns, row.pages.size());
  for (const PagedRow& row : rows) {
    made.block_table.emplace_back(row.pages).resize(columns, made.lengths.size() % 2 == 0 ? -7 : INT32_MAX);
    made.lengths.push_back(static_cast<std::int32_t>(row.tokens.count()));
    made.query_starts.push_back(made.query_starts.back() + static_cast<std::int32_t>(row.fresh));
  }
  return made;
}

PagedBatch PagedEngine::batch(const PagedTables& tables) const {
  const Device& device = kernels.device();
  const std::int64_t count = std::ssize(tables.lengths);
  const std::int64_t columns = std::ssize(tables.block_table[0]);
  // Beside pools with gaps, the tables are parts of larger ones too.
  const std::int64_t gap = setup.layout == PoolLayout::kPacked ? 0 : 3;
  const auto table = [&](std::vector<std::int32_t> numbers, const Shape& shape, const Shape& strides) {
    numbers.insert(numbers.begin(), gap, INT32_MIN);
    return int32_tensor(numbers, {std::ssize(numbers)}, device).as_strided(shape, strides, gap);
  };
  std::vector<std::int32_t> entries;
  for (const std::vector<std::int32_t>& row : tables.block_table) {
    entries.insert(entries.end(), row.begin(), row.end());
    entries.insert(entries.end(), gap, INT32_MIN);
  }
  PagedBatch made{pages_.tensor(), table(entries, {count, columns}, {columns + gap, 1}),
                  table(tables.lengths, {count}, {1}), table(tables.query_starts, {count + 1}, {1})};
  if (exact_pages_) {
    made.exact_pages = exact_pages_->tensor();
    made.exact_slots = table(tables.exact_slots, {setup.pages}, {1});
  }
  return made;
}

void PagedEngine::store(const PagedTables& tables, int padding) {
  Tokens fresh = random_tokens(0);
  for (const PagedRow& row : rows) fresh = fresh.followed_by(row.tokens.last(row.fresh));
  const auto argument = [&](const Array& x) {
    return x.followed_by(Array(padding, x.heads, x.dim, NAN)).tensor(setup.dtype).to(kernels.device());
  };
  kernels.store(batch(tables), argument(fresh.k), argument(fresh.v));
}

void PagedEngine::commit(const std::function<bool(const PagedRow&, std::int64_t)>& keeps) {
  kernels.encode(batch(tables()));
  for (PagedRow& row : rows) {
    row.fresh = 0;
    for (std::int64_t column = 0; column < row.tokens.count() / kPage; ++column) {
      if (!keeps || !keeps(row, column)) exact_slots_[row.pages[column]] = kNoSlot;
    }
  }
}

void PagedEngine::step(const std::vector<int>& counts, int padding) {
  for (int row = 0; row < std::ssize(counts); ++row) extend(row, random_tokens(counts[row]));
  store(tables(), padding);
}

Array PagedEngine::random_queries(int padding) {
  const int heads = setup.kv_heads * setup.group;
  return Array::normal(tables().query_starts.back(), heads, setup.dim, static_cast<unsigned>(random()))
      .rounded(setup.dtype)
      .followed_by(Array(padding, heads, setup.dim, NAN));
}

Expected PagedEngine::attend(const PagedTables& tables, const Array& q, const PagedQuery& query) const {
  const Device& device = kernels.device();
  const auto bytes = static_cast<std::int64_t>(kernels.workspace_bytes(
      {q.heads, std::ssize(rows), std::ssize(tables.block_table[0]), q.tokens, query.prefill_tokens}));
  std::vector<std::byte> junk(kGuardBytes + bytes + kGuardBytes);
  for (std::size_t i = 0; i < junk.size(); ++i) junk[i] = i % 64 < 24 ? kJunk : static_cast<std::byte>(i * 167 >> 3);
  Tensor workspace = byte_tensor(junk).to(device);

  // Each result has one row more, which must stay as it is.
  constexpr float kUnwritten = 7;
  const int value_dim = setup.value_dim.value_or(setup.dim);
  const Tensor out = Array(q.tokens + 1, q.heads, value_dim, kUnwritten).tensor(setup.dtype).to(device);
  const Tensor lse = Array(q.tokens + 1, q.heads, 1, kUnwritten).tensor().to(device);
  PagedAttendOptions options{query.scores.scale, query.scores.softcap, query.window, {}, {}, query.max_queries};
  if (query.with_lse) options.lse = lse.as_strided({q.tokens, q.heads}, {q.heads, 1});
  if (!query.scores.sink_logits.empty()) {
    options.sinks = Tensor::view(query.scores.sink_logits.data(), DType::kF32, {q.heads}).to(device);
  }
  for (int layer = 0; layer < query.earlier_layers.value_or(0); ++layer) {
    const auto zeros_like = [&](const Tensor& pool) {
      std::int64_t size = 1;
      for (int axis = 0; axis < 3; ++axis) size += (pool.shape()[axis] - 1) * pool.strides()[axis];
      return byte_tensor(std::vector<std::byte>(size)).to(device).as_strided(pool.shape(), pool.strides());
    };
    PagedBatch other = batch(tables);
    other.pages = zeros_like(other.pages);
    if (other.exact_pages) other.exact_pages = zeros_like(*other.exact_pages);
    kernels.attend(other, Array(q.tokens, q.heads, q.dim).tensor(setup.dtype).to(device),
                   Array(q.tokens, q.heads, value_dim).tensor(setup.dtype).to(device),
                   workspace.as_strided({bytes}, {1}, kGuardBytes),
                   {.window = query.window, .max_queries = query.max_queries, .reuse_plan = layer > 0});
  }
  const Tensor first_workspace = workspace;
  if (query.earlier_layers >
      1) {  // The plan goes on in a copy, as under torch.compile, and the original is overwritten.
    workspace = workspace.to_host().to(device);
    PagedTables others = tables;
    for (std::vector<std::int32_t>& row : others.block_table) std::ranges::fill(row, 0);
    std::ranges::fill(others.lengths, 1);
    kernels.attend(batch(others), q.tensor(setup.dtype).to(device),
                   Array(q.tokens, q.heads, value_dim).tensor(setup.dtype).to(device),
                   first_workspace.as_strided({bytes}, {1}, kGuardBytes), {.max_queries = query.max_queries});
  }
  options.reuse_plan = query.earlier_layers.has_value();
  kernels.attend(batch(tables), q.tensor(setup.dtype).to(device),
                 out.as_strided({q.tokens, q.heads, value_dim}, out.strides()),
                 workspace.as_strided({bytes}, {1}, kGuardBytes), options);

  std::vector<std::byte> after = bytes_of(workspace);
  std::copy_n(&junk[kGuardBytes], bytes, &after[kGuardBytes]);
  EXPECT_TRUE(after == junk) << "a write outside the workspace";
  const Expected got{Array(out), Array(lse)};
  EXPECT_TRUE(got.out.slice(q.tokens, 1) == Array(1, q.heads, value_dim, kUnwritten)) << "a write past the output";
  EXPECT_TRUE(got.lse.slice(q.tokens, 1) == Array(1, q.heads, 1, kUnwritten)) << "a write past the log-sum-exps";
  return {got.out.slice(0, q.tokens), got.lse.slice(0, q.tokens)};
}

Tokens PagedEngine::as_stored(const PagedRow& row) const {
  const auto exact_type = [&](Format format) {
    if (is_quantized(format)) return setup.exact_dtype;
    return format == Format::kF16 ? DType::kF16 : DType::kBF16;
  };
  Tokens stored{row.tokens.k.rounded(exact_type(setup.keys)),
                row.tokens.v.rounded(exact_type(setup.values.value_or(setup.keys)))};
  if (!setup.has_codes()) return stored;
  const Tokens decoded = Tokens::read(row.tokens.stored_in(decoder_));
  for (std::int64_t column = 0; column < row.tokens.count() / kPage; ++column) {
    if (exact_slots_[row.pages[column]] != kNoSlot) continue;
    const Tokens page = decoded.slice(column * kPage, kPage);
    std::ranges::copy(page.k.values, &stored.k.at(column * kPage, 0, 0));
    std::ranges::copy(page.v.values, &stored.v.at(column * kPage, 0, 0));
  }
  return stored;
}

Expected PagedEngine::in_float64(int row, const Array& q, const PagedQuery& query) const {
  const Tokens stored = as_stored(rows[row]);
  return attention_in_float64(q, stored.k, stored.v, {stored.count() - q.tokens, 0, query.window.value_or(INT32_MAX)},
                              query.scores);
}

void PagedEngine::expect_right(const PagedTables& tables, const Array& q, const PagedQuery& query, int bad_row) const {
  const Expected got = attend(tables, q, query);
  std::int64_t first = 0;
  for (int row = 0; row < std::ssize(rows); first += rows[row++].fresh) {
    const std::int64_t count = rows[row].fresh;
    if (count == 0) continue;
    SCOPED_TRACE(::testing::Message() << "row " << row << ": " << count << " of " << rows[row].tokens.count()
                                      << " tokens, by " << kernels.kernel(q.heads, count, setup.dtype));
    const Expected own{got.out.slice(first, count), got.lse.slice(first, count)};
    if (row == bad_row) {
      EXPECT_TRUE(is_all_nan(own.out));
      EXPECT_TRUE(is_all_nan(own.lse) || !query.with_lse);
      continue;
    }
    const Expected want = in_float64(row, q.slice(first, count), query);
    EXPECT_LE(relative_error(own.out, want.out), kernel_bound(setup.dtype, setup.has_codes()));
    if (!query.with_lse) continue;
    EXPECT_LE(relative_error(own.lse, want.lse), kernel_bound(DType::kF32, setup.has_codes()));
  }
  const std::int64_t padding = q.tokens - first;
  EXPECT_TRUE(got.out.slice(first, padding) == Array(padding, q.heads, got.out.dim)) << "the padding's output";
  EXPECT_TRUE(got.lse.slice(first, padding) == Array(padding, q.heads, 1, -INFINITY) || !query.with_lse)
      << "the padding's log-sum-exps";
}

void PagedEngine::expect_no_stray_write() const {
  EXPECT_TRUE(pages_.is_otherwise_untouched());
  EXPECT_TRUE(!exact_pages_ || exact_pages_->is_otherwise_untouched());
}

std::vector<std::byte> PagedEngine::pool_bytes() const {
  std::vector<std::byte> all = pages_.bytes();
  if (exact_pages_) std::ranges::copy(exact_pages_->bytes(), std::back_inserter(all));
  return all;
}

Tensor int32_tensor(const std::vector<std::int32_t>& numbers, const Shape& shape, const Device& device) {
  return Tensor::view(numbers.data(), DType::kI32, shape).to(device);
}

bool is_all_nan(const Array& array) {
  return std::ranges::all_of(array.values, [](float x) { return std::isnan(x); });
}

std::vector<OnEachPagedVariant::ParamType> paged_variants_on_devices() {
  std::vector<OnEachPagedVariant::ParamType> pairs;
  for (const std::string& device : device_names()) {
    for (const PagedVariant& variant : variants(device)) pairs.emplace_back(device, variant);
  }
  return pairs;
}

}  // namespace longfold::test
