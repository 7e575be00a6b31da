// A Vulkan driver that is lavapipe, with two settings of its LLVM changed. On a CPU with AVX2 but no AVX-512, they take
// half to two thirds off the time to compile a shader, which is most of the time of the WebGPU tests.
//
// It is linked to lavapipe, so the loader finds lavapipe's entry points through it, and lavapipe finds its names first.
#include <array>
#include <cstddef>

struct StringRef {
  const char* data;
  std::size_t size;
};

StringRef host_cpu_name() asm("_ZN4llvm3sys14getHostCPUNameEv");
void parse_options(int count, const char* const* options, const char* overview) asm("LLVMParseCommandLineOptions");

// Where LLVM takes gathers for slow, as on AMD's CPUs, it turns each load from a buffer into a branch for every lane,
// by a pass whose time is quadratic. It takes Skylake's for fast.
StringRef host_cpu_name() { return {"skylake", 7}; }

// The combiner is the one optimisation that runs even under GALLIVM_PERF=nopt.
[[gnu::constructor]] static void disable_combiner() {
  constexpr std::array kOptions{"lavapipe", "-combiner-disabled"};
  parse_options(kOptions.size(), kOptions.data(), "");
}
