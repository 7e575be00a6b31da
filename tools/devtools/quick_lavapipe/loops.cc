// The tests' loops run so seldom that unrolling one takes longer than it saves, so each gets SPIR-V's hint against it.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "quick_lavapipe.h"

namespace {

/// VkShaderModuleCreateInfo.
struct ShaderSource {
  int type;
  const void* next;
  std::uint32_t flags;
  std::size_t bytes;
  const std::uint32_t* words;
};

using FindFunction = void*(void* owner, const char* name);
using CreateShader = int(void* device, const ShaderSource* source, const void* allocator, void* shader);

// These are the same for every instance and device.
std::atomic<FindFunction*> original_find_function;
std::atomic<CreateShader*> original_create_shader;

int create_shader(void* device, const ShaderSource* source, const void* allocator, void* shader) {
  constexpr std::size_t kHeaderWords = 5;
  constexpr std::uint32_t kLoopMerge = 4U << 16 | 246;  // An instruction starts with its length, and its opcode.
  constexpr std::uint32_t kDontUnroll = 2;
  const std::size_t count = source->bytes / sizeof(std::uint32_t);
  std::vector<std::uint32_t> words(source->words, source->words + count);
  for (std::size_t at = kHeaderWords; at < words.size(); at += words[at] >> 16) {
    if (words[at] == kLoopMerge) words[at + 3] = kDontUnroll;
  }
  ShaderSource hinted = *source;
  hinted.words = words.data();
  return original_create_shader.load()(device, &hinted, allocator, shader);
}

void* find_function(void* device, const char* name) {
  void* const function = original_find_function.load()(device, name);
  if (std::string_view(name) != "vkCreateShaderModule") return function;
  original_create_shader = reinterpret_cast<CreateShader*>(function);
  return reinterpret_cast<void*>(create_shader);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void* vk_icdGetInstanceProcAddr(void* instance, const char* name) {
  void* const function = quick_lavapipe::original<FindFunction>("vk_icdGetInstanceProcAddr")(instance, name);
  if (function == nullptr || std::string_view(name) != "vkGetDeviceProcAddr") return function;
  original_find_function = reinterpret_cast<FindFunction*>(function);
  return reinterpret_cast<void*>(find_function);
}
