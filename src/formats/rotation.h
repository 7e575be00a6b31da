// The seeded orthogonal transform that spreads a vector's energy evenly over its coordinates.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace longfold::core {

/// Three rounds of sign flips, each followed by the same mixing matrix. Fewer rounds leave sparse vectors sparse.
///
/// With dim = blocks * block_size, where block_size is a power of two and blocks is odd, the mixing matrix is the
/// Kronecker product of a Hartley matrix (across blocks) and a Walsh-Hadamard matrix (within each). Both are
/// symmetric and their own inverse, and no size needs padding.
class Rotation {
 public:
  static constexpr int kRounds = 3;

  Rotation(int dim, std::mt19937_64& random);

  int dim() const { return static_cast<int>(flips_.size()); }
  int block_size() const { return dim() & -dim(); }
  int blocks() const { return dim() / block_size(); }
  /// Bit r of entry j says whether round r negates coordinate j.
  std::span<const std::uint8_t> flips() const { return flips_; }
  /// Entry (a * b) % blocks weighs block b in block a. It includes the factor 1 / sqrt(dim) of the whole round.
  std::span<const double> hartley() const { return hartley_; }

  void apply(std::span<double> x) const;
  void undo(std::span<double> x) const;

 private:
  void flip(int round, std::span<double> x) const;
  void mix(std::span<double> x) const;

  std::vector<std::uint8_t> flips_;
  std::vector<double> hartley_;
};

}  // namespace longfold::core
