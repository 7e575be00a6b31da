#include "attention.h"

#include <ggml-impl.h>

#include <algorithm>
#include <cmath>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::ggml {
namespace {

/// The sources of a node. ggml lists the axes from the innermost: q, k and v are [dim, tokens, heads, sequences], the
/// mask is [keys, queries, heads, sequences], the rows are [keys, sequences], and the result has heads before tokens.
enum Source : std::uint8_t { kQueries, kKeys, kValues, kMask, kSinks, kRows, kSourceCount };
enum Parameter : std::uint8_t { kScale, kMaxBias, kSoftcap, kPrecision, kMostSeen, kParameterCount };

/// ggml skips single keys, and the kernels skip stretches. Below one key in this many, ggml's way is the faster.
constexpr int kSparseRatio = 16;

struct Storage {
  DType dtype;
  cpu::Blocks blocks = cpu::Blocks::kNone;
};

std::optional<Storage> storage_of(const ggml_tensor& tensor) {
  switch (tensor.type) {
    case GGML_TYPE_F32:
      return Storage{DType::kF32};
    case GGML_TYPE_F16:
      return Storage{DType::kF16};
    case GGML_TYPE_BF16:
      return Storage{DType::kBF16};
    case GGML_TYPE_Q8_0:
      return Storage{DType::kU8, cpu::Blocks::kQ8};
    case GGML_TYPE_Q4_0:
      return Storage{DType::kU8, cpu::Blocks::kQ4};
    default:
      return std::nullopt;
  }
}

/// Of a tensor that `obstacle` has passed.
Storage known_storage(const ggml_tensor& tensor) { return storage_of(tensor).value_or(Storage{}); }

std::int64_t byte_step(const ggml_tensor& tensor, int axis) { return static_cast<std::int64_t>(tensor.nb[axis]); }

std::int64_t step(const ggml_tensor& tensor, int axis) {
  return byte_step(tensor, axis) / static_cast<std::int64_t>(size_of(known_storage(tensor).dtype));
}

bool has_whole_rows(const ggml_tensor& tensor) {
  const std::size_t size = size_of(known_storage(tensor).dtype);
  return tensor.nb[0] == ggml_type_size(tensor.type) &&
         std::ranges::all_of(tensor.nb, [&](std::size_t bytes) { return bytes % size == 0; });
}

std::int64_t key_count(const ggml_tensor& node) {
  return node.src[kRows] != nullptr ? node.src[kRows]->ne[0] : node.src[kKeys]->ne[1];
}

std::byte* sequence_of(const ggml_tensor& tensor, std::int64_t index) {
  return static_cast<std::byte*>(tensor.data) + index * byte_step(tensor, 3);
}

core::SideFormat format_of(core::Side side, const ggml_tensor& tensor) {
  return {.side = side,
          .dim = static_cast<int>(tensor.ne[0]),
          .dtype = known_storage(tensor).dtype,
          .dense = core::Strides{step(tensor, 1), step(tensor, 2), 1}};
}

}  // namespace

std::optional<std::string> obstacle(const ggml_tensor& node) {
  const auto is_set = [](auto field) { return field != decltype(field){}; };
  if (std::ranges::any_of(std::span(node.src).subspan(kSourceCount), is_set) ||
      std::ranges::any_of(std::span(node.op_params).subspan(kParameterCount), is_set)) {
    return "an argument that is new to ggml";
  }
  const ggml_tensor& q = *node.src[kQueries];
  const ggml_tensor& k = *node.src[kKeys];
  const ggml_tensor& v = *node.src[kValues];
  const ggml_tensor* mask = node.src[kMask];
  if (q.type != GGML_TYPE_F32) return core::text("queries of type ", ggml_type_name(q.type));
  for (const ggml_tensor* side : {&k, &v}) {
    if (!storage_of(*side)) return core::text("a cache of type ", ggml_type_name(side->type));
    if (side->ne[0] > core::kMaxDim) return core::text("heads larger than ", core::kMaxDim);
  }
  if (ggml_get_op_params_f32(&node, kMaxBias) > 0) return "ALiBi";
  if (k.ne[2] != v.ne[2]) return "keys and values with different numbers of heads";
  if (mask != nullptr && mask->type != GGML_TYPE_F16) return core::text("a mask of type ", ggml_type_name(mask->type));
  if (mask != nullptr && mask->ne[2] != 1 && mask->ne[2] != q.ne[2]) return "a mask that repeats over the heads";
  if (!has_whole_rows(q) || !has_whole_rows(k) || !has_whole_rows(v) || !has_whole_rows(node)) {
    return "rows that are not contiguous";
  }
  if (ggml_is_empty(&k) || key_count(node) >= core::AttendCall::kUnbounded) return "no keys, or over a billion";
  const std::int64_t most_seen = ggml_get_op_params_i32(&node, kMostSeen);
  if (most_seen > 0 && most_seen * kSparseRatio < key_count(node)) return "a sparse mask";
  return std::nullopt;
}

cpu::AttendPlan& NodePlanner::plan(const ggml_tensor& node, int threads) {
  const ggml_tensor& k = *node.src[kKeys];
  const ggml_tensor& v = *node.src[kValues];
  format_ = {format_of(core::Side::kKeys, k), format_of(core::Side::kValues, v)};
  const std::int64_t pages = core::ceil_div<std::int64_t>(key_count(node), core::kPageTokens);
  spans_.resize(node.ne[3] * pages);
  items_.clear();
  foreign_.clear();
  core::Buffer* keys = &keys_.emplace(sequence_of(k, 0));
  core::Buffer* values = &values_.emplace(sequence_of(v, 0));
  for (std::int64_t sequence = 0; sequence < node.ne[3]; ++sequence) {
    const std::span<core::Span> spans = std::span(spans_).subspan(sequence * pages, pages);
    const auto locate = [&](core::Buffer* buffer, const ggml_tensor& side, std::int64_t position) {
      const std::int64_t start = sequence * side.ne[3] / node.ne[3] * byte_step(side, 3);
      return core::Location{buffer, start + (node.src[kRows] != nullptr ? 0 : position * byte_step(side, 1))};
    };
    for (std::int64_t position = 0; core::Span& span : spans) {
      const auto count = static_cast<int>(std::min<std::int64_t>(core::kPageTokens, key_count(node) - position));
      span = {locate(keys, k, position), locate(values, v, position), position, count, nullptr};
      position += count;
    }
    add_sequence(node, sequence, spans);
  }

  const ggml_tensor* sinks = node.src[kSinks];
  call_ = {.items = items_,
           .kv_heads = static_cast<int>(k.ne[2]),
           .causal = false,
           .window = core::AttendCall::kUnbounded,
           .scale = ggml_get_op_params_f32(&node, kScale),
           .softcap = std::abs(ggml_get_op_params_f32(&node, kSoftcap)),
           .sink_logits = {}};
  if (sinks != nullptr) call_.sink_logits = {static_cast<const float*>(sinks->data), std::size_t(sinks->ne[0])};
  plan_.make(call_, cpu::attend_dense, threads, foreign_);
  return plan_;
}

void NodePlanner::add_sequence(const ggml_tensor& node, std::int64_t sequence, std::span<core::Span> spans) {
  const ggml_tensor& q = *node.src[kQueries];
  const std::int64_t queries = q.ne[1];
  const std::int64_t heads = q.ne[2];
  core::AttendItem& item = items_.emplace_back();
  item.queries =
      Tensor::view(sequence_of(q, sequence), DType::kF32, {queries, heads, q.ne[0]}, {step(q, 1), step(q, 2), 1});
  item.out = Tensor::view(sequence_of(node, sequence), DType::kF32, {queries, heads, node.ne[0]},
                          {step(node, 2), step(node, 1), 1});
  if (const ggml_tensor* mask = node.src[kMask]) {
    item.mask = Tensor::view(sequence_of(*mask, sequence % mask->ne[3]), DType::kF16, {queries, heads, key_count(node)},
                             {step(*mask, 1), mask->ne[2] == 1 ? 0 : step(*mask, 2), 1});
  }
  item.runs = {{&format_, spans}};

  const ggml_tensor* rows = node.src[kRows];
  foreign_.push_back(
      {known_storage(*node.src[kKeys]).blocks, known_storage(*node.src[kValues]).blocks,
       rows != nullptr ? static_cast<const std::int32_t*>(rows->data) + sequence * rows->ne[0] : nullptr});
}

}  // namespace longfold::ggml
