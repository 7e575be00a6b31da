#include "longfold/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/text.h"
#include "ops/dense_runs.h"
#include "ops/results.h"
#include "ops/strided.h"
#include "ops/validation.h"

namespace longfold {
namespace {

using core::require;

constexpr std::int64_t kMaxTokens = core::AttendCall::kUnbounded / 2 - 1;

class Layout {
 public:
  explicit Layout(std::string_view axes) : axes_(axes) {
    const auto permutes = [&](std::string_view letters) { return std::ranges::is_permutation(axes, letters); };
    require((permutes("bhsd") || permutes("hsd")) && axes.back() == 'd', "attention: unknown layout '", axes,
            "'; it orders the letters b (optional), h and s, and ends in d, as in bhsd, bshd or shd");
  }

  /// A view as [batch, sequence, heads, dim], or without the last for log-sum-exps.
  Tensor canonical(const Tensor& tensor) const {
    Shape shape;
    Shape strides;
    for (const char letter : std::string_view("bshd").substr(0, tensor.shape().size() == axes_.size() ? 4 : 3)) {
      const std::size_t axis = axes_.find(letter);
      shape.push_back(axis == std::string_view::npos ? 1 : tensor.shape()[axis]);
      strides.push_back(shape.back() == 1 && letter != 'd' ? 0 : tensor.strides()[axis]);
    }
    return tensor.as_strided(std::move(shape), std::move(strides));
  }

  Tensor argument(std::string_view name, const Tensor& tensor) const {
    require(tensor.shape().size() == axes_.size(), "attention: ", name, " has the shape ", tensor.shape(),
            ", but the layout ", axes_, " has ", axes_.size(), " axes");
    return canonical(tensor);
  }

 private:
  std::string_view axes_;
};

struct Sizes {
  std::int64_t batch;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t key_dim;
  std::int64_t value_dim;
};

/// The shapes are canonical. `given` are the caller's, for messages.
Sizes validated_sizes(const Shape& q, const Shape& k, const Shape& v, const std::array<const Tensor*, 3>& given,
                      std::string_view layout) {
  const auto demand = [&](bool holds, const auto&... rule) {
    require(holds, "attention: ", rule..., ", but in the layout ", layout, " q is ", given[0]->shape(), ", k is ",
            given[1]->shape(), " and v is ", given[2]->shape());
  };
  demand(q[0] == k[0] && k[0] == v[0], "q, k and v need the same batch size");
  demand(k[1] == v[1] && k[2] == v[2], "k and v need the same tokens and heads");
  demand(q[3] == k[3], "q and k need the same head size");
  demand(k[2] > 0 && q[2] > 0 && q[2] % k[2] == 0, "the heads of q must be a positive multiple of those of k");
  demand(q[3] > 0 && v[3] > 0 && std::max(q[3], v[3]) <= core::kMaxDim, "head sizes must be from 1 to ", core::kMaxDim);
  demand(q[2] <= core::kMaxHeads, "there may be at most ", core::kMaxHeads, " heads");
  demand(std::max(q[1], k[1]) <= kMaxTokens, "there may be at most ", kMaxTokens, " tokens");
  return {q[0], q[1], k[1], q[2], k[2], q[3], v[3]};
}

void validate_side(std::string_view name, const Tensor& tensor, const std::optional<Tensor>& scale) {
  require(tensor.dtype() <= DType::kI8, "attention: ", name, " must be f32, f16, bf16 or int8, not ",
          name_of(tensor.dtype()));
  require(tensor.dtype() != DType::kI8 || scale, "attention: ", name, " is int8, so it needs ", name, "_scale");
}

/// A bias or scale as [heads][dim].
std::vector<float> channels(std::string_view name, const std::optional<Tensor>& given, std::int64_t heads,
                            std::int64_t dim) {
  if (!given) return {};
  core::require_float("attention", name, *given);
  require(!given->device(), "attention: ", name, " must be a host tensor");
  require(heads * dim <= static_cast<std::int64_t>(core::Channels::kMaxEntries), "attention: ", name, " would have ",
          heads * dim, " entries; the limit is ", core::Channels::kMaxEntries);
  const std::optional<Tensor> full =
      given->shape() == Shape{heads * dim} ? given : core::broadcast(*given, {heads, dim});
  if (!full) {
    throw InvalidArgument(core::text("attention: ", name, " has the shape ", given->shape(), ", which is not ",
                                     Shape{heads * dim}, " and does not broadcast to ", Shape{heads, dim}));
  }
  std::vector<float> values = core::floats_of(*full);
  require(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }), "attention: ", name,
          " holds NaN or inf");
  return values;
}

/// As [batch, queries, heads, keys].
Tensor broadcast_mask(const Tensor& mask, const Sizes& sizes, const Device& device) {
  require(is_float(mask.dtype()) || mask.dtype() == DType::kBool,
          "attention: mask must be bool, f32, f16 or bf16, not ", name_of(mask.dtype()));
  core::require_reachable("attention", "mask", mask, device);
  const Shape shape{sizes.batch, sizes.heads, sizes.queries, sizes.keys};
  const std::optional<Tensor> full = core::broadcast(mask, shape);
  if (!full) {
    throw InvalidArgument(core::text("attention: mask has the shape ", mask.shape(),
                                     ", which does not broadcast to [batch, heads, queries, keys] = ", shape));
  }
  return Layout("bhsd").canonical(*full);
}

/// The live keys of each batch row that some query sees.
std::vector<core::KeyRange> needed_keys(const Sizes& sizes, const AttentionOptions& options, std::int64_t window) {
  const std::vector<std::int64_t> lengths = options.kv_lengths.value_or(std::vector(sizes.batch, sizes.keys));
  require(std::ssize(lengths) == sizes.batch, "attention: kv_lengths has ", lengths.size(), " entries for a batch of ",
          sizes.batch);
  std::vector<core::KeyRange> ranges;
  for (const std::int64_t length : lengths) {
    require(length >= 0 && length <= sizes.keys, "attention: kv_lengths holds ", length, ", but k has ", sizes.keys,
            " tokens");
    ranges.push_back({std::max<std::int64_t>(length - sizes.queries + 1 - window, 0), length});
  }
  return ranges;
}

}  // namespace

Attention attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options) {
  const Layout layout(options.layout);
  const Tensor q = layout.argument("q", queries);
  const Tensor k = layout.argument("k", keys);
  const Tensor v = layout.argument("v", values);
  const Sizes sizes = validated_sizes(q.shape(), k.shape(), v.shape(), {&queries, &keys, &values}, options.layout);
  core::require_float("attention", "q", q);
  validate_side("k", k, options.k_scale);
  validate_side("v", v, options.v_scale);
  core::require_valid_scores("attention", options, sizes.heads);
  const std::int64_t window =
      std::min(options.window.value_or(core::AttendCall::kUnbounded), core::AttendCall::kUnbounded);
  require(window > 0, "attention: window must be positive, not ", window);

  const Device device = core::choose_device(options.device, std::array{&q, &k, &v, options.mask ? &*options.mask : &q});
  core::require_reachable("attention", "q", q, device);
  core::require_reachable("attention", "k", k, device);
  core::require_reachable("attention", "v", v, device);
  const core::Sinks sinks("attention", options, device);
  const std::optional<Tensor> mask =
      options.mask ? std::optional(broadcast_mask(*options.mask, sizes, device)) : std::nullopt;
  const std::vector<float> q_bias = channels("q_bias", options.q_bias, sizes.heads, sizes.key_dim);
  const std::vector<float> k_scale = channels("k_scale", options.k_scale, sizes.kv_heads, sizes.key_dim);
  const std::vector<float> k_bias = channels("k_bias", options.k_bias, sizes.kv_heads, sizes.key_dim);
  const std::vector<float> v_scale = channels("v_scale", options.v_scale, sizes.kv_heads, sizes.value_dim);
  const std::vector<float> v_bias = channels("v_bias", options.v_bias, sizes.kv_heads, sizes.value_dim);
  const std::vector<core::KeyRange> ranges = needed_keys(sizes, options, window);

  Shape shape = queries.shape();
  shape.back() = sizes.value_dim;
  Attention result;
  result.out = core::empty_output(q.dtype(), shape, q.device());
  if (options.return_lse) result.lse = Tensor::empty(DType::kF32, {shape.begin(), shape.end() - 1}, q.device());
  if (result.out.size() == 0) return result;

  const core::DenseRuns dense(*device.backend(), k, v, ranges);
  const Tensor out = layout.canonical(result.out);
  std::vector<core::AttendItem> items;
  for (std::int64_t row = 0; row < sizes.batch; ++row) {
    items.push_back({core::entry(q, row),
                     core::entry(out, row),
                     std::nullopt,
                     std::nullopt,
                     ranges[row].end - sizes.queries,
                     {dense.run(row)}});
    if (options.return_lse) items.back().lse = core::entry(layout.canonical(result.lse), row);
    if (mask && sizes.keys > 0) items.back().mask = core::entry(*mask, row);
  }
  device.backend()->attend({.items = items,
                            .kv_heads = static_cast<int>(sizes.kv_heads),
                            .causal = options.causal,
                            .window = window,
                            .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(sizes.key_dim))),
                            .softcap = options.softcap.value_or(0),
                            .sink_logits = sinks.on_host,
                            .device_sinks = sinks.on_device,
                            .channels = {q_bias, k_scale, k_bias, v_scale, v_bias}});
  return result;
}

}  // namespace longfold
