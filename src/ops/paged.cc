// Checks the arguments of the paged operations.
#include "longfold/paged.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "ops/paged_call.h"
#include "ops/strided.h"
#include "ops/validation.h"

namespace longfold {
namespace {

using core::require;

static_assert(PagedKernels::kPageTokens == core::kPageTokens);

constexpr std::int64_t kMaxRows = 1 << 16;
constexpr std::int64_t kMaxRowPages = core::AttendCall::kUnbounded / 2 / core::kPageTokens;
constexpr std::int64_t kMaxEntries = std::int64_t{1} << 28;     ///< Of a block table, and pages in a pool.
constexpr std::int64_t kMaxQueryHeads = std::int64_t{1} << 28;  ///< Queries times heads.
constexpr std::int64_t kWorkspaceAlignment = 256;

/// The checks of one call.
class Checks {
 public:
  Checks(std::string_view operation, const Device& device) : operation_(operation), device_(device) {}

  /// A size of -1 stands for any. `wanted` spells the shape out for the message.
  template <typename... Wanted>
  void tensor(std::string_view name, const Tensor& given, std::initializer_list<std::int64_t> shape,
              const Wanted&... wanted) const {
    const auto fits = [](std::int64_t size, std::int64_t asked) { return asked == -1 || size == asked; };
    require(std::ranges::equal(given.shape(), shape, fits), operation_, ": ", name, " has the shape ", given.shape(),
            ", but must be [", wanted..., "]");
    core::require_reachable(operation_, name, given, device_);
    require(given.device() || device_.backend()->uses_host_memory() || given.size() == 0, operation_, ": ", name,
            " is in host memory, but must lie on ", device_.info().id);
  }

  void dense_rows(std::string_view name, const Tensor& given, DType dtype) const {
    require(given.dtype() == dtype, operation_, ": ", name, " must be ", name_of(dtype), ", not ",
            name_of(given.dtype()));
    require(given.strides().back() == 1 || given.shape().back() <= 1 || given.size() == 0, operation_, ": ", name,
            " has the strides ", given.strides(), ", but the last must be 1");
  }

  void row_major(std::string_view name, const Tensor& given, DType dtype) const {
    dense_rows(name, given, dtype);
    std::int64_t stride = 1;
    for (std::size_t axis = given.shape().size(); axis-- > 0 && given.size() > 0; stride *= given.shape()[axis]) {
      require(given.shape()[axis] == 1 || given.strides()[axis] == stride, operation_, ": ", name, " has the shape ",
              given.shape(), " and the strides ", given.strides(), ", but must be contiguous");
    }
  }

  void aligned(std::string_view name, const Tensor& given, std::int64_t bytes) const {
    require(given.size() == 0 || device_.backend()->address(given) % bytes == 0, operation_, ": ", name,
            " must begin at a multiple of ", bytes, " bytes");
  }

  void pool(std::string_view name, const Tensor& given, std::int64_t kv_heads, std::size_t head_bytes) const {
    const auto bytes = static_cast<std::int64_t>(head_bytes);
    tensor(name, given, {-1, kv_heads, bytes}, "pages, ", kv_heads, ", ", bytes);
    dense_rows(name, given, DType::kU8);
    aligned(name, given, core::kPoolAlignment);
    const std::int64_t pages = given.shape()[0];
    require(pages > 0 && pages <= kMaxEntries, operation_, ": ", name, " must have from 1 to ", kMaxEntries,
            " pages, not ", pages);
    const std::int64_t page = pages > 1 ? given.strides()[0] : 0;
    const std::int64_t head = kv_heads > 1 ? given.strides()[1] : 0;
    const bool heads_within_pages =
        (kv_heads == 1 || head >= bytes) && (pages == 1 || page >= (kv_heads - 1) * head + bytes);
    const bool pages_within_heads = page >= bytes && head >= (pages - 1) * page + bytes;
    require((page | head) % core::kPoolAlignment == 0 && (heads_within_pages || pages_within_heads), operation_, ": ",
            name, " has the strides ", given.strides(), ", but they must be multiples of ", core::kPoolAlignment,
            " that keep heads of ", bytes, " bytes apart");
  }

  void batch(const PagedBatch& given, const PagedKernels& kernels, int kv_heads) const {
    pool("pages", given.pages, kv_heads, kernels.head_bytes());
    tensor("block_table", given.block_table, {-1, -1}, "rows, pages");
    dense_rows("block_table", given.block_table, DType::kI32);
    const std::int64_t rows = given.block_table.shape()[0];
    table(rows, given.block_table.shape()[1]);
    tensor("lengths", given.lengths, {rows}, rows, " rows");
    dense_rows("lengths", given.lengths, DType::kI32);
    tensor("query_starts", given.query_starts, {rows + 1}, rows, " rows + 1");
    dense_rows("query_starts", given.query_starts, DType::kI32);
    require(given.exact_pages.has_value() == given.exact_slots.has_value(), operation_,
            ": exact_pages and exact_slots go together, but only one is given");
    if (!given.exact_pages || !given.exact_slots) return;
    require(kernels.exact_head_bytes() > 0, operation_, ": these formats are exact, so they take no exact_pages");
    pool("exact_pages", *given.exact_pages, kv_heads, kernels.exact_head_bytes());
    tensor("exact_slots", *given.exact_slots, {given.pages.shape()[0]}, given.pages.shape()[0], " pages");
    dense_rows("exact_slots", *given.exact_slots, DType::kI32);
  }

  void table(std::int64_t rows, std::int64_t row_pages) const {
    require(
        rows > 0 && rows <= kMaxRows && row_pages > 0 && row_pages <= kMaxRowPages && rows * row_pages <= kMaxEntries,
        operation_, ": a block table must have 1 to ", kMaxRows, " rows of 1 to ", kMaxRowPages, " pages, and at most ",
        kMaxEntries, " entries, not ", rows, " rows of ", row_pages);
  }

  void queries(std::int64_t count, std::int64_t heads, int kv_heads) const {
    require(heads > 0 && heads % kv_heads == 0 && heads <= core::kMaxHeads, operation_,
            ": the query heads must be a multiple of ", kv_heads, ", up to ", core::kMaxHeads, ", not ", heads);
    require(count >= 0 && count <= kMaxQueryHeads / heads, operation_, ": with ", heads, " heads there may be 0 to ",
            kMaxQueryHeads / heads, " tokens, not ", count);
  }

 private:
  std::string_view operation_;
  const Device& device_;
};

core::SideFormat side_of(core::Side side, Format format, int dim, const PagedOptions& options) {
  core::SideFormat made = core::SideFormat::make(side, format, dim, options.dtype, options.seed, core::fit_of(side));
  require(!made.basis, "PagedKernels: ", name_of(format),
          " learns a basis for each sequence, which only a Cache holds");
  return made;
}

std::shared_ptr<const core::PagedFormat> format_of(const PagedOptions& options) {
  require(options.kv_heads > 0 && options.kv_heads <= core::kMaxKvHeads, "PagedKernels: kv_heads must be from 1 to ",
          core::kMaxKvHeads, ", not ", options.kv_heads);
  const int value_dim = options.value_dim.value_or(options.head_dim);
  core::require_valid_dim("PagedKernels", "head_dim", options.head_dim);
  core::require_valid_dim("PagedKernels", "value_dim", value_dim);
  require(is_float(options.dtype), "PagedKernels: dtype must be f32, f16 or bf16, not ", name_of(options.dtype));
  const core::PageFormat cold{side_of(core::Side::kKeys, options.keys, options.head_dim, options),
                              side_of(core::Side::kValues, options.values, value_dim, options)};
  return std::make_shared<const core::PagedFormat>(
      core::PagedFormat{cold, {cold.keys.exact(), cold.values.exact()}, options.kv_heads});
}

}  // namespace

PagedKernels::PagedKernels(const PagedOptions& options)
    : device_(options.device ? *options.device : Device()), format_(format_of(options)) {}

const Device& PagedKernels::device() const { return device_; }

std::size_t PagedKernels::head_bytes() const { return device_.backend()->paged().head_bytes(format_->cold); }

std::size_t PagedKernels::exact_head_bytes() const {
  return format_->cold.is_quantized() ? device_.backend()->paged().head_bytes(format_->exact) : 0;
}

std::size_t PagedKernels::workspace_bytes(const PagedCapacity& capacity) const {
  const Checks checks("workspace_bytes", device_);
  checks.table(capacity.rows, capacity.row_pages);
  checks.queries(capacity.queries, capacity.heads, format_->kv_heads);
  const std::int64_t row_tokens = capacity.row_pages * kPageTokens;
  const std::int64_t asked = capacity.prefill_tokens.value_or(row_tokens);
  require(asked >= 0, "workspace_bytes: prefill_tokens must not be negative, but is ", asked);
  PagedCapacity whole = capacity;
  whole.prefill_tokens = std::min(asked, capacity.rows * row_tokens);
  return device_.backend()->paged().workspace_bytes(*format_, whole);
}

std::string_view PagedKernels::kernel(int heads, std::int64_t queries, DType dtype) const {
  Checks("kernel", device_).queries(queries, heads, format_->kv_heads);
  require(is_float(dtype), "kernel: dtype must be f32, f16 or bf16, not ", name_of(dtype));
  return device_.backend()->paged().kernel(*format_, heads, queries, dtype);
}

void PagedKernels::store(const PagedBatch& batch, const Tensor& keys, const Tensor& values) const {
  const Checks checks("store", device_);
  const auto& [cold, exact, kv_heads] = *format_;
  checks.batch(batch, *this, kv_heads);
  checks.tensor("k", keys, {-1, kv_heads, cold.keys.dim}, "tokens, ", kv_heads, ", ", cold.keys.dim);
  const std::int64_t tokens = keys.shape()[0];
  checks.tensor("v", values, {tokens, kv_heads, cold.values.dim}, tokens, ", ", kv_heads, ", ", cold.values.dim);
  checks.queries(tokens, kv_heads, kv_heads);
  core::require_float("store", "k", keys);
  core::require_float("store", "v", values);
  if (tokens > 0) device_.backend()->paged().store({*format_, batch}, keys, values);
}

void PagedKernels::encode(const PagedBatch& batch) const {
  Checks("encode", device_).batch(batch, *this, format_->kv_heads);
  if (batch.exact_pages) device_.backend()->paged().encode({*format_, batch});
}

void PagedKernels::attend(const PagedBatch& batch, const Tensor& queries, const Tensor& out, const Tensor& workspace,
                          const PagedAttendOptions& options) const {
  const Checks checks("attend", device_);
  const auto& [cold, exact, kv_heads] = *format_;
  checks.batch(batch, *this, kv_heads);
  const core::PagedCall call{*format_, batch};
  checks.tensor("q", queries, {-1, -1, cold.keys.dim}, "queries, heads, ", cold.keys.dim);
  core::require_float("attend", "q", queries);
  const std::int64_t count = queries.shape()[0];
  const std::int64_t heads = queries.shape()[1];
  checks.queries(count, heads, kv_heads);
  checks.tensor("out", out, {count, heads, cold.values.dim}, count, ", ", heads, ", ", cold.values.dim);
  checks.row_major("out", out, queries.dtype());
  checks.aligned("out", out, 4);
  if (options.lse) {
    checks.tensor("lse", *options.lse, {count, heads}, count, ", ", heads);
    checks.row_major("lse", *options.lse, DType::kF32);
  }
  if (options.sinks) {
    checks.tensor("sinks", *options.sinks, {heads}, heads, " heads");
    core::require_float("attend", "sinks", *options.sinks);
    checks.row_major("sinks", *options.sinks, options.sinks->dtype());
  }
  core::require_valid_scores("attend", {options.scale, options.softcap}, heads);
  const std::int64_t window = options.window.value_or(core::AttendCall::kUnbounded);
  require(window > 0, "attend: window must be positive, not ", window);
  const std::int64_t max_queries = options.max_queries.value_or(count == call.rows() ? 1 : count);
  require(max_queries > 0 || !options.max_queries, "attend: max_queries must be positive, not ", max_queries);

  checks.tensor("workspace", workspace, {-1}, "bytes");
  checks.dense_rows("workspace", workspace, DType::kU8);
  core::PagedBackend& backend = device_.backend()->paged();
  const std::size_t least =
      backend.workspace_bytes(*format_, {static_cast<int>(heads), call.rows(), call.row_pages(), count, 0});
  require(std::cmp_greater_equal(workspace.size(), least), "attend: the workspace has ", workspace.size(),
          " bytes, but ", count, " queries over a block table of ", batch.block_table.shape(), " need at least ",
          least);
  if (least > 0) checks.aligned("workspace", workspace, kWorkspaceAlignment);
  if (count == 0) return;
  backend.attend({call, queries, out, options.lse, workspace, options.sinks,
                  std::min(window, core::AttendCall::kUnbounded),
                  options.scale.value_or(1 / std::sqrt(static_cast<float>(cold.keys.dim))), options.softcap.value_or(0),
                  std::min(max_queries, count), options.reuse_plan});
}

}  // namespace longfold
