// Finding a GPU, opening it, and turning its errors into exceptions.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/webgpu/runtime/handle.h"
#include "longfold/device.h"

namespace longfold::webgpu {

constexpr std::uint32_t kNvidia = 0x10DE;

struct Adapter {
  Handle<WGPUAdapter> handle;
  DeviceInfo info;
  WGPUAdapterType type;
  std::uint32_t vendor;  ///< Its PCI id.
};

/// It takes a reference of its own. The id is that of an adopted device. Nothing, if the adapter does not answer.
std::optional<Adapter> describe(WGPUAdapter adapter);

/// Discrete GPUs first, software ones last. Found once, and empty where there is no driver.
const std::vector<Adapter>& all_adapters();

/// Throws in a child that was forked after the adapters were found.
void require_own_process();

/// What the kernels may rely on.
struct Capabilities {
  std::size_t max_buffer_bytes = 0;
  std::uint32_t workgroup_bytes = 0;

  std::size_t slabs_per_dispatch = 1;  ///< For each side. More than one takes binding arrays.
  bool has_subgroups = false;
  bool has_warps = false;  ///< NVIDIA's subgroups, each of which is 32 consecutive threads.
  bool has_timestamps = false;
  /// WebGPU tells neither a GPU's speed nor its size, so these two go by its kind. They are the multiply-adds that
  /// may go into one submit without nearing a driver's watchdog, and the units that run workgroups.
  std::int64_t work_per_submit = 0;
  int multiprocessors = 0;
};

class Gpu {
 public:
  /// Errors of an adopted device would go to its owner's callback. While one of these lives, they go to `check`.
  class Watch {
   public:
    explicit Watch(Gpu& gpu) : gpu_(gpu) {
      if (gpu_.is_adopted_ && gpu_.watches_++ == 0) gpu_.push_error_scopes();
    }
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch() {
      if (gpu_.is_adopted_ && --gpu_.watches_ == 0) gpu_.pop_error_scopes();
    }

   private:
    Gpu& gpu_;
  };

  /// Opens a device, unless it is given one to adopt.
  Gpu(const Adapter& adapter, const DeviceOptions& options, WGPUDevice adopted);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() = default;

  WGPUDevice device() const { return device_.get(); }
  bool is_adopted() const { return is_adopted_; }
  WGPUQueue queue() const { return queue_.get(); }
  const Capabilities& capabilities() const { return capabilities_; }

  /// Throws the first error since the last check, if any. A lost device throws for ever.
  void check(std::string_view doing);
  /// Makes every later check fail: work that a cache depends on could not be run.
  void mark_lost(std::string_view reason);

  Handle<WGPUBuffer> create_buffer(std::size_t bytes, WGPUBufferUsage usage);

  /// Waits for all submitted work, and maps the start of a buffer for reading. A device that has not answered after
  /// `patience` counts as lost.
  const std::byte* map(WGPUBuffer buffer, std::size_t bytes, std::chrono::seconds patience);

 private:
  void open(const Adapter& adapter, const DeviceOptions& options);
  void adopt(const Adapter& adapter, const DeviceOptions& options, WGPUDevice adopted);
  void push_error_scopes();
  void pop_error_scopes();
  void record_error(WGPUErrorType type, WGPUStringView message);

  std::string name_;
  bool is_adopted_;
  int watches_ = 0;
  Capabilities capabilities_;

  std::mutex error_mutex_;
  WGPUErrorType error_type_ = WGPUErrorType_NoError;
  std::string error_message_;
  std::string lost_reason_;
  std::atomic<bool> map_is_pending_ = false;

  Handle<WGPUDevice> device_;  ///< Last, since releasing it may still call back.
  Handle<WGPUQueue> queue_;
};

}  // namespace longfold::webgpu
