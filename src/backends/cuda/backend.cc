#include "backends/cuda/backend.h"

#include <span>
#include <utility>

#include "backends/cuda/attention/dispatch.h"
#include "backends/cuda/attention/operations.h"
#include "backends/cuda/delta/delta_rule.h"
#include "backends/cuda/runtime/call.h"
#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/errors.h"
#include "backends/cuda/runtime/graph.h"
#include "backends/cuda/runtime/plumbing.h"
#include "common/process.h"
#include "common/text.h"

namespace longfold::cuda {
namespace {

constexpr int kOldestMajor = 8;

/// Times the work that is queued during its life. That work is held back until all of it is queued, so that the
/// time is the GPU's and not the host's.
class Stopwatch {
 public:
  explicit Stopwatch(const std::shared_ptr<Context>& context) : context_(context) {
    Call call(context_);
    call.refuse_capture("timing");
    check(cudaHostAlloc(reinterpret_cast<void**>(&may_start_), sizeof(int), cudaHostAllocMapped), "timing");
    *may_start_ = 0;
    check(cudaEventCreate(&start_), "timing");
    check(cudaEventCreate(&stop_), "timing");
    hold_stream(call, may_start_);
    check(cudaEventRecord(start_, call.stream()), "timing");
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() {
    *may_start_ = 1;
    cudaEventSynchronize(start_);
    cudaEventDestroy(start_);
    cudaEventDestroy(stop_);
    cudaFreeHost(may_start_);
  }

  double seconds() {
    const Call call(context_);
    check(cudaEventRecord(stop_, call.stream()), "timing");
    *may_start_ = 1;
    check(cudaEventSynchronize(stop_), "running timed work");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_, stop_), "timing");
    return milliseconds * 1e-3;
  }

 private:
  const std::shared_ptr<Context>& context_;
  int* may_start_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
};

DeviceInfo info_of(int ordinal, const cudaDeviceProp& properties) {
  return {core::text("cuda:", ordinal), "cuda", static_cast<const char*>(properties.name)};
}

class CudaBackend final : public core::Backend, core::PagedBackend, core::DeviceTables {
 public:
  CudaBackend(std::shared_ptr<Context> context, const DeviceOptions& options)
      : Backend(info_of(context->ordinal, context->properties), options), context_(std::move(context)) {}

  bool uses_host_memory() const override { return false; }

  std::uintptr_t address(const Tensor& tensor) const override {
    return reinterpret_cast<std::uintptr_t>(cuda::address_of(tensor));
  }

  std::shared_ptr<core::Buffer> allocate_tensor(DType dtype, const Shape& shape, std::size_t bytes) override {
    const Framework* framework = Context::framework();
    if (framework == nullptr) return allocate(bytes);
    Framework::Memory memory = framework->allocate_tensor(context()->ordinal, dtype, shape);
    return std::make_shared<GpuBuffer>(memory.address, std::move(memory.owner), true);
  }

  void upload(std::span<const std::byte> bytes, core::Location target) override {
    const Call call(context());
    call.refuse_capture("a tensor in host memory");
    check(cudaMemcpyAsync(address_of(target), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, call.stream()),
          "uploading");
  }

  void download(std::span<const core::Location> sources, std::size_t bytes_each, std::byte* target) override {
    const Call call(context());
    call.refuse_capture("reading on the host");
    for (const core::Location& source : sources) {
      check(cudaMemcpyAsync(target, address_of(source), bytes_each, cudaMemcpyDeviceToHost, call.stream()),
            "downloading");
      target += bytes_each;
    }
    check(cudaStreamSynchronize(call.stream()), "downloading");
  }

  void copy(core::Location source, core::Location target, std::size_t bytes) override {
    const Call call(context());
    check(cudaMemcpyAsync(address_of(target), address_of(source), bytes, cudaMemcpyDeviceToDevice, call.stream()),
          "copying");
  }

  std::size_t head_bytes(const core::SideFormat& format) const override { return layout_of(format).head_bytes; }
  void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) const override {
    cuda::to_plain(format, head, plain);
  }
  void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head) const override {
    cuda::from_plain(format, plain, head);
  }
  void write(const core::WriteCall& call) override { run(cuda::write, call); }
  void subtract_basis(const core::BasisCall& call) override { run(cuda::subtract_basis, call); }
  void attend(const core::AttendCall& call) override { run(cuda::attend, call); }
  void merge(const core::MergeCall& call) override { run(cuda::merge, call); }
  void expand(const core::ExpandCall& call) override { run(cuda::expand, call); }

  void delta_forward(const core::DeltaCall& delta, const DeltaOutputs& outputs) override {
    run(cuda::delta_forward, delta, outputs, max_buffer_bytes());
  }

  void delta_backward(const core::DeltaCall& delta, const DeltaOutputs& upstream,
                      const DeltaInputs& gradients) override {
    run(cuda::delta_backward, delta, upstream, gradients, max_buffer_bytes());
  }

  void sum_words(const core::SumCall& call) override {
    run(add_words, gpu_buffer(call.words).address(), call.bytes, address_of({&call.sum}));
  }

  core::PagedBackend& paged() override { return *this; }
  core::DeviceTables* device_tables() override { return this; }

  double time(const std::function<void()>& work) override {
    Stopwatch stopwatch(context());
    work();
    return stopwatch.seconds();
  }

 protected:
  std::size_t device_buffer_limit() const override { return context_->properties.totalGlobalMem; }

  std::unique_ptr<core::Buffer> allocate_buffer(std::size_t bytes) override {
    context();
    release_finished_graphs();
    std::pair<std::byte*, std::shared_ptr<void>> memory = Call(context_).allocate(bytes);
    return std::make_unique<GpuBuffer>(memory.first, std::move(memory.second));
  }

 private:
  std::size_t head_bytes(const core::PageFormat& format) const override {
    return head_bytes(format.keys) + head_bytes(format.values);
  }
  std::size_t workspace_bytes(const core::PagedFormat& format, const PagedCapacity& capacity) const override {
    return paged_workspace_bytes(context_->properties, format, capacity);
  }
  std::string_view kernel(const core::PagedFormat& format, int heads, std::int64_t queries,
                          DType dtype) const override {
    // The workspace of an exact format has no room to restore pages to another type.
    if (!format.cold.is_quantized() && format.cold.keys.dtype == format.cold.values.dtype &&
        dtype != format.cold.keys.dtype)
      queries = 0;
    return name_of(route_of(format.exact, format.cold, queries * (heads / format.kv_heads), dtype));
  }
  void store(const core::PagedCall& call, const Tensor& keys, const Tensor& values) override {
    run(store_paged, call, keys, values);
  }
  void encode(const core::PagedCall& call) override { run(encode_paged, call); }
  void attend(const core::PagedAttendCall& call) override { run(attend_paged, call); }

  std::shared_ptr<core::Buffer> allocate_table(std::size_t bytes) override { return allocate_buffer(bytes); }
  std::byte* address_of(core::Location location) const override { return cuda::address_of(location); }
  void patch(std::span<const core::Patch> patches) override { run(send_patches, patches); }
  bool suits(const core::PageFormat& exact, const core::PageFormat& cold, int group, DType queries) const override {
    return suits_planned_step(exact, cold, group, queries);
  }
  void step(const core::StepCall& call) override { run(cuda::step, call); }

  bool is_capturing() override {
    const CurrentGpu current(context()->ordinal);
    return is_captured(context_->stream_of_thread());
  }

  void wait_for_replays() override {
    const Call call(context());
    call.refuse_capture("waiting for replays");
    check(cudaDeviceSynchronize(), "waiting for replays");
  }

  std::int32_t read_after_replays(core::Location word) override {
    wait_for_replays();
    std::int32_t value = 0;
    download({&word, 1}, sizeof value, reinterpret_cast<std::byte*>(&value));
    return value;
  }

  void clear_after_replays(core::Location word) noexcept override {
    if (process_.is_in_forked_child()) return;
    const std::scoped_lock lock(context_->mutex);
    const CurrentGpu current(context_->ordinal);
    if (!is_captured(context_->stream_of_thread())) cudaDeviceSynchronize();
    context_->clear_aside(address_of(word), sizeof(std::int32_t));
  }

  const std::shared_ptr<Context>& context() const {
    if (process_.is_in_forked_child()) {
      throw DeviceError("CUDA does not survive fork(); start the process with 'spawn', or open the GPU in the child");
    }
    return context_;
  }

  template <typename Operation, typename... Arguments>
  void run(Operation operation, const Arguments&... arguments) {
    Call call(context());
    operation(call, arguments...);
    call.finish();
  }

  std::shared_ptr<Context> context_;
  core::ProcessMark process_;
};

std::vector<DeviceInfo> find_gpus() {
  std::vector<DeviceInfo> infos;
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return infos;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    if (cudaGetDeviceProperties(&properties, ordinal) == cudaSuccess && properties.major >= kOldestMajor) {
      infos.push_back(info_of(ordinal, properties));
    }
  }
  return infos;
}

}  // namespace

const std::vector<DeviceInfo>& gpus() {
  static const std::vector<DeviceInfo> found = find_gpus();
  return found;
}

std::shared_ptr<core::Backend> open(std::size_t ordinal, const DeviceOptions& options) {
  const std::string name = core::text("device 'cuda:", ordinal, "': ");
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw DeviceError(core::text(name, "no NVIDIA GPU was found. It needs a driver (libcuda.so.1) for CUDA ",
                                 CUDART_VERSION / 1000, "; the runtime says: ", cudaGetErrorString(status)));
  }
  if (std::cmp_greater_equal(ordinal, count)) throw DeviceError(core::text(name, "the last GPU is cuda:", count - 1));
  auto context = std::make_shared<Context>(static_cast<int>(ordinal));
  if (context->properties.major < kOldestMajor) {
    throw DeviceError(core::text(name, static_cast<const char*>(context->properties.name),
                                 " is older than Ampere; 'webgpu' serves host arrays on it"));
  }
  return std::make_shared<CudaBackend>(std::move(context), options);
}

}  // namespace longfold::cuda
