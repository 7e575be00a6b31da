// A Vulkan driver that is lavapipe, with less work for its LLVM. Compiling shaders is most of the time of the WebGPU
// tests, and this takes half or more off it.
//
// It is linked to lavapipe, so the loader finds lavapipe's entry points through it, and lavapipe finds its names first.
#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <string_view>

// From LLVM's C API, whose headers do not come with the library. Each `void*` is a handle.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void* LLVMAddFunction(void* module, const char* name, void* type);
void* LLVMAppendBasicBlockInContext(void* context, void* function, const char* name);
void* LLVMBuildCall2(void* builder, void* type, void* function, void** arguments, unsigned count, const char* name);
void* LLVMBuildRetVoid(void* builder);
void* LLVMContextCreate();
void LLVMContextSetDiscardValueNames(void* context, int discard);
void* LLVMCreateBuilderInContext(void* context);
void LLVMDisposeBuilder(void* builder);
void* LLVMGetFirstFunction(void* module);
void* LLVMGetModuleContext(void* module);
void* LLVMGetNextFunction(void* function);
void LLVMGetParams(void* function, void** parameters);
const char* LLVMGetValueName(void* value);
void* LLVMGlobalGetValueType(void* value);
void LLVMParseCommandLineOptions(int count, const char* const* options, const char* overview);
void LLVMPositionBuilderAtEnd(void* builder, void* block);
void LLVMReplaceAllUsesWith(void* old_value, void* new_value);
void* LLVMRunPasses(void* module, const char* passes, void* machine, void* options);
}
// NOLINTEND(readability-identifier-naming)

namespace {

template <typename Function>
Function* llvms_own(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

/// Without AVX-512, each store to memory becomes a branch for every lane, by a pass whose time is quadratic. Here all
/// the stores of a type come to call one function, which alone has those branches.
void share_scatters(void* module) {
  void* const context = LLVMGetModuleContext(module);
  void* const builder = LLVMCreateBuilderInContext(context);
  for (void* scatter = LLVMGetFirstFunction(module); scatter != nullptr; scatter = LLVMGetNextFunction(scatter)) {
    if (!std::string_view(LLVMGetValueName(scatter)).starts_with("llvm.masked.scatter")) continue;
    void* const type = LLVMGlobalGetValueType(scatter);
    void* const shared = LLVMAddFunction(module, "shared_scatter", type);
    LLVMReplaceAllUsesWith(scatter, shared);
    std::array<void*, 3> arguments{};  // The values, their addresses and the mask.
    LLVMGetParams(shared, arguments.data());
    LLVMPositionBuilderAtEnd(builder, LLVMAppendBasicBlockInContext(context, shared, ""));
    LLVMBuildCall2(builder, type, scatter, arguments.data(), arguments.size(), "");
    LLVMBuildRetVoid(builder);
  }
  LLVMDisposeBuilder(builder);
}

}  // namespace

void* LLVMContextCreate() {
  void* const context = llvms_own<decltype(LLVMContextCreate)>("LLVMContextCreate")();
  LLVMContextSetDiscardValueNames(context, 1);
  return context;
}

// A shader is a coroutine, which lavapipe's first passes split into a function that resumes it and one that destroys
// it. Each is a whole copy. Under GALLIVM_PERF=nopt nothing would remove the dead code that is nearly all of the
// second.
void* LLVMRunPasses(void* module, const char* passes, void* machine, void* options) {
  if (std::string_view(passes) == "default<O0>") {
    passes = "function(early-cse),default<O0>,function(simplifycfg,dce)";
    if (STOPS_AT_AVX2) share_scatters(module);
  }
  return llvms_own<decltype(LLVMRunPasses)>("LLVMRunPasses")(module, passes, machine, options);
}

#if STOPS_AT_AVX2

struct StringRef {
  const char* data;
  std::size_t size;
};

StringRef host_cpu_name() asm("_ZN4llvm3sys14getHostCPUNameEv");

// Where LLVM takes gathers for slow, as on AMD's CPUs, loads fare as stores do. It takes Skylake's for fast.
StringRef host_cpu_name() { return {"skylake", 7}; }

// The combiner is the one optimisation that runs even under GALLIVM_PERF=nopt.
[[gnu::constructor]] static void disable_combiner() {
  constexpr std::array kOptions{"lavapipe", "-combiner-disabled"};
  LLVMParseCommandLineOptions(kOptions.size(), kOptions.data(), "");
}

#endif
