#include "backends/webgpu/backend.h"

#include "backends/webgpu/paged/paged.h"
#include "backends/webgpu/runtime/context.h"
#include "common/text.h"
#include "formats/plain_layout.h"
#include "formats/quad_layout.h"
#include "longfold/webgpu.h"

namespace longfold::webgpu {
namespace {

Place place_of(core::Location location) {
  return {handle_of(location.buffer), static_cast<std::size_t>(location.offset)};
}

/// As `exact_index` in lib/exact_page.wgsl.
auto exact_index(const core::SideFormat& format) {
  return [is_keys = format.side == core::Side::kKeys, dim = format.dim, n = format.dtype == DType::kF32 ? 1 : 2](
             int token, int j) {
    if (is_keys) return (j / n * core::kPageTokens + token) * n + j % n;
    return (token / n * dim + j / 4 * 4) * n + token % n * 4 + j % 4;
  };
}

class WebGpuBackend final : public core::Backend {
 public:
  WebGpuBackend(const Adapter& adapter, const DeviceOptions& options, WGPUDevice adopted)
      : Backend(adapter.info, options), context_(std::make_shared<Context>(adapter, options, adopted)) {}

  Context& context() const { return *context_; }

  bool uses_host_memory() const override { return false; }

  void upload(std::span<const std::byte> bytes, core::Location target) override {
    context_->run([&] { context_->stream.upload(bytes, place_of(target)); });
  }

  void download(std::span<const core::Location> sources, std::size_t bytes_each, std::byte* target) override {
    std::vector<Stream::Readback> readbacks;
    for (const core::Location& source : sources) {
      readbacks.push_back({place_of(source), {target + readbacks.size() * bytes_each, bytes_each}});
    }
    context_->run([&] { context_->stream.download(readbacks); });
  }

  void copy(core::Location source, core::Location target, std::size_t bytes) override {
    context_->run([&] { context_->stream.copy(place_of(source), place_of(target), bytes); });
  }

  std::size_t head_bytes(const core::SideFormat& format) const override { return webgpu::head_bytes(format); }

  void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) const override {
    if (format.is_quantized()) {
      core::quads_to_plain(format, head, plain);
    } else {
      core::reorder_exact<core::Towards::kPlain>(format, head, plain, exact_index(format));
    }
  }

  void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head) const override {
    if (format.is_quantized()) {
      core::plain_to_quads(format, plain, head);
    } else {
      core::reorder_exact<core::Towards::kDevice>(format, plain, head, exact_index(format));
    }
  }

  void write(const core::WriteCall& call) override {
    context_->run([&] { webgpu::write(*context_, call); });
  }

  void subtract_basis(const core::BasisCall& call) override {
    context_->run([&] { webgpu::subtract_basis(*context_, call); });
  }

  void attend(const core::AttendCall& call) override {
    context_->run([&] { webgpu::attend(*context_, call); });
  }

  void merge(const core::MergeCall& call) override {
    context_->run([&] { webgpu::merge(*context_, call); });
  }

  void expand(const core::ExpandCall& call) override {
    context_->run([&] { webgpu::expand(*context_, call); });
  }

  void delta_forward(const core::DeltaCall& call, const DeltaOutputs& outputs) override {
    context_->run([&] { webgpu::delta_forward(*context_, call, outputs); });
  }

  void delta_backward(const core::DeltaCall& call, const DeltaOutputs& upstream,
                      const DeltaInputs& gradients) override {
    context_->run([&] { webgpu::delta_backward(*context_, call, upstream, gradients); });
  }

  void sum_words(const core::SumCall& call) override { webgpu::sum_words(*context_, call); }

  core::PagedBackend& paged() override { return paged_; }

  double time(const std::function<void()>& work) override {
    const auto stop = [&] {
      const std::scoped_lock lock(context_->mutex);
      const Gpu::Watch watch(context_->gpu);
      return context_->stream.stop_timer();
    };
    context_->run([&] { context_->stream.start_timer(); });
    try {
      work();
    } catch (...) {
      stop();
      throw;
    }
    return stop();
  }

 protected:
  std::size_t device_buffer_limit() const override { return context_->gpu.capabilities().max_buffer_bytes; }

  std::unique_ptr<core::Buffer> allocate_buffer(std::size_t bytes) override {
    require_own_process();
    return std::make_unique<GpuBuffer>(context_, bytes);
  }

 private:
  std::shared_ptr<Context> context_;
  PagedOperations paged_{*context_};
};

}  // namespace

Context& context_of(core::Backend& backend) { return dynamic_cast<WebGpuBackend&>(backend).context(); }

std::vector<DeviceInfo> adapters() {
  std::vector<DeviceInfo> infos;
  for (const Adapter& adapter : all_adapters()) infos.push_back(adapter.info);
  return infos;
}

bool has_discrete_gpu() { return !all_adapters().empty() && all_adapters()[0].type == WGPUAdapterType_DiscreteGPU; }

std::shared_ptr<core::Backend> open(std::size_t adapter, const DeviceOptions& options) {
  const std::size_t count = all_adapters().size();
  if (count == 0) {
    throw DeviceError(
        "device 'webgpu': no GPU was found. On Linux it needs the Vulkan loader (libvulkan.so.1) and a Vulkan driver: "
        "the GPU maker's, or Mesa's");
  }
  if (adapter >= count)
    throw DeviceError(core::text("device 'webgpu:", adapter, "': the last GPU is webgpu:", count - 1));
  return std::make_shared<WebGpuBackend>(all_adapters()[adapter], options, nullptr);
}

Device adopt(WGPUAdapter adapter, WGPUDevice device, const DeviceOptions& options) {
  core::require(adapter != nullptr && device != nullptr, "webgpu::adopt: the adapter or the device is null");
  const std::optional<Adapter> described = describe(adapter);
  if (!described) throw DeviceError("webgpu::adopt: the adapter does not tell what it is");
  return Device(std::make_shared<WebGpuBackend>(*described, options, device));
}

}  // namespace longfold::webgpu
