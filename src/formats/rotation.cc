#include "formats/rotation.h"

#include <cmath>
#include <numbers>

#include "formats/format.h"

namespace longfold::core {
namespace {

/// Two levels of a Walsh-Hadamard transform in one pass over memory.
void mix_fours(double* __restrict a, double* __restrict b, double* __restrict c, double* __restrict d, int count) {
  for (int j = 0; j < count; ++j) {
    const double first_sum = a[j] + b[j];
    const double first_difference = a[j] - b[j];
    const double second_sum = c[j] + d[j];
    const double second_difference = c[j] - d[j];
    a[j] = first_sum + second_sum;
    b[j] = first_difference + second_difference;
    c[j] = first_sum - second_sum;
    d[j] = first_difference - second_difference;
  }
}

void mix_twos(double* __restrict a, double* __restrict b, int count) {
  for (int j = 0; j < count; ++j) {
    const double difference = a[j] - b[j];
    a[j] += b[j];
    b[j] = difference;
  }
}

/// The levels from `Gap` on. With a constant gap, the short loops unroll.
template <int Gap>
void walsh_hadamard(std::span<double> x, int block_size) {
  double* const end = x.data() + x.size();
  if (4 * Gap <= block_size) {
    for (double* at = x.data(); at < end; at += 4 * Gap) mix_fours(at, at + Gap, at + 2 * Gap, at + 3 * Gap, Gap);
    if constexpr (8 * Gap <= kMaxDim) walsh_hadamard<4 * Gap>(x, block_size);
  } else if (Gap < block_size) {
    for (double* at = x.data(); at < end; at += 2 * Gap) mix_twos(at, at + Gap, Gap);
  }
}

}  // namespace

Rotation::Rotation(int dim, std::mt19937_64& random) : flips_(dim) {
  for (std::uint8_t& bits : flips_) bits = static_cast<std::uint8_t>(random() >> (64 - kRounds));
  for (int k = 0; k < blocks(); ++k) {
    const double angle = 2 * std::numbers::pi * k / blocks();
    hartley_.push_back((std::cos(angle) + std::sin(angle)) / std::sqrt(dim));
  }
}

void Rotation::apply(std::span<double> x) const {
  for (int round = 0; round < kRounds; ++round) {
    flip(round, x);
    mix(x);
  }
}

void Rotation::undo(std::span<double> x) const {
  for (int round = kRounds - 1; round >= 0; --round) {
    mix(x);
    flip(round, x);
  }
}

void Rotation::flip(int round, std::span<double> x) const {
  for (int j = 0; j < dim(); ++j) x[j] *= 1 - 2 * (flips_[j] >> round & 1);
}

void Rotation::mix(std::span<double> x) const {
  const int size = block_size();
  walsh_hadamard<1>(x, size);
  if (blocks() == 1) {
    for (const double weight = hartley_[0]; double& coordinate : x) coordinate *= weight;
    return;
  }
  const std::vector<double> before(x.begin(), x.end());
  for (int a = 0; a < blocks(); ++a) {
    for (int j = 0; j < size; ++j) x[a * size + j] = 0;
    for (int b = 0; b < blocks(); ++b) {
      const double weight = hartley_[a * b % blocks()];
      for (int j = 0; j < size; ++j) x[a * size + j] += weight * before[b * size + j];
    }
  }
}

}  // namespace longfold::core
