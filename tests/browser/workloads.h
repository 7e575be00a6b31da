// Calls of the public API that between them make the library compose every kind of shader.
#pragma once

#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "longfold/device.h"
#include "longfold/tensor.h"

namespace longfold::browser {

struct Workload {
  std::string name;
  /// Makes the calls on a device, always with the same inputs, and returns their results.
  std::function<std::vector<Tensor>(const Device&)> run;
  /// If set, the browser runs it too, and each result must be within this relative error of the reference's.
  std::optional<double> tolerance{};
};

inline std::ostream& operator<<(std::ostream& stream, const Workload& workload) { return stream << workload.name; }

std::vector<Workload> workloads();

}  // namespace longfold::browser
