#include "longfold/basis_attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/text.h"
#include "ops/dense_runs.h"
#include "ops/expand_call.h"
#include "ops/partial_results.h"
#include "ops/results.h"
#include "ops/strided.h"
#include "ops/validation.h"

namespace longfold {
namespace {

using core::AttendCall;
using core::require;
using Tokens = std::span<const BasisToken>;

constexpr std::string_view kName = "basis_attention";
constexpr std::int64_t kPositions = AttendCall::kUnbounded - 1;
constexpr std::int64_t kMaxTileQueries = 1024;
/// For one side of a block of tokens, and for one partial result.
constexpr std::size_t kWorkingBytes = std::size_t{8} << 20;

/// `side` is "k" or "v".
void validate_side(std::string_view side, const BasisVectors& vectors, const Device& device) {
  const auto& [basis, residuals, scales] = vectors;
  const auto name = [&](std::string_view part) { return core::text(side, '_', part); };
  const Shape& shape = residuals.shape();
  core::require_float(kName, name("basis"), basis);
  require(residuals.dtype() == DType::kI8, kName, ": ", side, "_residuals must be int8, not ",
          name_of(residuals.dtype()));
  require(
      basis.shape().size() == 3 && shape.size() == 3 && basis.shape()[1] == shape[1] && basis.shape()[2] == shape[2],
      kName, ": ", side, "_basis and ", side, "_residuals must be [rows, kv_heads, dim] and differ only in their ",
      "rows, but are ", basis.shape(), " and ", shape);
  core::require_reachable(kName, name("basis"), basis, device);
  core::require_reachable(kName, name("residuals"), residuals, device);
  if (!scales) return;
  core::require_float(kName, name("scales"), *scales);
  require(scales->shape() == Shape{shape[0], shape[1]}, kName, ": ", side, "_scales has the shape ", scales->shape(),
          ", but ", side, "_residuals needs ", Shape{shape[0], shape[1]});
  core::require_reachable(kName, name("scales"), *scales, device);
}

void validate_sizes(const Shape& q, const Shape& k, const Shape& v) {
  const auto demand = [&](bool holds, const auto&... rule) {
    require(holds, kName, ": ", rule..., ", but q is ", q, ", k_basis is ", k, " and v_basis is ", v);
  };
  demand(q.size() == 3, "q must be [queries, heads, dim]");
  demand(k[1] == v[1], "keys and values need the same heads");
  demand(q[2] == k[2], "queries and keys need the same head size");
  demand(k[1] > 0 && q[1] > 0 && q[1] % k[1] == 0, "the heads of q must be a positive multiple of those of the keys");
  demand(q[2] > 0 && v[2] > 0 && std::max(q[2], v[2]) <= core::kMaxDim, "head sizes must be from 1 to ", core::kMaxDim);
  demand(q[1] <= core::kMaxHeads, "there may be at most ", core::kMaxHeads, " heads");
  demand(q[0] <= kPositions / 2, "there may be at most ", kPositions / 2, " queries");
}

/// In order of position, and then of rows, so that the order given changes no bit of the result.
std::vector<BasisToken> validated_index(Tokens index, const BasisVectors& keys, const BasisVectors& values) {
  for (std::size_t i = 0; i < index.size(); ++i) {
    const auto check = [&](std::string_view kind, std::int64_t row, std::string_view name, const Tensor& tensor) {
      require(row >= 0 && row < tensor.shape()[0], kName, ": index[", i, "] has the ", kind, " row ", row, ", but ",
              name, " has ", tensor.shape()[0], " rows");
    };
    check("basis", index[i].basis_row, "k_basis", keys.basis);
    check("basis", index[i].basis_row, "v_basis", values.basis);
    check("residual", index[i].residual_row, "k_residuals", keys.residuals);
    check("residual", index[i].residual_row, "v_residuals", values.residuals);
    require(index[i].position >= 0 && index[i].position < kPositions, kName, ": index[", i, "] has the position ",
            index[i].position, ", but positions are from 0 to ", kPositions - 1);
  }
  std::vector sorted(index.begin(), index.end());
  std::ranges::sort(sorted, {},
                    [](const BasisToken& t) { return std::array{t.position, t.residual_row, t.basis_row}; });
  return sorted;
}

std::int64_t first_query_position(const BasisAttentionOptions& options, Tokens sorted, std::int64_t queries) {
  if (!options.query_position) return (sorted.empty() ? 0 : sorted.back().position + 1) - queries;
  const std::int64_t position = *options.query_position;
  require(position >= 0 && position <= kPositions - queries, kName, ": query_position must be from 0 to ",
          kPositions - queries, ", not ", position);
  return position;
}

/// Which tokens a query sees.
struct Visibility {
  /// Of tokens in order of position, those that any of the queries at positions [first, last] sees.
  Tokens seen(Tokens tokens, std::int64_t first, std::int64_t last) const {
    const auto from = [&](std::int64_t position) {
      return std::ranges::lower_bound(tokens, position, {}, &BasisToken::position);
    };
    return {from(first + 1 - window), causal ? from(last + 1) : tokens.end()};
  }

  /// [queries, heads, tokens], unless every query sees the whole block.
  std::optional<Tensor> mask(Tokens block, std::int64_t first, std::int64_t queries, std::int64_t heads) const {
    const auto sees_all = [&](std::int64_t position) { return seen(block, position, position).size() == block.size(); };
    if (sees_all(first) && sees_all(first + queries - 1)) return std::nullopt;
    const Tensor rows = Tensor::empty(DType::kBool, {queries, std::ssize(block)});
    std::fill_n(rows.data(), rows.size(), std::byte{0});
    for (std::int64_t query = 0; query < queries; ++query) {
      const Tokens visible = seen(block, first + query, first + query);
      std::fill_n(core::row_of(rows, query) + (visible.data() - block.data()), visible.size(), std::byte{1});
    }
    return rows.as_strided({queries, heads, std::ssize(block)}, {std::ssize(block), 0, 1});
  }

  bool causal;
  std::int64_t window;
};

/// How many entries of [heads, dim] floats are worked on at once.
std::int64_t at_once(std::int64_t most, std::int64_t heads, std::int64_t dim, const Device& device) {
  const std::size_t bytes =
      std::min(kWorkingBytes, device.backend()->max_buffer_bytes() / core::ExpandCall::kInputBytesPerOutputByte);
  return std::max<std::int64_t>(std::min(most, static_cast<std::int64_t>(bytes / sizeof(float)) / (heads * dim)), 1);
}

/// The keys or the values of one block after another.
class Expander {
 public:
  Expander(const BasisVectors& vectors, const std::optional<Rope>& rope, std::int64_t tokens, const Device& device)
      : vectors_(vectors),
        rotary_(rope ? core::Rotary(kName, *rope, dim()) : core::Rotary(dim())),
        attention_factor_(rope ? static_cast<float>(rope->attention_factor) : 1),
        backend_(*device.backend()),
        out_(Tensor::empty(DType::kF32, {tokens, vectors.basis.shape()[1], dim()}, device)) {}

  /// [1, tokens, kv_heads, dim], which begins with the block.
  Tensor expand(Tokens block) const {
    if (!block.empty()) backend_.expand({vectors_, block, rotary_, attention_factor_, out_});
    const Shape& shape = out_.shape();
    return out_.as_strided({1, shape[0], shape[1], shape[2]}, {0, shape[1] * shape[2], shape[2], 1});
  }

 private:
  int dim() const { return static_cast<int>(vectors_.basis.shape()[2]); }

  const BasisVectors& vectors_;
  core::Rotary rotary_;
  float attention_factor_;
  core::Backend& backend_;
  Tensor out_;
};

}  // namespace

Attention basis_attention(const Tensor& queries, const BasisVectors& keys, const BasisVectors& values, Tokens index,
                          const BasisAttentionOptions& options) {
  const Device device = core::choose_device(
      options.device, std::array{&queries, &keys.basis, &keys.residuals, keys.scales ? &*keys.scales : &queries,
                                 &values.basis, &values.residuals, values.scales ? &*values.scales : &queries});
  core::require_float(kName, "q", queries);
  core::require_reachable(kName, "q", queries, device);
  validate_side("k", keys, device);
  validate_side("v", values, device);
  validate_sizes(queries.shape(), keys.basis.shape(), values.basis.shape());
  const std::int64_t count = queries.shape()[0];
  const std::int64_t heads = queries.shape()[1];
  const std::int64_t key_dim = queries.shape()[2];
  const std::int64_t kv_heads = keys.basis.shape()[1];
  const std::int64_t value_dim = values.basis.shape()[2];
  core::require_valid_scores(kName, options, heads);
  const core::Sinks sinks(kName, options, device);
  const Visibility visibility{options.causal,
                              std::min(options.window.value_or(AttendCall::kUnbounded), AttendCall::kUnbounded)};
  require(visibility.window > 0, kName, ": window must be positive, not ", visibility.window);
  const std::vector<BasisToken> sorted = validated_index(index, keys, values);
  const std::int64_t position = first_query_position(options, sorted, count);

  const std::int64_t block_tokens = at_once(std::min<std::int64_t>(std::ssize(sorted), core::ExpandCall::kMaxTokens),
                                            kv_heads, std::max(key_dim, value_dim), device);
  const std::int64_t tile_queries = at_once(std::min(count, kMaxTileQueries), heads, value_dim, device);
  const Expander key_blocks(keys, options.rope, block_tokens, device);
  const Expander value_blocks(values, std::nullopt, block_tokens, device);
  core::PartialResults parts(device, {tile_queries, heads, value_dim});
  Attention result{core::empty_output(queries.dtype(), {count, heads, value_dim}, queries.device()),
                   Tensor::empty(DType::kF32, {count, heads}, queries.device())};

  for (std::int64_t first = 0; first < count; first += tile_queries) {
    const std::int64_t tile = std::min(tile_queries, count - first);
    const Tokens seen = visibility.seen(sorted, position + first, position + first + tile - 1);
    // The first block brings the sink logits, even if it is empty.
    for (std::int64_t begin = 0; begin == 0 || begin < std::ssize(seen); begin += block_tokens) {
      const Tokens block = seen.subspan(begin, std::min(block_tokens, std::ssize(seen) - begin));
      const core::DenseRuns dense(*device.backend(), key_blocks.expand(block), value_blocks.expand(block),
                                  std::array{core::KeyRange{0, std::ssize(block)}});
      const Attention part = parts.next(tile);
      const core::AttendItem item{.queries = core::slice(queries, first, tile),
                                  .out = part.out,
                                  .lse = part.lse,
                                  .mask = visibility.mask(block, position + first, tile, heads),
                                  .runs = {dense.run(0)}};
      device.backend()->attend({.items = {&item, 1},
                                .kv_heads = static_cast<int>(kv_heads),
                                .causal = false,
                                .window = AttendCall::kUnbounded,
                                .scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(key_dim))),
                                .softcap = options.softcap.value_or(0),
                                .sink_logits = begin == 0 ? sinks.on_host : std::span<const float>(),
                                .device_sinks = begin == 0 ? sinks.on_device : nullptr});
    }
    parts.finish({core::slice(result.out, first, tile), core::slice(result.lse, first, tile)});
  }
  if (!options.return_lse) result.lse = Tensor();
  return result;
}

}  // namespace longfold
