#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace longfold {

namespace core {
class Backend;
}

struct DeviceInfo {
  std::string id;       ///< What to pass to `Device`: "cpu", "cuda:0", "webgpu:0", ...
  std::string backend;  ///< "cpu", "cuda" or "webgpu".
  std::string name;
  bool is_software = false;  ///< A GPU emulated on the CPU.
};

/// The CPU, each CUDA GPU, and then each WebGPU adapter, best first.
std::vector<DeviceInfo> devices();

struct DeviceOptions {
  /// WebGPU: use the standard's default limits and no optional feature, as on the weakest device.
  bool portable = false;
  /// The largest single allocation, if lower than the device's own limit.
  std::optional<std::size_t> max_buffer_bytes{};
  /// The most that pages and tensors may take on this device before `OutOfMemory` is raised.
  std::optional<std::size_t> memory_limit{};
  /// WebGPU: the most multiply-adds in one submit, if the default is too long for a driver's watchdog.
  std::optional<std::int64_t> max_work_per_submit{};
};

/// Where a cache lives and its kernels run. Copies share one device.
class Device {
 public:
  /// `name` is "cpu", "cuda", "cuda:N", "webgpu", "webgpu:N", "reference" (slow, float64) or "auto", which takes a
  /// CUDA GPU, or else a discrete one, or else the CPU. Devices of one name are shared within the process.
  explicit Device(std::string_view name = "auto");
  /// Opens a device of its own, shared with no other `Device`.
  Device(std::string_view name, const DeviceOptions& options);

  const DeviceInfo& info() const;

  /// Runs `work` and returns the seconds that its kernels took, by the device's own clock. On a GPU, `work` must use
  /// only tensors that are already on the device.
  double time(const std::function<void()>& work) const;

  /// Runs each kind of kernel on a small case, and throws `DeviceError` if one strays from the float64 reference.
  void self_test() const;

  /// For the library's own use.
  explicit Device(std::shared_ptr<core::Backend> backend) : backend_(std::move(backend)) {}
  const std::shared_ptr<core::Backend>& backend() const { return backend_; }

 private:
  std::shared_ptr<core::Backend> backend_;
};

}  // namespace longfold
