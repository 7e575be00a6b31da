// An open GPU with all that its kernels keep between calls, and the kernels' host side.
#pragma once

#include <memory>
#include <mutex>

#include "backends/webgpu/runtime/slabs.h"
#include "backends/webgpu/runtime/stream.h"
#include "ops/backend.h"
#include "ops/growing_buffer.h"

namespace longfold::webgpu {

struct Context : std::enable_shared_from_this<Context> {
  Context(const Adapter& adapter, const DeviceOptions& options, WGPUDevice adopted)
      : gpu(adapter, options, adopted), pipelines(gpu), stream(gpu) {}

  /// Runs one call's `work`, which then has the context to itself.
  template <typename Work>
  void run(const Work& work) {
    require_own_process();
    const std::scoped_lock lock(mutex);
    const Gpu::Watch watch(gpu);
    gpu.check("running earlier work");
    stream.begin_call();
    work();
    stream.end_call();
  }

  std::mutex mutex;  ///< Guards all the rest.
  Gpu gpu;
  Pipelines pipelines;
  Stream stream;

  std::vector<std::byte> transfer;  ///< Host tensors, packed, on their way in or out.
  Scratch queries;
  Scratch cold_partials;
  Scratch exact_partials;
  std::array<Scratch, 6> results;
  Scratch delta_workspace;
  Scratch basis_workspace;
  Scratch paged_jobs;
  std::array<Scratch, 2> carried_states;
  /// These two fill bindings that a dispatch does not need.
  Scratch unused_input;
  Scratch unused_result;
};

class GpuBuffer final : public core::GrowingBuffer {
 public:
  GpuBuffer(std::shared_ptr<Context> context, std::size_t bytes);
  /// Shares a buffer of the caller's.
  GpuBuffer(std::shared_ptr<Context> context, WGPUBuffer buffer);
  ~GpuBuffer() override;

  WGPUBuffer handle() const { return larger_ ? larger_->handle_.get() : handle_.get(); }

  bool prefers_to_grow() const override;
  void move_into(std::shared_ptr<core::Buffer> larger, std::size_t bytes) override;

 private:
  std::shared_ptr<Context> context_;
  Handle<WGPUBuffer> handle_;  ///< Null once there is a larger one.
  std::shared_ptr<GpuBuffer> larger_;
};

inline WGPUBuffer handle_of(const core::Buffer* buffer) { return static_cast<const GpuBuffer*>(buffer)->handle(); }

std::vector<WGPUBuffer> handles_of(const SlabList& list);

/// A quantized head is in `core::QuadLayout`; an exact one in the order of `exact_index` in lib/exact_page.wgsl.
std::size_t head_bytes(const core::SideFormat& format);
/// The bytes from one head of a page to the next.
inline std::size_t head_stride(const core::SideFormat& format) {
  return format.head_stride.value_or(head_bytes(format));
}

void write(Context& context, const core::WriteCall& call);
void subtract_basis(Context& context, const core::BasisCall& call);
void attend(Context& context, const core::AttendCall& call);
void merge(Context& context, const core::MergeCall& call);
void expand(Context& context, const core::ExpandCall& call);
void delta_forward(Context& context, const core::DeltaCall& call, const DeltaOutputs& outputs);
void delta_backward(Context& context, const core::DeltaCall& call, const DeltaOutputs& upstream,
                    const DeltaInputs& gradients);
void sum_words(Context& context, const core::SumCall& call);

/// The context of a WebGPU device.
Context& context_of(core::Backend& backend);

}  // namespace longfold::webgpu
