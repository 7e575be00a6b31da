// Cuts a call to attention into tasks, for threads that the caller brings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/attention/attend_task.h"
#include "backends/cpu/runtime/scratch.h"

namespace longfold::cpu {

/// Keeps its memory from one call to the next.
class AttendPlan {
 public:
  using Kernel = void (*)(const core::AttendCall&, const AttendTask&, float* partials, std::size_t stride);

  /// `call` must outlive the tasks. `foreign` is empty, or has an entry for each item.
  void make(const core::AttendCall& call, Kernel kernel, int threads, std::span<const ForeignRows> foreign = {});

  std::int64_t tasks() const { return std::ssize(tiles_) * splits_; }
  /// A rough count of multiply-adds.
  std::int64_t work() const { return work_; }
  /// Any thread may run any task, once. The results are whole when all have returned, and do not depend on their order.
  void run(std::int64_t index);

 private:
  const core::AttendCall* call_ = nullptr;
  Kernel kernel_ = nullptr;
  std::vector<AttendTask> tiles_;
  int splits_ = 1;
  std::int64_t work_ = 0;
  std::size_t stride_ = 0;     ///< Floats in the partial result of one head,
  int most_heads_ = 1;         ///< of which a task has room for this many.
  float* partials_ = nullptr;  ///< [tile][split][head][stride], if there are splits.
  std::vector<int> finished_;  ///< Splits of each tile; the last one joins them.
  Scratch<float> scratch_;
};

}  // namespace longfold::cpu
