// A Vulkan driver that is lavapipe, with less work for its compiler. Compiling shaders is most of the time of the
// WebGPU tests, and this takes two thirds or more off it.
//
// It is linked to lavapipe, so the loader finds lavapipe's entry points through it, and lavapipe finds its names first.
#pragma once

#include <dlfcn.h>

namespace quick_lavapipe {

/// The function of lavapipe or LLVM that one of ours hides.
template <typename Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

/// Turns the coroutine of a compute shader into a plain function. Returns whether it did.
bool use_fibers(void* module);

}  // namespace quick_lavapipe
