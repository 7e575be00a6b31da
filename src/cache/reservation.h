// The pages for the next steps of one layer of a sequence, set aside so that a device can take them without the host.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/page_table.h"
#include "ops/replay.h"

namespace longfold::core {

/// No page is used twice, and no token is overwritten, so the table may be read and forked between replays.
class Reservation {
 public:
  static constexpr int kMaxSteps = 1 << 16;

  Reservation(const Layer& layer, const PageTable& table, int steps);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  /// Later replays do nothing but set the fault flag.
  ~Reservation();

  /// From now on, replays may take steps.
  ReplayedSequence hand_out();
  /// Brings the table to where the replays have got.
  void catch_up(PageTable& table);

 private:
  /// How many of `hot_` have aged after so many steps.
  std::size_t aged_after(int steps) const;
  Stretch stretch_from(int step) const;

  const Layer& layer_;
  std::shared_ptr<Backend> backend_;  ///< For the destructor, which may run after the layer's.
  std::int64_t start_;
  int steps_;
  /// Every page that a step will see, as if it were full.
  std::vector<Span> prefix_;
  std::vector<Span> cold_;
  std::vector<Span> hot_;
  std::size_t cold_at_start_ = 0;

  std::shared_ptr<Buffer> counter_;
  bool is_handed_out_ = false;
  int steps_seen_ = 0;
};

}  // namespace longfold::core
