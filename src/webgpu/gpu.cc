#include "webgpu/gpu.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "webgpu/runtime.h"

namespace longfold::webgpu {
namespace {

constexpr std::size_t kDefaultBindingBytes = std::size_t{128} << 20;
/// Kernels index 16-bit elements with 32 bits, and drivers turn those into signed byte offsets.
constexpr std::size_t kLargestBufferBytes = std::size_t{1} << 30;
constexpr std::size_t kSmallestBufferLimit = std::size_t{1} << 20;

int rank_of(WGPUAdapterType type) {
  if (type == WGPUAdapterType_DiscreteGPU) return 0;
  if (type == WGPUAdapterType_IntegratedGPU) return 1;
  return type == WGPUAdapterType_CPU ? 3 : 2;
}

struct Instance {
  Instance() : handle(runtime::create_instance()) {
    if (!handle) return;
    for (Handle<WGPUAdapter>& adapter : runtime::enumerate_adapters(handle.get())) {
      WGPUAdapterInfo info = WGPU_ADAPTER_INFO_INIT;
      if (wgpuAdapterGetInfo(adapter.get(), &info) != WGPUStatus_Success) continue;
      adapters.push_back({std::move(adapter),
                          {"", "webgpu", to_string(info.device), info.adapterType == WGPUAdapterType_CPU},
                          info.adapterType,
                          static_cast<int>(info.subgroupMinSize)});
      wgpuAdapterInfoFreeMembers(info);
    }
    std::ranges::stable_sort(adapters, {}, [](const Adapter& adapter) { return rank_of(adapter.type); });
    for (std::size_t index = 0; index < adapters.size(); ++index)
      adapters[index].info.id = core::text("webgpu:", index);
  }

  Handle<WGPUInstance> handle;
  std::vector<Adapter> adapters;
};

std::size_t buffer_limit(const Adapter& adapter, const DeviceOptions& options) {
  WGPULimits offered = WGPU_LIMITS_INIT;
  wgpuAdapterGetLimits(adapter.handle.get(), &offered);
  const std::size_t asked = options.max_buffer_bytes.value_or(kLargestBufferBytes);
  core::require(asked >= kSmallestBufferLimit, "Device: max_buffer_bytes must be at least ", kSmallestBufferLimit,
                " on WebGPU, not ", asked);
  return std::min<std::size_t>({asked, options.portable ? kDefaultBindingBytes : kLargestBufferBytes,
                                offered.maxStorageBufferBindingSize, offered.maxBufferSize}) /
         256 * 256;
}

}  // namespace

const std::vector<Adapter>& all_adapters() {
  static const auto* instance = new Instance();  // Never destroyed: at exit, the driver may be gone first.
  return instance->adapters;
}

Gpu::Gpu(const Adapter& adapter, const DeviceOptions& options)
    : name_(core::text(adapter.info.id, " (", adapter.info.name, ")")) {
  std::vector<WGPUFeatureName> features;
  const auto request = [&](WGPUFeatureName feature) {
    const bool granted = !options.portable && wgpuAdapterHasFeature(adapter.handle.get(), feature) != 0;
    if (granted) features.push_back(feature);
    return granted;
  };
  const bool has_subgroups = adapter.min_subgroup_size >= 4 && request(runtime::subgroups_feature());
  capabilities_ = {.max_buffer_bytes = buffer_limit(adapter, options),
                   .min_subgroup_size = has_subgroups ? adapter.min_subgroup_size : 0,
                   .has_timestamps = request(WGPUFeatureName_TimestampQuery),
                   .is_discrete = adapter.type == WGPUAdapterType_DiscreteGPU};

  WGPULimits limits = WGPU_LIMITS_INIT;
  limits.maxStorageBufferBindingSize = capabilities_.max_buffer_bytes;
  limits.maxBufferSize = std::max(capabilities_.max_buffer_bytes, 2 * kDefaultBindingBytes);
  WGPUDeviceDescriptor descriptor = WGPU_DEVICE_DESCRIPTOR_INIT;
  descriptor.requiredFeatureCount = features.size();
  descriptor.requiredFeatures = features.data();
  descriptor.requiredLimits = &limits;
  descriptor.deviceLostCallbackInfo = {nullptr, WGPUCallbackMode_AllowSpontaneous,
                                       [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView message, void* self,
                                          void*) { static_cast<Gpu*>(self)->mark_lost(to_string(message)); },
                                       this, nullptr};
  descriptor.uncapturedErrorCallbackInfo = {
      nullptr,
      [](const WGPUDevice*, WGPUErrorType type, WGPUStringView message, void* self, void*) {
        static_cast<Gpu*>(self)->record_error(type, message);
      },
      this, nullptr};
  const auto on_device = [](WGPURequestDeviceStatus, WGPUDevice device, WGPUStringView message, void* self, void*) {
    static_cast<Gpu*>(self)->device_.reset(device);
    static_cast<Gpu*>(self)->error_message_ = to_string(message);
  };
  wgpuAdapterRequestDevice(adapter.handle.get(), &descriptor,
                           {nullptr, WGPUCallbackMode_AllowSpontaneous, on_device, this, nullptr});
  if (!device_) throw DeviceError(core::text(name_, " could not be opened: ", error_message_));
  queue_.reset(wgpuDeviceGetQueue(device()));
}

void Gpu::record_error(WGPUErrorType type, WGPUStringView message) {
  const std::scoped_lock lock(error_mutex_);
  if (error_type_ != WGPUErrorType_NoError) return;
  error_type_ = type;
  error_message_ = to_string(message);
}

void Gpu::mark_lost(std::string_view reason) {
  const std::scoped_lock lock(error_mutex_);
  if (lost_reason_.empty()) lost_reason_ = reason.empty() ? "no reason was given" : reason;
}

void Gpu::check(std::string_view doing) {
  const std::scoped_lock lock(error_mutex_);
  if (!lost_reason_.empty()) throw DeviceError(core::text(name_, " is lost, with all that it held: ", lost_reason_));
  const WGPUErrorType type = std::exchange(error_type_, WGPUErrorType_NoError);
  if (type == WGPUErrorType_OutOfMemory) throw OutOfMemory(core::text(name_, " ran out of memory while ", doing));
  if (type != WGPUErrorType_NoError)
    throw DeviceError(core::text(name_, " failed while ", doing, ": ", error_message_));
}

Handle<WGPUBuffer> Gpu::create_buffer(std::size_t bytes, WGPUBufferUsage usage) {
  WGPUBufferDescriptor descriptor = WGPU_BUFFER_DESCRIPTOR_INIT;
  descriptor.size = bytes;
  descriptor.usage = usage;
  Handle<WGPUBuffer> buffer(wgpuDeviceCreateBuffer(device(), &descriptor));
  check(core::text("allocating ", bytes, " bytes"));
  return buffer;
}

}  // namespace longfold::webgpu
