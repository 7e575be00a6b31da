#include "webgpu/gpu.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/process.h"
#include "core/text.h"
#include "webgpu/runtime.h"

namespace longfold::webgpu {
namespace {

constexpr std::uint32_t kSlabsInArray = 64;
constexpr std::uint32_t kDefaultWorkgroupBytes = 16 << 10;
/// With more, a multiprocessor of an H100 runs two workgroups at once instead of three.
constexpr std::uint32_t kMostWorkgroupBytes = 20 << 10;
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
      const auto place = std::ranges::upper_bound(adapters, rank_of(info.adapterType), {},
                                                  [](const Adapter& known) { return rank_of(known.type); });
      adapters.insert(place, {std::move(adapter),
                              {"", "webgpu", to_string(info.device), info.adapterType == WGPUAdapterType_CPU},
                              info.adapterType});
      wgpuAdapterInfoFreeMembers(info);
    }
    for (std::size_t index = 0; index < adapters.size(); ++index)
      adapters[index].info.id = core::text("webgpu:", index);
  }

  core::ProcessMark creator;
  Handle<WGPUInstance> handle;
  std::vector<Adapter> adapters;
};

std::size_t buffer_limit(const WGPULimits& offered, const DeviceOptions& options) {
  const std::size_t asked = options.max_buffer_bytes.value_or(kLargestBufferBytes);
  core::require(asked >= kSmallestBufferLimit, "Device: max_buffer_bytes must be at least ", kSmallestBufferLimit,
                " on WebGPU, not ", asked);
  return std::min<std::size_t>({asked, options.portable ? kDefaultBindingBytes : kLargestBufferBytes,
                                offered.maxStorageBufferBindingSize, offered.maxBufferSize}) /
         256 * 256;
}

const Instance& instance() {
  static const auto* const only = new Instance();  // Never destroyed: at exit, the driver may be gone first.
  return *only;
}

}  // namespace

const std::vector<Adapter>& all_adapters() { return instance().adapters; }

void require_own_process() {
  if (instance().creator.is_in_forked_child()) {
    throw DeviceError(
        "WebGPU cannot be used in a process that was forked after it started; use the 'spawn' start method");
  }
}

Gpu::Gpu(const Adapter& adapter, const DeviceOptions& options)
    : name_(core::text(adapter.info.id, " (", adapter.info.name, ")")) {
  require_own_process();
  std::vector<WGPUFeatureName> features;
  const auto request = [&](const std::vector<WGPUFeatureName>& wanted) {
    const auto is_offered = [&](WGPUFeatureName name) {
      return wgpuAdapterHasFeature(adapter.handle.get(), name) != 0;
    };
    const bool granted = !options.portable && std::ranges::all_of(wanted, is_offered);
    if (granted) features.insert(features.end(), wanted.begin(), wanted.end());
    return granted;
  };
  WGPULimits offered = WGPU_LIMITS_INIT;
  wgpuAdapterGetLimits(adapter.handle.get(), &offered);
  WGPULimits limits = WGPU_LIMITS_INIT;
  limits.maxStorageBuffersPerShaderStage = 8;
  limits.maxComputeWorkgroupStorageSize =
      std::min(offered.maxComputeWorkgroupStorageSize, options.portable ? kDefaultWorkgroupBytes : kMostWorkgroupBytes);
  const bool is_discrete = adapter.type == WGPUAdapterType_DiscreteGPU;
  capabilities_ = {
      .max_buffer_bytes = buffer_limit(offered, options),
      .workgroup_bytes = limits.maxComputeWorkgroupStorageSize,
      .slabs_per_dispatch = request(runtime::binding_array_features()) ? kSlabsInArray : 1,
      .has_subgroups = request({runtime::subgroups_feature()}),
      .has_timestamps = request({WGPUFeatureName_TimestampQuery}),
      // Half a second at 250 billion multiply-adds a second for a discrete GPU, and at 16 billion for any other.
      .work_per_submit = options.max_work_per_submit.value_or(std::int64_t{1} << (is_discrete ? 37 : 33)),
      .multiprocessors = is_discrete ? 132 : 32};
  core::require(capabilities_.work_per_submit > 0, "Device: max_work_per_submit must be positive, not ",
                capabilities_.work_per_submit);

  const runtime::Extension arrays =
      capabilities_.slabs_per_dispatch > 1 ? runtime::allow_binding_arrays(limits, 2 * kSlabsInArray) : nullptr;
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

const std::byte* Gpu::map(WGPUBuffer buffer, std::size_t bytes, std::chrono::seconds patience) {
  const auto on_mapped = [](WGPUMapAsyncStatus status, WGPUStringView message, void* self, void*) {
    if (status != WGPUMapAsyncStatus_Success)
      static_cast<Gpu*>(self)->mark_lost("mapping failed: " + to_string(message));
    static_cast<Gpu*>(self)->map_is_pending_ = false;
  };
  map_is_pending_ = true;
  wgpuBufferMapAsync(buffer, WGPUMapMode_Read, 0, bytes,
                     {nullptr, WGPUCallbackMode_AllowProcessEvents, on_mapped, this, nullptr});
  const auto start = std::chrono::steady_clock::now();
  for (check("waiting"); map_is_pending_; check("waiting")) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > patience) mark_lost(core::text("it has not answered for ", patience.count(), " seconds"));
    // A decode step is over in less time than a sleep takes.
    if (waited > std::chrono::milliseconds(1))
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 16, std::chrono::milliseconds(5)));
    std::this_thread::yield();
    runtime::poll(device());
  }
  return static_cast<const std::byte*>(wgpuBufferGetConstMappedRange(buffer, 0, bytes));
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
