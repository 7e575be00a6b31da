// The tests replace `operator new`, to count what is alive and to make an allocation fail.
#pragma once

#include <cstdint>

namespace longfold::test {

/// The bytes from `new` that this thread has taken, less those that it has given back.
std::int64_t live_heap_bytes();

/// While it lives, this thread's allocation after the next `successes` fails, once.
class FailingAllocation {
 public:
  explicit FailingAllocation(std::int64_t successes);
  FailingAllocation(const FailingAllocation&) = delete;
  FailingAllocation& operator=(const FailingAllocation&) = delete;
  ~FailingAllocation();
};

}  // namespace longfold::test
