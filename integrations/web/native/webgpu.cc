// The part of webgpu.h that the library calls, over a browser's WebGPU. What takes a promise there is in src/gpu.ts:
// errors, reading buffers, and the moment at which a buffer may be destroyed.
#include <algorithm>
#include <span>
#include <vector>

#include "backends/webgpu/runtime/gpu.h"
#include "backends/webgpu/runtime/runtime.h"
#include "longfold/error.h"
#include "webgpu_objects.h"

using emscripten::val;

namespace {

struct Counted {
  val object;
  int references = 1;
};

template <typename Impl>
Impl* wrap(val object) {
  return new Impl{{std::move(object)}};
}

template <typename Impl>
void release(Impl* handle) {
  if (--handle->references == 0) delete handle;
}

std::vector<WGPUBuffer> borrowed_buffers;

/// JavaScript's WebGPU takes no BigInt.
double number(std::uint64_t count) { return static_cast<double>(count); }

val object_of(std::initializer_list<std::pair<const char*, val>> members) {
  val object = val::object();
  for (const auto& [name, value] : members) object.set(name, value);
  return object;
}

template <typename T, typename Convert>
val array_of(const T* first, std::size_t count, const Convert& convert) {
  val array = val::array();
  for (const T& entry : std::span(first, count)) array.call<void>("push", convert(entry));
  return array;
}

val view_of(const void* data, std::size_t bytes) {
  return val(emscripten::typed_memory_view(bytes, static_cast<const std::uint8_t*>(data)));
}

[[noreturn]] void refuse() {
  throw longfold::DeviceError("the library has asked a browser for what only a native GPU has");
}

}  // namespace

// The first three hold the `Gpu`.
struct WGPUAdapterImpl : Counted {
  std::string name{};
};
struct WGPUDeviceImpl : Counted {};
struct WGPUQueueImpl : Counted {};
struct WGPUBindGroupImpl : Counted {};
struct WGPUBindGroupLayoutImpl : Counted {};
struct WGPUCommandBufferImpl : Counted {};
struct WGPUCommandEncoderImpl : Counted {};
struct WGPUComputePassEncoderImpl : Counted {};
struct WGPUComputePipelineImpl : Counted {};
struct WGPUPipelineLayoutImpl : Counted {};
struct WGPUShaderModuleImpl : Counted {};
struct WGPUBufferImpl : Counted {
  val owner{};  ///< The `Gpu` that destroys it; undefined for the caller's.
  std::vector<std::byte> mapped{};
};

namespace {

template <typename Impl>
Impl* create(WGPUDevice device, const char* method, const val& descriptor) {
  return wrap<Impl>(device->object["device"].call<val>(method, descriptor));
}

}  // namespace

// Lifetimes.

void wgpuAdapterAddRef(WGPUAdapter adapter) { ++adapter->references; }
void wgpuBufferAddRef(WGPUBuffer buffer) { ++buffer->references; }
void wgpuDeviceAddRef(WGPUDevice device) { ++device->references; }
void wgpuAdapterRelease(WGPUAdapter adapter) { release(adapter); }
void wgpuBindGroupLayoutRelease(WGPUBindGroupLayout layout) { release(layout); }
void wgpuBindGroupRelease(WGPUBindGroup group) { release(group); }
void wgpuCommandBufferRelease(WGPUCommandBuffer commands) { release(commands); }
void wgpuCommandEncoderRelease(WGPUCommandEncoder encoder) { release(encoder); }
void wgpuComputePassEncoderRelease(WGPUComputePassEncoder pass) { release(pass); }
void wgpuComputePipelineRelease(WGPUComputePipeline pipeline) { release(pipeline); }
void wgpuDeviceRelease(WGPUDevice device) { release(device); }
void wgpuPipelineLayoutRelease(WGPUPipelineLayout layout) { release(layout); }
void wgpuQueueRelease(WGPUQueue queue) { release(queue); }
void wgpuShaderModuleRelease(WGPUShaderModule module) { release(module); }

void wgpuBufferRelease(WGPUBuffer buffer) {
  if (--buffer->references > 0) return;
  if (!buffer->owner.isUndefined()) buffer->owner.call<void>("retire", buffer->object);
  std::erase(borrowed_buffers, buffer);
  delete buffer;
}

// The device.

WGPUStatus wgpuAdapterGetInfo(WGPUAdapter adapter, WGPUAdapterInfo* info) {
  adapter->name = adapter->object["name"].as<std::string>();
  info->device = longfold::webgpu::to_wgpu(adapter->name);
  info->vendorID = adapter->object["isNvidia"].isTrue() ? longfold::webgpu::kNvidia : 0;
  info->adapterType = adapter->object["isDiscrete"].isTrue() ? WGPUAdapterType_DiscreteGPU : WGPUAdapterType_Unknown;
  return WGPUStatus_Success;
}

void wgpuAdapterInfoFreeMembers(WGPUAdapterInfo /*info*/) {}

WGPUStatus wgpuDeviceGetLimits(WGPUDevice device, WGPULimits* limits) {
  const val given = device->object["device"]["limits"];
  limits->maxStorageBuffersPerShaderStage = given["maxStorageBuffersPerShaderStage"].as<std::uint32_t>();
  limits->maxComputeInvocationsPerWorkgroup = given["maxComputeInvocationsPerWorkgroup"].as<std::uint32_t>();
  limits->maxComputeWorkgroupSizeX = given["maxComputeWorkgroupSizeX"].as<std::uint32_t>();
  limits->maxComputeWorkgroupStorageSize = given["maxComputeWorkgroupStorageSize"].as<std::uint32_t>();
  limits->maxStorageBufferBindingSize = static_cast<std::uint64_t>(given["maxStorageBufferBindingSize"].as<double>());
  limits->maxBufferSize = static_cast<std::uint64_t>(given["maxBufferSize"].as<double>());
  return WGPUStatus_Success;
}

WGPUBool wgpuDeviceHasFeature(WGPUDevice device, WGPUFeatureName feature) {
  return feature == WGPUFeatureName_Subgroups &&
         device->object["device"]["features"].call<bool>("has", val("subgroups"));
}

WGPUQueue wgpuDeviceGetQueue(WGPUDevice device) { return wrap<WGPUQueueImpl>(device->object); }

// `Gpu` has scopes around the whole call.
void wgpuDevicePushErrorScope(WGPUDevice /*device*/, WGPUErrorFilter /*filter*/) {}
WGPUFuture wgpuDevicePopErrorScope(WGPUDevice /*device*/, WGPUPopErrorScopeCallbackInfo /*callback*/) { return {}; }

// Buffers.

WGPUBuffer wgpuDeviceCreateBuffer(WGPUDevice device, const WGPUBufferDescriptor* descriptor) {
  auto* buffer = wrap<WGPUBufferImpl>(val::undefined());
  buffer->object = device->object.call<val>("createBuffer", number(descriptor->size), number(descriptor->usage));
  buffer->owner = device->object;
  return buffer;
}

std::uint64_t wgpuBufferGetSize(WGPUBuffer buffer) {
  return static_cast<std::uint64_t>(buffer->object["size"].as<double>());
}

WGPUBufferUsage wgpuBufferGetUsage(WGPUBuffer buffer) { return buffer->object["usage"].as<std::uint32_t>(); }

WGPUFuture wgpuBufferMapAsync(WGPUBuffer buffer, WGPUMapMode /*mode*/, std::size_t /*offset*/, std::size_t size,
                              WGPUBufferMapCallbackInfo callback) {
  buffer->mapped.assign(size, std::byte{});
  const bool is_read = buffer->owner.call<bool>("map", buffer->object, view_of(buffer->mapped.data(), size));
  callback.callback(is_read ? WGPUMapAsyncStatus_Success : WGPUMapAsyncStatus_Error,
                    longfold::webgpu::to_wgpu("the read was not prepared"), callback.userdata1, callback.userdata2);
  return {};
}

const void* wgpuBufferGetConstMappedRange(WGPUBuffer buffer, std::size_t /*offset*/, std::size_t /*size*/) {
  return buffer->mapped.data();
}

void wgpuBufferUnmap(WGPUBuffer buffer) { buffer->mapped = std::vector<std::byte>(); }

void wgpuQueueWriteBuffer(WGPUQueue queue, WGPUBuffer buffer, std::uint64_t offset, const void* data,
                          std::size_t size) {
  queue->object["device"]["queue"].call<void>("writeBuffer", buffer->object, number(offset), view_of(data, size));
}

// Pipelines.

WGPUBindGroupLayout wgpuDeviceCreateBindGroupLayout(WGPUDevice device,
                                                    const WGPUBindGroupLayoutDescriptor* descriptor) {
  const val entries = array_of(descriptor->entries, descriptor->entryCount, [](const WGPUBindGroupLayoutEntry& entry) {
    const char* type = entry.buffer.type == WGPUBufferBindingType_Storage ? "storage" : "read-only-storage";
    if (entry.buffer.type == WGPUBufferBindingType_Uniform) type = "uniform";
    const val buffer = object_of({{"type", val(type)}, {"hasDynamicOffset", val(entry.buffer.hasDynamicOffset != 0)}});
    return object_of(
        {{"binding", val(entry.binding)}, {"visibility", val(number(entry.visibility))}, {"buffer", buffer}});
  });
  return create<WGPUBindGroupLayoutImpl>(device, "createBindGroupLayout", object_of({{"entries", entries}}));
}

WGPUPipelineLayout wgpuDeviceCreatePipelineLayout(WGPUDevice device, const WGPUPipelineLayoutDescriptor* descriptor) {
  const val layouts = array_of(descriptor->bindGroupLayouts, descriptor->bindGroupLayoutCount,
                               [](WGPUBindGroupLayout layout) { return layout->object; });
  return create<WGPUPipelineLayoutImpl>(device, "createPipelineLayout", object_of({{"bindGroupLayouts", layouts}}));
}

WGPUComputePipeline wgpuDeviceCreateComputePipeline(WGPUDevice device,
                                                    const WGPUComputePipelineDescriptor* descriptor) {
  const val compute = object_of({{"module", descriptor->compute.module->object},
                                 {"entryPoint", val(longfold::webgpu::to_string(descriptor->compute.entryPoint))}});
  return create<WGPUComputePipelineImpl>(device, "createComputePipeline",
                                         object_of({{"layout", descriptor->layout->object}, {"compute", compute}}));
}

WGPUBindGroup wgpuDeviceCreateBindGroup(WGPUDevice device, const WGPUBindGroupDescriptor* descriptor) {
  const val parts = val::array();
  for (const WGPUBindGroupEntry& entry : std::span(descriptor->entries, descriptor->entryCount)) {
    parts.call<void>("push", entry.binding, entry.buffer->object,
                     entry.size == WGPU_WHOLE_SIZE ? val::undefined() : val(number(entry.size)));
  }
  return wrap<WGPUBindGroupImpl>(device->object.call<val>("bindGroup", descriptor->layout->object, parts));
}

// Commands.

WGPUCommandEncoder wgpuDeviceCreateCommandEncoder(WGPUDevice device, const WGPUCommandEncoderDescriptor* /*unused*/) {
  return create<WGPUCommandEncoderImpl>(device, "createCommandEncoder", val::object());
}

void wgpuCommandEncoderCopyBufferToBuffer(WGPUCommandEncoder encoder, WGPUBuffer source, std::uint64_t source_offset,
                                          WGPUBuffer target, std::uint64_t target_offset, std::uint64_t size) {
  encoder->object.call<void>("copyBufferToBuffer", source->object, number(source_offset), target->object,
                             number(target_offset), number(size));
}

WGPUComputePassEncoder wgpuCommandEncoderBeginComputePass(WGPUCommandEncoder encoder,
                                                          const WGPUComputePassDescriptor* /*timestamps*/) {
  return wrap<WGPUComputePassEncoderImpl>(encoder->object.call<val>("beginComputePass"));
}

void wgpuComputePassEncoderSetPipeline(WGPUComputePassEncoder pass, WGPUComputePipeline pipeline) {
  pass->object.call<void>("setPipeline", pipeline->object);
}

void wgpuComputePassEncoderSetBindGroup(WGPUComputePassEncoder pass, std::uint32_t index, WGPUBindGroup group,
                                        std::size_t count, const std::uint32_t* offsets) {
  pass->object.call<void>("setBindGroup", index, group->object,
                          array_of(offsets, count, [](std::uint32_t offset) { return offset; }));
}

void wgpuComputePassEncoderDispatchWorkgroups(WGPUComputePassEncoder pass, std::uint32_t x, std::uint32_t y,
                                              std::uint32_t z) {
  pass->object.call<void>("dispatchWorkgroups", x, y, z);
}

void wgpuComputePassEncoderEnd(WGPUComputePassEncoder pass) { pass->object.call<void>("end"); }

WGPUCommandBuffer wgpuCommandEncoderFinish(WGPUCommandEncoder encoder, const WGPUCommandBufferDescriptor* /*unused*/) {
  return wrap<WGPUCommandBufferImpl>(encoder->object.call<val>("finish"));
}

void wgpuQueueSubmit(WGPUQueue queue, std::size_t count, const WGPUCommandBuffer* commands) {
  queue->object["device"]["queue"].call<void>(
      "submit", array_of(commands, count, [](WGPUCommandBuffer list) { return list->object; }));
}

// JavaScript opens the devices, and they tell of no timestamps, so nothing reaches these.

WGPUStatus wgpuAdapterGetLimits(WGPUAdapter, WGPULimits*) { refuse(); }
WGPUBool wgpuAdapterHasFeature(WGPUAdapter, WGPUFeatureName) { refuse(); }
WGPUFuture wgpuAdapterRequestDevice(WGPUAdapter, const WGPUDeviceDescriptor*, WGPURequestDeviceCallbackInfo) {
  refuse();
}
WGPUQuerySet wgpuDeviceCreateQuerySet(WGPUDevice, const WGPUQuerySetDescriptor*) { refuse(); }
void wgpuCommandEncoderResolveQuerySet(WGPUCommandEncoder, WGPUQuerySet, std::uint32_t, std::uint32_t, WGPUBuffer,
                                       std::uint64_t) {
  refuse();
}
void wgpuInstanceRelease(WGPUInstance) { refuse(); }
void wgpuQuerySetRelease(WGPUQuerySet) { refuse(); }

namespace longfold::webgpu::runtime {

bool is_browser() { return true; }
Handle<WGPUInstance> create_instance() { return nullptr; }
WGPUFeatureName subgroups_feature() { return WGPUFeatureName_Subgroups; }
std::string_view subgroups_directive() { return "enable subgroups;\n"; }
std::vector<WGPUFeatureName> binding_array_features() { return {}; }
std::uint32_t binding_array_limit(WGPUDevice /*device*/) { return 0; }
void poll(WGPUDevice /*device*/) {}

Handle<WGPUShaderModule> compile(WGPUDevice device, const WGPUShaderModuleDescriptor& descriptor) {
  const val code(to_string(reinterpret_cast<const WGPUShaderSourceWGSL*>(descriptor.nextInChain)->code));
  return Handle<WGPUShaderModule>(
      create<WGPUShaderModuleImpl>(device, "createShaderModule", object_of({{"code", code}})));
}

std::vector<Handle<WGPUAdapter>> enumerate_adapters(WGPUInstance) { refuse(); }
Extension allow_binding_arrays(WGPULimits&, std::uint32_t) { refuse(); }
Extension declare_binding_array(WGPUBindGroupLayoutEntry&, std::uint32_t) { refuse(); }
Extension fill_binding_array(WGPUBindGroupEntry&, std::span<const WGPUBuffer>) { refuse(); }
double seconds_per_tick(WGPUQueue) { refuse(); }

}  // namespace longfold::webgpu::runtime

namespace longfold::web {

using webgpu::Handle;

std::pair<Handle<WGPUAdapter>, Handle<WGPUDevice>> wrap_gpu(const val& gpu) {
  return {Handle<WGPUAdapter>(wrap<WGPUAdapterImpl>(gpu)), Handle<WGPUDevice>(wrap<WGPUDeviceImpl>(gpu))};
}

Handle<WGPUCommandEncoder> wrap_encoder(const val& encoder) {
  return Handle<WGPUCommandEncoder>(wrap<WGPUCommandEncoderImpl>(encoder));
}

Handle<WGPUBuffer> borrow_buffer(const val& buffer) {
  const auto known =
      std::ranges::find_if(borrowed_buffers, [&](WGPUBuffer other) { return other->object.strictlyEquals(buffer); });
  if (known != borrowed_buffers.end()) {
    wgpuBufferAddRef(*known);
    return Handle<WGPUBuffer>(*known);
  }
  Handle<WGPUBuffer> handle(wrap<WGPUBufferImpl>(buffer));
  borrowed_buffers.push_back(handle.get());
  return handle;
}

val give_away(WGPUBuffer buffer) {
  buffer->owner = val::undefined();
  return buffer->object;
}

}  // namespace longfold::web
