// What the standard webgpu.h leaves to each implementation. wgpu_native.cc is the only file that knows which is used.
#pragma once

#include <string_view>
#include <vector>

#include "webgpu/handle.h"

namespace longfold::webgpu::runtime {

Handle<WGPUInstance> create_instance();
std::vector<Handle<WGPUAdapter>> enumerate_adapters(WGPUInstance instance);

WGPUFeatureName subgroups_feature();
/// What a shader that uses subgroups must begin with.
std::string_view subgroups_directive();

/// Without bounds checks where that can be had: the host plans every index that the kernels use.
Handle<WGPUShaderModule> compile(WGPUDevice device, const WGPUShaderModuleDescriptor& descriptor);

/// Runs the callbacks of finished work; with `wait`, after all that was submitted has finished.
void poll(WGPUDevice device, bool wait);
double seconds_per_tick(WGPUQueue queue);

}  // namespace longfold::webgpu::runtime
