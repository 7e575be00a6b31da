// WebGPU's instance, adapters and devices.
#include <algorithm>
#include <limits>
#include <span>
#include <stdexcept>

#include "forwarding.h"
#include "objects.h"

using longfold::browser::ask;
using longfold::browser::Json;

namespace {

const Json& browser_adapter() {
  static const Json description = ask("describeAdapter");
  return description;
}

/// The browser's name of a feature that is forwarded, and otherwise nothing.
std::string_view feature_name(WGPUFeatureName feature) {
  if (feature == WGPUFeatureName_ShaderF16) return "shader-f16";
  const bool is_subgroups = feature == WGPUFeatureName_Subgroups || feature == int{WGPUNativeFeature_Subgroup};
  return is_subgroups ? "subgroups" : "";
}

/// Calls `visit(name, value)` for each limit that concerns compute shaders.
void for_each_limit(auto& limits, const auto& visit) {
  visit("maxBufferSize", limits.maxBufferSize);
  visit("maxStorageBufferBindingSize", limits.maxStorageBufferBindingSize);
  visit("maxUniformBufferBindingSize", limits.maxUniformBufferBindingSize);
  visit("maxStorageBuffersPerShaderStage", limits.maxStorageBuffersPerShaderStage);
  visit("maxComputeWorkgroupStorageSize", limits.maxComputeWorkgroupStorageSize);
  visit("maxComputeInvocationsPerWorkgroup", limits.maxComputeInvocationsPerWorkgroup);
  visit("maxComputeWorkgroupSizeX", limits.maxComputeWorkgroupSizeX);
  visit("maxComputeWorkgroupsPerDimension", limits.maxComputeWorkgroupsPerDimension);
}

std::vector<std::string_view> required_features(const WGPUDeviceDescriptor& descriptor) {
  std::vector<std::string_view> names;
  for (const WGPUFeatureName feature : std::span(descriptor.requiredFeatures, descriptor.requiredFeatureCount))
    names.push_back(feature_name(feature));
  return names;
}

Json to_json(const WGPUDeviceDescriptor& descriptor) {
  Json limits = Json::object();
  if (descriptor.requiredLimits != nullptr) {
    for_each_limit(*descriptor.requiredLimits, [&]<typename T>(const char* name, T value) {
      if (value != std::numeric_limits<T>::max()) limits[name] = value;  // Which stands for the default.
    });
  }
  return {{"requiredFeatures", required_features(descriptor)}, {"requiredLimits", limits}};
}

WGPUStringView to_view(std::string_view text) { return {text.data(), text.size()}; }

[[noreturn]] void refuse_adoption() { throw std::logic_error("no test adopts a device of the browser's"); }
[[noreturn]] void refuse_timestamps() { throw std::logic_error("timestamp queries were not offered"); }

}  // namespace

WGPUDeviceImpl::WGPUDeviceImpl(const WGPUAdapterImpl& adapter, const WGPUDeviceDescriptor& descriptor)
    : PageObject(nullptr, "requestDevice", {to_json(descriptor)}),
      only_compiles(adapter.only_compiles),
      has_subgroups(std::ranges::count(required_features(descriptor), "subgroups") != 0),
      on_error(descriptor.uncapturedErrorCallbackInfo) {}

void WGPUDeviceImpl::report_errors() { report(ask("takeErrors", {reference()})); }

void WGPUDeviceImpl::report(const std::string& message) {
  if (message.empty()) return;
  WGPUDevice self = this;
  on_error.callback(&self, WGPUErrorType_Validation, to_view(message), on_error.userdata1, on_error.userdata2);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the headers' are in camel case.

WGPUInstance wgpuCreateInstance(const WGPUInstanceDescriptor*) { return new WGPUInstanceImpl; }

size_t wgpuInstanceEnumerateAdapters(WGPUInstance, const WGPUInstanceEnumerateAdapterOptions*, WGPUAdapter* adapters) {
  if (adapters != nullptr) {
    static WGPUAdapterImpl running{.only_compiles = false};
    static WGPUAdapterImpl compiling{.only_compiles = true};
    adapters[0] = &running;
    adapters[1] = &compiling;
  }
  return 2;
}

WGPUStatus wgpuAdapterGetInfo(WGPUAdapter adapter, WGPUAdapterInfo* info) {
  const bool poses = adapter->only_compiles;
  info->device = to_view(poses ? longfold::browser::kCompilingAdapter : longfold::browser::kRunningAdapter);
  info->adapterType = poses ? WGPUAdapterType_DiscreteGPU : WGPUAdapterType_CPU;
  info->subgroupMinSize = poses ? 32 : browser_adapter().at("subgroupMinSize").get<std::uint32_t>();
  info->subgroupMaxSize = info->subgroupMinSize;
  return WGPUStatus_Success;
}

void wgpuAdapterInfoFreeMembers(WGPUAdapterInfo) {}

WGPUStatus wgpuAdapterGetLimits(WGPUAdapter, WGPULimits* limits) {
  for_each_limit(*limits, [](const char* name, auto& value) { browser_adapter().at("limits").at(name).get_to(value); });
  return WGPUStatus_Success;
}

WGPUBool wgpuAdapterHasFeature(WGPUAdapter, WGPUFeatureName feature) {
  const Json& offered = browser_adapter().at("features");
  return std::count(offered.begin(), offered.end(), Json(feature_name(feature)));
}

WGPUFuture wgpuAdapterRequestDevice(WGPUAdapter adapter, const WGPUDeviceDescriptor* descriptor,
                                    WGPURequestDeviceCallbackInfo done) {
  done.callback(WGPURequestDeviceStatus_Success, new WGPUDeviceImpl(*adapter, *descriptor), {}, done.userdata1,
                done.userdata2);
  return {};
}

WGPUQueue wgpuDeviceGetQueue(WGPUDevice device) {
  return new WGPUQueueImpl{{nullptr, "queueOf", {device->reference()}}, device->only_compiles};
}

WGPUBool wgpuDevicePoll(WGPUDevice device, WGPUBool, const WGPUSubmissionIndex*) {
  device->report_errors();
  return WGPU_TRUE;
}

void wgpuInstanceRelease(WGPUInstance instance) { delete instance; }
void wgpuAdapterAddRef(WGPUAdapter) {}
void wgpuAdapterRelease(WGPUAdapter) {}
void wgpuDeviceRelease(WGPUDevice device) { delete device; }
void wgpuQueueRelease(WGPUQueue queue) { delete queue; }

void wgpuBufferAddRef(WGPUBuffer) { refuse_adoption(); }
void wgpuDeviceAddRef(WGPUDevice) { refuse_adoption(); }
WGPUStatus wgpuDeviceGetLimits(WGPUDevice, WGPULimits*) { refuse_adoption(); }
WGPUBool wgpuDeviceHasFeature(WGPUDevice, WGPUFeatureName) { refuse_adoption(); }
WGPUFuture wgpuDevicePopErrorScope(WGPUDevice, WGPUPopErrorScopeCallbackInfo) { refuse_adoption(); }
void wgpuDevicePushErrorScope(WGPUDevice, WGPUErrorFilter) { refuse_adoption(); }

WGPUQuerySet wgpuDeviceCreateQuerySet(WGPUDevice, const WGPUQuerySetDescriptor*) { refuse_timestamps(); }
void wgpuCommandEncoderResolveQuerySet(WGPUCommandEncoder, WGPUQuerySet, uint32_t, uint32_t, WGPUBuffer, uint64_t) {
  refuse_timestamps();
}
float wgpuQueueGetTimestampPeriod(WGPUQueue) { refuse_timestamps(); }
void wgpuQuerySetRelease(WGPUQuerySet) { refuse_timestamps(); }

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
