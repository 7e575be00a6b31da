// What a build without CUDA has in place of the rest of this folder.
#include "backends/cuda/backend.h"
#include "backends/cuda/framework.h"
#include "longfold/cuda.h"
#include "longfold/error.h"

namespace longfold::cuda {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("device 'cuda': this build has no CUDA back end; build Longfold again with LONGFOLD_CUDA=ON");
}

}  // namespace

const std::vector<DeviceInfo>& gpus() {
  static const std::vector<DeviceInfo> none;
  return none;
}

std::shared_ptr<core::Backend> open(std::size_t /*ordinal*/, const DeviceOptions& /*options*/) { refuse(); }
// NOLINTNEXTLINE(performance-unnecessary-value-param)
Tensor view(const Device& /*device*/, const void* /*data*/, DType /*dtype*/, Shape /*shape*/, Shape /*strides*/) {
  refuse();
}
void* data(const Tensor& /*tensor*/) { refuse(); }
void use_framework(const Framework& /*framework*/) {}
void* framework_owner(const Tensor& /*tensor*/) { return nullptr; }
void use_stream(int /*ordinal*/, void* /*stream*/) { refuse(); }

}  // namespace longfold::cuda
