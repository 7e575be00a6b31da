// Repeats a check on every instruction set that this CPU has.
#pragma once

#include <hwy/targets.h>

#include "support.h"

namespace longfold::test {

/// Calls `check` with the named device: once, or on "cpu" once for each instruction set.
inline void on_each_target(const std::string& device, const std::function<void(const Device&)>& check) {
  if (device != "cpu") {
    check(shared_device(device));
    return;
  }
  struct AllTargetsAfterwards {
    ~AllTargetsAfterwards() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check(shared_device(device));
  }
}

}  // namespace longfold::test
