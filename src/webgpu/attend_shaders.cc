#include "webgpu/attend_shaders.h"

#include <algorithm>
#include <bit>

#include "webgpu/runtime.h"

namespace longfold::webgpu {
namespace {

/// What 16 KiB of workgroup memory leave for queries, beside the exchange, reductions and tables of ops/attend.wgsl.
/// More would not pay: prefill with all its queries there took 2.5 times as long.
constexpr int kMaxStagedItems = (16384 - 8192 - 2048 - 512) / 16;

void add_codec(Shader& shader, const core::SideFormat& side, bool is_aligned) {
  const bool is_keys = side.side == core::Side::kKeys;
  const std::string prefix = is_keys ? "KEY_" : "VALUE_";
  shader.define(prefix + "DIM", padded(side.dim)).define(prefix + "BASIS", side.basis != nullptr);
  if (side.is_quantized()) {
    shader.include(is_keys ? "codecs/keys_quantized.wgsl" : "codecs/values_quantized.wgsl")
        .include("lib/digits.wgsl")
        .include("lib/quad_products.wgsl")
        .define_quantizer(prefix, side, 16);
    return;
  }
  const std::string_view paged = is_keys ? "codecs/keys_exact.wgsl" : "codecs/values_exact.wgsl";
  shader.include(is_keys ? "codecs/keys_float.wgsl" : "codecs/values_float.wgsl")
      .include(side.dense ? "codecs/dense.wgsl" : paged)
      .define(prefix + "DTYPE", side.dtype)
      .define(prefix + "ALIGNED", is_aligned)
      .define(prefix + "STAGES", 1)
      .define(prefix + "CENTRED", false)
      .define(prefix + "TAIL", 0);
}

Shader compose_attend(const AttendVariant& variant, int staged_first, int staged_items, const Capabilities& device) {
  const auto& [keys, values] = variant.format;
  const auto [row_blocks, pages] = variant.tiling;
  // As many teams as have a thread for every column, and at least half a page each.
  const unsigned threads_per_column = std::max(16 * pages / (padded(values.dim) / 4), 1);
  const bool has_basis = keys.basis || values.basis;
  const int reads = has_basis ? 4 : 2;
  Shader shader("ops/attend.wgsl", reads, variant.output ? 2 : 1);
  shader.bind_slabs(device.slabs_per_dispatch, false)
      .include("lib/query_layout.wgsl")
      .include("lib/score_rules.wgsl")
      .include("lib/float_products.wgsl")
      .include("lib/rope.wgsl")
      .include(has_basis ? "codecs/basis.wgsl" : "codecs/no_basis.wgsl")
      .include(device.has_subgroups ? "lib/reduce_subgroup.wgsl" : "lib/reduce_portable.wgsl")
      .include(variant.output ? "results/to_output.wgsl" : "results/to_partials.wgsl")
      .define("PARTIALS_BINDING", 2 + reads)
      .define("PAGES", pages)
      .define("ROW_BLOCKS", row_blocks)
      .define("TEAMS", std::min<unsigned>(std::bit_floor(threads_per_column), 2 * pages))
      .define("STAGED_FIRST", staged_first)
      .define("STAGED_ITEMS", staged_items)
      .define("HAS_MASK", variant.mask.has_value())
      .define("MASK_DTYPE", variant.mask.value_or(DType::kBool))
      .define("MASK_HIDES_FROM", core::AttendCall::kHidden);
  if (device.has_subgroups) shader.begin_with(runtime::subgroups_directive());
  if (variant.output) shader.include("lib/output.wgsl").define("OUTPUT_DTYPE", *variant.output);
  add_codec(shader, keys, variant.aligned[0]);
  add_codec(shader, values, variant.aligned[1]);
  return shader;
}

}  // namespace

const Pipeline& prepare_pipeline(Context& context, int dim, std::size_t stages, DType source) {
  return context.pipelines.get(ShaderKey("prepare", padded(dim), stages, source), [&] {
    return Shader("ops/prepare.wgsl", 1, 1)
        .include("lib/query_layout.wgsl")
        .include("lib/digits.wgsl")
        .include("lib/rotation.wgsl")
        .define("DIM", padded(dim))
        .define("STAGES", stages)
        .define("SOURCE_DTYPE", source);
  });
}

bool can_stage(int items, Tiling tiling) { return items * tiling.row_blocks <= kMaxStagedItems; }

const Pipeline& attend_pipeline(Context& context, const AttendVariant& variant) {
  const Capabilities& device = context.gpu.capabilities();
  // The part of the query record that these keys need is read from workgroup memory, if it fits there.
  const int plain_items = padded(variant.format.keys.dim) + 1;
  const int first = variant.format.keys.is_quantized() ? plain_items : 0;
  int items = variant.format.keys.is_quantized() ? variant.query_stride - plain_items : plain_items;
  if (!can_stage(items, variant.tiling)) items = 0;

  const auto number = [](std::optional<DType> dtype) { return dtype ? static_cast<int>(*dtype) : -1; };
  const ShaderKey key("attend", variant.format.keys, variant.format.values, variant.tiling.row_blocks,
                      variant.aligned[0], variant.aligned[1], number(variant.mask), number(variant.output));
  return context.pipelines.get(key, [&] { return compose_attend(variant, first, items, device); });
}

const Pipeline& merge_pipeline(Context& context, int dim, const core::SideFormat& cold, Tiling tiling, DType output) {
  const std::size_t stages = cold.stages().size();
  const bool has_basis = cold.basis != nullptr;
  // Few rows have many slots each, and many rows few.
  const int threads = tiling.pages == 1 ? 32 : 256;
  const int teams = std::clamp(threads / (padded(dim) / 4), 1, 16);
  return context.pipelines.get(ShaderKey("merge", padded(dim), stages, has_basis, teams, output), [&] {
    return Shader("ops/merge.wgsl", 2, 2)
        .include("lib/output.wgsl")
        .include("lib/rotation.wgsl")
        .define("DIM", padded(dim))
        .define("STAGES", stages)
        .define("HAS_BASIS", has_basis)
        .define("TEAMS", teams)
        .define("OUTPUT_DTYPE", output);
  });
}

}  // namespace longfold::webgpu
