// The gains of a page of keys, which keep the size of one channel from mattering to the others.
//
// A rotation spreads the rounding noise of a vector evenly, in proportion to its norm. A large channel would thus drown
// all the others, and a small one would drown. So each head of a page has a power of two for each channel, and holds
// its keys divided by these. They come from the page's own tokens alone, so it does not matter who shares it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace longfold::core {

/// A key further from its page's mean than this, in mean squared distances, is an outlier. The others are near keys.
/// The mean that is stored is theirs: one huge key would otherwise shift them by more than their own size.
constexpr float kOutlierDistance = 4;
/// A page's mean is rounded to bf16, which leaves up to this share of its square for the codes to hold.
constexpr float kMeanRounding = 0x1p-16F;
/// A page with an element of this size has no gain below one, lest a key overflow.
constexpr float kHugeElement = 0x1p64F;

// A channel's ratio is its variance over the median channel's. A gain multiplies its channel's noise, which does harm
// if the queries are large there too. That is so in some trained heads, where a third of the channels have ratios near
// 100. These limits leave such heads alone, and with them 97% of the pages of models without QK norms or key biases.

/// A page's level is the upper quartile of its ratios. A channel stands out if its ratio is over this many levels,
constexpr float kLargeRatio = 10;
/// or below this.
constexpr float kSmallRatio = 1.0F / 32;
/// All channels get gains if their spread is wider than this. It is the mean ratio times the cube of the mean inverse
/// ratio, since trained heads seldom have many small channels.
constexpr float kWidestSpread = 200;
/// In the spread, a large channel that stands out counts as one, and the others as from `kSmallRatio` to this.
constexpr float kMostCountedRatio = 1024;
/// After its gain, a channel's ratio over all keys is below this many levels. A larger gain would serve outliers
/// better, but it would multiply the noise of that channel in all the near keys too.
constexpr float kOutlierRatio = 128;

/// A large channel gets a gain only over so many levels. Too large a gain does more harm than none, so the least gain,
/// of 2^step, must leave it half a level.
constexpr float least_excess(int step) { return step < 3 ? kLargeRatio : static_cast<float>(1 << 2 * step) / 2; }

/// How many of `dim` ratios lie below the upper quartile.
constexpr int rank_of_level(int dim) { return dim - dim / 4 - 1; }

/// What the code of a gain means. Codes are packed from the lowest bit of the first byte up, and zeros mean no gains.
struct GainTable {
  int bits;
  int step;    ///< A gain is 2^(step * index),
  int lowest;  ///< for an index from this one up. Its code is its low bits.

  constexpr int mask() const { return (1 << bits) - 1; }
  constexpr int highest() const { return lowest + mask(); }
  constexpr int code_bytes(int dim) const { return dim * bits / 8; }
  /// The base-2 logarithm of the gain whose code is in the low bits of `code`.
  constexpr int exponent(unsigned code) const { return step * (((static_cast<int>(code) - lowest) & mask()) + lowest); }
  constexpr int exponent_at(const std::byte* codes, int channel) const {
    return exponent(static_cast<unsigned>(codes[channel * bits / 8]) >> channel * bits % 8);
  }
};

/// From 1/64 to 512, for formats of three bits or more.
constexpr GainTable kFineGains{.bits = 4, .step = 1, .lowest = -6};
/// 1/8, 1, 8 and 64, for the others, whose pages four bits would grow by over 1%.
constexpr GainTable kCoarseGains{.bits = 2, .step = 3, .lowest = -1};

/// What the gains of one head of a page depend on. Each variance includes `kMeanRounding` times the squared mean. Only
/// ratios within one vector count, so each may have a unit of its own.
struct KeySpread {
  std::span<const double> variances;       ///< [dim], of all the keys about their mean.
  std::span<const double> near_variances;  ///< [dim], of the near keys about theirs.
  bool is_huge;                            ///< Whether an element reaches `kHugeElement`.
};

/// Overwrites `codes`, which may be padded. docs/formats.md has the rule in words.
void choose_gains(const GainTable& table, const KeySpread& spread, std::span<std::byte> codes);

/// The same from the keys themselves, [tokens][dim]. Returns the mean of the near keys, before any gains. Unless
/// `is_centred`, all means count as zero.
std::vector<double> choose_gains(const GainTable& table, std::span<const std::vector<double>> keys, bool is_centred,
                                 std::span<std::byte> codes);

/// Multiplies each channel by its gain to the power of `power`, which is 1 or -1.
void apply_gains(const GainTable& table, const std::byte* codes, int power, std::span<double> key);

}  // namespace longfold::core
