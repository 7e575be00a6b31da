// Steps that a device repeats without the host, as a CUDA graph does. A counter on the device says which step is next.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace longfold::core {

/// Consecutive steps of one token each that read the same pages. A step stores its token in `target`, one slot after
/// the step before, and then attends.
struct Stretch {
  int first_step = 0;
  int steps = 0;
  /// As the first step reads them, with its token.
  std::vector<Span> prefix;
  std::span<const Span> cold;
  std::vector<Span> hot;
  const Span* aged = nullptr;  ///< If set, the last step ends by encoding the first hot page into this one.

  const Span& target() const { return hot.empty() ? prefix.back() : hot.back(); }
  std::int64_t position() const { return target().end() - 1; }
};

struct ReplayedSequence {
  std::shared_ptr<Buffer> counter;  ///< An int32: the steps taken.
  std::vector<Stretch> stretches;

  int steps() const { return stretches.back().first_step + stretches.back().steps; }
};

/// A step with no stretch left sets the fault flag to `kNoStepLeft`, touches no page, and outputs zeros.
struct ReplayCall {
  static constexpr std::int32_t kStopped = std::numeric_limits<std::int32_t>::max();  ///< For a counter.
  static constexpr std::int32_t kNoStepLeft = 2;

  const PageFormat& exact;
  const PageFormat& cold;
  const Tensor& keys;  ///< A token for each sequence, in the type of the exact pages.
  const Tensor& values;
  std::span<const ReplayedSequence> sequences;
  AttendCall attend;  ///< An item for each sequence, without runs.
  std::shared_ptr<Buffer> fault_flag;

  std::vector<Run> runs(const Stretch& stretch) const {
    std::vector<Run> all{{&exact, stretch.prefix}, {&cold, stretch.cold}, {&exact, stretch.hot}};
    std::erase_if(all, [](const Run& run) { return run.spans.empty(); });
    return all;
  }
};

class Replayer {
 public:
  Replayer() = default;
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;
  virtual ~Replayer() = default;

  /// Whether this thread's work is being captured.
  virtual bool is_capturing() = 0;
  /// The counters, the flag and the results then live as long as the capture can be replayed. The pages need not.
  virtual void capture(const ReplayCall& call) = 0;
  /// Both wait for all work on the device, since nothing tells where the replays run.
  virtual int read_counter(Buffer& counter) = 0;
  virtual void stop_counter(Buffer& counter) noexcept = 0;
};

}  // namespace longfold::core
