// Cuts a call to attention into batches of queries, tiles of rows, and the work items of each dispatch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/backend.h"
#include "webgpu/stream.h"

namespace longfold::webgpu {

/// How the threads of a workgroup of ops/attend.wgsl divide into blocks of four rows and pages.
struct Tiling {
  int row_blocks;
  int pages;

  int rows() const { return 4 * row_blocks; }
};

/// Some rows of one item, for every KV head.
struct Tile {
  std::int64_t first_query;  ///< In the call.
  std::int64_t position;     ///< Of that query.
  int first_head;            ///< The first row's, within its group.
  int rows;
  /// The slots of partial results that its dispatches have filled.
  int cold_slots = 0;
  int exact_slots = 0;
};

/// A dispatch binds one buffer a side and has one format.
struct PageSet {
  const core::PageFormat* format;
  const core::Buffer* keys;
  const core::Buffer* values;
  std::vector<TableEntry> spans;
  std::vector<TableEntry> items;  ///< Two entries each.
  std::int64_t work = 0;
};

/// Consecutive queries whose records and partial results fit their buffers, and whose work fits a submit.
struct Batch {
  std::int64_t first_query;
  std::int64_t queries;
  std::vector<Tile> tiles;
  std::vector<PageSet> page_sets;  ///< To be dispatched in this order.
};

struct PlanLimits {
  std::size_t buffer_bytes;
  std::int64_t work;
  int workgroups;  ///< Enough to fill the device.
};

class AttendPlanner {
 public:
  AttendPlanner(const core::AttendCall& call, const PlanLimits& limits);

  const Tiling& tiling() const { return tiling_; }
  /// The format of the call's quantized runs, if it has any.
  const core::PageFormat* cold_format() const { return cold_format_; }
  /// The sizes in vec4 of a block's query record and of a row's partial result.
  int query_stride() const;
  int partial_stride(bool is_cold) const;

  /// The next batch starts at `first_query`.
  Batch plan(std::int64_t first_query) const;

 private:
  std::size_t bytes_per_tile() const;
  void plan_items(Batch& batch, PageSet& set, std::span<const std::size_t> first_tiles,
                  std::span<const std::size_t> first_spans) const;

  const core::AttendCall& call_;
  PlanLimits limits_;
  const core::PageFormat* cold_format_ = nullptr;
  Tiling tiling_{};
};

}  // namespace longfold::webgpu
