#include "formats/key_gains.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <numeric>
#include <utility>

#include "formats/format.h"

namespace longfold::core {

void choose_gains(std::span<const double> variances, std::span<Gain> gains) {
  std::ranges::fill(gains, Gain{});
  std::array<int, kMaxDim> storage{};
  const std::span channels(storage.data(), variances.size());
  std::iota(channels.begin(), channels.end(), 0);
  const std::size_t median = channels.size() / 2;
  const std::size_t most = std::min(gains.size(), median);
  const auto ranks_before = [&](int a, int b) { return std::pair(variances[b], a) < std::pair(variances[a], b); };
  const std::span larger_half = channels.first(median);
  std::ranges::nth_element(channels, std::next(channels.begin(), std::ssize(larger_half)), ranks_before);
  std::ranges::partial_sort(larger_half, larger_half.first(std::min(most + 1, median)).end(), ranks_before);

  const double level = std::max(kGainLevel * variances[channels[median]], variances[channels[most]]);
  for (std::size_t rank = 0; rank < most && level > 0; ++rank) {
    const double ratio = variances[channels[rank]] / level;
    if (ratio <= kGainThreshold) break;
    gains[rank] =
        Gain::of(channels[rank], std::min<int>(Gain::kMaxSteps, static_cast<int>(std::lround(std::log2(ratio)))));
  }
}

bool are_valid(std::span<const Gain> gains, int dim) {
  std::bitset<kMaxDim> seen;
  int most_steps = Gain::kMaxSteps;
  for (const Gain gain : gains) {
    if (gain.steps() > most_steps) return false;
    most_steps = gain.steps();
    if (!gain.is_used()) continue;
    if (gain.steps() == 0 || gain.channel() >= dim || seen[gain.channel()]) return false;
    seen[gain.channel()] = true;
  }
  return true;
}

}  // namespace longfold::core
