// What webgpu.h's handles point to.
#pragma once

#include <wgpu.h>

#include <cstdint>
#include <string>
#include <vector>

#include "page.h"

struct WGPUInstanceImpl {};

struct WGPUAdapterImpl {
  bool only_compiles;
};

struct WGPUDeviceImpl : longfold::browser::PageObject {
  WGPUDeviceImpl(const WGPUAdapterImpl& adapter, const WGPUDeviceDescriptor& descriptor);

  /// Hands the library the errors that the browser has found since the last time.
  void report_errors();
  /// Does nothing if the message is empty.
  void report(const std::string& message);

  bool only_compiles;
  bool has_subgroups;
  WGPUUncapturedErrorCallbackInfo on_error;
};

struct WGPUQueueImpl : longfold::browser::PageObject {
  bool only_compiles;
};

struct WGPUBufferImpl : longfold::browser::PageObject {
  bool only_compiles;
  std::size_t mapped_offset = 0;
  std::vector<std::uint32_t> mapped_words{};
};

struct WGPUShaderModuleImpl : longfold::browser::PageObject {
  std::string code;
};

struct WGPUBindGroupImpl : longfold::browser::PageObject {};
struct WGPUBindGroupLayoutImpl : longfold::browser::PageObject {};
struct WGPUCommandBufferImpl : longfold::browser::PageObject {};
struct WGPUCommandEncoderImpl : longfold::browser::PageObject {};
struct WGPUComputePassEncoderImpl : longfold::browser::PageObject {};
struct WGPUComputePipelineImpl : longfold::browser::PageObject {};
struct WGPUPipelineLayoutImpl : longfold::browser::PageObject {};
