#include "formats/rotary.h"

#include <cmath>
#include <numbers>

#include "common/text.h"

namespace longfold::core {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

}  // namespace

Rotary::Rotary(int dim) : rates_(dim / 2) {}

Rotary::Rotary(std::string_view operation, const Rope& rope, int dim) : Rotary(dim) {
  const auto given = std::ssize(rope.frequencies);
  const std::int64_t rotary_dim = rope.rotary_dim ? *rope.rotary_dim : (given > 0 ? 2 * given : dim);
  require(rotary_dim > 0 && rotary_dim % 2 == 0 && rotary_dim <= dim, operation,
          ": the RoPE must turn an even number of dimensions, from 2 to the head size of ", dim, ", not ", rotary_dim);
  require(given == 0 || 2 * given == rotary_dim, operation, ": the RoPE has ", given,
          " frequencies, but its rotary_dim of ", rotary_dim, " needs ", rotary_dim / 2);
  require(std::isnormal(rope.theta) && rope.theta > 0, operation,
          ": the RoPE's theta must be positive and finite, not ", rope.theta);
  require(std::isfinite(rope.attention_factor) && rope.attention_factor > 0, operation,
          ": the RoPE's attention_factor must be positive and finite, not ", rope.attention_factor);
  turning_pairs_ = static_cast<int>(rotary_dim / 2);
  split_pairs_ = rope.interleaved ? 0 : turning_pairs_;
  for (int pair = 0; pair < turning_pairs_; ++pair) {
    const double frequency =
        given > 0 ? rope.frequencies[pair] : std::pow(rope.theta, -static_cast<double>(pair) / turning_pairs_);
    require(std::isfinite(frequency), operation, ": the RoPE's frequency ", pair, " is ", frequency);
    rates_[pair] = static_cast<std::uint64_t>(std::llround(std::remainder(frequency / kTurn, 1) * 0x1p63)) * 2;
  }
}

double Rotary::angle(int pair, std::int64_t position) const {
  return static_cast<double>(static_cast<std::int64_t>(phase(pair, position))) * 0x1p-64 * kTurn;
}

std::vector<double> Rotary::turned(std::span<const double> pairs, std::int64_t position) const {
  std::vector<double> vector(pairs.size());
  for (int pair = 0; pair < this->pairs(); ++pair) {
    const auto [first, second] = dimensions(pair);
    const double radians = angle(pair, position);
    const double cosine = std::cos(radians);
    const double sine = std::sin(radians);
    vector[first] = pairs[2 * pair] * cosine - pairs[2 * pair + 1] * sine;
    vector[second] = pairs[2 * pair] * sine + pairs[2 * pair + 1] * cosine;
  }
  return vector;
}

std::vector<double> Rotary::unturned(std::span<const double> vector, std::int64_t position) const {
  std::vector<double> pairs(vector.size());
  for (int pair = 0; pair < this->pairs(); ++pair) {
    const auto [first, second] = dimensions(pair);
    const double radians = angle(pair, position);
    const double cosine = std::cos(radians);
    const double sine = std::sin(radians);
    pairs[2 * pair] = vector[first] * cosine + vector[second] * sine;
    pairs[2 * pair + 1] = vector[second] * cosine - vector[first] * sine;
  }
  return pairs;
}

}  // namespace longfold::core
