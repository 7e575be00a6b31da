// Keys and values as one thing, for tests that follow a sequence through its life.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <ostream>

#include "support.h"

namespace longfold::test {

struct Tokens {
  /// Seeded N(0, 1) values that f16 holds exactly.
  static Tokens normal(std::int64_t count, int heads, int dim, unsigned seed) {
    return {Array::normal(count, heads, dim, 2 * seed + 100).rounded(DType::kF16),
            Array::normal(count, heads, dim, 2 * seed + 101).rounded(DType::kF16)};
  }
  static Tokens read(const Sequence& sequence, int layer = 0) {
    const KeysAndValues stored = sequence.read(layer);
    return {Array(stored.keys), Array(stored.values)};
  }

  std::int64_t count() const { return k.tokens; }
  Tokens slice(std::int64_t first, std::int64_t size) const { return {k.slice(first, size), v.slice(first, size)}; }
  Tokens last(std::int64_t size) const { return slice(count() - size, size); }
  Tokens followed_by(const Tokens& more) const { return {k.followed_by(more.k), v.followed_by(more.v)}; }

  void append_to(Sequence& sequence, int layer = 0) const { sequence.append(layer, k.tensor(), v.tensor()); }
  void append_in_chunks(Sequence& sequence, std::int64_t chunk) const {
    for (std::int64_t first = 0; first < count(); first += chunk) {
      slice(first, std::min(chunk, count() - first)).append_to(sequence);
    }
  }
  Sequence stored_in(const Cache& cache) const {
    Sequence sequence = cache.sequence();
    append_to(sequence);
    return sequence;
  }

  bool operator==(const Tokens&) const = default;

  Array k;
  Array v;
};

inline void PrintTo(const Tokens& tokens, std::ostream* stream) { *stream << tokens.count() << " tokens"; }

/// Gives each head of each page other gains, but for every fourth page, which has those of the one before. From none to
/// 18 channels are large or small, or else every channel has a size of its own.
inline Array with_large_channels(Array k, std::int64_t first_position = 0) {
  constexpr std::array kFactors{16.0F, 8.0F, 8.0F, 1 / 16.0F};
  for (std::int64_t token = 0; token < k.tokens; ++token) {
    const auto page = static_cast<int>((first_position + token) / 64);
    const int kind = page - (page + 1) / 4;
    for (int head = 0; head < k.heads; ++head) {
      const int count = std::min((5 * kind + 3 * head) % 19, k.dim / 4);
      const bool is_all = (kind + head) % 5 == 2;
      for (int i = 0; i < count && !is_all; ++i)
        k.at(token, head, (7 * i + 11 * kind + head) % k.dim) *= kFactors[i % 4];
      for (int j = 0; j < k.dim; ++j) k.at(token, head, j) *= std::ldexp(1.0F, is_all ? (j * 3 + kind) % 7 - 5 : -2);
    }
  }
  return k;
}

/// `options`, changed so that every whole page is encoded at once.
inline CacheOptions all_cold(CacheOptions options) {
  options.hot_tokens = 0;
  options.exact_prefix = 0;
  return options;
}

/// The relative error of the worst token, which one error over the whole array would hide.
inline double worst_token_error(const Array& got, const Array& want) {
  if (got.tokens != want.tokens) return INFINITY;
  double worst = 0;
  for (std::int64_t token = 0; token < want.tokens; ++token) {
    const double error = relative_error(got.slice(token, 1), want.slice(token, 1));
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
  }
  return worst;
}

/// The error of `attend` for the newest tokens, against float64 attention over what `read` returns.
inline double kernel_error(const Sequence& sequence, const Array& q, std::int64_t window = INT32_MAX,
                           const AttendOptions& options = {}) {
  const Tokens stored = Tokens::read(sequence);
  const Positions positions{sequence.length() - q.tokens, sequence.length() - stored.count(), window};
  return worst_token_error(Array(sequence.attend(0, q.tensor(), options).out),
                           attention_in_float64(q, stored.k, stored.v, positions, options).out);
}

inline double kernel_bound(Format format) { return kernel_bound(DType::kF32, is_quantized(format)); }

}  // namespace longfold::test
