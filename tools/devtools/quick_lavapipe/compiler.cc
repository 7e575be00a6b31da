// What lavapipe asks of LLVM.
#include <array>
#include <cstddef>
#include <string_view>

#include "llvm.h"
#include "quick_lavapipe.h"

using quick_lavapipe::original;

namespace {

/// Without AVX-512, each store to memory becomes a branch for every lane, by a pass whose time is quadratic. Here all
/// the stores of a type come to call one function. It has no branch either: idle lanes write to a spare variable.
void share_scatters(void* module) {
  void* const context = LLVMGetModuleContext(module);
  void* const builder = LLVMCreateBuilderInContext(context);
  for (void* scatter = LLVMGetFirstFunction(module); scatter != nullptr; scatter = LLVMGetNextFunction(scatter)) {
    if (!std::string_view(LLVMGetValueName(scatter)).starts_with("llvm.masked.scatter")) continue;
    void* const type = LLVMGlobalGetValueType(scatter);
    void* const shared = LLVMAddFunction(module, "shared_scatter", type);
    LLVMReplaceAllUsesWith(scatter, shared);
    std::array<void*, 3> arguments{};
    LLVMGetParams(shared, arguments.data());
    auto& [values, addresses, mask] = arguments;
    LLVMPositionBuilderAtEnd(builder, LLVMAppendBasicBlockInContext(context, shared, ""));
    void* const lane = LLVMGetElementType(LLVMTypeOf(values));
    void* zeros = LLVMConstNull(LLVMTypeOf(mask));  // Offsets, which give every lane the same address.
    void* const spare = LLVMBuildGEP2(builder, lane, LLVMBuildAlloca(builder, lane, ""), &zeros, 1, "");
    addresses = LLVMBuildSelect(builder, mask, addresses, spare, "");
    mask = LLVMConstAllOnes(LLVMTypeOf(mask));
    LLVMBuildCall2(builder, type, scatter, arguments.data(), arguments.size(), "");
    LLVMBuildRetVoid(builder);
  }
  LLVMDisposeBuilder(builder);
}

}  // namespace

void* LLVMContextCreate() {
  void* const context = original<decltype(LLVMContextCreate)>("LLVMContextCreate")();
  LLVMContextSetDiscardValueNames(context, 1);
  return context;
}

// Lavapipe keeps compiled shaders on disk, under the build ID of the library that has this function. Ours must not
// reach a lavapipe that lacks the fibers.
void LLVMLinkInMCJIT() { original<decltype(LLVMLinkInMCJIT)>("LLVMLinkInMCJIT")(); }

// Lavapipe's first passes only split coroutines. Under GALLIVM_PERF=nopt, no later one would remove dead code.
void* LLVMRunPasses(void* module, const char* passes, void* machine, void* options) {
  if (std::string_view(passes) == "default<O0>") {
    if (STOPS_AT_AVX2) share_scatters(module);
    passes = quick_lavapipe::use_fibers(module) ? "function(early-cse,simplifycfg,dce)"
                                                : "function(early-cse),default<O0>,function(simplifycfg,dce)";
  }
  return original<decltype(LLVMRunPasses)>("LLVMRunPasses")(module, passes, machine, options);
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
