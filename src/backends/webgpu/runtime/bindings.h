// Makes each bind group once.
#pragma once

#include <array>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "backends/webgpu/runtime/pipelines.h"

namespace longfold::webgpu {

class Bindings {
 public:
  /// `tables` holds the params and the tables of every dispatch.
  Bindings(Gpu& gpu, WGPUBuffer tables) : gpu_(gpu), tables_(tables) {}

  /// `other_tables` may be null.
  WGPUBindGroup of_buffers(const Pipeline& pipeline, const std::vector<WGPUBuffer>& buffers, WGPUBuffer other_tables);
  WGPUBindGroup of_slabs(const Pipeline& pipeline, const std::array<std::vector<WGPUBuffer>, 2>& slabs);
  /// Drops the groups that hold a buffer, so that it can be freed.
  void forget(WGPUBuffer buffer);

 private:
  using Key = std::pair<WGPUBindGroupLayout, std::vector<WGPUBuffer>>;

  WGPUBindGroup create(Key key, std::span<WGPUBindGroupEntry> entries);

  Gpu& gpu_;
  WGPUBuffer tables_;
  std::map<Key, Handle<WGPUBindGroup>> groups_;
};

}  // namespace longfold::webgpu
