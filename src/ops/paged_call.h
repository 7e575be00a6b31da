// What a back end is given for the operations of longfold/paged.h, which says what they do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "longfold/paged.h"
#include "ops/backend.h"

namespace longfold::core {

constexpr std::int64_t kPoolAlignment = 16;  ///< Of a pool's first byte, and of its first two strides.

/// In both pools a head is its keys and then its values, each in the back end's own order.
struct PagedFormat {
  PageFormat cold;
  PageFormat exact;  ///< The same if nothing is quantized. There is then only the one pool.
  int kv_heads;
};

/// Shapes, types, strides and devices have been checked, and there is a row. The last stride of each tensor is one.
/// What the tables hold has not been looked at.
struct PagedCall {
  const PagedFormat& format;
  const PagedBatch& batch;

  int rows() const { return static_cast<int>(batch.block_table.shape()[0]); }
  int row_pages() const { return static_cast<int>(batch.block_table.shape()[1]); }
  int pages() const { return static_cast<int>(batch.pages.shape()[0]); }
  int slots() const { return batch.exact_pages ? static_cast<int>(batch.exact_pages->shape()[0]) : 0; }
};

/// There is at least one query, and the workspace has what `workspace_bytes` asks without `prefill_tokens`.
struct PagedAttendCall : PagedCall {
  const Tensor& queries;  ///< Of any strides.
  const Tensor& out;      ///< Row-major, as is `lse`.
  const std::optional<Tensor>& lse;
  const Tensor& workspace;
  const std::optional<Tensor>& sinks;
  std::int64_t window;  ///< `AttendCall::kUnbounded` for none.
  float scale;
  float softcap;  ///< Zero for none.
  std::int64_t max_queries;
  bool reuse_plan;  ///< A back end may plan again all the same.
};

class PagedBackend {
 public:
  PagedBackend() = default;
  PagedBackend(const PagedBackend&) = delete;
  PagedBackend& operator=(const PagedBackend&) = delete;
  virtual ~PagedBackend() = default;

  /// Of both sides, with any padding; a multiple of 16.
  virtual std::size_t head_bytes(const PageFormat& format) const = 0;
  /// `capacity.prefill_tokens` is set.
  virtual std::size_t workspace_bytes(const PagedFormat& format, const PagedCapacity& capacity) const = 0;
  virtual std::string_view kernel(const PagedFormat& format, int heads, std::int64_t queries, DType dtype) const = 0;

  /// There is at least one token.
  virtual void store(const PagedCall& call, const Tensor& keys, const Tensor& values) = 0;
  /// Only with exact pages.
  virtual void encode(const PagedCall& call) = 0;
  virtual void attend(const PagedAttendCall& call) = 0;
};

}  // namespace longfold::core
