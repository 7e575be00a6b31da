// The CUDA back end.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ops/backend.h"

namespace longfold::cuda {

/// Those of Ampere or newer; empty where there is no driver.
const std::vector<DeviceInfo>& gpus();
std::shared_ptr<core::Backend> open(std::size_t ordinal, const DeviceOptions& options);

}  // namespace longfold::cuda
