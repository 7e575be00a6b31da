// Warms a device up with a job, and times rounds of its calls.
#pragma once

#include "job.h"

namespace longfold::bench {

class Stopwatch {
 public:
  Stopwatch(Device device, Job job);

  const Job& job() const { return job_; }

  /// Of one call, as the mean of a round.
  struct Seconds {
    double device;
    double host;  ///< To hand the call over.
  };
  Seconds round();

 private:
  Device device_;
  Job job_;
  int calls_;
  int next_copy_ = 0;
};

}  // namespace longfold::bench
