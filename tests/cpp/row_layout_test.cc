// A second decoder, written from the row layout in docs/formats.md, must read `Codec`'s bytes as `Codec` does.
#include <bit>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>
#include <random>

#include "basis_support.h"
#include "longfold/codec.h"

namespace longfold::test::row_layout_test {
namespace {

using enum Format;
using Vector = std::vector<double>;

Vector uniform_grid(int bits) {
  Vector grid(1 << bits);
  std::iota(grid.begin(), grid.end(), -((1 << bits) - 1) / 2.0);
  return grid;
}

/// The mean over [low, high] of a coordinate of a random vector of norm sqrt(dim), by Simpson's rule.
double centroid(double low, double high, int dim) {
  constexpr int kIntervals = 64;
  double mass = 0;
  double moment = 0;
  for (int i = 0; i <= kIntervals; ++i) {
    const double x = std::lerp(low, high, static_cast<double>(i) / kIntervals);
    const int weight = i % kIntervals == 0 ? 1 : 2 + i % 2 * 2;
    const double density = std::pow(std::max(1 - x * x / dim, 0.0), (dim - 3) / 2.0);
    mass += weight * density;
    moment += weight * density * x;
  }
  return moment / mass;
}

Vector lloyd_max_grid(int bits, int dim) {
  Vector grid = uniform_grid(bits);
  if (bits == 1) return grid;
  const int size = 1 << bits;
  for (double& point : grid) point *= 4.0 / size;
  for (int iteration = 0; iteration < 1000; ++iteration) {
    const Vector before = grid;
    for (int c = 0; c < size; ++c) {
      grid[c] = centroid(c == 0 ? -std::sqrt(dim) : (before[c - 1] + before[c]) / 2,
                         c == size - 1 ? std::sqrt(dim) : (before[c] + before[c + 1]) / 2, dim);
    }
  }
  const double largest = grid.back();
  for (double& point : grid) point = std::round(127.5 * point / largest + 127.5) - 127.5;
  return grid;
}

struct Stage {
  Vector grid;
  std::vector<std::uint64_t> draws;
};

std::vector<Stage> stages_of(Format format, int dim, std::uint64_t seed) {
  const std::string_view name = name_of(format);
  const int bits = name[name.find_first_of("2348")] - '0';
  std::vector<Stage> stages;
  if (name.starts_with("int")) {
    stages = {{uniform_grid(bits), {}}};
  } else if (name.ends_with("qjl")) {
    stages = {{lloyd_max_grid(bits - 1, dim), {}}, {uniform_grid(1), {}}};
  } else {
    stages = {{lloyd_max_grid(bits, dim), {}}};
  }
  std::mt19937_64 random(seed);
  for (Stage& stage : stages) {
    for (int j = 0; j < dim; ++j) stage.draws.push_back(random());
  }
  return stages;
}

double mixing_entry(unsigned i, unsigned j, int dim) {
  const unsigned block = 1U << std::countr_zero(static_cast<unsigned>(dim));
  const unsigned blocks = dim / block;
  const unsigned turns = (i / block) * (j / block);
  const double angle = 2 * std::numbers::pi * turns / blocks;
  const int sign = std::popcount(i % block & j % block) % 2 == 0 ? 1 : -1;
  return sign * (std::cos(angle) + std::sin(angle)) / std::sqrt(dim);
}

Vector rotated_back(Vector y, const Stage& stage) {
  const int dim = static_cast<int>(y.size());
  for (const int round : {2, 1, 0}) {
    Vector mixed(dim);
    for (int i = 0; i < dim; ++i) {
      for (int j = 0; j < dim; ++j) mixed[i] += mixing_entry(i, j, dim) * y[j];
      if ((stage.draws[i] >> (61 + round) & 1) != 0) mixed[i] = -mixed[i];
    }
    y = mixed;
  }
  return y;
}

class BitReader {
 public:
  explicit BitReader(std::span<const std::byte> bytes) : bytes_(bytes) {}

  unsigned take(int bits) {
    unsigned number = 0;
    for (int i = 0; i < bits; ++i, ++next_) number |= (static_cast<unsigned>(bytes_[next_ / 8]) >> next_ % 8 & 1) << i;
    return number;
  }
  double take_bf16() { return std::bit_cast<float>(take(16) << 16); }
  double take_f16() {
    const unsigned fraction = take(10);
    const int exponent = static_cast<int>(take(5));
    const double magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    return take(1) == 0 ? magnitude : -magnitude;
  }
  bool is_at_end() const { return next_ == 8 * bytes_.size(); }

 private:
  std::span<const std::byte> bytes_;
  std::size_t next_ = 0;
};

Vector take_quantized_row(BitReader& reader, std::span<const Stage> stages, int dim) {
  Vector y(dim);
  if (stages.empty()) return y;
  const Stage& stage = stages.front();
  for (double& coordinate : y) coordinate = stage.grid.at(reader.take(std::countr_zero(stage.grid.size())));
  const double scale = reader.take_bf16();
  const Vector residual = take_quantized_row(reader, stages.subspan(1), dim);
  for (int j = 0; j < dim; ++j) y[j] = scale * y[j] + residual[j];
  return rotated_back(y, stage);
}

void expect_same_decoding(Format format, int dim, std::uint64_t seed) {
  SCOPED_TRACE(std::string(name_of(format)) + " at " + std::to_string(dim));
  const Codec codec(format, dim, seed);
  const Array x = Array::normal(5, 1, dim, 1);
  const std::vector<std::byte> rows = codec.encode(Tensor::view(x.values.data(), DType::kF32, {x.tokens, dim}));

  BitReader reader(rows);
  Array decoded(x.tokens, 1, dim);
  if (is_quantized(format)) {
    const std::vector<Stage> stages = stages_of(format, dim, seed);
    for (int row = 0; row < x.tokens; ++row) {
      std::ranges::copy(take_quantized_row(reader, stages, dim), &decoded.at(row, 0, 0));
    }
  } else {
    for (float& element : decoded.values) element = format == kF16 ? reader.take_f16() : reader.take_bf16();
  }
  EXPECT_TRUE(reader.is_at_end());
  const Tensor want = codec.decode(rows);
  EXPECT_LE(relative_error(decoded, Array(Tensor::view(want.data(), DType::kF32, {x.tokens, 1, dim}))), 1e-6);
}

TEST(RowLayout, IsAsDocumented) {
  for (const Format format : without_a_basis(formats())) {
    expect_same_decoding(format, 128, 0);
    expect_same_decoding(format, 80, 12345);
    expect_same_decoding(format, 24, ~std::uint64_t{0});
  }
}

TEST(RowLayout, TheDocumentedGridsFollowFromTheirDefinition) {
  const std::map<int, Vector> positive_halves{
      {2, {38.5, 127.5}}, {3, {14.5, 45.5, 79.5, 127.5}}, {4, {6.5, 18.5, 30.5, 44.5, 59.5, 76.5, 97.5, 127.5}}};
  for (const auto& [bits, half] : positive_halves) {
    const Vector grid = lloyd_max_grid(bits, 128);
    EXPECT_EQ(Vector(grid.begin() + std::ssize(half), grid.end()), half);
  }
}

}  // namespace
}  // namespace longfold::test::row_layout_test
