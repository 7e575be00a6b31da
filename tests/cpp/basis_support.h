// RoPE in float64, and the lists of formats that tests loop over.
#pragma once

#include <cmath>

#include "support.h"

namespace longfold::test {

inline bool has_basis(Format format) { return name_of(format).starts_with("basis"); }

inline std::vector<Format> without_a_basis(std::span<const Format> all) {
  std::vector<Format> kept(all.begin(), all.end());
  std::erase_if(kept, has_basis);
  return kept;
}

/// basis-tq4 stands for the basis formats, which share all that they add to the others.
inline std::vector<Format> with_one_basis(std::span<const Format> all) {
  std::vector<Format> kept = without_a_basis(all);
  kept.push_back(Format::kBasisTq4);
  return kept;
}

/// Token t has the position `first_position` + t.
inline Array with_rope(Array k, const std::optional<Rope>& rope, std::int64_t first_position = 0) {
  if (!rope) return k;
  const auto given = static_cast<int>(rope->frequencies.size());
  const int pairs = given > 0 ? given : rope->rotary_dim.value_or(k.dim) / 2;
  for (int i = 0; i < pairs; ++i) {
    const double frequency = given > 0 ? rope->frequencies[i] : std::pow(rope->theta, -1.0 * i / pairs);
    for (std::int64_t t = 0; t < k.tokens; ++t) {
      const double angle = static_cast<double>(first_position + t) * frequency;
      const double cosine = rope->attention_factor * std::cos(angle);
      const double sine = rope->attention_factor * std::sin(angle);
      for (int head = 0; head < k.heads; ++head) {
        float& x = k.at(t, head, rope->interleaved ? 2 * i : i);
        float& y = k.at(t, head, rope->interleaved ? 2 * i + 1 : i + pairs);
        std::tie(x, y) =
            std::pair(static_cast<float>(x * cosine - y * sine), static_cast<float>(x * sine + y * cosine));
      }
    }
  }
  return k;
}

/// Token t is row `ids[t]` of `vocabulary`, plus N(0, 1) values times `noise`.
inline Array embedded(const Array& vocabulary, std::span<const std::int64_t> ids, float noise = 0, unsigned seed = 0) {
  Array x = Array::normal(std::ssize(ids), vocabulary.heads, vocabulary.dim, seed);
  for (std::int64_t t = 0; t < x.tokens; ++t) {
    for (int head = 0; head < x.heads; ++head) {
      for (int j = 0; j < x.dim; ++j) x.at(t, head, j) = vocabulary.at(ids[t], head, j) + noise * x.at(t, head, j);
    }
  }
  return x;
}

/// Ids below `distinct`, in no short cycle.
inline std::vector<std::int64_t> mixed_ids(std::int64_t count, int distinct) {
  std::vector<std::int64_t> ids(count);
  for (std::int64_t t = 0; t < count; ++t) ids[t] = t * t % 1009 % distinct;
  return ids;
}

inline Array with_bias(Array k, std::initializer_list<int> channels, float bias) {
  for (std::int64_t t = 0; t < k.tokens; ++t) {
    for (int head = 0; head < k.heads; ++head) {
      for (const int channel : channels) k.at(t, head, channel) += bias;
    }
  }
  return k;
}

}  // namespace longfold::test
