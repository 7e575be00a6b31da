// JavaScript's WebGPU objects behind the handles of webgpu.h.
#pragma once

#include <emscripten/val.h>

#include <utility>

#include "backends/webgpu/runtime/handle.h"

namespace longfold::web {

/// `gpu` is a `Gpu` of src/gpu.ts.
std::pair<webgpu::Handle<WGPUAdapter>, webgpu::Handle<WGPUDevice>> wrap_gpu(const emscripten::val& gpu);
webgpu::Handle<WGPUCommandEncoder> wrap_encoder(const emscripten::val& encoder);
/// One of the caller's, which has one handle at a time and is never destroyed.
webgpu::Handle<WGPUBuffer> borrow_buffer(const emscripten::val& buffer);
/// The buffer is not destroyed with its last handle.
emscripten::val give_away(WGPUBuffer buffer);

}  // namespace longfold::web
