// Threads do not survive fork(), so neither do OpenMP's pool or a GPU's driver.
#pragma once

#include <unistd.h>

namespace longfold::core {

/// Remembers the process that made it.
class ProcessMark {
 public:
  bool is_in_forked_child() const { return getpid() != process_; }

 private:
  pid_t process_ = getpid();
};

}  // namespace longfold::core
