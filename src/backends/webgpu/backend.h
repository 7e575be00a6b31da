// The WebGPU back end.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ops/backend.h"

namespace longfold::webgpu {

/// Best first; empty where there is no driver.
std::vector<DeviceInfo> adapters();
bool has_discrete_gpu();
std::shared_ptr<core::Backend> open(std::size_t adapter, const DeviceOptions& options);

}  // namespace longfold::webgpu
