#pragma once

#include <optional>
#include <vector>

namespace longfold {

/// A rotary position embedding. At position p, pair i of a key's dimensions (x, y) turns by the angle
/// a = p * frequency i, into attention_factor * (x cos a - y sin a, x sin a + y cos a).
struct Rope {
  double theta = 10'000;  ///< Frequency i is theta^(-2i / rotary_dim).
  /// Only this many of the first dimensions turn. If unset: two for each of `frequencies`, or else all.
  std::optional<int> rotary_dim{};
  /// Pair i is dimensions 2i and 2i + 1, rather than i and i + rotary_dim / 2.
  bool interleaved = false;
  /// In radians a position, in place of those from `theta`.
  std::vector<double> frequencies{};
  double attention_factor = 1;
};

}  // namespace longfold
