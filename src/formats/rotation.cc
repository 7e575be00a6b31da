#include "formats/rotation.h"

#include <cmath>
#include <numbers>

namespace longfold::core {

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
  for (int gap = 1; gap < size; gap *= 2) {
    for (int start = 0; start < dim(); start += 2 * gap) {
      for (int j = start; j < start + gap; ++j) {
        const double difference = x[j] - x[j + gap];
        x[j] += x[j + gap];
        x[j + gap] = difference;
      }
    }
  }
  if (blocks() == 1) {
    for (double& coordinate : x) coordinate *= hartley_[0];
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
