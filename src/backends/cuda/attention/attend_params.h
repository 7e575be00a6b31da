// What the attention kernels are told, and their launches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/call.h"

// NOLINTBEGIN(*-avoid-c-arrays): kernels index these.
namespace longfold::cuda {

/// An item's pages lie in one list for each format: the quantized one, and up to two exact ones.
constexpr int kLists = 3;
constexpr int kQuantizedList = 0;
constexpr int kPrefillList = 1;  ///< The prefill kernel reads no other. It is also that of dense tensors.

constexpr int kDecodeWarps = 8;  ///< One for each row of the smaller side of `mma`.

constexpr float kLog2e = 1.4426950408889634F;

/// Pages that lie evenly apart in memory and hold consecutive positions. Only the last may be short.
struct Extent {
  const std::byte* keys;
  const std::byte* values;
  std::int64_t key_step;  ///< In bytes.
  std::int64_t value_step;
  int first_page;  ///< In its list.
  int pages;
  int position;
  int tokens;
};

struct PageList {
  int first_extent;
  int extents;
  int pages;
};

/// A row is one query head of one query, among those of a KV head: query * group + head.
struct Item {
  const void* queries;
  void* out;
  float* lse;
  const void* mask;
  const void* bases[2];
  int basis_rows[2];
  int rows;
  int position;
  int first_block;  ///< Its blocks are [tile of rows, from the last][split][KV head].
  int splits;
  int first_partial;  ///< With several splits, its partial results are [KV head][row][split].
  PageList lists[kLists];
};

struct ListLayout {
  SideLayout keys;
  SideLayout values;
};

/// Scores are in units of log 2, and so are the scale and the softcap here.
struct Attend {
  static constexpr std::size_t kTableBytes = 2048;

  View queries;  ///< The items say where these four begin.
  View out;
  View lse;
  View mask;
  int items;
  int blocks;
  int first_head;  ///< The KV heads of this launch.
  int heads;
  int group;
  int key_dim;
  int value_dim;
  int window;
  bool causal;
  float scale;
  float softcap;
  const float* sink_logits;
  const float* query_bias;
  const float* key_scale;
  const float* key_bias;
  const float* value_scale;
  const float* value_bias;

  float2* partial_weights;  ///< A reference score, and the sum of the weights relative to it.
  float* partial_sums;
  /// Tensor cores let NaN and inf reach rows that do not see them. If this is not null, they set it when a result is
  /// not finite, and the general kernel then works out only such rows again.
  int* suspicion;

  int first_warps[kLists + 1];  ///< Of the decode kernel, for each list.
  ListLayout layouts[kLists];
  SideCodec codecs[2];  ///< Of the quantized list's keys and values.

  /// The items and then the extents, if they do not fit the table below.
  const std::byte* large_table;
  alignas(8) std::byte small_table[kTableBytes];

  bool has_basis() const { return codecs[0].basis.rates != nullptr || codecs[1].basis.rates != nullptr; }
};

/// A kernel, and what the planner needs to know of it.
struct AttendKernel {
  void (*function)(Attend);
  int threads;
  int shared_bytes;
  int tile_rows;
  int blocks_per_multiprocessor;
  int fixed_cost;  ///< Of a block, in the time that it takes for an exact page.
};

/// Any format and option, in f32.
AttendKernel general_kernel(const Attend& params);
/// 16-bit rows, and the codes that `can_decode_codes` accepts; without a mask or channels.
AttendKernel decode_kernel(const Attend& params);
bool can_decode_codes(const Attend& params);
/// 16-bit queries and rows, all of one type; without channels.
AttendKernel prefill_kernel(const Attend& params);

void join_splits(Call& call, const Attend& params, int most_rows);
/// Writes the first `pages` of a list of the one item as exact pages of the queries' type, which lie side by side and
/// hold only this launch's heads.
void restore_pages(Call& call, const Attend& params, int list, int pages, std::byte* target);

}  // namespace longfold::cuda
// NOLINTEND(*-avoid-c-arrays)
