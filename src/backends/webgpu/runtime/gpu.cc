#include "backends/webgpu/runtime/gpu.h"

#include <algorithm>
#include <array>
#include <functional>
#include <thread>
#include <utility>

#include "backends/webgpu/runtime/runtime.h"
#include "common/process.h"
#include "common/text.h"

namespace longfold::webgpu {
namespace {

constexpr std::uint32_t kSlabsInArray = 64;
constexpr std::uint32_t kStorageBuffers = 8;
constexpr std::uint32_t kWorkgroupThreads = 256;
constexpr std::uint32_t kDefaultWorkgroupBytes = 16 << 10;
/// With more, a multiprocessor of an H100 runs two workgroups at once instead of three.
constexpr std::uint32_t kMostWorkgroupBytes = 20 << 10;
constexpr std::size_t kDefaultBindingBytes = std::size_t{128} << 20;
/// Kernels index 16-bit elements with 32 bits, and drivers turn those into signed byte offsets.
constexpr std::size_t kLargestBufferBytes = std::size_t{1} << 30;
constexpr std::size_t kSmallestBufferLimit = std::size_t{1} << 20;
constexpr std::array kErrorFilters{WGPUErrorFilter_Validation, WGPUErrorFilter_OutOfMemory};

int rank_of(WGPUAdapterType type) {
  if (type == WGPUAdapterType_DiscreteGPU) return 0;
  if (type == WGPUAdapterType_IntegratedGPU) return 1;
  return type == WGPUAdapterType_CPU ? 3 : 2;
}

struct Instance {
  Instance() : handle(runtime::create_instance()) {
    if (!handle) return;
    for (const Handle<WGPUAdapter>& found : runtime::enumerate_adapters(handle.get())) {
      std::optional<Adapter> adapter = describe(found.get());
      if (!adapter) continue;
      const auto place = std::ranges::upper_bound(adapters, rank_of(adapter->type), {},
                                                  [](const Adapter& known) { return rank_of(known.type); });
      adapters.insert(place, std::move(*adapter));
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
  return std::min<std::uint64_t>({asked, options.portable ? kDefaultBindingBytes : kLargestBufferBytes,
                                  offered.maxStorageBufferBindingSize, offered.maxBufferSize}) /
         256 * 256;
}

/// `grants` tells whether the device has, or will have, all of some features.
Capabilities capabilities_of(const Adapter& adapter, const DeviceOptions& options, const WGPULimits& limits,
                             const std::function<bool(const std::vector<WGPUFeatureName>&)>& grants) {
  const bool is_discrete = adapter.type == WGPUAdapterType_DiscreteGPU;
  // Half a second at 250 billion multiply-adds a second for a discrete GPU, and at 16 billion for any other.
  const std::int64_t work = options.max_work_per_submit.value_or(std::int64_t{1} << (is_discrete ? 37 : 33));
  core::require(work > 0, "Device: max_work_per_submit must be positive, not ", work);
  return {.max_buffer_bytes = buffer_limit(limits, options),
          .workgroup_bytes = std::min(limits.maxComputeWorkgroupStorageSize,
                                      options.portable ? kDefaultWorkgroupBytes : kMostWorkgroupBytes),
          .slabs_per_dispatch = !options.portable && grants(runtime::binding_array_features()) ? kSlabsInArray : 1,
          .has_subgroups = !options.portable && grants({runtime::subgroups_feature()}),
          .has_warps = adapter.vendor == kNvidia,
          .has_timestamps = !options.portable && grants({WGPUFeatureName_TimestampQuery}),
          .work_per_submit = work,
          .multiprocessors = is_discrete ? 132 : 32};
}

const Instance& instance() {
  static const auto* const only = new Instance();  // Never destroyed: at exit, the driver may be gone first.
  return *only;
}

}  // namespace

std::optional<Adapter> describe(WGPUAdapter adapter) {
  WGPUAdapterInfo info = WGPU_ADAPTER_INFO_INIT;
  if (wgpuAdapterGetInfo(adapter, &info) != WGPUStatus_Success) return std::nullopt;
  wgpuAdapterAddRef(adapter);
  Adapter described{Handle<WGPUAdapter>(adapter),
                    {"webgpu:adopted", "webgpu", to_string(info.device), info.adapterType == WGPUAdapterType_CPU},
                    info.adapterType,
                    info.vendorID};
  wgpuAdapterInfoFreeMembers(info);
  return described;
}

const std::vector<Adapter>& all_adapters() { return instance().adapters; }

void require_own_process() {
  if (instance().creator.is_in_forked_child()) {
    throw DeviceError(
        "WebGPU cannot be used in a process that was forked after it started; use the 'spawn' start method");
  }
}

Gpu::Gpu(const Adapter& adapter, const DeviceOptions& options, WGPUDevice adopted)
    : name_(core::text(adapter.info.id, " (", adapter.info.name, ")")), is_adopted_(adopted != nullptr) {
  require_own_process();
  if (is_adopted_) {
    adopt(adapter, options, adopted);
  } else {
    open(adapter, options);
  }
  queue_.reset(wgpuDeviceGetQueue(device()));
}

void Gpu::adopt(const Adapter& adapter, const DeviceOptions& options, WGPUDevice adopted) {
  WGPULimits limits = WGPU_LIMITS_INIT;
  wgpuDeviceGetLimits(adopted, &limits);
  const auto require = [&](const char* limit, std::uint64_t given, std::uint64_t needed) {
    if (given < needed) throw DeviceError(core::text(name_, " has a ", limit, " of ", given, ", but needs ", needed));
  };
  require("maxStorageBuffersPerShaderStage", limits.maxStorageBuffersPerShaderStage, kStorageBuffers);
  require("maxComputeInvocationsPerWorkgroup", limits.maxComputeInvocationsPerWorkgroup, kWorkgroupThreads);
  require("maxComputeWorkgroupSizeX", limits.maxComputeWorkgroupSizeX, kWorkgroupThreads);
  require("maxComputeWorkgroupStorageSize", limits.maxComputeWorkgroupStorageSize, kDefaultWorkgroupBytes);
  require("maxStorageBufferBindingSize", limits.maxStorageBufferBindingSize, kSmallestBufferLimit);
  capabilities_ = capabilities_of(adapter, options, limits, [&](const std::vector<WGPUFeatureName>& wanted) {
    return std::ranges::all_of(wanted, [&](WGPUFeatureName name) { return wgpuDeviceHasFeature(adopted, name) != 0; });
  });
  if (runtime::binding_array_limit(adopted) < 2 * kSlabsInArray) capabilities_.slabs_per_dispatch = 1;
  wgpuDeviceAddRef(adopted);
  device_.reset(adopted);
}

void Gpu::open(const Adapter& adapter, const DeviceOptions& options) {
  WGPULimits offered = WGPU_LIMITS_INIT;
  wgpuAdapterGetLimits(adapter.handle.get(), &offered);
  std::vector<WGPUFeatureName> features;
  capabilities_ = capabilities_of(adapter, options, offered, [&](const std::vector<WGPUFeatureName>& wanted) {
    const bool granted = std::ranges::all_of(
        wanted, [&](WGPUFeatureName name) { return wgpuAdapterHasFeature(adapter.handle.get(), name) != 0; });
    if (granted) features.insert(features.end(), wanted.begin(), wanted.end());
    return granted;
  });

  WGPULimits limits = WGPU_LIMITS_INIT;
  limits.maxStorageBuffersPerShaderStage = kStorageBuffers;
  limits.maxComputeWorkgroupStorageSize = capabilities_.workgroup_bytes;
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
}

void Gpu::push_error_scopes() {
  for (const WGPUErrorFilter filter : kErrorFilters) wgpuDevicePushErrorScope(device(), filter);
}

void Gpu::pop_error_scopes() {
  const auto on_popped = [](WGPUPopErrorScopeStatus, WGPUErrorType type, WGPUStringView message, void* self, void*) {
    static_cast<Gpu*>(self)->record_error(type, message);
  };
  for (std::size_t i = 0; i < kErrorFilters.size(); ++i) {
    wgpuDevicePopErrorScope(device(), {nullptr, WGPUCallbackMode_AllowSpontaneous, on_popped, this, nullptr});
  }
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
  if (watches_ > 0) {
    pop_error_scopes();
    push_error_scopes();
  }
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
  const Watch watch(*this);
  WGPUBufferDescriptor descriptor = WGPU_BUFFER_DESCRIPTOR_INIT;
  descriptor.size = bytes;
  descriptor.usage = usage;
  Handle<WGPUBuffer> buffer(wgpuDeviceCreateBuffer(device(), &descriptor));
  check(core::text("allocating ", bytes, " bytes"));
  return buffer;
}

}  // namespace longfold::webgpu
