#include "formats/key_gains.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

namespace longfold::core {
namespace {

using Vector = std::vector<double>;

/// Each variance over the lower median. It is one where either is zero: a channel of zeros needs no gain.
Vector ratios_of(std::span<const double> variances) {
  Vector ratios(variances.begin(), variances.end());
  const auto middle = ratios.begin() + (std::ssize(ratios) - 1) / 2;
  std::ranges::nth_element(ratios, middle);
  std::ranges::transform(variances, ratios.begin(), [median = *middle](double variance) {
    return variance > 0 && median > 0 ? std::clamp(variance / median, 0x1p-60, 0x1p60) : 1;
  });
  return ratios;
}

template <typename Term>
double mean_of(const Vector& ratios, const Term& term) {
  return std::transform_reduce(ratios.begin(), ratios.end(), 0.0, std::plus(), term) /
         static_cast<double>(ratios.size());
}

double level_of(Vector ratios) {
  const auto quartile = ratios.begin() + rank_of_level(static_cast<int>(ratios.size()));
  std::ranges::nth_element(ratios, quartile);
  return *quartile;
}

/// For each channel, the ratio that its gain should take out.
Vector excesses_of(const GainTable& table, Vector ratios, double level) {
  const auto is_large = [level](double ratio) { return ratio > kLargeRatio * level; };
  const auto counted = [&](double x) {
    return is_large(x) ? 1 : std::clamp<double>(x, kSmallRatio, kMostCountedRatio);
  };
  const double inverse = std::max(mean_of(ratios, [&](double ratio) { return 1 / counted(ratio); }), 1.0);
  if (mean_of(ratios, counted) * inverse * inverse * inverse > kWidestSpread) return ratios;
  for (double& ratio : ratios) {
    if (ratio >= kSmallRatio) ratio = ratio > least_excess(table.step) * level ? ratio / level : 1;
  }
  return ratios;
}

struct Moments {
  Vector mean;
  Vector variances;
  Vector distances;  ///< Of each key from the mean, squared.
};

Moments moments_of(std::span<const Vector> keys, bool is_centred) {
  const std::size_t dim = keys.front().size();
  const double share = 1 / static_cast<double>(keys.size());
  Moments moments{Vector(dim), Vector(dim), Vector(keys.size())};
  for (std::size_t j = 0; j < dim; ++j) {
    double& mean = moments.mean[j];
    for (const Vector& key : keys) mean += is_centred ? share * key[j] : 0;
    moments.variances[j] = kMeanRounding * mean * mean;
    for (std::size_t token = 0; token < keys.size(); ++token) {
      const double square = (keys[token][j] - mean) * (keys[token][j] - mean);
      moments.variances[j] += share * square;
      moments.distances[token] += square;
    }
  }
  return moments;
}

}  // namespace

void choose_gains(const GainTable& table, const KeySpread& spread, std::span<std::byte> codes) {
  // Outliers alone do not make a channel large or small, and neither do the near keys alone, which may be one token
  // over and over. So of the two ratios that one counts which is nearer to one, and none if one lies between them.
  const Vector of_all = ratios_of(spread.variances);
  Vector ratios = ratios_of(spread.near_variances);
  const double level = std::min(level_of(of_all), level_of(ratios));
  std::ranges::transform(of_all, ratios, ratios.begin(),
                         [](double a, double b) { return std::clamp(1.0, std::min(a, b), std::max(a, b)); });
  const Vector excesses = excesses_of(table, std::move(ratios), level);

  // The nearest gain, or else the least that takes the ratio of all keys below `kOutlierRatio` levels.
  const double most_ratio = kOutlierRatio * level;
  std::vector<int> indices(excesses.size());
  std::ranges::transform(excesses, of_all, indices.begin(), [&, step = table.step](double excess, double ratio) {
    const int octaves = std::max(std::ilogb(excess) + step, std::ilogb(ratio / most_ratio) + 2 * step);
    return static_cast<int>(std::floor(octaves / (2.0 * step)));
  });

  // A factor that all gains share changes no code, so they move together into the table. Large channels come first.
  const int lowest = spread.is_huge ? 0 : table.lowest;
  const auto [least, most] = std::ranges::minmax(indices);
  const int shift = std::max(most - table.highest(), std::min(least - lowest, 0));
  std::ranges::fill(codes, std::byte{0});
  for (int bit = 0; const int index : indices) {
    codes[bit / 8] |= static_cast<std::byte>((std::max(index - shift, lowest) & table.mask()) << bit % 8);
    bit += table.bits;
  }
}

Vector choose_gains(const GainTable& table, std::span<const Vector> keys, bool is_centred, std::span<std::byte> codes) {
  const Moments all = moments_of(keys, is_centred);
  const double limit = kOutlierDistance * mean_of(all.distances, std::identity());
  std::vector<Vector> near_keys;
  bool is_huge = false;
  for (std::size_t token = 0; token < keys.size(); ++token) {
    if (all.distances[token] <= limit) near_keys.push_back(keys[token]);
    is_huge = is_huge || std::ranges::any_of(keys[token], [](double x) { return std::abs(x) >= kHugeElement; });
  }
  Moments near = moments_of(near_keys, is_centred);
  choose_gains(table, {all.variances, near.variances, is_huge}, codes);
  return std::move(near.mean);
}

void apply_gains(const GainTable& table, const std::byte* codes, int power, std::span<double> key) {
  for (int j = 0; double& element : key) {
    if (const int exponent = table.exponent_at(codes, j++)) element = std::ldexp(element, power * exponent);
  }
}

}  // namespace longfold::core
