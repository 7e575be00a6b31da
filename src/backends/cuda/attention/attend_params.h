// What the attention kernels are told, and their launches.
//
// A launch is a list of items, each with lists of pages, and a plan that shares them out among blocks. The host makes
// these for `attention` and a cache's prompts, and a kernel makes them from the caller's own tables. In a cache's step
// each block makes its own item.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/attention/write_params.h"
#include "backends/cuda/runtime/call.h"
#include "ops/row_state.h"

// NOLINTBEGIN(*-avoid-c-arrays): kernels index these.
namespace longfold::cuda {

using core::PageEntry;

/// An item's pages lie in one list for each format: the quantized one, and up to two exact ones.
constexpr int kLists = 3;
constexpr int kQuantizedList = 0;
constexpr int kExactList = 1;  ///< The first exact one, which is also that of dense tensors.

constexpr int kDecodeWarps = 8;  ///< Of a large block: one for each row of the smaller side of `mma`.

constexpr int kWidestNarrowHead = 256;  ///< One warp has the registers for the sums of its rows.

constexpr int kLeastSharedBytes = 99 << 10;  ///< What Ada allows a block. No other GPU allows less.

constexpr int kUnbounded = 1 << 30;  ///< No position reaches this.
/// In steps. Integer tensor cores take a query, or a column of the keys' rotation, as two signed bytes.
constexpr float kLargestQuery = 127 * 256 + 127;
constexpr float kLog2e = 1.4426950408889634F;

/// Entries in order of position, in two pieces: most of a long list stays on the GPU from call to call.
struct PageList {
  const PageEntry* first;
  const PageEntry* rest;  ///< Null for the entries that follow the items in the launch's table.
  int rest_index;
  int first_pages;
  int pages;
};

/// One sequence. A row is one query head of one query, among those of a KV head: query * group + head.
struct alignas(16) Item {
  const void* queries;
  void* out;
  float* lse;
  const void* mask;
  const void* bases[2];       ///< By side, as are the next two.
  const std::byte* dense[2];  ///< The caller's own tokens from `begin` on. Their list has no entries.
  int basis_rows[2];
  int rows;      ///< Zero if this launch does not serve it.
  int position;  ///< Of the first query.
  int begin;
  int end;  ///< No token lies here or later, whatever an entry counts.
  PageList lists[kLists];
  bool is_void;  ///< Its results are NaN.

  /// The schedule. Each later `first_` is a sum over the items before this one.
  std::uint8_t first_warps[kLists + 1];  ///< For each list, where the decode kernel deals its warps out.
  std::uint16_t exact_splits;  ///< The last splits, which alone have exact pages; or zero if all share every list.
  int codes_beside_exact;      ///< How many quantized pages those have in all.
  int splits;
  int first_block;      ///< Its blocks are [tile of rows, from the last][split][KV head].
  int first_partial;    ///< With several splits, its partial results are [KV head][row][split],
  int first_split_row;  ///< and its rows must be joined.
  int first_restored;   ///< Its restored pages are those of its lists in turn.
};

/// In a step's table, in place of an item.
struct StepRow {
  core::RowState* state;
  int first_split;  ///< A sum over the rows before this one.
  std::int16_t splits;
  std::int16_t steps_taken;
};

/// What a step does besides attention. Its pairs are by side.
struct Step {
  const std::byte* tokens[2];
  SideLayout sources[2];
  float ranges[2];
  int* fault_flag;
  Job* ageings;  ///< One for each row, to be filled by a replay over quantized pages; or else null.
  int cold_list;
  bool deals_warps;
  float cold_load;  ///< Of a quantized page, in exact pages.
  float detour;
};

/// The totals of a launch's schedule.
struct Plan {
  int blocks;
  int split_rows;
  int restored_pages;
  int blocks_taken;  ///< Beyond the grid's own, by blocks that have finished one.
};

/// A plan that a kernel has made from the caller's tables. It does not depend on where pools, queries and results lie.
struct DevicePlan : Plan {
  std::uint64_t shapes;  ///< A hash of all that the host knew.
  int used_queries;      ///< The results of the others are zeros,
  bool is_void;          ///< or NaN if the rows' starts were not in order.
};

struct ListLayout {
  SideLayout keys;
  SideLayout values;
  std::int64_t values_offset;  ///< In bytes from a page's keys.
  std::uintptr_t base = 0;     ///< Is added to the address in an entry.
};

/// Where a launch's results go, and how scores become weights. Scores are in units of log 2, and so are the scale and
/// the softcap here.
struct AttendRules {
  View queries;  ///< The items say where these four begin.
  View out;
  View lse;
  View mask;
  View sinks;
  int items;
  int step_tiles;  ///< The tiles of rows of each `StepRow`; zero if the table holds items.
  bool is_replayed;
  int first_head;  ///< The KV heads of this launch.
  int heads;
  int group;
  int key_dim;
  int value_dim;
  int window;
  bool causal;
  float scale;
  float softcap;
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

  Plan host_plan;
  DevicePlan* device_plan;       ///< In its place, if a kernel makes the plan. The items are then in `large_table`.
  const std::byte* large_table;  ///< The items and then the entries, if they are not in the parameters.

  /// The rest is for the paged operations, and otherwise zero. The bases are added to the addresses in an item.
  std::uintptr_t queries_base;
  std::uintptr_t out_base;
  std::uintptr_t lse_base;
  int queries_to_fill;   ///< The join writes the results of those among them that no row has.
  bool is_planned;       ///< An earlier call has made the plan, and all its kernels have ended.
  std::uint64_t shapes;  ///< What the plan must have.
};

/// The items and then the entries of a launch, where they are few.
struct SmallTable {
  static constexpr std::size_t kBytes = 1792;

  alignas(16) std::byte bytes[kBytes];
};

struct Attend : AttendRules {
  ListLayout layouts[kLists];
  SideCodec codecs[2];   ///< Of the quantized list's keys and values.
  const uint4* columns;  ///< Of the keys' rotation, for the sliced kernel over int4. See rotation_columns.h.
  /// How many items the decode kernel is expected to get, and of how many rows at most. These pick its size of block.
  int most_items;
  int most_rows;
  Step step;
  bool is_dense;
  bool is_latent;  ///< The values are the keys.
  /// The prefill kernel reads the lists with a bit here from pages that `restore_pages` has written: rows of the
  /// queries' type, with the keys and then any values of this launch's heads.
  unsigned restored_lists;
  std::byte* restored;
  SmallTable small_table;

  __host__ __device__ bool has_int4() const {
    const auto is_int4 = [](const StageCodec& stage) { return stage.uniform && stage.bits == 4; };
    return is_int4(codecs[0].stages[0]) && is_int4(codecs[1].stages[0]) && !has_basis();
  }
  __host__ __device__ bool has_basis() const {
    return codecs[0].basis.rates != nullptr || codecs[1].basis.rates != nullptr;
  }
  __host__ __device__ bool restores(int list) const { return (restored_lists >> list & 1U) != 0; }
  __host__ __device__ int restored_head_bytes() const {
    return 2 * kPageTokens * (key_dim + (is_latent ? 0 : value_dim));
  }
  __host__ __device__ std::int64_t restored_page_bytes() const { return std::int64_t{heads} * restored_head_bytes(); }
  /// Neither the decode kernel nor the narrow one for prefill serves such heads.
  bool is_wide() const { return is_latent || key_dim > kWidestNarrowHead || value_dim > kWidestNarrowHead; }
};

/// A kernel, and what the scheduler needs to know of it.
struct AttendKernel {
  void (*function)(Attend);
  int threads;
  int shared_bytes;
  int tile_rows;
  int blocks_per_multiprocessor;
  int fixed_cost;      ///< Of a block, in the time that it takes for an exact page.
  int least_load = 2;  ///< The fewest exact pages that are worth a split.
  /// What a block loses by reading both codes and exact pages, or zero if every block should.
  float detour = 0;
  bool deals_warps = false;  ///< Whether it reads `Item::first_warps`.
};

/// Any format and option, in f32. Its blocks go on to the plan's next until none is left, and so do those of the
/// next two.
AttendKernel general_kernel(const Attend& params);
/// 16-bit rows, and the codes that `can_decode_codes` accepts; without a mask or channels.
AttendKernel decode_kernel(const Attend& params);
bool can_decode_codes(const Attend& params);
/// 16-bit rows and codes of one stage, of any size and latents too; without a basis or channels.
AttendKernel sliced_kernel(const Attend& params);
/// 16-bit queries and rows, all of one type; without channels. It needs a block for each of the plan's.
AttendKernel prefill_kernel(const Attend& params);
/// What that gives for wide heads. It can also take a cache's step.
AttendKernel wide_kernel(const Attend& params);

/// Each launches so many blocks for each KV head, which take the plan's rows or pages in turn.
void join_splits(Call& call, const Attend& params, int blocks);
void restore_pages(Call& call, const Attend& params, int blocks);

}  // namespace longfold::cuda
// NOLINTEND(*-avoid-c-arrays)
