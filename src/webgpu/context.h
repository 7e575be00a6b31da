// An open GPU with all that its kernels keep between calls, and the kernels' host side.
#pragma once

#include <memory>
#include <mutex>

#include "core/backend.h"
#include "webgpu/stream.h"

namespace longfold::webgpu {

struct Context {
  Context(const Adapter& adapter, const DeviceOptions& options) : gpu(adapter, options), pipelines(gpu), stream(gpu) {}

  std::mutex mutex;  ///< Guards all the rest.
  Gpu gpu;
  Pipelines pipelines;
  Stream stream;

  std::vector<std::byte> gathered;  ///< A host tensor in row-major order.
  Scratch queries;
  Scratch cold_partials;
  Scratch exact_partials;
  Scratch output;
  Scratch lse;
  Scratch unread_flag;
};

class GpuBuffer final : public core::Buffer {
 public:
  GpuBuffer(std::shared_ptr<Context> context, std::size_t bytes);
  ~GpuBuffer() override;

  WGPUBuffer handle() const { return handle_.get(); }

 private:
  std::shared_ptr<Context> context_;
  Handle<WGPUBuffer> handle_;
};

inline WGPUBuffer handle_of(const core::Buffer* buffer) { return static_cast<const GpuBuffer*>(buffer)->handle(); }

/// Entries [first, first + count) of a tensor's first axis, row-major, for the very next dispatch.
Place place_rows(Context& context, const Tensor& tensor, std::int64_t first, std::int64_t count);

/// The tables of lib/rotation.wgsl.
struct RotationTables {
  static constexpr std::size_t kMaxEntries = (core::kMaxDim + core::kMaxDim / 8) / 4 + 2;

  RotationTables(Tables& tables, const core::SideFormat& format);

  std::uint32_t flips = 0;
  std::uint32_t hartley = 0;
};

/// A quantized head is in `core::QuadLayout`; an exact one in the order of `exact_index` in lib/page_writing.wgsl.
std::size_t head_bytes(const core::SideFormat& format);

void write(Context& context, const core::WriteCall& call);
void attend(Context& context, const core::AttendCall& call);

}  // namespace longfold::webgpu
