#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/backend.h"
#include "common/numbers.h"
#include "formats/plain_layout.h"
#include "ops/strided.h"

namespace longfold::reference {
namespace {

using Vector = std::vector<double>;

struct Token {
  std::int64_t position;
  Vector key;
  Vector value;
};

struct Term {
  double score;
  const Vector* value;  ///< Null for a sink.
};

/// Writes the softmax of the terms times their values, and their log-sum-exp if `lse` is not null.
void write_softmax(const std::vector<Term>& terms, int dim, DType dtype, std::byte* out, std::byte* lse) {
  double top = -INFINITY;
  for (const Term& term : terms) top = std::max(top, term.score);
  if (top == -INFINITY) top = 0;
  double total = 0;
  Vector sum(dim);
  for (const auto& [score, value] : terms) {
    if (score == -INFINITY) continue;
    const double weight = std::exp(score - top);
    total += weight;
    if (value == nullptr) continue;
    for (int j = 0; j < dim; ++j) sum[j] += weight * (*value)[j];
  }
  for (int j = 0; j < dim; ++j) {
    core::store_element(dtype, out + j * size_of(dtype), total == 0 ? 0.0F : static_cast<float>(sum[j] / total));
  }
  if (lse != nullptr) core::write_as(lse, static_cast<float>(top + std::log(total)));
}

Vector decode(const core::Run& run, const core::SideFormat& format, const core::Span& span, int kv_head, int token) {
  const std::byte* page = span.side(format.side).host();
  Vector vector(format.dim);
  if (const std::optional<core::Strides>& strides = format.dense) {
    for (int j = 0; j < format.dim; ++j) {
      const std::int64_t index = token * strides->token + kv_head * strides->head + j * strides->dim;
      vector[j] = core::load_element(format.dtype, page + index * static_cast<std::int64_t>(size_of(format.dtype)));
    }
  } else {
    const core::PlainLayout layout(format);
    const std::byte* head = page + kv_head * format.head_stride.value_or(layout.head_bytes());
    layout.decode_token(head, token, vector);
    if (format.basis) {
      layout.add_basis_row(head, token, run.basis(format.side).head(kv_head, format.dim).host(), span.position + token,
                           vector);
    }
  }
  return vector;
}

Vector adjusted(Vector x, int head, std::span<const float> scale, std::span<const float> bias) {
  for (std::size_t j = 0; j < x.size(); ++j) {
    if (!scale.empty()) x[j] *= scale[head * x.size() + j];
    if (!bias.empty()) x[j] += bias[head * x.size() + j];
  }
  return x;
}

std::vector<Token> decode_tokens(const core::AttendItem& item, const core::Channels& channels, int kv_head) {
  std::vector<Token> tokens;
  for (const core::Run& run : item.runs) {
    for (const core::Span& span : run.spans) {
      for (int t = 0; t < span.count; ++t) {
        tokens.push_back(
            {span.position + t,
             adjusted(decode(run, run.format->keys, span, kv_head, t), kv_head, channels.key_scale, channels.key_bias),
             adjusted(decode(run, run.format->values, span, kv_head, t), kv_head, channels.value_scale,
                      channels.value_bias)});
      }
    }
  }
  return tokens;
}

/// What the mask adds to a score: -inf where it hides the key.
double mask_term(const core::AttendItem& item, std::int64_t query, int head, std::int64_t position) {
  if (!item.mask) return 0;
  const float entry = core::element_of(*item.mask, query, head, position);
  if (item.mask->dtype() == DType::kBool) return entry == 0 ? -INFINITY : 0;
  return entry <= core::AttendCall::kHidden ? -INFINITY : entry;
}

void attend_row(const core::AttendCall& call, const core::AttendItem& item, const std::vector<Token>& tokens,
                std::int64_t query, int head) {
  const core::KeyRange visible = call.visible(item.position + query, item.position + query);
  Vector q(call.key_dim());
  for (int j = 0; j < call.key_dim(); ++j) q[j] = core::element_of(item.queries, query, head, j);
  q = adjusted(q, head, {}, call.channels.query_bias);

  std::vector<Term> terms;
  if (!call.sink_logits.empty()) terms.push_back({call.sink_logits[head], nullptr});
  for (const Token& token : tokens) {
    const double mask = mask_term(item, query, head, token.position);
    if (token.position < visible.begin || token.position >= visible.end || mask == -INFINITY) continue;
    double score = std::transform_reduce(q.begin(), q.end(), token.key.begin(), 0.0) * call.scale;
    if (call.softcap > 0) score = call.softcap * std::tanh(score / call.softcap);
    terms.push_back({score + mask, &token.value});
  }
  write_softmax(terms, call.value_dim(), item.out.dtype(), core::row_of(item.out, query, head),
                item.lse ? core::row_of(*item.lse, query, head) : nullptr);
}

}  // namespace

void attend(const core::AttendCall& call) {
  for (const core::AttendItem& item : call.items) {
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      const std::vector<Token> tokens = decode_tokens(item, call.channels, kv_head);
      for (std::int64_t query = 0; query < item.count(); ++query) {
        for (int head = kv_head * call.group(); head < (kv_head + 1) * call.group(); ++head) {
          attend_row(call, item, tokens, query, head);
        }
      }
    }
  }
}

/// A part is one more term of a softmax, with its log-sum-exp for a score.
void merge(const core::MergeCall& call) {
  const Tensor& out = call.result.out;
  const auto dim = static_cast<int>(out.shape()[1]);
  std::vector<Vector> values(call.parts.size(), Vector(dim));
  for (std::int64_t row = 0; row < out.shape()[0]; ++row) {
    std::vector<Term> terms;
    for (const Attention& part : call.parts) {
      Vector& value = values[terms.size()];
      for (int j = 0; j < dim; ++j) value[j] = core::load_element(part.out.dtype(), core::row_of(part.out, row, j));
      terms.push_back({core::read_as<float>(core::row_of(part.lse, row)), &value});
    }
    write_softmax(terms, dim, out.dtype(), core::row_of(out, row), core::row_of(call.result.lse, row));
  }
}

}  // namespace longfold::reference
