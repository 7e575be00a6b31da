#include "webgpu/pipelines.h"

#include "core/text.h"
#include "webgpu/runtime.h"

namespace longfold::webgpu {

void ShaderKey::add(const core::SideFormat& format) {
  for (const int number : {static_cast<int>(format.side), format.dim, static_cast<int>(format.dtype)}) add(number);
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
  std::vector<WGPUBindGroupLayoutEntry> entries(2 + shader.reads() + shader.writes());
  for (int binding = 0; binding < std::ssize(entries); ++binding) {
    entries[binding].binding = binding;
    entries[binding].visibility = WGPUShaderStage_Compute;
    entries[binding].buffer.type =
        binding < 2 + shader.reads() ? WGPUBufferBindingType_ReadOnlyStorage : WGPUBufferBindingType_Storage;
  }
  entries[0].buffer.type = WGPUBufferBindingType_Uniform;
  entries[0].buffer.hasDynamicOffset = 1;
  WGPUBindGroupLayoutDescriptor bindings = WGPU_BIND_GROUP_LAYOUT_DESCRIPTOR_INIT;
  bindings.entryCount = entries.size();
  bindings.entries = entries.data();
  Pipeline pipeline;
  pipeline.layout.reset(wgpuDeviceCreateBindGroupLayout(gpu_.device(), &bindings));

  WGPUBindGroupLayout groups = pipeline.layout.get();
  WGPUPipelineLayoutDescriptor layout_descriptor = WGPU_PIPELINE_LAYOUT_DESCRIPTOR_INIT;
  layout_descriptor.bindGroupLayoutCount = 1;
  layout_descriptor.bindGroupLayouts = &groups;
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
