// Caches and sequences for C.
#include <utility>

#include "api/c/boundary.h"

using namespace longfold;
using namespace longfold::c;

namespace {

constexpr std::size_t kMostLayersToRead = 1 << 16;  ///< `Cache` has the real limit.

LayerOptions layer_of(const longfold_layer_options* given_options) {
  const auto options = options_or<longfold_layer_options>(given_options, LONGFOLD_LAYER_OPTIONS_INIT);
  LayerOptions layer{parse_format(given(options.keys, "keys")), parse_format(given(options.values, "values")),
                     unless_zero(options.window), value_if_given(options.device)};
  if (options.rope_theta == 0 && options.rope_frequency_count == 0) return layer;
  layer.rope = {unless_zero(options.rope_theta).value_or(Rope().theta), unless_zero(options.rope_rotary_dim),
                options.rope_interleaved,
                vector_of(options.rope_frequencies, options.rope_frequency_count, "rope_frequencies")};
  return layer;
}

CacheOptions cache_of(const longfold_cache_options& options) {
  CacheOptions cache{{},
                     options.kv_heads,
                     options.head_dim,
                     unless_zero(options.value_dim),
                     options.dtype == LONGFOLD_AUTO ? std::nullopt : std::optional(dtype_of(options.dtype)),
                     options.hot_tokens,
                     options.exact_prefix,
                     options.seed};
  core::require(options.layer_count <= kMostLayersToRead, "layer_count is ", options.layer_count);
  for (std::size_t layer = 0; layer < options.layer_count; ++layer) {
    cache.layers.push_back(layer_of(options.layers != nullptr ? options.layers + layer : nullptr));
  }
  core::require(std::in_range<int>(options.max_sequences), "max_sequences is ", options.max_sequences);
  if (options.max_tokens != 0) cache.capacity = {options.max_tokens, static_cast<int>(options.max_sequences)};
  return cache;
}

template <typename Make>
longfold_status give_sequence(longfold_sequence** target, const Make& make) {
  return guarded([&] {
    given(target, "the place for the new sequence");
    *target = new longfold_sequence{make()};
  });
}

}  // namespace

longfold_status longfold_cache_create(const longfold_cache_options* options, longfold_cache** cache) {
  return guarded([&] {
    given(cache, "cache");
    *cache = new longfold_cache{Cache(cache_of(options_or(given(options, "options"), {})))};
  });
}

longfold_status longfold_cache_bytes(const longfold_cache* cache, size_t* used, size_t* reserved) {
  return guarded([&] {
    const Cache& counted = given(cache, "cache")->value;
    if (used != nullptr) *used = counted.nbytes();
    if (reserved != nullptr) *reserved = counted.reserved_bytes();
  });
}

longfold_status longfold_cache_check(const longfold_cache* cache) {
  return guarded([&] { given(cache, "cache")->value.check(); });
}

void longfold_cache_free(longfold_cache* cache) { delete cache; }

longfold_status longfold_sequence_create(const longfold_cache* cache, longfold_sequence** sequence) {
  return give_sequence(sequence, [&] { return given(cache, "cache")->value.sequence(); });
}

longfold_status longfold_sequence_load(const longfold_cache* cache, const char* path, longfold_sequence** sequence) {
  return give_sequence(sequence, [&] { return given(cache, "cache")->value.load(given(path, "path")); });
}

longfold_status longfold_sequence_save(const longfold_sequence* sequence, const char* path) {
  return guarded([&] { given(sequence, "sequence")->value.save(given(path, "path")); });
}

longfold_status longfold_sequence_fork(const longfold_sequence* sequence, longfold_sequence** fork) {
  return give_sequence(fork, [&] { return given(sequence, "sequence")->value.fork(); });
}

longfold_status longfold_sequence_truncate(longfold_sequence* sequence, int64_t length) {
  return guarded([&] { given(sequence, "sequence")->value.truncate(length); });
}

longfold_status longfold_sequence_reserve(longfold_sequence* sequence, int64_t steps) {
  return guarded([&] { given(sequence, "sequence")->value.reserve(steps); });
}

longfold_status longfold_sequence_length(const longfold_sequence* sequence, int32_t layer, int64_t* length) {
  return guarded([&] { *given(length, "length") = given(sequence, "sequence")->value.length(layer); });
}

longfold_status longfold_sequence_read(const longfold_sequence* sequence, int32_t layer, longfold_tensor** keys,
                                       longfold_tensor** values) {
  return guarded([&] {
    Result first(given(keys, "keys"));
    Result second(given(values, "values"));
    KeysAndValues stored = given(sequence, "sequence")->value.read(layer);
    first.give(std::move(stored.keys));
    second.give(std::move(stored.values));
  });
}

void longfold_sequence_free(longfold_sequence* sequence) { delete sequence; }
