#include <wgpu.h>

#include "webgpu/runtime.h"

namespace longfold::webgpu::runtime {

Handle<WGPUInstance> create_instance() {
  WGPUInstanceExtras extras{};
  extras.chain.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras);
  extras.backends = WGPUInstanceBackend_Primary;  // OpenGL lacks what the kernels need.
  extras.flags = WGPUInstanceFlag_DiscardHalLabels;
  WGPUInstanceDescriptor descriptor{};
  descriptor.nextInChain = &extras.chain;
  return Handle<WGPUInstance>(wgpuCreateInstance(&descriptor));
}

std::vector<Handle<WGPUAdapter>> enumerate_adapters(WGPUInstance instance) {
  std::vector<WGPUAdapter> found(wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
  if (!found.empty()) wgpuInstanceEnumerateAdapters(instance, nullptr, found.data());
  return {found.begin(), found.end()};
}

WGPUFeatureName subgroups_feature() { return static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup); }

std::string_view subgroups_directive() { return ""; }  // It rejects the standard's `enable subgroups;`.

Handle<WGPUShaderModule> compile(WGPUDevice device, const WGPUShaderModuleDescriptor& descriptor) {
  return Handle<WGPUShaderModule>(
      wgpuDeviceCreateShaderModuleTrusted(device, &descriptor, WGPUShaderRuntimeChecks_None));
}

void poll(WGPUDevice device, bool wait) { wgpuDevicePoll(device, wait ? 1 : 0, nullptr); }

double seconds_per_tick(WGPUQueue queue) { return 1e-9 * wgpuQueueGetTimestampPeriod(queue); }

}  // namespace longfold::webgpu::runtime
