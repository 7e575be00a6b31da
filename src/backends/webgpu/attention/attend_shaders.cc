#include "backends/webgpu/attention/attend_shaders.h"

#include <algorithm>
#include <utility>

#include "backends/webgpu/runtime/runtime.h"
#include "common/numbers.h"

namespace longfold::webgpu {
namespace {

constexpr int kExchangeItems = 512;
/// The most workgroup memory of ops/attend.wgsl beside its queries, levels, flips and gains: the exchange, reductions
/// and the rest.
constexpr int kFixedBytes = 16 * kExchangeItems + 2048 + 576;

int level_pairs(const core::SideFormat& side) { return has_table(side) ? 1 << 2 * side.stages()[0].grid.bits : 0; }

/// Quantized keys need only the rotated part of a query record, unless they have a basis.
int first_staged_item(const core::SideFormat& keys) { return keys.is_quantized() && !keys.basis ? keys.dim : 0; }

void add_reduction(Shader& shader, const Capabilities& device) {
  shader.include(device.has_subgroups ? "lib/reduce_subgroup.wgsl" : "lib/reduce_portable.wgsl");
  if (device.has_subgroups) shader.begin_with(runtime::subgroups_directive()).define("HAS_WARPS", device.has_warps);
}

Shader& add_query_digits(Shader& shader, std::size_t stages) {
  return shader.include("lib/query_digits.wgsl")
      .include("lib/digits.wgsl")
      .include("lib/rotation.wgsl")
      .define("QUERY_STAGES", stages);
}

void add_queries(Shader& shader, const AttendVariant& variant) {
  if (!variant.staged_stride) {
    shader.include("queries/prepared.wgsl");
    return;
  }
  const core::SideFormat& keys = variant.format.keys;
  const int first = first_staged_item(keys);
  add_query_digits(shader, keys.stages().size())
      .include("queries/staged.wgsl")
      .define("STAGED_FIRST", first)
      .define("STAGED_ITEMS", (keys.is_quantized() ? *variant.staged_stride : padded(keys.dim) + 1) - first);
}

/// For `level_size` in codecs/values_quantized.wgsl. The rows of a basis meet weights without their scales.
float value_headroom(const core::SideFormat& values) {
  return values.is_quantized() && values.dtype != DType::kF16 && !values.basis ? 0x1p-24F : 1;
}

void add_codec(Shader& shader, const core::SideFormat& side, bool is_aligned) {
  const bool is_keys = side.side == core::Side::kKeys;
  const std::string prefix = is_keys ? "KEY_" : "VALUE_";
  shader.define(prefix + "DIM", padded(side.dim)).define(prefix + "BASIS", side.basis != nullptr);
  shader.define(prefix + "LEVEL_PAIRS", level_pairs(side));
  if (side.is_quantized()) {
    shader.include(is_keys ? "codecs/keys_quantized.wgsl" : "codecs/values_quantized.wgsl")
        .include("lib/digits.wgsl")
        .include("lib/quad_products.wgsl")
        .define_quantizer(prefix, side, 16);
    if (is_keys) shader.include("codecs/key_gains.wgsl").include("lib/rotation.wgsl").define_gains(prefix, side, 16);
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

Shader compose_attend(const AttendVariant& variant, const Capabilities& device) {
  const auto& [keys, values] = variant.format;
  const auto [row_blocks, pages, teams] = variant.tiling;
  const bool has_basis = keys.basis || values.basis;
  const int reads = has_basis ? 4 : 2;
  Shader shader("ops/attend.wgsl", reads, variant.output ? 2 : 1);
  shader.bind_slabs(device.slabs_per_dispatch, false)
      .include("lib/query_layout.wgsl")
      .include("lib/score_rules.wgsl")
      .include(variant.mask ? "lib/mask.wgsl" : "lib/no_mask.wgsl")
      .include("lib/float_products.wgsl")
      .include("lib/rope.wgsl")
      .include(has_basis ? "codecs/basis.wgsl" : "codecs/no_basis.wgsl")
      .include(variant.output ? "results/to_output.wgsl" : "results/to_partials.wgsl")
      .define("PARTIALS_BINDING", 2 + reads)
      .define("EXCHANGE_ITEMS", std::max(kExchangeItems, keys.is_quantized() ? keys.dim : 0))
      .define("PAGES", pages)
      .define("ROW_BLOCKS", row_blocks)
      .define("TEAMS", teams)
      .define("VALUE_HEADROOM", value_headroom(values))
      .define("MASK_DTYPE", variant.mask.value_or(DType::kBool))
      .define("MASK_HIDES_FROM", core::AttendCall::kHidden);
  add_reduction(shader, device);
  add_queries(shader, variant);
  if (variant.output) shader.include("lib/output.wgsl").define("OUTPUT_DTYPE", *variant.output);
  add_codec(shader, keys, variant.aligned[0]);
  add_codec(shader, values, variant.aligned[1]);
  return shader;
}

}  // namespace

const Pipeline& prepare_pipeline(Context& context, int dim, std::size_t stages, DType source) {
  return context.pipelines.get(ShaderKey("prepare", padded(dim), stages, source), [&] {
    Shader shader("ops/prepare.wgsl", 1, 1);
    add_reduction(shader, context.gpu.capabilities());
    return add_query_digits(shader, stages)
        .include("lib/query_layout.wgsl")
        .define("DIM", padded(dim))
        .define("SOURCE_DTYPE", source);
  });
}

bool can_stage(const Capabilities& device, int key_dim, const core::PageFormat& cold, int query_stride, Tiling tiling) {
  const int items = query_stride - first_staged_item(cold.keys);
  const int flips_and_gains = key_dim + core::round_up(key_dim, 32) / 2;
  const int bytes = kFixedBytes + flips_and_gains + 4 * (level_pairs(cold.keys) + level_pairs(cold.values)) +
                    16 * items * tiling.row_blocks;
  return padded(key_dim) * tiling.row_blocks <= kExchangeItems && std::cmp_less_equal(bytes, device.workgroup_bytes);
}

const Pipeline& attend_pipeline(Context& context, const AttendVariant& variant) {
  const auto number = [](std::optional<DType> dtype) { return dtype ? static_cast<int>(*dtype) : -1; };
  const ShaderKey key("attend", variant.format.keys, variant.format.values, variant.tiling.row_blocks,
                      variant.staged_stride.has_value(), variant.aligned[0], variant.aligned[1], number(variant.mask),
                      number(variant.output));
  return context.pipelines.get(key, [&] { return compose_attend(variant, context.gpu.capabilities()); });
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
