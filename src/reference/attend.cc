#include <algorithm>
#include <cmath>

#include "core/numbers.h"
#include "core/plain_layout.h"
#include "core/strided.h"
#include "reference/backend.h"

namespace longfold::reference {
namespace {

struct Token {
  std::int64_t position;
  std::vector<double> key;
  std::vector<double> value;
};

std::vector<Token> decode_tokens(const core::AttendItem& item, int kv_head) {
  const auto decode = [&](const core::SideFormat& format, const core::Span& span, int token) {
    const core::PlainLayout layout(format);
    std::vector<double> vector(format.dim);
    layout.decode_token(span.side(format.side).host() + kv_head * layout.head_bytes(), token, vector);
    return vector;
  };
  std::vector<Token> tokens;
  for (const core::Run& run : item.runs) {
    for (const core::Span& span : run.spans) {
      for (int t = 0; t < span.count; ++t) {
        tokens.push_back({span.position + t, decode(run.format->keys, span, t), decode(run.format->values, span, t)});
      }
    }
  }
  return tokens;
}

void attend_row(const core::AttendCall& call, const std::vector<Token>& tokens, std::int64_t query, int head,
                core::KeyRange visible) {
  std::vector<std::pair<double, const Token*>> scores;
  const double sink = call.sink_logits.empty() ? -INFINITY : call.sink_logits[head];
  double top = sink;
  std::vector<double> q(call.key_dim());
  for (int j = 0; j < call.key_dim(); ++j) q[j] = core::element_of(call.queries, query, head, j);
  for (const Token& token : tokens) {
    if (token.position < visible.begin || token.position >= visible.end) continue;
    double score = 0;
    for (int j = 0; j < call.key_dim(); ++j) score += q[j] * token.key[j] * call.scale;
    if (call.softcap > 0) score = call.softcap * std::tanh(score / call.softcap);
    scores.emplace_back(score, &token);
    top = std::max(top, score);
  }

  if (top == -INFINITY) top = 0;
  double total = std::exp(sink - top);
  std::vector<double> sum(call.value_dim());
  for (const auto& [score, token] : scores) {
    const double weight = std::exp(score - top);
    total += weight;
    for (int j = 0; j < call.value_dim(); ++j) sum[j] += weight * token->value[j];
  }

  const DType dtype = call.result.out.dtype();
  for (int j = 0; j < call.value_dim(); ++j) {
    core::store_element(dtype, core::row_of(call.result.out, query, head) + j * size_of(dtype),
                        total == 0 ? 0.0F : static_cast<float>(sum[j] / total));
  }
  if (call.wants_lse())
    core::write_as(core::row_of(call.result.lse, query, head), static_cast<float>(top + std::log(total)));
}

}  // namespace

void attend(const core::AttendCall& call) {
  for (const core::AttendItem& item : call.items) {
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head) {
      const std::vector<Token> tokens = decode_tokens(item, kv_head);
      for (std::int64_t i = 0; i < item.queries; ++i) {
        for (int head = kv_head * call.group(); head < (kv_head + 1) * call.group(); ++head) {
          attend_row(call, tokens, item.first_query + i, head, call.visible(item.position + i, item.position + i));
        }
      }
    }
  }
}

}  // namespace longfold::reference
