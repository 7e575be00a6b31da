// Opens back ends by name: the one place that knows them all.
#include "longfold/device.h"

#include <charconv>
#include <map>
#include <mutex>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "backends/webgpu/backend.h"
#include "common/text.h"
#include "ops/backend.h"

namespace longfold {
namespace {

/// The N of a name that is `prefix` and then N.
std::optional<std::size_t> index_in(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  std::size_t index = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + prefix.size(), end, index);
  return error == std::errc() && stop == end ? std::optional(index) : std::nullopt;
}

std::shared_ptr<core::Backend> open(std::string_view name, const DeviceOptions& options) {
  if (name == "cpu") return cpu::open(options);
  if (name == "reference") return reference::open(options);
  if (const auto index = index_in(name, "cuda:")) return cuda::open(*index, options);
  if (const auto index = index_in(name, "webgpu:")) return webgpu::open(*index, options);
  throw InvalidArgument(core::text("unknown device '", name, "'; use auto, cpu, cuda, cuda:N, webgpu or webgpu:N"));
}

std::string_view resolve(std::string_view name) {
  if (name == "auto" && !cuda::gpus().empty()) return cuda::gpus().front().id;
  // An integrated GPU reads the CPU's memory at the CPU's speed, and adds a round trip to every call.
  if (name == "auto") return webgpu::has_discrete_gpu() ? "webgpu:0" : "cpu";
  if (name == "cuda") return "cuda:0";
  return name == "webgpu" ? "webgpu:0" : name;
}

}  // namespace

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found = webgpu::adapters();
  found.insert(found.begin(), cuda::gpus().begin(), cuda::gpus().end());
  found.insert(found.begin(), Device("cpu").info());
  return found;
}

Device::Device(std::string_view name) {
  static std::mutex mutex;
  // Never destroyed: at exit, a GPU's driver may be gone before its devices.
  static auto* shared = new std::map<std::string, std::shared_ptr<core::Backend>, std::less<>>();
  name = resolve(name);
  const std::scoped_lock lock(mutex);
  auto entry = shared->find(name);
  if (entry == shared->end()) entry = shared->emplace(name, open(name, {})).first;
  backend_ = entry->second;
}

Device::Device(std::string_view name, const DeviceOptions& options) : backend_(open(resolve(name), options)) {}

const DeviceInfo& Device::info() const { return backend_->info(); }

double Device::time(const std::function<void()>& work) const { return backend_->time(work); }

}  // namespace longfold
