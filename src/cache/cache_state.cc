#include "cache/cache_state.h"

#include <algorithm>
#include <array>

#include "common/numbers.h"
#include "common/text.h"
#include "ops/device_tables.h"

namespace longfold::core {
namespace {

constexpr std::int64_t kMaxCapacityTokens = std::int64_t{1} << 36;  ///< So that no count of bytes overflows.
constexpr std::size_t kMinSlabPages = 8;
constexpr std::array<std::byte, 4> kFlagClear{};

/// The most that one sequence holds of a layer at any moment. An append takes its pages before it lets go of the old
/// ones, and copies a last page that is shared. One cold page may have been cut short.
struct Footprint {
  std::size_t exact_pages;
  std::size_t cold_pages;  ///< All of them, if nothing is quantized.
  std::size_t basis_rows;
};

Footprint footprint_of(const Layer& layer, bool tiered, std::int64_t tokens) {
  const std::int64_t all = ceil_div(tokens, kPageTokens);
  const std::int64_t windowed = 2 * ((layer.window + layer.rollback) / kPageTokens + 2);
  if (!tiered) return {0, static_cast<std::size_t>(std::min(all, windowed) + 1), 0};
  const std::int64_t hot = ceil_div(layer.hot_tokens + kPageTokens - 1, kPageTokens);
  const std::int64_t cold = std::max<std::int64_t>(tokens - layer.exact_prefix - layer.hot_tokens, 0) / kPageTokens;
  return {static_cast<std::size_t>(std::min(layer.exact_prefix / kPageTokens + 2 * hot, all) + 1),
          static_cast<std::size_t>(std::min(cold + (cold > 0 ? 1 : 0), windowed)),
          static_cast<std::size_t>(std::min<std::int64_t>(layer.basis_rows, cold + 2))};
}

Layer make_layer(const CacheOptions& cache, const LayerOptions& options, const PageFormat& format) {
  const auto bounded = [](std::int64_t tokens) { return std::min(tokens, AttendCall::kUnbounded); };
  const bool tiered = format.is_quantized();
  Layer layer{.device = options.device ? *options.device : Device(),
              .options = options,
              .window = bounded(options.window.value_or(AttendCall::kUnbounded)),
              .hot_tokens = tiered ? bounded(cache.hot_tokens) : 0,
              .exact_prefix = tiered ? round_up(bounded(cache.exact_prefix), kPageTokens) : 0,
              .rollback = std::max<std::int64_t>(bounded(cache.hot_tokens), kPageTokens),
              .basis_rows = 0,
              .exact = nullptr,
              .cold = nullptr};
  const auto make_pool = [&](const PageFormat& pages, PagePool::Options growth) {
    return std::make_shared<PagePool>(layer.device.backend(), pages, cache.kv_heads, growth);
  };
  // The few pages that a window keeps of a long append must not hold on to one slab for all of it.
  const std::size_t window_pages = (layer.window + layer.rollback) / kPageTokens;
  if (format.keys.basis || format.values.basis) {
    layer.basis_rows = static_cast<int>(std::min<std::size_t>(1 + window_pages, kMaxBasisRows));
  }
  PagePool::Options cold{kMinSlabPages, kMinSlabPages, std::max(kMinSlabPages, window_pages / 4)};
  // One slab for all the exact tokens of a sequence, with a page to spare for the one that is ageing.
  const std::size_t exact_pages = layer.exact_prefix / kPageTokens + ceil_div(layer.hot_tokens, kPageTokens) + 2;
  PagePool::Options exact{std::min(exact_pages, kMinSlabPages)};
  if (cache.capacity) {
    const Footprint each = footprint_of(layer, tiered, cache.capacity->tokens);
    const std::size_t sequences = cache.capacity->sequences;
    const std::size_t basis_dims =
        (format.keys.basis ? format.keys.dim : 0) + (format.values.basis ? format.values.dim : 0);
    exact.most_pages = sequences * each.exact_pages;
    exact.most_other_bytes = 0;
    cold.most_pages = sequences * each.cold_pages;
    // Each has an old basis and a new one, and beams may also keep that of their prompt.
    cold.most_other_bytes =
        (2 * sequences + sequences / 2) * each.basis_rows * cache.kv_heads * basis_dims * size_of(DType::kBF16);
  }
  layer.cold = make_pool(format, cold);
  layer.exact = tiered ? make_pool({format.keys.exact(), format.values.exact()}, exact) : layer.cold;
  return layer;
}

void require_latent_served(const Layer& layer) {
  const SideFormat& keys = layer.cold->format().keys;
  require(layer.options.values == layer.options.keys && !keys.basis && keys.stages().size() < 2,
          "Cache: with value_dim 0, keys and values need the same format, without a basis or qjl, not ",
          name_of(layer.options.keys), " and ", name_of(layer.options.values));
  require(layer.device.info().backend != "webgpu", "Cache: value_dim 0 is served on the CPU and on CUDA, not on ",
          layer.device.info().id);
}

}  // namespace

void validate(const CacheOptions& options) {
  require(!options.layers.empty() && options.layers.size() <= kMaxLayers, "Cache: layers must be from 1 to ",
          kMaxLayers, ", not ", options.layers.size());
  require(options.kv_heads > 0 && options.kv_heads <= kMaxKvHeads, "Cache: kv_heads must be from 1 to ", kMaxKvHeads,
          ", not ", options.kv_heads);
  require_valid_dim("Cache", "head_dim", options.head_dim);
  if (options.value_dim != 0) require_valid_dim("Cache", "value_dim", options.value_dim.value_or(options.head_dim));
  const DType dtype = options.dtype.value_or(DType::kF16);
  require(is_float(dtype), "Cache: dtype must be f32, f16 or bf16, not ", name_of(dtype));
  require(options.hot_tokens >= 0, "Cache: hot_tokens must not be negative, but is ", options.hot_tokens);
  require(options.exact_prefix >= 0, "Cache: exact_prefix must not be negative, but is ", options.exact_prefix);
  if (options.capacity) {
    const auto [tokens, sequences] = *options.capacity;
    require(tokens > 0 && tokens < AttendCall::kUnbounded, "Cache: max_tokens must be from 1 to ",
            AttendCall::kUnbounded - 1, ", not ", tokens);
    require(sequences > 0 && sequences <= kMaxCapacityTokens / (tokens + kPageTokens),
            "Cache: max_sequences must be from 1 to ", kMaxCapacityTokens / (tokens + kPageTokens), ", not ",
            sequences);
  }
  for (const LayerOptions& layer : options.layers) {
    require(layer.window.value_or(1) > 0, "Cache: window must be positive, not ", layer.window.value_or(0));
    if (layer.rope) std::ignore = Rotary("Cache", *layer.rope, options.head_dim);
  }
}

CacheState::CacheState(const CacheOptions& options)
    : options_(options), is_settled_(options.dtype.has_value()), dtype_(options.dtype.value_or(DType::kF16)) {
  validate(options);
  std::map<std::pair<Side, Format>, SideFormat> sides;
  const auto side_format = [&](Side side, Format format, int dim) {
    const auto [entry, is_new] = sides.try_emplace({side, format});
    if (is_new) entry->second = SideFormat::make(side, format, dim, dtype_, options.seed, fit_of(side));
    return entry->second;
  };
  for (const LayerOptions& layer : options.layers) {
    const SideFormat keys = side_format(Side::kKeys, layer.keys, options.head_dim);
    const int value_dim = options.value_dim.value_or(options.head_dim);
    PageFormat format{keys, value_dim == 0 ? keys : side_format(Side::kValues, layer.values, value_dim)};
    if (layer.rope && format.keys.basis) {
      format.keys.basis = std::make_shared<const Rotary>("Cache", *layer.rope, options.head_dim);
    }
    layers_.push_back(make_layer(options, layer, format));
    if (value_dim == 0) require_latent_served(layers_.back());
  }
}

void CacheState::set_dtype(DType dtype) noexcept {
  dtype_ = dtype;
  for (const Layer& layer : layers_) {
    for (const Side side : {Side::kKeys, Side::kValues}) {
      if (!layer.cold->format().side(side).is_quantized()) continue;
      layer.cold->set_dtype(side, dtype);
      layer.exact->set_dtype(side, dtype);
    }
  }
}

std::optional<DType> DtypeGuard::choice_for(const Tensor& keys, const Tensor& values) {
  if (keys.size() == 0) return std::nullopt;
  return keys.dtype() == DType::kBF16 || values.dtype() == DType::kBF16 ? DType::kBF16 : DType::kF16;
}

void DtypeGuard::try_out(std::optional<DType> choice) {
  std::unique_lock lock(cache_.dtype_mutex_);
  if (cache_.is_settled_) return;
  lock_ = std::move(lock);
  is_choosing_ = choice.has_value();
  exceptions_before_ = std::uncaught_exceptions();
  cache_.set_dtype(choice.value_or(DType::kF16));
}

const Layer& CacheState::layer(std::string_view operation, int index) const {
  require(index >= 0 && index < layer_count(), operation, ": layer ", index, " is not in a cache of ", layer_count(),
          " layers");
  return layers_[index];
}

PagePool& CacheState::chunk_pool(const Layer& layer, DType keys, DType values) {
  const std::scoped_lock lock(mutex_);
  const auto key = std::tuple(layer.device.backend().get(), keys, values);
  if (const auto found = chunk_pools_.find(key); found != chunk_pools_.end()) return *found->second;
  PageFormat format = layer.exact->format();
  format.keys.dtype = keys;
  format.values.dtype = values;
  auto pool = std::make_shared<PagePool>(layer.device.backend(), format, layer.exact->heads(),
                                         PagePool::Options{.keeps_spare = true});
  return *chunk_pools_.emplace(key, std::move(pool)).first->second;
}

std::size_t Layer::sum_over_pools(PoolBytes bytes) const {
  return std::invoke(bytes, cold) + (exact == cold ? 0 : std::invoke(bytes, exact));
}

std::size_t CacheState::sum_over_pools(PoolBytes bytes) const {
  std::size_t total = 0;
  for (const Layer& layer : layers_) total += layer.sum_over_pools(bytes);
  return total;
}

const std::shared_ptr<Buffer>& CacheState::arm_fault_flag(const Layer& layer) {
  const std::scoped_lock lock(mutex_);
  Backend& backend = *layer.device.backend();
  if (!fault_flags_.contains(&backend)) {
    std::shared_ptr<Buffer> flag = backend.allocate(kFlagClear.size());
    backend.upload(kFlagClear, {flag.get()});
    fault_flags_.emplace(&backend, std::move(flag));
  }
  return fault_flags_[&backend];
}

const std::shared_ptr<Buffer>& CacheState::arm_fault_flag_for_replays(const Layer& layer) {
  const std::shared_ptr<Buffer>& flag = arm_fault_flag(layer);
  const std::scoped_lock lock(mutex_);
  replaying_.insert(layer.device.backend().get());
  return flag;
}

void CacheState::check() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [backend, buffer] : fault_flags_) {
    if (replaying_.contains(backend) && backend->device_tables()->read_after_replays({buffer.get()}) == 0) continue;
    const Location location{buffer.get()};
    std::array<std::byte, 4> flag{};
    backend->download({&location, 1}, flag.size(), flag.data());
    if (flag == kFlagClear) continue;
    backend->upload(kFlagClear, location);
    require(read_as<std::int32_t>(flag.data()) != kNoRoomFault,
            "a captured step was replayed with no reserved room left; it stored nothing, and its output is NaN");
    throw InvalidArgument(
        text("keys or values appended on ", backend->info().id,
             " held NaN, inf or a value beyond their format's range; queries that see those tokens get NaN"));
  }
}

}  // namespace longfold::core
