// WebGPU's buffers, command encoders and queue.
#include <cstring>
#include <span>
#include <stdexcept>

#include "objects.h"

using longfold::browser::ask;
using longfold::browser::Json;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the headers' are in camel case.

WGPUBuffer wgpuDeviceCreateBuffer(WGPUDevice device, const WGPUBufferDescriptor* descriptor) {
  const Json described{{"size", descriptor->size}, {"usage", descriptor->usage}};
  return new WGPUBufferImpl{{device, "createBuffer", {described}}, device->only_compiles};
}

WGPUFuture wgpuBufferMapAsync(WGPUBuffer buffer, WGPUMapMode, size_t offset, size_t size,
                              WGPUBufferMapCallbackInfo done) {
  buffer->mapped_offset = offset;
  buffer->mapped_words.assign(size / 4, 0);
  if (!buffer->only_compiles) ask("readWords", {buffer->reference(), offset, size}).get_to(buffer->mapped_words);
  done.callback(WGPUMapAsyncStatus_Success, {}, done.userdata1, done.userdata2);
  return {};
}

const void* wgpuBufferGetConstMappedRange(WGPUBuffer buffer, size_t offset, size_t) {
  return buffer->mapped_words.data() + (offset - buffer->mapped_offset) / 4;
}

void wgpuBufferUnmap(WGPUBuffer buffer) { buffer->mapped_words.clear(); }

WGPUCommandEncoder wgpuDeviceCreateCommandEncoder(WGPUDevice device, const WGPUCommandEncoderDescriptor*) {
  if (device->only_compiles) return new WGPUCommandEncoderImpl{{nullptr, "inertObject"}};
  return new WGPUCommandEncoderImpl{{device, "createCommandEncoder"}};
}

void wgpuCommandEncoderCopyBufferToBuffer(WGPUCommandEncoder encoder, WGPUBuffer source, uint64_t source_offset,
                                          WGPUBuffer target, uint64_t target_offset, uint64_t size) {
  encoder->call("copyBufferToBuffer", {source->reference(), source_offset, target->reference(), target_offset, size});
}

WGPUComputePassEncoder wgpuCommandEncoderBeginComputePass(WGPUCommandEncoder encoder,
                                                          const WGPUComputePassDescriptor*) {
  return new WGPUComputePassEncoderImpl{{encoder, "beginComputePass"}};
}

void wgpuComputePassEncoderSetPipeline(WGPUComputePassEncoder pass, WGPUComputePipeline pipeline) {
  pass->call("setPipeline", {pipeline->reference()});
}

void wgpuComputePassEncoderSetBindGroup(WGPUComputePassEncoder pass, uint32_t index, WGPUBindGroup group,
                                        size_t offset_count, const uint32_t* offsets) {
  pass->call("setBindGroup", {index, group->reference(), std::vector(offsets, offsets + offset_count)});
}

void wgpuComputePassEncoderDispatchWorkgroups(WGPUComputePassEncoder pass, uint32_t x, uint32_t y, uint32_t z) {
  pass->call("dispatchWorkgroups", {x, y, z});
}

void wgpuComputePassEncoderEnd(WGPUComputePassEncoder pass) { pass->call("end"); }

WGPUCommandBuffer wgpuCommandEncoderFinish(WGPUCommandEncoder encoder, const WGPUCommandBufferDescriptor*) {
  return new WGPUCommandBufferImpl{{encoder, "finish"}};
}

void wgpuQueueWriteBuffer(WGPUQueue queue, WGPUBuffer buffer, uint64_t offset, const void* data, size_t size) {
  if (queue->only_compiles || size == 0) return;
  if (size % 4 != 0) throw std::invalid_argument("writeBuffer takes whole words");
  std::vector<std::uint32_t> words(size / 4);
  std::memcpy(words.data(), data, size);
  queue->call("writeBuffer", {buffer->reference(), offset, {{"words", words}}});
}

void wgpuQueueSubmit(WGPUQueue queue, size_t count, const WGPUCommandBuffer* commands) {
  if (queue->only_compiles) return;
  Json::array_t list;
  for (WGPUCommandBuffer buffer : std::span(commands, count)) list.push_back(buffer->reference());
  queue->call("submit", {Json(list)});
}

void wgpuBufferRelease(WGPUBuffer buffer) { delete buffer; }
void wgpuCommandEncoderRelease(WGPUCommandEncoder encoder) { delete encoder; }
void wgpuComputePassEncoderRelease(WGPUComputePassEncoder pass) { delete pass; }
void wgpuCommandBufferRelease(WGPUCommandBuffer commands) { delete commands; }

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
