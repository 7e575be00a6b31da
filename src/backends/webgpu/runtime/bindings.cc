#include "backends/webgpu/runtime/bindings.h"

#include <algorithm>

#include "backends/webgpu/runtime/runtime.h"

namespace longfold::webgpu {
namespace {

/// A growing cache keeps making new lists of slabs, and the old ones are not used again.
constexpr std::size_t kMaxGroups = 4096;

WGPUBindGroupEntry entry_of(std::uint32_t binding, WGPUBuffer buffer, std::uint64_t size = WGPU_WHOLE_SIZE) {
  WGPUBindGroupEntry entry = WGPU_BIND_GROUP_ENTRY_INIT;
  entry.binding = binding;
  entry.buffer = buffer;
  entry.size = size;
  return entry;
}

}  // namespace

WGPUBindGroup Bindings::of_buffers(const Pipeline& pipeline, const std::vector<WGPUBuffer>& buffers,
                                   WGPUBuffer other_tables) {
  if (groups_.size() > kMaxGroups) groups_.clear();  // Here, where a dispatch holds no group yet.
  Key key{pipeline.layout.get(), buffers};
  if (other_tables != nullptr) key.second.push_back(other_tables);
  if (const auto found = groups_.find(key); found != groups_.end()) return found->second.get();
  std::vector entries{entry_of(0, tables_, kParamsBytes)};
  if (pipeline.has_tables) entries.push_back(entry_of(1, other_tables != nullptr ? other_tables : tables_));
  for (std::uint32_t i = 0; i < buffers.size(); ++i) entries.push_back(entry_of(2 + i, buffers[i]));
  return create(std::move(key), entries);
}

WGPUBindGroup Bindings::of_slabs(const Pipeline& pipeline, const std::array<std::vector<WGPUBuffer>, 2>& slabs) {
  Key key{pipeline.slab_layout.get(), slabs[0]};
  key.second.push_back(nullptr);
  key.second.insert(key.second.end(), slabs[1].begin(), slabs[1].end());
  if (const auto found = groups_.find(key); found != groups_.end()) return found->second.get();

  const bool as_arrays = gpu_.capabilities().slabs_per_dispatch > 1;
  std::array<WGPUBindGroupEntry, 2> entries{};
  std::array<runtime::Extension, 2> arrays;
  for (const int side : {0, 1}) {
    entries[side] = entry_of(side, as_arrays ? nullptr : slabs[side][0]);
    if (as_arrays) arrays[side] = runtime::fill_binding_array(entries[side], slabs[side]);
  }
  return create(std::move(key), entries);
}

WGPUBindGroup Bindings::create(Key key, std::span<WGPUBindGroupEntry> entries) {
  WGPUBindGroupDescriptor descriptor = WGPU_BIND_GROUP_DESCRIPTOR_INIT;
  descriptor.layout = key.first;
  descriptor.entryCount = entries.size();
  descriptor.entries = entries.data();
  Handle<WGPUBindGroup> group(wgpuDeviceCreateBindGroup(gpu_.device(), &descriptor));
  gpu_.check("binding buffers");
  return groups_.emplace(std::move(key), std::move(group)).first->second.get();
}

void Bindings::forget(WGPUBuffer buffer) {
  std::erase_if(groups_, [&](const auto& group) { return std::ranges::count(group.first.second, buffer) != 0; });
}

}  // namespace longfold::webgpu
