// A toy engine with its own WebGPU device, buffers and shaders, in which Longfold does the attention. Each token is one
// encoder and one submit, and nothing is read back until the end.
#include <longfold/cache.h>
#include <longfold/webgpu.h>
#include <wgpu.h>

#include <array>
#include <cmath>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace {

constexpr int kLayers = 4;
constexpr int kTokens = 300;
constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kDim = 64;
constexpr std::int64_t kWidth = kHeads * kDim;
constexpr std::int64_t kQkvWidth = kWidth + 2 * kKvHeads * kDim;
constexpr std::size_t kHiddenBytes = kWidth * sizeof(float);

// These stand for a model's matrix products.
constexpr const char* kShaders = R"(
@group(0) @binding(0) var<storage, read> source: array<f32>;
@group(0) @binding(1) var<storage, read_write> result: array<f32>;

@compute @workgroup_size(64) fn project(@builtin(global_invocation_id) id: vec3u) {
  result[id.x] = sin(source[7 * id.x % arrayLength(&source)] + f32(id.x % 3));
}

@compute @workgroup_size(64) fn add(@builtin(global_invocation_id) id: vec3u) {
  result[id.x] += source[id.x];
}
)";

/// Its lasting objects are left to the end of the process.
struct Engine {
  Engine() {
    const auto keep = [](auto /*status*/, auto object, WGPUStringView /*message*/, void* place, void* /*unused*/) {
      *static_cast<decltype(object)*>(place) = object;
    };
    wgpuInstanceRequestAdapter(
        wgpuCreateInstance(nullptr), nullptr,
        {nullptr, WGPUCallbackMode_AllowSpontaneous, keep, static_cast<void*>(&adapter), nullptr});
    if (adapter == nullptr) throw std::runtime_error("no GPU was found");
    // The defaults are enough. docs/embedding.md lists the features that make attention faster.
    wgpuAdapterRequestDevice(adapter, nullptr,
                             {nullptr, WGPUCallbackMode_AllowSpontaneous, keep, static_cast<void*>(&device), nullptr});
    if (device == nullptr) throw std::runtime_error("the GPU could not be opened");
    queue = wgpuDeviceGetQueue(device);
  }

  WGPUBuffer make_buffer(std::size_t bytes, WGPUBufferUsage usage) const {
    WGPUBufferDescriptor descriptor = WGPU_BUFFER_DESCRIPTOR_INIT;
    descriptor.size = bytes;
    descriptor.usage = usage | WGPUBufferUsage_CopyDst;
    return wgpuDeviceCreateBuffer(device, &descriptor);
  }

  /// One of the shaders, with a thread for each element of `result`.
  struct Kernel {
    WGPUComputePipeline pipeline;
    WGPUBindGroup bindings;
    std::uint32_t workgroups;

    void record(WGPUCommandEncoder encoder) const {
      WGPUComputePassEncoder pass = wgpuCommandEncoderBeginComputePass(encoder, nullptr);
      wgpuComputePassEncoderSetPipeline(pass, pipeline);
      wgpuComputePassEncoderSetBindGroup(pass, 0, bindings, 0, nullptr);
      wgpuComputePassEncoderDispatchWorkgroups(pass, workgroups, 1, 1);
      wgpuComputePassEncoderEnd(pass);
      wgpuComputePassEncoderRelease(pass);
    }
  };

  Kernel make_kernel(const char* name, WGPUBuffer source, WGPUBuffer result) const {
    WGPUShaderSourceWGSL wgsl = WGPU_SHADER_SOURCE_WGSL_INIT;
    wgsl.code = {kShaders, WGPU_STRLEN};
    const WGPUShaderModuleDescriptor module{&wgsl.chain, {}};
    WGPUComputePipelineDescriptor compute = WGPU_COMPUTE_PIPELINE_DESCRIPTOR_INIT;
    compute.compute.module = wgpuDeviceCreateShaderModule(device, &module);
    compute.compute.entryPoint = {name, WGPU_STRLEN};
    WGPUComputePipeline pipeline = wgpuDeviceCreateComputePipeline(device, &compute);

    const std::array entries{WGPUBindGroupEntry{nullptr, 0, source, 0, WGPU_WHOLE_SIZE, nullptr, nullptr},
                             WGPUBindGroupEntry{nullptr, 1, result, 0, WGPU_WHOLE_SIZE, nullptr, nullptr}};
    const WGPUBindGroupDescriptor group{
        nullptr, {}, wgpuComputePipelineGetBindGroupLayout(pipeline, 0), entries.size(), entries.data()};
    return {pipeline, wgpuDeviceCreateBindGroup(device, &group),
            static_cast<std::uint32_t>(wgpuBufferGetSize(result) / sizeof(float) / 64)};
  }

  void submit(WGPUCommandEncoder encoder) const {
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, nullptr);
    wgpuQueueSubmit(queue, 1, &commands);
    wgpuCommandBufferRelease(commands);
    wgpuCommandEncoderRelease(encoder);
  }

  WGPUAdapter adapter = nullptr;
  WGPUDevice device = nullptr;
  WGPUQueue queue = nullptr;
};

std::vector<float> embedding_of(int token) {
  std::vector<float> embedding(kWidth);
  for (int j = 0; j < kWidth; ++j) embedding[j] = static_cast<float>(std::sin((token + 1) * (j + 1)));
  return embedding;
}

}  // namespace

int main() try {
  namespace lf = longfold;
  static const Engine engine;
  constexpr WGPUBufferUsage kUsage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc;
  WGPUBuffer hidden = engine.make_buffer(kHiddenBytes, kUsage);
  WGPUBuffer attended = engine.make_buffer(kHiddenBytes, kUsage);
  WGPUBuffer qkv = engine.make_buffer(kQkvWidth * sizeof(float), kUsage);
  const Engine::Kernel project = engine.make_kernel("project", hidden, qkv);
  const Engine::Kernel add = engine.make_kernel("add", attended, hidden);

  const lf::Device gpu = lf::webgpu::adopt(engine.adapter, engine.device);
  const lf::LayerOptions int4{.keys = lf::Format::kInt4, .values = lf::Format::kInt4, .device = gpu};
  const lf::Cache cache({.layers = std::vector(kLayers, int4), .kv_heads = kKvHeads, .head_dim = kDim});
  lf::Sequence sequence = cache.sequence();
  const lf::Tensor q = lf::webgpu::view(gpu, qkv, lf::DType::kF32, {1, kHeads, kDim});
  const lf::Tensor k = lf::webgpu::view(gpu, qkv, lf::DType::kF32, {1, kKvHeads, kDim}, {}, kWidth);
  const lf::Tensor v = lf::webgpu::view(gpu, qkv, lf::DType::kF32, {1, kKvHeads, kDim}, {}, kWidth + k.size());

  WGPUBuffer readback = engine.make_buffer(kHiddenBytes, WGPUBufferUsage_MapRead);
  for (int token = 0; token < kTokens; ++token) {
    wgpuQueueWriteBuffer(engine.queue, hidden, 0, embedding_of(token).data(), kHiddenBytes);
    WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(engine.device, nullptr);
    for (int layer = 0; layer < kLayers; ++layer) {
      project.record(encoder);
      lf::Tensor out;
      lf::webgpu::record(gpu, encoder, [&] { out = sequence.step(layer, q, k, v).out; });
      wgpuCommandEncoderCopyBufferToBuffer(encoder, lf::webgpu::buffer(out), 0, attended, 0, kHiddenBytes);
      add.record(encoder);
    }
    if (token == kTokens - 1) wgpuCommandEncoderCopyBufferToBuffer(encoder, hidden, 0, readback, 0, kHiddenBytes);
    engine.submit(encoder);
  }

  wgpuBufferMapAsync(readback, WGPUMapMode_Read, 0, kHiddenBytes,
                     {nullptr, WGPUCallbackMode_AllowProcessEvents, [](auto...) {}, nullptr, nullptr});
  wgpuDevicePoll(engine.device, 1, nullptr);
  const auto* state = static_cast<const float*>(wgpuBufferGetConstMappedRange(readback, 0, kHiddenBytes));
  cache.check();
  std::cout << sequence.length() << " tokens in " << cache.nbytes() << " bytes; the last hidden state begins\n";
  for (int j = 0; j < 8; ++j) std::cout << state[j] << (j < 7 ? ' ' : '\n');
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
