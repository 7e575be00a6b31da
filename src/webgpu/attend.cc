// The host side of attention: ops/prepare.wgsl, then ops/attend.wgsl for each set of pages, then ops/merge.wgsl.
#include <algorithm>
#include <bit>
#include <numbers>

#include "core/strided.h"
#include "webgpu/attend_plan.h"
#include "webgpu/context.h"
#include "webgpu/runtime.h"

namespace longfold::webgpu {
namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;
constexpr float kLowest = -1e30F;  ///< `LOWEST` in lib/common.wgsl.

std::uint32_t word(std::integral auto value) { return static_cast<std::uint32_t>(value); }

Shader compose_attend(const core::PageFormat& format, Tiling tiling, int min_subgroup_size) {
  Shader shader("ops/attend.wgsl", 3, 1);
  // As many teams as have a thread for every column, and at least half a page each.
  const unsigned threads_per_column = std::max(16 * tiling.pages / (format.values.dim / 4), 1);
  shader.define("PAGES", tiling.pages)
      .define("ROW_BLOCKS", tiling.row_blocks)
      .define("TEAMS", std::min<unsigned>(std::bit_floor(threads_per_column), 2 * tiling.pages));
  if (min_subgroup_size > 0) {
    shader.begin_with(runtime::subgroups_directive())
        .include("lib/reduce_subgroup.wgsl")
        .define("SHUFFLE_LANES", std::min(min_subgroup_size, 16));
  } else {
    shader.include("lib/reduce_portable.wgsl");
  }
  for (const core::SideFormat* side : {&format.keys, &format.values}) {
    const bool is_keys = side == &format.keys;
    const std::string prefix = is_keys ? "KEY_" : "VALUE_";
    shader.define(prefix + "DIM", side->dim);
    if (side->is_quantized()) {
      shader.include(is_keys ? "codecs/keys_quantized.wgsl" : "codecs/values_quantized.wgsl")
          .include("lib/query_layout.wgsl")
          .include("lib/digits.wgsl")
          .include("lib/quad_products.wgsl")
          .define_quantizer(prefix, *side, 16);
    } else {
      shader.include(is_keys ? "codecs/keys_exact.wgsl" : "codecs/values_exact.wgsl")
          .define(prefix + "DTYPE", side->dtype)
          .define(prefix + "STAGES", 1)
          .define(prefix + "CENTRED", false)
          .define(prefix + "HEAD", head_bytes(*side) / 16);
    }
  }
  return shader;
}

class BatchRunner {
 public:
  BatchRunner(Context& context, const core::AttendCall& call, const AttendPlanner& planner, const Batch& batch)
      : context_(context), stream_(context.stream), call_(call), planner_(planner), batch_(batch) {
    if (planner.cold_format() != nullptr) cold_ = *planner.cold_format();
    // A host tensor is moved one batch at a time.
    const std::int64_t origin = call.result.out.device() ? 0 : batch.first_query;
    for (const Tile& tile : batch.tiles) {
      tiles_.push_back(
          to_entry(tile.first_query - origin, tile.first_head, tile.rows, tile.cold_slots + (tile.exact_slots << 16)));
    }
  }

  void run() {
    const std::size_t blocks = tiles_.size() * planner_.tiling().row_blocks * call_.kv_heads;
    const auto reserve_partials = [&](Scratch& scratch, bool is_cold, int Tile::* slots) {
      const int most = std::ranges::max(batch_.tiles, {}, slots).*slots;
      return stream_.reserve(scratch, 16 * blocks * 4 * most * planner_.partial_stride(is_cold));
    };
    queries_ = stream_.reserve(context_.queries, 16 * blocks * planner_.query_stride());
    cold_partials_ = reserve_partials(context_.cold_partials, true, &Tile::cold_slots);
    exact_partials_ = reserve_partials(context_.exact_partials, false, &Tile::exact_slots);

    prepare();
    for (const PageSet& set : batch_.page_sets) attend(set);
    merge();
  }

 private:
  void prepare() {
    struct Params {
      std::uint32_t tiles, row_blocks, kv_heads, group, query_stride, source;
      float scale;
      RotationTables rotation;
    };
    const DType dtype = call_.queries.dtype();
    const std::size_t stages = cold_.keys.stages().size();
    const Pipeline& pipeline = context_.pipelines.get(ShaderKey("prepare", call_.key_dim(), stages, dtype), [&] {
      return Shader("ops/prepare.wgsl", 1, 1)
          .include("lib/query_layout.wgsl")
          .include("lib/digits.wgsl")
          .include("lib/rotation.wgsl")
          .define("DIM", call_.key_dim())
          .define("STAGES", stages)
          .define("SOURCE_DTYPE", dtype);
    });
    const Place source =
        place_rows(context_, call_.queries, call_.queries.device() ? 0 : batch_.first_query, batch_.queries);
    const int row_blocks = planner_.tiling().row_blocks;
    Tables tables = stream_.begin_dispatch(tiles_.size() + RotationTables::kMaxEntries);
    const Params params{tables.add(tiles_),
                        word(row_blocks),
                        word(call_.kv_heads),
                        word(call_.group()),
                        word(planner_.query_stride()),
                        word(source.offset / size_of(dtype)),
                        call_.scale * kLog2E,
                        {tables, cold_.keys}};
    stream_.dispatch(params,
                     {pipeline, {source.buffer, queries_}, {word(call_.kv_heads), tiles_.size() * row_blocks}, 0});
  }

  void attend(const PageSet& set) {
    struct Params {
      std::uint32_t items, spans, kv_heads, group, query_stride, window, reach;
      float softcap;
    };
    const Tiling tiling = planner_.tiling();
    const core::PageFormat& format = *set.format;
    const Pipeline& pipeline = context_.pipelines.get(
        ShaderKey("attend", format.keys, format.values, tiling.row_blocks, tiling.pages),
        [&] { return compose_attend(format, tiling, context_.gpu.capabilities().min_subgroup_size); });
    Tables tables = stream_.begin_dispatch(set.items.size() + set.spans.size());
    const Params params{tables.add(set.items),
                        tables.add(set.spans),
                        word(call_.kv_heads),
                        word(call_.group()),
                        word(planner_.query_stride()),
                        word(call_.window),
                        word(call_.causal ? 0 : core::AttendCall::kUnbounded),
                        call_.softcap * kLog2E};
    WGPUBuffer partials = format.is_quantized() ? cold_partials_ : exact_partials_;
    stream_.dispatch(params, {pipeline,
                              {queries_, handle_of(set.keys), handle_of(set.values), partials},
                              {word(call_.kv_heads), set.items.size() / 2},
                              set.work});
  }

  void merge() {
    struct Params {
      std::uint32_t tiles, tile_count, tile_rows, kv_heads, group, sink_logits, wants_lse;
      RotationTables rotation;
    };
    const Attention& result = call_.result;
    const int dim = call_.value_dim();
    const std::size_t stages = cold_.values.stages().size();
    // Few rows have many slots each, and many rows few.
    const int threads = planner_.tiling().row_blocks == 8 ? 32 : 256;
    const int teams = std::clamp(threads / (dim / 4), 1, 16);
    const Pipeline& pipeline = context_.pipelines.get(ShaderKey("merge", dim, stages, teams, result.out.dtype()), [&] {
      return Shader("ops/merge.wgsl", 2, 2)
          .include("lib/rotation.wgsl")
          .define("DIM", dim)
          .define("STAGES", stages)
          .define("TEAMS", teams)
          .define("OUTPUT_DTYPE", result.out.dtype());
    });

    std::vector<Stream::Readback> readbacks;
    const auto target = [&](const Tensor& tensor, Scratch& scratch) {
      if (tensor.device()) return handle_of(tensor.buffer().get());
      if (tensor.size() == 0) return stream_.reserve(scratch, 0);
      const Tensor part = core::slice(tensor, batch_.first_query, batch_.queries);
      const std::size_t bytes = part.size() * size_of(part.dtype());
      readbacks.push_back({{stream_.reserve(scratch, bytes), 0}, {part.data(), bytes}});
      return readbacks.back().source.buffer;
    };
    WGPUBuffer output = target(result.out, context_.output);
    WGPUBuffer lse = target(result.lse, context_.lse);

    std::vector<std::uint32_t> sinks(call_.heads(), std::bit_cast<std::uint32_t>(kLowest));
    std::ranges::transform(call_.sink_logits, sinks.begin(),
                           [](float logit) { return std::bit_cast<std::uint32_t>(std::max(logit * kLog2E, kLowest)); });
    const int tile_rows = planner_.tiling().rows();
    Tables tables = stream_.begin_dispatch(tiles_.size() + sinks.size() + RotationTables::kMaxEntries);
    const Params params{tables.add(tiles_),  word(tiles_.size()),     word(tile_rows),         word(call_.kv_heads),
                        word(call_.group()), tables.add_words(sinks), word(call_.wants_lse()), {tables, cold_.values}};
    stream_.dispatch(params, {pipeline,
                              {cold_partials_, exact_partials_, output, lse},
                              {word(call_.kv_heads), tiles_.size() * tile_rows},
                              0});
    stream_.download(readbacks);
  }

  Context& context_;
  Stream& stream_;
  const core::AttendCall& call_;
  const AttendPlanner& planner_;
  const Batch& batch_;
  core::PageFormat cold_;  ///< Without quantizers if the call has no quantized run.
  std::vector<TableEntry> tiles_;
  WGPUBuffer queries_ = nullptr;
  WGPUBuffer cold_partials_ = nullptr;
  WGPUBuffer exact_partials_ = nullptr;
};

}  // namespace

void attend(Context& context, const core::AttendCall& call) {
  const Capabilities& capabilities = context.gpu.capabilities();
  // WebGPU does not say how many cores a GPU has.
  const int workgroups = capabilities.is_discrete ? 512 : 128;
  const AttendPlanner planner(call, {capabilities.max_buffer_bytes, context.stream.work_per_submit(), workgroups});
  for (std::int64_t next = 0; next < call.queries.shape()[0];) {
    const Batch batch = planner.plan(next);
    BatchRunner(context, call, planner, batch).run();
    next += batch.queries;
  }
}

}  // namespace longfold::webgpu
