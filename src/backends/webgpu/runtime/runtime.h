// What the standard webgpu.h leaves to each implementation. wgpu_native.cc is the only file that knows which is used,
// and the JavaScript package has its own in place of that.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backends/webgpu/runtime/handle.h"

namespace longfold::webgpu::runtime {

Handle<WGPUInstance> create_instance();
std::vector<Handle<WGPUAdapter>> enumerate_adapters(WGPUInstance instance);

WGPUFeatureName subgroups_feature();
/// What a shader that uses subgroups must begin with.
std::string_view subgroups_directive();

/// Binding arrays let one dispatch reach many buffers. A device needs all of these features for them.
std::vector<WGPUFeatureName> binding_array_features();
/// The most buffers in all the arrays of one shader.
std::uint32_t binding_array_limit(WGPUDevice device);

/// Each of these holds what the standard's struct must point to for binding arrays, and must outlive its use.
using Extension = std::shared_ptr<void>;
Extension allow_binding_arrays(WGPULimits& limits, std::uint32_t buffers);
Extension declare_binding_array(WGPUBindGroupLayoutEntry& entry, std::uint32_t buffers);
Extension fill_binding_array(WGPUBindGroupEntry& entry, std::span<const WGPUBuffer> buffers);

/// Without bounds checks where that can be had: the host plans every index that the kernels use.
Handle<WGPUShaderModule> compile(WGPUDevice device, const WGPUShaderModuleDescriptor& descriptor);

/// A browser lets no thread wait for the GPU, and never has binding arrays.
bool is_browser();
/// Runs the callbacks of finished work, and does not wait for any.
void poll(WGPUDevice device);
double seconds_per_tick(WGPUQueue queue);

}  // namespace longfold::webgpu::runtime
