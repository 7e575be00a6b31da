// The scalar grids that rotated coordinates are rounded to.
#pragma once

#include <cstdint>
#include <vector>

namespace longfold::core {

/// Code c stands for `levels[c] - centre()`, times its vector's scale. Levels are bytes so that attention can run on
/// integer dot products and still be exact. They rise with the code, and are symmetric about the centre.
struct Grid {
  int bits = 0;
  bool uniform = false;  ///< levels[c] == c, so that no table is needed.
  std::vector<std::uint8_t> levels;
  /// The encoder tries each of these as the size of one level step, and keeps the best. They multiply the vector's
  /// root mean square, or its largest magnitude if `never_clips`.
  std::vector<float> steps;
  bool never_clips = false;

  static Grid make_uniform(int bits);
  /// The least-squares grid for one coordinate of a random direction in `dim` dimensions.
  static Grid make_lloyd_max(int bits, int dim);

  int half() const { return 1 << (bits - 1); }
  float centre() const { return static_cast<float>(levels.back()) / 2; }
  /// The k-th positive value, for k < half().
  float magnitude(int k) const { return static_cast<float>(levels[half() + k]) - centre(); }
  /// Magnitudes from here up round to magnitude(k) or higher, for k >= 1.
  float threshold(int k) const { return (magnitude(k - 1) + magnitude(k)) / 2; }
};

}  // namespace longfold::core
