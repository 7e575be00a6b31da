#include "cache/file/description.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "formats/latent.h"
#include "formats/plain_layout.h"

namespace longfold::file {
namespace {

using core::kPageTokens;
using core::Side;

constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxInt64 = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t kMaxTokens = core::AttendCall::kUnbounded - 1;

const char* side_name(Side side) { return side == Side::kKeys ? "keys" : "values"; }

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json describe_rope(const Rope& rope) {
  return {{"theta", rope.theta},
          {"rotary_dim", or_null(rope.rotary_dim)},
          {"interleaved", rope.interleaved},
          {"frequencies", rope.frequencies},
          {"attention_factor", rope.attention_factor}};
}

Json describe_layer(const LayerOptions& layer) {
  const bool undoes_rope = layer.rope && name_of(layer.keys).starts_with("basis-");
  return {{"keys", name_of(layer.keys)},
          {"values", name_of(layer.values)},
          {"window", or_null(layer.window)},
          {"rope", undoes_rope ? describe_rope(*layer.rope) : Json()}};
}

/// All but the layers.
Json describe_options(const CacheOptions& options, DType dtype) {
  return {{"kv_heads", options.kv_heads},
          {"head_dim", options.head_dim},
          {"value_dim", options.value_dim.value_or(options.head_dim)},
          {"dtype", name_of(dtype)},
          {"hot_tokens", options.hot_tokens},
          {"exact_prefix", options.exact_prefix},
          {"seed", options.seed}};
}

/// All that is needed to decode the cache's formats, by side and name.
Json describe_codecs(const core::CacheState& cache) {
  Json codecs = {{"keys", Json::object()}, {"values", Json::object()}};
  for (int index = 0; index < cache.layer_count(); ++index) {
    const core::Layer& layer = cache.layer("save", index);
    for (const Side side : kSides) {
      Json& known = codecs[side_name(side)];
      const std::string name(name_of(side == Side::kKeys ? layer.options.keys : layer.options.values));
      if (known.contains(name)) continue;
      for (const core::Stage& stage : layer.cold->format().side(side).stages()) {
        known[name].push_back(
            {{"bits", stage.grid.bits}, {"levels", stage.grid.levels}, {"flips", stage.rotation.flips()}});
      }
    }
  }
  return codecs;
}

Rope read_rope(const Reader& reader, const Json& json) {
  reader.expect(json.at("frequencies").size() <= core::kMaxDim / 2, "a RoPE has more frequencies than any head");
  Rope rope{.theta = json.at("theta").get<double>(),
            .interleaved = json.at("interleaved").get<bool>(),
            .frequencies = json.at("frequencies").get<std::vector<double>>(),
            .attention_factor = json.at("attention_factor").get<double>()};
  if (const Json& dim = json.at("rotary_dim"); !dim.is_null()) {
    rope.rotary_dim = static_cast<int>(reader.count(dim, "rotary_dim", kMaxInt));
  }
  return rope;
}

LayerOptions read_layer(const Reader& reader, const Json& json) {
  const auto format = [&](const char* side) {
    const auto& name = json.at(side).get_ref<const std::string&>();
    const auto found = std::ranges::find(formats(), name, [](Format each) { return name_of(each); });
    reader.expect(found != formats().end(), "it names the unknown format ", quote(name));
    return *found;
  };
  LayerOptions layer{.keys = format("keys"), .values = format("values")};
  if (!json.at("window").is_null()) layer.window = reader.count(json.at("window"), "a window", kMaxInt64);
  if (!json.at("rope").is_null()) layer.rope = read_rope(reader, json.at("rope"));
  return layer;
}

DType read_dtype(const Reader& reader, const Json& name) {
  reader.expect(name == "f32" || name == "f16" || name == "bf16", "its dtype is unknown");
  return parse_dtype(name.get_ref<const std::string&>());
}

Extent read_extent(const Reader& reader, const Json& json, const core::Layer& layer) {
  const auto tokens = [&](const char* name) { return reader.count(json.at(name), name, kMaxTokens); };
  Extent extent{tokens("first_position"), tokens("prefix"), tokens("cold"), tokens("cold_pages"), tokens("hot")};
  for (const Side side : kSides) {
    const auto index = static_cast<std::size_t>(side);
    const int most = layer.cold->format().side(side).basis ? layer.basis_rows : 0;
    extent.basis_rows.at(index) = reader.count(json.at("basis_rows").at(index), "basis_rows", most);
  }
  const std::int64_t length = extent.hot_position() + extent.hot;
  reader.expect(length <= kMaxTokens, "a layer has more than ", kMaxTokens, " tokens");
  reader.expect(extent.first_position <= std::max<std::int64_t>(length + 1 - layer.window, 0),
                "a layer lacks tokens that its next query would see");
  reader.expect(
      extent.prefix == std::max<std::int64_t>(std::min(length, layer.exact_prefix) - extent.first_position, 0) &&
          (extent.first_position >= layer.exact_prefix || extent.first_position % kPageTokens == 0),
      "the prefix of a layer does not fit exact_prefix");
  reader.expect(extent.cold_pages <= extent.cold && extent.cold <= extent.cold_pages * kPageTokens,
                "the cold tokens of a layer do not fit their pages");
  return extent;
}

}  // namespace

std::string name_in(int layer, std::string_view part) { return core::text("layers.", layer, ".", part); }

std::string name_in(int layer, std::string_view tier, Side side) {
  return core::text(name_in(layer, tier), ".", side_name(side));
}

std::string tail_suffix(const core::SideFormat& format) { return format.basis ? ".basis_rows" : ".means"; }

TensorTypes layer_tensors(const core::CacheState& cache, DType dtype, const std::vector<Extent>& extents) {
  TensorTypes types;
  for (int index = 0; index < cache.layer_count(); ++index) {
    const core::Layer& layer = cache.layer("save", index);
    const Extent& extent = extents[index];
    const int heads = layer.cold->heads();
    const auto add_rows = [&](const std::string& name, const core::SideFormat& format, std::int64_t tokens) {
      const auto row_bytes = static_cast<std::int64_t>(core::PlainLayout(format).row_bytes());
      types[name] = format.is_quantized() ? TensorType{Element::kU8, {tokens, heads, row_bytes}}
                                          : TensorType{element_of(format.dtype), {tokens, heads, format.dim}};
    };
    for (const Side side : core::stored_sides(layer.cold->format())) {
      core::SideFormat format = layer.cold->format().side(side);
      if (format.is_quantized()) format.dtype = dtype;
      const std::string cold = name_in(index, "cold", side);
      add_rows(name_in(index, "prefix", side), format.exact(), extent.prefix);
      add_rows(cold, format, extent.cold);
      add_rows(name_in(index, "hot", side), format.exact(), extent.hot);
      if (format.is_centred()) {
        types[cold + tail_suffix(format)] = {Element::kBF16, {extent.cold_pages, heads, format.dim}};
      }
      if (format.has_gains()) {
        types[cold + kGainsSuffix] = {Element::kU8,
                                      {extent.cold_pages, heads, format.gain_table().code_bytes(format.dim)}};
      }
      if (!format.basis) continue;
      const std::int64_t rows = extent.basis_rows.at(static_cast<std::size_t>(side));
      types[cold + tail_suffix(format)] = {Element::kU8, {extent.cold, heads}};
      types[name_in(index, "basis", side)] = {Element::kBF16, {heads, rows, format.dim}};
      types[name_in(index, "basis", side) + ".origins"] = {Element::kI64, {rows, 2}};
    }
    types[name_in(index, "cold.page_tokens")] = {Element::kU8, {extent.cold_pages}};
    if (layer.basis_rows > 0) types[name_in(index, "hot.token_ids")] = {Element::kI64, {extent.hot}};
  }
  std::erase_if(types, [](const auto& entry) { return entry.second.bytes() == 0; });
  return types;
}

Json describe(const core::CacheState& cache, DType dtype, const std::vector<Extent>& extents) {
  Json layers = Json::array();
  for (const Extent& extent : extents) {
    layers.push_back({{"first_position", extent.first_position},
                      {"prefix", extent.prefix},
                      {"cold", extent.cold},
                      {"cold_pages", extent.cold_pages},
                      {"hot", extent.hot},
                      {"basis_rows", extent.basis_rows}});
  }
  Json options = describe_options(cache.options(), dtype);
  for (const LayerOptions& layer : cache.options().layers) options["layers"].push_back(describe_layer(layer));
  return {{"options", std::move(options)}, {"codecs", describe_codecs(cache)}, {"layers", layers}, {"recentred", true}};
}

bool is_recentred(const Reader& reader) { return reader.description().contains("recentred"); }

bool has_gains(const Reader& reader) { return reader.version() > 1; }

CacheOptions take_options(Reader& reader) try {
  Json json = std::move(reader.description().at("options"));
  const auto size = [&](const char* name) { return static_cast<int>(reader.count(json.at(name), name, kMaxInt)); };
  CacheOptions options{.kv_heads = size("kv_heads"),
                       .head_dim = size("head_dim"),
                       .value_dim = size("value_dim"),
                       .dtype = read_dtype(reader, json.at("dtype")),
                       .hot_tokens = reader.count(json.at("hot_tokens"), "hot_tokens", kMaxInt64),
                       .exact_prefix = reader.count(json.at("exact_prefix"), "exact_prefix", kMaxInt64),
                       .seed = json.at("seed").get_ref<const Json::number_unsigned_t&>()};
  reader.expect(json.at("layers").size() <= core::kMaxLayers, "it has more than ", core::kMaxLayers, " layers");
  for (Json& layer : json.at("layers").get_ref<Json::array_t&>()) {
    options.layers.push_back(read_layer(reader, std::exchange(layer, nullptr)));
  }
  return options;
} catch (const Json::exception&) {
  reader.fail(Cause::kDamaged, "one of its options is missing, or of the wrong type");
}

void require_same_options(const Reader& reader, const CacheOptions& saved, const CacheOptions& options) {
  const auto compare = [&](const std::string& name, const Json& file, const Json& cache) {
    if (file == cache) return;
    const bool is_short = file.is_primitive() && cache.is_primitive();
    reader.fail(Cause::kMismatched,
                name + (is_short ? core::text(" is ", file, " in the file and ", cache, " in the cache") : " differs"));
  };
  const auto compare_members = [&](const Json& file, const Json& cache, const std::string& suffix) {
    for (const auto& [name, value] : cache.items()) compare(name + suffix, file.at(name), value);
  };
  compare("the number of layers", saved.layers.size(), options.layers.size());
  const DType dtype = saved.dtype.value_or(DType::kF16);
  compare_members(describe_options(saved, dtype),
                  describe_options(options, options.dtype.value_or(dtype == DType::kBF16 ? dtype : DType::kF16)), "");
  for (std::size_t layer = 0; layer < options.layers.size(); ++layer) {
    compare_members(describe_layer(saved.layers[layer]), describe_layer(options.layers[layer]),
                    core::text(" of layer ", layer));
  }
}

std::vector<Extent> read_extents(const Reader& reader, const core::CacheState& cache, DType dtype) try {
  if (describe_codecs(cache) != reader.description().at("codecs")) {
    reader.fail(Cause::kMismatched, "its formats have other grids or rotations than their names and seed give here");
  }
  const Json& layers = reader.description().at("layers");
  reader.expect(std::cmp_equal(layers.size(), cache.layer_count()), "it has two numbers of layers");
  std::vector<Extent> extents(layers.size());
  for (int index = 0; index < cache.layer_count(); ++index) {
    extents[index] = read_extent(reader, layers.at(index), cache.layer("load", index));
  }

  TensorTypes missing = layer_tensors(cache, dtype, extents);
  if (!has_gains(reader)) std::erase_if(missing, [](const auto& entry) { return entry.first.ends_with(kGainsSuffix); });
  for (const auto& [name, tensor] : reader.tensors()) {
    const auto expected = missing.extract(name);
    if (expected && expected.mapped() == tensor.type) continue;
    reader.fail(Cause::kDamaged, "the tensor " + quote(name) + " does not fit its description");
  }
  if (!missing.empty()) reader.fail(Cause::kDamaged, "it lacks the tensor " + quote(missing.begin()->first));
  return extents;
} catch (const Json::exception&) {
  reader.fail(Cause::kDamaged, "a field of its description is missing, or of the wrong type");
}

}  // namespace longfold::file
