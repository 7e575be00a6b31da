// Attention over pools of pages and block tables that the caller owns, for serving engines. See docs/paged.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "longfold/codec.h"
#include "longfold/device.h"
#include "longfold/tensor.h"

namespace longfold {

namespace core {
struct PagedFormat;
}

struct PagedOptions {
  int kv_heads = 0;
  int head_dim = 0;                ///< A multiple of 8, up to 576.
  std::optional<int> value_dim{};  ///< `head_dim` if unset.
  Format keys = Format::kInt4;     ///< Any format without a basis.
  Format values = Format::kInt4;
  DType dtype = DType::kF16;       ///< The type of the exact pages of a quantized format.
  std::uint64_t seed = 0;          ///< Of the rotations.
  std::optional<Device> device{};  ///< "auto" if unset.
};

/// One layer's pools, and the tables of a ragged batch. All are borrowed, and lie on the device.
///
/// Token t of row r is in page `block_table[r][t / 64]`. The row's new tokens are its last
/// `query_starts[r + 1] - query_starts[r]`, and are those rows of a call's tensors. A row without new tokens is
/// skipped.
///
/// A row is bad if its length is below its new tokens or beyond its table, or if a page that it needs, or that page's
/// slot, is out of range. Its output is NaN, and nothing is written through a bad entry. Unless `query_starts` begins
/// at 0, never falls and stays within the call's tensors, nothing is written and all of the output is NaN.
struct PagedBatch {
  /// uint8 [pages, kv_heads, head_bytes()]. The first byte and the first two strides are multiples of 16.
  Tensor pages;
  Tensor block_table;   ///< int32 [rows, most pages of a row]
  Tensor lengths;       ///< int32 [rows], with the new tokens.
  Tensor query_starts;  ///< int32 [rows + 1]
  /// Both or neither, and only for a quantized format. Attention reads a page's exact copy where it has one.
  std::optional<Tensor> exact_pages{};  ///< uint8 [slots, kv_heads, exact_head_bytes()], aligned as `pages` is.
  std::optional<Tensor> exact_slots{};  ///< int32 [pages]: each page's slot in `exact_pages`, or -1.
};

/// The largest call of `attend` that a workspace serves.
struct PagedCapacity {
  int heads = 0;               ///< Query heads.
  std::int64_t rows = 0;       ///< Of the block table,
  std::int64_t row_pages = 0;  ///< and its columns.
  std::int64_t queries = 0;    ///< Of all rows together.
  /// The sum of the lengths of those rows of one call that take the prefill kernel; a full row's if unset. CUDA decodes
  /// their pages into the workspace first, and gives the rows that find no room to the decode kernel.
  std::optional<std::int64_t> prefill_tokens{};
};

struct PagedAttendOptions {
  std::optional<float> scale{};    ///< 1 / sqrt(head_dim) if unset.
  std::optional<float> softcap{};  ///< score = softcap * tanh(score / softcap).
  /// A query sees only this many of the newest keys. Entries of the block table before them are not read.
  std::optional<std::int64_t> window{};
  std::optional<Tensor> sinks{};  ///< [heads] floats: logits that take part in the softmax and have no value.
  std::optional<Tensor> lse{};    ///< f32 [queries, heads], to be filled with the log-sum-exps.
  /// The most new tokens that a row is expected to have. It spares launches, and results do not depend on its being
  /// true. If unset, it is 1 where there are as many queries as rows, and otherwise the number of queries.
  std::optional<std::int64_t> max_queries{};
  /// Promises that the last call on this workspace had tables with the same numbers, and the same shapes, strides,
  /// window and `max_queries`, as the layers of one step do. CUDA then keeps that call's plan, and outputs NaN if the
  /// workspace has none for these shapes.
  bool reuse_plan = false;
};

/// The operations on pages of one format. They keep no state, take no device memory, wait for nothing, and on a GPU
/// read no table on the host: a launch depends only on shapes, so one captured graph serves any step. Only a
/// first call may wait and take a little memory, as it loads its kernels and their tables.
///
/// The order of the bytes within a head belongs to the device's back end, and to this release.
class PagedKernels {
 public:
  static constexpr int kPageTokens = 64;

  explicit PagedKernels(const PagedOptions& options);

  const Device& device() const;
  /// The keys and values of one KV head of a page. A page takes `kv_heads` times as much.
  std::size_t head_bytes() const;
  /// The same for an exact page; zero if neither side is quantized.
  std::size_t exact_head_bytes() const;
  std::size_t workspace_bytes(const PagedCapacity& capacity) const;
  /// The kernel that serves a row of so many queries of this type: on CUDA "decode", "sliced", "prefill" or
  /// the slow "general".
  std::string_view kernel(int heads, std::int64_t queries, DType dtype) const;

  /// Writes the new tokens: keys of [tokens, kv_heads, head_dim], after RoPE, and values of [tokens, kv_heads,
  /// value_dim]. In a quantized format they go to their page's exact copy. A page without one is encoded at once if the
  /// new tokens fill all of it, and is otherwise made NaN. A token with NaN, inf or a number beyond the format's range
  /// gives NaN to the queries that see it.
  void store(const PagedBatch& batch, const Tensor& keys, const Tensor& values) const;
  /// Encodes, from its exact copy, each page whose last token is a new one. Its slot may be given up afterwards. With
  /// drafts, pass the lengths and query starts of the tokens that were accepted.
  void encode(const PagedBatch& batch) const;
  /// Causal attention of the new tokens' queries, [queries, heads, head_dim], over their rows. `out` is row-major
  /// [queries, heads, value_dim] of the queries' type; its rows from `query_starts[rows]` on become zeros. `workspace`
  /// is uint8 [at least workspace_bytes()], aligned to 256 bytes, and need hold nothing unless `reuse_plan` is set.
  void attend(const PagedBatch& batch, const Tensor& queries, const Tensor& out, const Tensor& workspace,
              const PagedAttendOptions& options = {}) const;

 private:
  Device device_;
  std::shared_ptr<const core::PagedFormat> format_;
};

}  // namespace longfold
