#include <wgpu.h>

#include "backends/webgpu/runtime/runtime.h"

namespace longfold::webgpu::runtime {

namespace {

template <typename Extras, typename Extended>
std::shared_ptr<Extras> extend(Extended& extended, WGPUNativeSType type) {
  auto extras = std::make_shared<Extras>();
  extras->chain.sType = static_cast<WGPUSType>(type);
  extended.nextInChain = &extras->chain;
  return extras;
}

}  // namespace

Handle<WGPUInstance> create_instance() {
  WGPUInstanceDescriptor descriptor{};
  const auto extras = extend<WGPUInstanceExtras>(descriptor, WGPUSType_InstanceExtras);
  extras->backends = WGPUInstanceBackend_Primary;  // OpenGL lacks what the kernels need.
  extras->flags = WGPUInstanceFlag_DiscardHalLabels;
  return Handle<WGPUInstance>(wgpuCreateInstance(&descriptor));
}

std::vector<Handle<WGPUAdapter>> enumerate_adapters(WGPUInstance instance) {
  std::vector<WGPUAdapter> found(wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
  if (!found.empty()) wgpuInstanceEnumerateAdapters(instance, nullptr, found.data());
  return {found.begin(), found.end()};
}

WGPUFeatureName subgroups_feature() { return static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup); }

std::string_view subgroups_directive() { return ""; }  // It rejects the standard's `enable subgroups;`.

std::vector<WGPUFeatureName> binding_array_features() {
  std::vector<WGPUFeatureName> features;
  for (const WGPUNativeFeature feature :
       {WGPUNativeFeature_BufferBindingArray, WGPUNativeFeature_StorageResourceBindingArray,
        WGPUNativeFeature_SampledTextureAndStorageBufferArrayNonUniformIndexing,
        WGPUNativeFeature_PartiallyBoundBindingArray}) {
    features.push_back(static_cast<WGPUFeatureName>(feature));
  }
  return features;
}

std::uint32_t binding_array_limit(WGPUDevice device) {
  WGPULimits limits = WGPU_LIMITS_INIT;
  const auto extras = extend<WGPUNativeLimits>(limits, WGPUSType_NativeLimits);
  wgpuDeviceGetLimits(device, &limits);
  return extras->maxBindingArrayElementsPerShaderStage;
}

Extension allow_binding_arrays(WGPULimits& limits, std::uint32_t buffers) {
  auto extras = extend<WGPUNativeLimits>(limits, WGPUSType_NativeLimits);
  extras->maxNonSamplerBindings = WGPU_LIMIT_U32_UNDEFINED;
  extras->maxBindingArrayElementsPerShaderStage = buffers;
  return extras;
}

Extension declare_binding_array(WGPUBindGroupLayoutEntry& entry, std::uint32_t buffers) {
  auto extras = extend<WGPUBindGroupLayoutEntryExtras>(entry, WGPUSType_BindGroupLayoutEntryExtras);
  extras->count = buffers;
  entry.bindingArraySize = buffers;
  return extras;
}

Extension fill_binding_array(WGPUBindGroupEntry& entry, std::span<const WGPUBuffer> buffers) {
  auto extras = extend<WGPUBindGroupEntryExtras>(entry, WGPUSType_BindGroupEntryExtras);
  extras->buffers = buffers.data();
  extras->bufferCount = buffers.size();
  entry.size = 0;  // Here that means the whole of each buffer, and WGPU_WHOLE_SIZE does not.
  return extras;
}

Handle<WGPUShaderModule> compile(WGPUDevice device, const WGPUShaderModuleDescriptor& descriptor) {
  return Handle<WGPUShaderModule>(
      wgpuDeviceCreateShaderModuleTrusted(device, &descriptor, WGPUShaderRuntimeChecks_None));
}

bool is_browser() { return false; }

void poll(WGPUDevice device) { wgpuDevicePoll(device, 0, nullptr); }

double seconds_per_tick(WGPUQueue queue) { return 1e-9 * wgpuQueueGetTimestampPeriod(queue); }

}  // namespace longfold::webgpu::runtime
