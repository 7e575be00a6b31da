// WebGPU's shaders, pipelines and bind groups.
#include <span>

#include "forwarding.h"
#include "objects.h"

using longfold::browser::ask;
using longfold::browser::Json;

namespace {

std::set<std::string> accepted_shaders;

std::string to_string(WGPUStringView text) {
  return text.length == WGPU_STRLEN ? std::string(text.data) : std::string(text.data, text.length);
}

const char* binding_type_name(WGPUBufferBindingType type) {
  if (type == WGPUBufferBindingType_Uniform) return "uniform";
  return type == WGPUBufferBindingType_Storage ? "storage" : "read-only-storage";
}

}  // namespace

const std::set<std::string>& longfold::browser::compiled_shaders() { return accepted_shaders; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the headers' are in camel case.

WGPUShaderModule wgpuDeviceCreateShaderModuleTrusted(WGPUDevice device, const WGPUShaderModuleDescriptor* descriptor,
                                                     WGPUShaderRuntimeChecks) {
  std::string code = to_string(reinterpret_cast<const WGPUShaderSourceWGSL*>(descriptor->nextInChain)->code);
  // The library leaves this out, because wgpu-native rejects it.
  if (device->has_subgroups) code.insert(0, "enable subgroups;");
  auto* module = new WGPUShaderModuleImpl{{device, "createShaderModule", {{{"code", code}}}}, code};
  device->report_errors();
  return module;
}

WGPUBindGroupLayout wgpuDeviceCreateBindGroupLayout(WGPUDevice device,
                                                    const WGPUBindGroupLayoutDescriptor* descriptor) {
  Json::array_t entries;
  for (const WGPUBindGroupLayoutEntry& entry : std::span(descriptor->entries, descriptor->entryCount)) {
    const Json buffer{{"type", binding_type_name(entry.buffer.type)},
                      {"hasDynamicOffset", entry.buffer.hasDynamicOffset != 0},
                      {"minBindingSize", entry.buffer.minBindingSize}};
    entries.push_back({{"binding", entry.binding}, {"visibility", entry.visibility}, {"buffer", buffer}});
  }
  return new WGPUBindGroupLayoutImpl{{device, "createBindGroupLayout", {{{"entries", entries}}}}};
}

WGPUPipelineLayout wgpuDeviceCreatePipelineLayout(WGPUDevice device, const WGPUPipelineLayoutDescriptor* descriptor) {
  Json::array_t groups;
  for (WGPUBindGroupLayout group : std::span(descriptor->bindGroupLayouts, descriptor->bindGroupLayoutCount))
    groups.push_back(group->reference());
  return new WGPUPipelineLayoutImpl{{device, "createPipelineLayout", {{{"bindGroupLayouts", groups}}}}};
}

WGPUComputePipeline wgpuDeviceCreateComputePipeline(WGPUDevice device,
                                                    const WGPUComputePipelineDescriptor* descriptor) {
  const WGPUComputeState& state = descriptor->compute;
  Json compute{{"module", state.module->reference()}, {"entryPoint", to_string(state.entryPoint)}};
  for (const WGPUConstantEntry& constant : std::span(state.constants, state.constantCount))
    compute["constants"][to_string(constant.key)] = constant.value;
  const Json described{{"layout", descriptor->layout->reference()}, {"compute", compute}};
  if (device->only_compiles) {
    const std::string refusal = ask("checkPipeline", {device->reference(), state.module->code, described});
    if (refusal.empty()) accepted_shaders.insert(state.module->code);
    device->report(refusal);
    return new WGPUComputePipelineImpl{{nullptr, "inertObject"}};
  }
  auto* pipeline = new WGPUComputePipelineImpl{{device, "createComputePipeline", {described}}};
  device->report_errors();
  return pipeline;
}

WGPUBindGroup wgpuDeviceCreateBindGroup(WGPUDevice device, const WGPUBindGroupDescriptor* descriptor) {
  Json::array_t entries;
  for (const WGPUBindGroupEntry& entry : std::span(descriptor->entries, descriptor->entryCount)) {
    Json resource{{"buffer", entry.buffer->reference()}, {"offset", entry.offset}};
    if (entry.size != WGPU_WHOLE_SIZE) resource["size"] = entry.size;
    entries.push_back({{"binding", entry.binding}, {"resource", resource}});
  }
  const Json described{{"layout", descriptor->layout->reference()}, {"entries", entries}};
  return new WGPUBindGroupImpl{{device, "createBindGroup", {described}}};
}

void wgpuShaderModuleRelease(WGPUShaderModule module) { delete module; }
void wgpuBindGroupLayoutRelease(WGPUBindGroupLayout layout) { delete layout; }
void wgpuPipelineLayoutRelease(WGPUPipelineLayout layout) { delete layout; }
void wgpuComputePipelineRelease(WGPUComputePipeline pipeline) { delete pipeline; }
void wgpuBindGroupRelease(WGPUBindGroup group) { delete group; }

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
