// What a build with LONGFOLD_WEBGPU=OFF has in place of the rest of this folder.
#include "backends/webgpu/backend.h"
#include "longfold/error.h"
#include "longfold/webgpu.h"

namespace longfold::webgpu {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("device 'webgpu': this build has no WebGPU back end; build Longfold with LONGFOLD_WEBGPU=ON");
}

}  // namespace

std::vector<DeviceInfo> adapters() { return {}; }
bool has_discrete_gpu() { return false; }
std::shared_ptr<core::Backend> open(std::size_t /*adapter*/, const DeviceOptions& /*options*/) { refuse(); }
Device adopt(WGPUAdapter /*adapter*/, WGPUDevice /*device*/, const DeviceOptions& /*options*/) { refuse(); }
// NOLINTNEXTLINE(performance-unnecessary-value-param)
Tensor view(const Device& /*device*/, WGPUBuffer /*buffer*/, DType /*dtype*/, Shape /*shape*/, Shape /*strides*/,
            std::int64_t /*offset*/) {
  refuse();
}
WGPUBuffer buffer(const Tensor& /*tensor*/) { refuse(); }
void record(const Device& /*device*/, WGPUCommandEncoder /*encoder*/, const std::function<void()>& /*calls*/) {
  refuse();
}

}  // namespace longfold::webgpu
