#include "formats/grid.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace longfold::core {
namespace {

/// No one step suits every vector: the best of eight lowers the squared error by a seventh at four bits.
std::vector<float> steps_around(double best_on_average) {
  std::vector<float> steps(8);
  for (int i = 0; i < 8; ++i) steps[i] = static_cast<float>(best_on_average * (0.85 + 0.05 * i));
  return steps;
}

/// Lloyd's iteration for the positive centroids of a coordinate with unit variance.
std::vector<double> positive_centroids(int count, int dim) {
  // Running integrals of the density, (1 - x^2 / dim)^((dim - 3) / 2), and of x times it.
  constexpr int kCells = 8192;
  const double width = std::min(std::sqrt(dim), 8.0) / kCells;
  std::vector<double> mass(kCells + 1);
  std::vector<double> moment(kCells + 1);
  for (int cell = 0; cell < kCells; ++cell) {
    const double x = (cell + 0.5) * width;
    const double density = std::pow(1 - x * x / dim, (dim - 3) / 2.0);
    mass[cell + 1] = mass[cell] + density;
    moment[cell + 1] = moment[cell] + x * density;
  }
  const auto up_to = [&](const std::vector<double>& integral, double x) {
    const int cell = std::min(static_cast<int>(x / width), kCells - 1);
    return std::lerp(integral[cell], integral[cell + 1], x / width - cell);
  };

  std::vector<double> centroids(count);
  for (int k = 0; k < count; ++k) centroids[k] = (k + 0.5) * 2.5 / count;
  for (int iteration = 0; iteration < 1000; ++iteration) {
    double low = 0;
    for (int k = 0; k < count; ++k) {
      const double high = k + 1 < count ? (centroids[k] + centroids[k + 1]) / 2 : kCells * width;
      centroids[k] = (up_to(moment, high) - up_to(moment, low)) / (up_to(mass, high) - up_to(mass, low));
      low = high;
    }
  }
  return centroids;
}

}  // namespace

Grid Grid::make_uniform(int bits) {
  Grid grid{.bits = bits, .uniform = true, .levels = std::vector<std::uint8_t>(1U << bits), .steps = {1.0F}};
  std::iota(grid.levels.begin(), grid.levels.end(), 0);
  if (bits == 4) grid.steps = steps_around(0.3352);  // The best uniform step for a unit Gaussian.
  if (bits == 8) {
    grid.never_clips = true;
    grid.steps = {1 / grid.centre()};
  }
  return grid;
}

Grid Grid::make_lloyd_max(int bits, int dim) {
  if (bits == 1) return make_uniform(1);
  const int half = 1 << (bits - 1);
  const std::vector<double> centroids = positive_centroids(half, dim);
  const double step = centroids.back() / 127.5;
  Grid grid{.bits = bits, .levels = std::vector<std::uint8_t>(1U << bits), .steps = steps_around(step)};
  for (int k = 0; k < half; ++k) {
    grid.levels[half + k] = static_cast<std::uint8_t>(std::lround(centroids[k] / step + 127.5));
    grid.levels[half - 1 - k] = 255 - grid.levels[half + k];
  }
  return grid;
}

}  // namespace longfold::core
