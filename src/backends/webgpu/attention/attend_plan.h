// Cuts a call to attention into batches of queries, tiles of rows, and the work items of each dispatch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "backends/webgpu/runtime/gpu.h"
#include "backends/webgpu/runtime/slabs.h"
#include "backends/webgpu/runtime/tables.h"
#include "ops/backend.h"

namespace longfold::webgpu {

/// How the threads of a workgroup of ops/attend.wgsl divide into blocks of four rows and pages.
struct Tiling {
  int row_blocks;
  int pages;
  int teams;  ///< That divide a step's values. Each has a thread for every four dimensions, and at least half a page.

  int rows() const { return 4 * row_blocks; }
};

/// Some consecutive queries of one item.
struct Piece {
  const core::AttendItem* item;
  std::int64_t first;
  std::int64_t count;
};

/// Some rows of one piece, for every KV head.
struct Tile {
  std::size_t piece;
  std::int64_t query;     ///< The first, within the piece.
  std::int64_t position;  ///< Of that query.
  int first_head;         ///< The first row's, within its group.
  int rows;
  /// The slots of partial results that its dispatches have filled.
  int cold_slots = 0;
  int exact_slots = 0;
};

/// One workgroup for each KV head.
struct WorkItem {
  std::size_t first_span;
  std::size_t spans;
  std::size_t tile;
  std::size_t slot;
  bool continues;  ///< An earlier dispatch has filled the slot.
};

/// What one dispatch reads: pages of one format and one pair of bases, in as many slabs as it can bind.
struct PageSet {
  const core::PageFormat* format;
  std::array<core::BasisRows, 2> bases;
  SlabList keys;
  SlabList values;
  std::vector<TableEntry> spans{};
  std::vector<WorkItem> items{};
  int pages_per_step = 0;
  std::int64_t work = 0;
};

/// Consecutive queries whose records, masks and partial results fit their buffers, and whose work fits a submit.
struct Batch {
  std::vector<Piece> pieces;
  std::vector<Tile> tiles;
  std::vector<PageSet> page_sets;  ///< To be dispatched in this order.

  /// Every tile has one item, over exact values, so that item can write the output.
  bool needs_no_merge() const;
};

struct PlanLimits {
  std::size_t buffer_bytes;
  std::int64_t work;
  int multiprocessors;
  std::size_t slabs;
  bool has_warps = false;
  bool has_subgroups = false;
};

inline PlanLimits limits_of(const Capabilities& device) {
  return {device.max_buffer_bytes,   device.work_per_submit, device.multiprocessors,
          device.slabs_per_dispatch, device.has_warps,       device.has_subgroups};
}

/// The kernels take head sizes in eights.
constexpr int padded(int dim) { return (dim + 7) / 8 * 8; }

/// Whether the kernels look up the levels of a side's codes.
inline bool has_table(const core::SideFormat& side) { return side.is_quantized() && !side.stages()[0].grid.uniform; }

class AttendPlanner {
 public:
  AttendPlanner(const core::AttendCall& call, const PlanLimits& limits);

  const Tiling& tiling() const { return tiling_; }
  /// The format of the call's quantized runs, if it has any.
  const core::PageFormat* cold_format() const { return cold_format_; }
  /// The sizes in vec4 of a block's query record and of a row's partial result.
  int query_stride() const;
  int partial_stride(bool is_cold) const;
  /// How many query records, or partial results, of a tile fit the scratch memory.
  std::int64_t most_slots() const;
  std::int64_t work_per_span(std::int64_t rows) const;
  /// How many the device runs at once.
  std::size_t workgroups(const core::PageFormat& format) const;
  /// `all_steps` counts those of a dispatch, if a step has so many pages.
  int pages_per_step(const core::PageFormat& format, const std::function<std::size_t(int)>& all_steps) const;

  bool is_done() const { return next_item_ == call_.items.size(); }
  Batch next_batch();

 private:
  std::size_t bytes_per_tile() const;
  void take_pieces(Batch& batch);
  void plan_items(Batch& batch, PageSet& set, std::span<const std::size_t> first_spans) const;

  const core::AttendCall& call_;
  PlanLimits limits_;
  std::size_t scratch_bytes_;
  const core::PageFormat* cold_format_ = nullptr;
  Tiling tiling_{};
  std::size_t next_item_ = 0;
  std::int64_t next_query_ = 0;
};

}  // namespace longfold::webgpu
