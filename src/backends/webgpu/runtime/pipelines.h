// Compiles each shader once.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "backends/webgpu/runtime/gpu.h"
#include "backends/webgpu/runtime/shader.h"

namespace longfold::webgpu {

/// The most that a kernel's `Params` may take.
constexpr std::size_t kParamsBytes = 256;

struct Pipeline {
  Handle<WGPUBindGroupLayout> layout;
  Handle<WGPUBindGroupLayout> slab_layout;  ///< Null for a kernel that touches no pages.
  Handle<WGPUComputePipeline> handle;
  bool has_tables = true;
};

/// All that a shader's text depends on, in a form that is quick to compare.
class ShaderKey {
 public:
  template <typename... Parts>
  explicit ShaderKey(std::string_view operation, const Parts&... parts) : operation_(operation) {
    numbers_.reserve(16);
    (add(parts), ...);
  }

  auto operator<=>(const ShaderKey&) const = default;

 private:
  template <typename T>
  void add(const T& number) {
    numbers_.push_back(static_cast<int>(number));
  }
  void add(const core::SideFormat& format);

  std::string_view operation_;
  std::vector<int> numbers_;
};

class Pipelines {
 public:
  explicit Pipelines(Gpu& gpu) : gpu_(gpu) {}

  /// `compose` is called only for a new key.
  const Pipeline& get(const ShaderKey& key, const std::function<Shader()>& compose);

 private:
  Pipeline compile(const Shader& shader);

  Gpu& gpu_;
  std::map<ShaderKey, Pipeline> compiled_;
};

}  // namespace longfold::webgpu
