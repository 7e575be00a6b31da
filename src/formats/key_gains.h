// The gains of a page of keys, which keep a few large channels from filling the grid.
//
// A rotation spreads the rounding noise of a vector evenly, in proportion to its norm. One large channel would thus
// drown all the others. So each head of a page lists its largest channels with a gain for each, and holds its keys
// divided by these. They come from the page's own tokens alone, so it does not matter who shares it.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

namespace longfold::core {

constexpr int kMaxGainSlots = 16;
/// A gain brings a channel's variance down to this many times the median channel's. Queries tend to be large where keys
/// are, and a gain makes their product noisier, so it does not go all the way.
constexpr float kGainLevel = 2;
/// A channel gets a gain if its variance is over this many times that level. Ordinary keys stay below.
constexpr float kGainThreshold = 6;
/// A page's mean is rounded to bf16, which leaves up to this share of its square for the codes to hold.
constexpr float kMeanRounding = 0x1p-16F;

/// The length of a head's list. It is a multiple of 16 bytes.
constexpr int gain_slots(int dim) { return dim < 128 ? kMaxGainSlots / 2 : kMaxGainSlots; }

/// An entry of the list. Those in use come first, from the largest channel down, and the others are zero.
struct Gain {
  static constexpr int kChannelBits = 10;
  static constexpr int kMaxSteps = 63;

  static constexpr Gain of(int channel, int steps) {
    return {static_cast<std::uint16_t>(channel | steps << kChannelBits)};
  }

  constexpr bool is_used() const { return bits != 0; }
  constexpr int channel() const { return bits & ((1 << kChannelBits) - 1); }
  /// Each doubles the variance.
  constexpr int steps() const { return bits >> kChannelBits; }
  double factor() const { return std::exp2(steps() / 2.0); }

  std::uint16_t bits = 0;
};

/// Fills `gains`, of `gain_slots`, from the variance of each channel plus `kMeanRounding` times its squared mean.
///
/// The level is `kGainLevel` times the median variance, or that of the largest channel which finds no slot if that is
/// more. A channel above `kGainThreshold` times the level takes the number of steps that brings it nearest to the
/// level.
void choose_gains(std::span<const double> variances, std::span<Gain> gains);

/// Whether an encoder could have made this list for keys of `dim`.
bool are_valid(std::span<const Gain> gains, int dim);

}  // namespace longfold::core
