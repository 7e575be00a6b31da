// What a serving engine keeps around the paged operations, and what it should get from them, in float64.
#pragma once

#include <random>

#include "longfold/paged.h"
#include "tokens.h"

namespace longfold::test {

enum class PoolLayout : std::uint8_t {
  kPacked,     ///< On the host, a heap block of just that size, so that a sanitizer sees a stray read.
  kPadded,     ///< With gaps between heads and between pages.
  kHeadMajor,  ///< All the pages of one head, and then those of the next.
};

/// Pages, and the bytes around them. All start as 0xFF, which is NaN in every type of float.
class GuardedPool {
 public:
  GuardedPool(const Device& device, PoolLayout layout, int pages, int heads, std::int64_t head_bytes);

  const Tensor& tensor() const { return tensor_; }
  void allow_writes_to(int page) { is_writable_[page] = true; }
  /// Whether all but the heads of the writable pages is as it was.
  bool is_otherwise_untouched() const;
  std::vector<std::byte> bytes() const;

 private:
  std::vector<std::byte> on_host_;
  std::vector<bool> is_writable_;
  std::int64_t first_ = 0;
  Tensor whole_;
  Tensor tensor_;
};

struct PagedSetup {
  Format keys = Format::kInt4;
  std::optional<Format> values{};  ///< As the keys if unset.
  int kv_heads = 2;
  int group = 4;
  int dim = 128;
  std::optional<int> value_dim{};
  DType dtype = DType::kF32;  ///< Of the arguments.
  DType exact_dtype = DType::kF16;
  PoolLayout layout = PoolLayout::kPacked;
  int pages = 64;
  int slots = 64;  ///< Zero for no exact pool.
  unsigned seed = 1;

  bool has_codes() const { return is_quantized(keys) || is_quantized(values.value_or(keys)); }
};

struct PagedRow {
  Tokens tokens;
  std::vector<std::int32_t> pages{};
  std::int64_t fresh = 0;  ///< How many of the last tokens are new.
};

/// The tables of a batch on the host, where a test may spoil them.
struct PagedTables {
  std::vector<std::vector<std::int32_t>> block_table;  ///< Entries past a row's pages are out of range.
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> query_starts;
  std::vector<std::int32_t> exact_slots;
};

struct PagedQuery {
  AttendOptions scores{};  ///< Its scale, softcap and sink logits.
  std::optional<std::int64_t> window{};
  std::optional<std::int64_t> max_queries{};
  std::optional<std::int64_t> prefill_tokens{};  ///< For the size of the workspace.
  bool with_lse = true;
  /// With `reuse_plan`, so many calls go first, over other pools and queries. Only the first of them plans.
  std::optional<int> earlier_layers{};
};

/// Hands out pages and slots at random. A page or a slot is free again as soon as no row holds it.
class PagedEngine {
 public:
  PagedEngine(const PagedSetup& given, const Device& device, int row_count);

  Tokens random_tokens(std::int64_t count);
  /// Gives a row new tokens and the pages for them. A page that they fill whole gets a slot only if `exact`.
  void extend(int row, const Tokens& more, bool exact = true);
  /// Drops a row's last tokens, as when a draft is rejected.
  void cut(int row, std::int64_t length);
  /// Makes `row` a copy of the first whole pages of `source`.
  void share(int row, int source, int pages);
  /// Stores the new tokens, with `padding` tokens of NaN after them.
  void store(const PagedTables& tables, int padding = 0);
  /// Encodes the pages that the new tokens end, after which no token is new. Each whole page gives up its slot, unless
  /// `keeps(row, column of the block table)`.
  void commit(const std::function<bool(const PagedRow&, std::int64_t)>& keeps = nullptr);
  /// Extends each row by so many random tokens, and stores them.
  void step(const std::vector<int>& counts, int padding = 0);

  PagedTables tables() const;
  PagedBatch batch(const PagedTables& tables) const;
  /// For the new tokens, and `padding` of NaN after them.
  Array random_queries(int padding = 0);
  /// With a workspace and results that hold junk.
  Expected attend(const PagedTables& tables, const Array& q, const PagedQuery& query = {}) const;
  /// What one row's queries should give. Codes are decoded by a `Cache` on the same device.
  Expected in_float64(int row, const Array& q, const PagedQuery& query = {}) const;
  /// Holds each row to the kernels' bounds, but `bad_row` to NaN and the padding to zeros.
  void expect_right(const PagedTables& tables, const Array& q, const PagedQuery& query = {}, int bad_row = -1) const;
  void expect_no_stray_write() const;
  std::vector<std::byte> pool_bytes() const;

  const PagedSetup setup;
  const PagedKernels kernels;
  std::vector<PagedRow> rows;
  std::mt19937 random;

 private:
  std::int32_t take_page();
  std::int32_t take_slot();
  Tokens as_stored(const PagedRow& row) const;

  Cache decoder_;
  GuardedPool pages_;
  std::optional<GuardedPool> exact_pages_;
  std::vector<std::int32_t> exact_slots_;
};

Tensor int32_tensor(const std::vector<std::int32_t>& numbers, const Shape& shape, const Device& device);
bool is_all_nan(const Array& array);

struct PagedVariant {
  std::string name;
  PagedSetup setup;
};

inline std::ostream& operator<<(std::ostream& stream, const PagedVariant& variant) { return stream << variant.name; }

/// A suite that runs on every device, with several formats, head sizes and layouts of the pools.
class OnEachPagedVariant : public ::testing::TestWithParam<std::tuple<std::string, PagedVariant>> {
 protected:
  static Device device() { return shared_device(std::get<0>(GetParam())); }
  static const PagedSetup& setup() { return std::get<1>(GetParam()).setup; }
};

std::vector<OnEachPagedVariant::ParamType> paged_variants_on_devices();

#define LONGFOLD_RUN_ON_EACH_PAGED_VARIANT(Suite)                                                                   \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(test::paged_variants_on_devices()), [](const auto& entry) { \
    return std::get<0>(entry.param) + "_" + std::get<1>(entry.param).name;                                          \
  })

}  // namespace longfold::test
