#include "stopwatch.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

namespace longfold::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kRoundSeconds = 0.01;
constexpr double kMostCallsPerRound = 24;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

}  // namespace

Stopwatch::Stopwatch(Device device, Job job)
    : device_(std::move(device)), job_(std::move(job)), calls_(job_.calls_per_round.value_or(1)) {
  // A GPU stays at its idle clock through short bursts.
  const double warm_up = device_.info().backend == "cpu" || device_.info().is_software ? 0.2 : 2;
  for (const Clock::time_point start = Clock::now(); seconds_since(start) < warm_up;) {
    const double enough = std::min(std::ceil(kRoundSeconds / round().device), kMostCallsPerRound);
    calls_ = job_.calls_per_round.value_or(static_cast<int>(enough));
  }
}

Stopwatch::Seconds Stopwatch::round() {
  job_.before_round();
  double host = 0;
  const double device = device_.time([&] {
    const Clock::time_point start = Clock::now();
    for (int call = 0; call < calls_; ++call) job_.call(std::exchange(next_copy_, (next_copy_ + 1) % job_.copies));
    host = seconds_since(start);
  });
  return {device / calls_, host / calls_};
}

}  // namespace longfold::bench
