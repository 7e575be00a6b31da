// `Cache` and `Sequence`, for src/cache.ts.
#include "arguments.h"

namespace longfold::web {
namespace {

/// An option is one value, or a list with one for each layer.
template <typename Member>
void set_for_layers(const Value& given, std::vector<LayerOptions>& layers, Member LayerOptions::* member) {
  const std::vector<Value> each = given.raw().isArray() ? given.entries() : std::vector(layers.size(), given);
  given.require(each.size() == layers.size(), "has ", each.size(), " entries for ", layers.size(), " layers");
  for (std::size_t layer = 0; layer < layers.size(); ++layer) each[layer].set(layers[layer].*member);
}

val make_cache(Arguments& arguments) {
  constexpr int kMostLayers = 4096;
  CacheOptions options;
  const Value layers = arguments["layers"];
  layers.require(layers.as<int>() > 0 && layers.as<int>() <= kMostLayers, "must be from 1 to ", kMostLayers);
  options.layers.assign(layers.as<int>(), {.device = arguments["device"].object<Device>()});
  set_for_layers(arguments["keys"], options.layers, &LayerOptions::keys);
  set_for_layers(arguments["values"], options.layers, &LayerOptions::values);
  set_for_layers(arguments["window"], options.layers, &LayerOptions::window);
  set_for_layers(arguments["rope"], options.layers, &LayerOptions::rope);
  options.kv_heads = arguments["kvHeads"].as<int>();
  options.head_dim = arguments["headDim"].as<int>();
  arguments["valueDim"].set(options.value_dim);
  arguments["dtype"].set(options.dtype);
  arguments["hotTokens"].set(options.hot_tokens);
  arguments["exactPrefix"].set(options.exact_prefix);
  arguments["seed"].set(options.seed);
  const Value sequences = arguments["maxSequences"];
  if (const auto tokens = arguments["maxTokens"].optional<std::int64_t>()) {
    options.capacity = {*tokens, sequences.optional<int>().value_or(1)};
  }
  sequences.require(options.capacity || !sequences.is_given(), "needs maxTokens");
  arguments.refuse_others();
  return keep(Cache(options));
}

/// What `append`, `attend` and `step` share. One sequence takes all the rows, and each of a list takes its count.
struct Call {
  explicit Call(Arguments& arguments)
      : cache(arguments["cache"].object<Cache>()), layer(arguments["layer"].as<int>()), given(arguments) {}

  std::vector<BatchEntry> batch(const Tensor& rows) const {
    if (const Value one = given["sequence"]; one.is_given()) return {{one.object<Sequence>(), rows.shape().at(0)}};
    const std::vector<Value> sequences = given["sequences"].entries();
    const Value named = given["counts"];
    const Shape counts = named.optional<Shape>().value_or(Shape(sequences.size(), 1));
    named.require(counts.size() == sequences.size(), "has ", counts.size(), " entries for ", sequences.size(),
                  " sequences");
    std::vector<BatchEntry> entries;
    entries.reserve(counts.size());
    for (std::size_t i = 0; i < counts.size(); ++i) entries.push_back({sequences[i].object<Sequence>(), counts[i]});
    return entries;
  }
  Tensor queries() const { return given["q"].on(cache.device()); }
  Tensor tensor(const char* name) const { return given[name].tensor(cache.device()); }
  Shape token_ids() const { return given["tokenIds"].optional<Shape>().value_or(Shape()); }

  const Cache& cache;
  int layer;
  Arguments& given;
};

val append(Arguments& arguments) {
  const Call call(arguments);
  const Tensor keys = call.tensor("k");
  const Tensor values = call.tensor("v");
  const std::vector batch = call.batch(keys);
  const Shape token_ids = call.token_ids();
  arguments.refuse_others();
  call.cache.append(call.layer, batch, keys, values, token_ids);
  return val::object();
}

val attend(Arguments& arguments) {
  const Call call(arguments);
  const Tensor queries = call.queries();
  const std::vector batch = call.batch(queries);
  AttendOptions options;
  arguments.read_scores(options);
  arguments["causal"].set(options.causal);
  arguments["queryPosition"].set(options.query_position);
  arguments.refuse_others();
  return to_js(call.cache.attend(call.layer, batch, queries, options), options.return_lse);
}

val step(Arguments& arguments) {
  const Call call(arguments);
  const Tensor queries = call.queries();
  const Tensor keys = call.tensor("k");
  const Tensor values = call.tensor("v");
  const std::vector batch = call.batch(keys);
  const Shape token_ids = call.token_ids();
  ScoreOptions options;
  arguments.read_scores(options);
  arguments.refuse_others();
  return to_js(call.cache.step(call.layer, batch, queries, keys, values, options, token_ids), options.return_lse);
}

Cache& cache_of(Arguments& arguments) { return arguments["cache"].object<Cache>(); }
Sequence& sequence_of(Arguments& arguments) { return arguments["sequence"].object<Sequence>(); }

val read(Arguments& arguments) {
  const auto [keys, values] = sequence_of(arguments).read(arguments["layer"].as<int>());
  val both = val::object();
  both.set("k", to_js(keys));
  both.set("v", to_js(values));
  return both;
}

val max_bytes(Arguments& arguments) {
  const auto bytes = cache_of(arguments).max_bytes(arguments["layer"].as<int>());
  return bytes ? val(*bytes) : val::undefined();
}

val truncate(Arguments& arguments) {
  sequence_of(arguments).truncate(arguments["length"].as<std::int64_t>());
  return val::undefined();
}

val check(Arguments& arguments) {
  cache_of(arguments).check();
  return val::undefined();
}

/// Files pass through Emscripten's file system, which lies outside the heap.
val save(Arguments& arguments) {
  sequence_of(arguments).save(arguments["path"].as<std::string>());
  return val::undefined();
}

val load_sequence(Arguments& arguments) {
  const auto path = arguments["path"].as<std::string>();
  if (arguments["cache"].is_given()) return keep(cache_of(arguments).load(path));
  return keep(load(path, arguments["device"].object<Device>()));
}

}  // namespace

std::vector<Function> cache_functions() {
  return {
      {"Cache", make_cache},
      {"append", append},
      {"attend", attend},
      {"step", step},
      {"read", read},
      {"maxBytes", max_bytes},
      {"truncate", truncate},
      {"check", check},
      {"save", save},
      {"load", load_sequence},
      {"sequence", [](Arguments& given) { return keep(cache_of(given).sequence()); }},
      {"fork", [](Arguments& given) { return keep(sequence_of(given).fork()); }},
      {"cacheOf", [](Arguments& given) { return keep(sequence_of(given).cache()); }},
      {"nbytes", [](Arguments& given) { return val(cache_of(given).nbytes()); }},
      {"reservedBytes", [](Arguments& given) { return val(cache_of(given).reserved_bytes()); }},
      {"length",
       [](Arguments& given) { return val(static_cast<double>(sequence_of(given).length(given["layer"].as<int>()))); }},
  };
}

}  // namespace longfold::web
