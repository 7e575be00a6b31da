// The paged `attend`: paged/plan_spans.wgsl, and then rounds of paged/plan_items.wgsl and the passes of attention.
#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/webgpu/attention/attend_passes.h"
#include "backends/webgpu/paged/paged.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

/// Of a round.
constexpr std::int64_t kMaxTiles = BatchPlanner::kThreads;
/// Beyond one for each tile. Times the steps of the longest row, it fits 32 bits.
constexpr std::int64_t kMaxSplits = 511;

/// Where the parts of a plan begin, in entries. Tiles and items take two each.
struct PlanLayout {
  PlanLayout(std::int64_t start, std::int64_t heads, std::int64_t rows, std::int64_t row_pages)
      : sinks(start + std::int64_t{BatchPlanner::kRotationEntries}),
        tiles(sinks + core::ceil_div(heads, 4)),
        items{tiles + 2 * kMaxTiles, tiles + 2 * kMaxTiles + 2 * (kMaxTiles + kMaxSplits)},
        summaries(items[1] + 2 * (kMaxTiles + kMaxSplits)),
        spans(summaries + rows),
        end(spans + rows * row_pages) {}

  std::int64_t sinks;
  std::int64_t tiles;
  std::array<std::int64_t, 2> items;  ///< By pool.
  std::int64_t summaries;
  std::int64_t spans;
  std::int64_t end;
};

class PagedAttender {
 public:
  /// `model` has the call's options, and one item that stands for its longest row.
  PagedAttender(Context& context, const core::PagedAttendCall& call, const core::AttendCall& model)
      : context_(context),
        call_(call),
        model_(model),
        workspace_(handle_of(call.workspace.buffer().get())),
        layout_(call.workspace.buffer_offset() / 16, model.heads(), call.rows(), call.row_pages()),
        batch_(context, call, call.queries.shape()[0], workspace_, word(call.workspace.buffer_offset() / 16)),
        planner_(model, limits_of(context.gpu.capabilities())),
        results_(context, {call.out}, call.lse ? Views{*call.lse} : Views()),
        passes_(context, model, planner_, results_),
        tile_rows_(planner_.tiling().rows()),
        slack_(tile_rows_ - std::gcd(tile_rows_, model.group())),
        seen_pages_(std::min<std::int64_t>({call.row_pages(), call.pages(), call.window / core::kPageTokens + 3})) {}

  void run() {
    plan_spans();
    const std::int64_t tiles = (call_.queries.shape()[0] * model_.group() + (call_.rows() + 1) * slack_) / tile_rows_;
    // The lengths are not known here, so a tile counts as the longest that it can be.
    const std::int64_t within_work = context_.gpu.capabilities().work_per_submit / work_per_tile();
    const std::int64_t most = std::clamp<std::int64_t>(std::min(within_work, planner_.most_slots() / 2), 1, kMaxTiles);
    const std::int64_t each = core::ceil_div(tiles, core::ceil_div(tiles, most));
    for (std::int64_t first = 0; first < tiles; first += each) run_round(first, std::min(each, tiles - first));
  }

 private:
  /// One pool's dispatch in a round.
  struct Reading {
    std::int64_t items = 0;
    int pages_per_step = 1;
    std::int64_t splits = 0;
  };

  std::int64_t work_per_tile() const { return seen_pages_ * planner_.work_per_span(tile_rows_); }

  void plan_spans() const {
    struct Params {
      BatchPlanner::Params batch;
      std::uint32_t summaries, spans, window;
    };
    const auto rows = static_cast<std::size_t>(call_.rows());
    batch_.dispatch(
        "paged/plan_spans.wgsl", Params{{}, word(layout_.summaries), word(layout_.spans), word(call_.window)},
        {std::min<std::size_t>(rows, BatchPlanner::kThreads), core::ceil_div(rows, BatchPlanner::kThreads)});
  }

  Reading reading_of(const Pool& pool, std::int64_t tiles) const {
    if (pool.tensor == nullptr) return {};
    // A guess, on which only the speed depends: the rows share the pool evenly.
    const std::int64_t typical = std::min(seen_pages_, core::ceil_div(pool.tensor->shape()[0], call_.rows()));
    const int pages = planner_.pages_per_step(
        pool.format, [&](int tried) { return tiles * core::ceil_div(typical, tried) * model_.kv_heads; });
    const std::int64_t splits =
        std::min({static_cast<std::int64_t>(planner_.workgroups(pool.format)) / model_.kv_heads,
                  tiles * core::ceil_div(seen_pages_, pages), planner_.most_slots() - tiles, kMaxSplits});
    return {tiles + splits, pages, splits};
  }

  void plan_items(std::int64_t first, std::int64_t tiles, const std::array<Reading, 2>& readings,
                  const Operand& queries) const {
    using Pair = std::array<std::uint32_t, 2>;
    struct Params {
      BatchPlanner::Params batch;
      std::array<TableEntry, 2> pools;
      Pair queries, output, lse, sinks;
      std::uint32_t sink_dtype, heads, summaries, spans, window, group, tile_rows, slack, tiles, first_tile, tile_count;
    };
    const auto pool = [&](int index) {
      const Reading& reading = readings.at(index);
      return to_entry(layout_.items.at(index), reading.items, reading.pages_per_step, reading.splits);
    };
    const auto rows_of = [](const Operand& operand) { return Pair{operand.start(), operand.strides[0]}; };
    const Params params{{},
                        {pool(BatchPlanner::kCold), pool(BatchPlanner::kExact)},
                        rows_of(queries),
                        rows_of(results_.out()),
                        rows_of(results_.lse()),
                        {call_.sinks ? word(call_.sinks->buffer_offset()) : kNone, word(layout_.sinks)},
                        static_cast<std::uint32_t>(call_.sinks ? call_.sinks->dtype() : DType::kF32),
                        word(model_.heads()),
                        word(layout_.summaries),
                        word(layout_.spans),
                        word(call_.window),
                        word(model_.group()),
                        word(tile_rows_),
                        word(slack_),
                        word(layout_.tiles),
                        word(first),
                        word(tiles)};
    batch_.dispatch("paged/plan_items.wgsl", params, {1, 1}, call_.sinks);
  }

  void run_round(std::int64_t first, std::int64_t tiles) {
    Stream& stream = context_.stream;
    const std::array readings{reading_of(batch_.pool(BatchPlanner::kCold), tiles),
                              reading_of(batch_.pool(BatchPlanner::kExact), tiles)};
    passes_.reserve_partials(readings[BatchPlanner::kCold].items, readings[BatchPlanner::kExact].items);
    plan_items(first, tiles, readings, passes_.place_queries({call_.queries}, tiles));

    AttendLists lists{.tables = workspace_,
                      .tiles = word(layout_.tiles),
                      .spans = word(layout_.spans),
                      .sink_logits = call_.sinks ? word(layout_.sinks) : kNone,
                      .rotation = batch_.rotation(core::Side::kKeys)};
    if (passes_.needs_prepare()) {
      stream.begin_dispatch(0);
      passes_.prepare(lists, tiles);
    }
    std::int64_t work = tiles * work_per_tile();  // Of both pools together.
    for (const int index : {BatchPlanner::kCold, BatchPlanner::kExact}) {
      const Pool& pool = batch_.pool(index);
      if (pool.tensor == nullptr) continue;
      SlabList slab(1);
      slab.take(pool.tensor->buffer().get());
      lists.items = word(layout_.items.at(index));
      stream.begin_dispatch(0, std::exchange(work, 0));
      passes_.attend(lists, {&pool.format, {}, slab, slab, {}, {}, readings.at(index).pages_per_step},
                     readings.at(index).items);
    }
    lists.rotation = batch_.rotation(core::Side::kValues);
    stream.begin_dispatch(0);
    passes_.merge(lists, tiles, 1);
  }

  Context& context_;
  const core::PagedAttendCall& call_;
  const core::AttendCall& model_;
  WGPUBuffer workspace_;
  PlanLayout layout_;
  BatchPlanner batch_;
  AttendPlanner planner_;
  AttentionResults results_;
  AttendPasses passes_;
  int tile_rows_;
  int slack_;                ///< As in paged/plan_items.wgsl.
  std::int64_t seen_pages_;  ///< The most that a tile sees, unless a row repeats a page.
};

}  // namespace

std::size_t PagedOperations::workspace_bytes(const core::PagedFormat& /*format*/, const PagedCapacity& capacity) const {
  return core::round_up(PlanLayout(0, capacity.heads, capacity.rows, capacity.row_pages).end * sizeof(TableEntry), 256);
}

void PagedOperations::attend(const core::PagedAttendCall& call) {
  const PagedBatch& batch = call.batch;
  require_apart("attend", {"workspace", call.workspace},
                {{"block_table", batch.block_table},
                 {"lengths", batch.lengths},
                 {"query_starts", batch.query_starts},
                 {"exact_slots", batch.exact_slots},
                 {"sinks", call.sinks},
                 {"out", call.out},
                 {"lse", call.lse}});
  require_apart("attend", {"out", call.out}, {{"lse", call.lse}});
  const core::AttendItem longest{
      core::slice(call.queries, 0, call.max_queries), call.out, call.lse, std::nullopt, 0, {{&call.format.cold, {}}}};
  const core::AttendCall model{{&longest, 1}, call.format.kv_heads, true, call.window, call.scale, call.softcap, {}};
  context_.run([&] { PagedAttender(context_, call, model).run(); });
}

}  // namespace longfold::webgpu
