#include "backends/webgpu/runtime/pipelines.h"

#include <array>

#include "backends/webgpu/runtime/runtime.h"
#include "common/numbers.h"
#include "common/text.h"

namespace longfold::webgpu {

namespace {

std::vector<WGPUBindGroupLayoutEntry> storage_entries(int reads, int writes) {
  std::vector<WGPUBindGroupLayoutEntry> entries(reads + writes);
  for (int binding = 0; binding < reads + writes; ++binding) {
    entries[binding].binding = binding;
    entries[binding].visibility = WGPUShaderStage_Compute;
    entries[binding].buffer.type =
        binding < reads ? WGPUBufferBindingType_ReadOnlyStorage : WGPUBufferBindingType_Storage;
  }
  return entries;
}

Handle<WGPUBindGroupLayout> create_layout(WGPUDevice device, std::span<const WGPUBindGroupLayoutEntry> entries) {
  WGPUBindGroupLayoutDescriptor descriptor = WGPU_BIND_GROUP_LAYOUT_DESCRIPTOR_INIT;
  descriptor.entryCount = entries.size();
  descriptor.entries = entries.data();
  return Handle<WGPUBindGroupLayout>(wgpuDeviceCreateBindGroupLayout(device, &descriptor));
}

}  // namespace

void ShaderKey::add(const core::SideFormat& format) {
  const int padded_dim = core::round_up(format.dim, 8);
  for (const int number : {static_cast<int>(format.side), padded_dim, static_cast<int>(format.dtype)}) add(number);
  add(format.dense.has_value());
  add(format.basis != nullptr);
  add(format.stages().size());
  if (!format.is_quantized()) return;
  add(format.stages()[0].grid.bits);
  add(format.stages()[0].grid.uniform);
}

const Pipeline& Pipelines::get(const ShaderKey& key, const std::function<Shader()>& compose) {
  auto entry = compiled_.find(key);
  if (entry == compiled_.end()) entry = compiled_.emplace(key, compile(compose())).first;
  return entry->second;
}

Pipeline Pipelines::compile(const Shader& shader) {
  std::vector<WGPUBindGroupLayoutEntry> entries = storage_entries(2 + shader.reads(), shader.writes());
  entries[0].buffer.type = WGPUBufferBindingType_Uniform;
  entries[0].buffer.hasDynamicOffset = 1;
  if (!shader.has_tables()) entries.erase(entries.begin() + 1);
  Pipeline pipeline;
  pipeline.has_tables = shader.has_tables();
  pipeline.layout = create_layout(gpu_.device(), entries);
  if (shader.slabs() > 0) {
    entries = shader.writes_pages() ? storage_entries(1, 1) : storage_entries(2, 0);
    std::vector<runtime::Extension> arrays;
    for (WGPUBindGroupLayoutEntry& entry : entries) {
      if (shader.slabs() > 1)
        arrays.push_back(runtime::declare_binding_array(entry, static_cast<std::uint32_t>(shader.slabs())));
    }
    pipeline.slab_layout = create_layout(gpu_.device(), entries);
  }

  const std::array groups{pipeline.layout.get(), pipeline.slab_layout.get()};
  WGPUPipelineLayoutDescriptor layout_descriptor = WGPU_PIPELINE_LAYOUT_DESCRIPTOR_INIT;
  layout_descriptor.bindGroupLayoutCount = pipeline.slab_layout ? 2 : 1;
  layout_descriptor.bindGroupLayouts = groups.data();
  const Handle<WGPUPipelineLayout> layout(wgpuDeviceCreatePipelineLayout(gpu_.device(), &layout_descriptor));

  const std::string source = shader.source();
  WGPUShaderSourceWGSL wgsl = WGPU_SHADER_SOURCE_WGSL_INIT;
  wgsl.code = to_wgpu(source);
  WGPUShaderModuleDescriptor module_descriptor = WGPU_SHADER_MODULE_DESCRIPTOR_INIT;
  module_descriptor.nextInChain = &wgsl.chain;
  const Handle<WGPUShaderModule> module = runtime::compile(gpu_.device(), module_descriptor);
  const std::string doing = core::text("compiling ", shader.operation());
  gpu_.check(doing);

  WGPUComputePipelineDescriptor descriptor = WGPU_COMPUTE_PIPELINE_DESCRIPTOR_INIT;
  descriptor.layout = layout.get();
  descriptor.compute.module = module.get();
  descriptor.compute.entryPoint = to_wgpu("main");
  pipeline.handle.reset(wgpuDeviceCreateComputePipeline(gpu_.device(), &descriptor));
  gpu_.check(doing);
  return pipeline;
}

}  // namespace longfold::webgpu
