#include "backends/cuda/runtime/context.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

#include "backends/cuda/runtime/current_gpu.h"
#include "backends/cuda/runtime/errors.h"
#include "common/numbers.h"
#include "longfold/error.h"

namespace longfold::cuda {
namespace {

/// The pool keeps one to two times this much unused memory. The rest returns to the driver when the GPU is next
/// waited for, so that other libraries can have it.
constexpr std::size_t kSpareBytes = std::size_t{256} << 20;

cudaDeviceProp properties_of(int ordinal) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "reading a GPU's properties");
  return properties;
}

}  // namespace

bool is_captured(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(stream, &capture);
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaErrorStreamCaptureImplicit || capture != cudaStreamCaptureStatusNone;
}

Context::Context(int index) : ordinal(index), properties(properties_of(index)) {
  const CurrentGpu current(ordinal);
  check(cudaEventCreateWithFlags(&handover_, cudaEventDisableTiming), "opening the GPU");
  check(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking), "opening the GPU");
  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location = {cudaMemLocationTypeDevice, ordinal};
  check(cudaMemPoolCreate(&pool_, &pool), "making a memory pool");
  arena_ = allocate(kArenaBytes);
}

Context::~Context() {
  const CurrentGpu current(ordinal);
  release(arena_, kArenaBytes);
  for (const Release& late : put_off_) release(late.address, late.bytes);
  cudaMemPoolDestroy(pool_);
  cudaStreamDestroy(aside_);
  cudaEventDestroy(handover_);
}

std::map<int, cudaStream_t>& Context::streams_of_thread() {
  thread_local std::map<int, cudaStream_t> streams;
  return streams;
}

cudaStream_t Context::stream_of_thread() const noexcept {
  const auto found = streams_of_thread().find(ordinal);
  return found != streams_of_thread().end() ? found->second : nullptr;
}

void Context::move_to_stream_of_thread() {
  cudaStream_t wanted = stream_of_thread();
  if (is_captured(wanted)) throw DeviceError("cuda: only step can be captured in a CUDA graph");
  check(wait_for(std::exchange(stream_, wanted)), "changing streams");
  for (const Release& late : std::exchange(put_off_, {})) release_after(late.reader, late.address, late.bytes);
}

cudaError_t Context::wait_for(cudaStream_t other) noexcept {
  if (other == stream_) return cudaSuccess;
  const cudaError_t status = cudaEventRecord(handover_, other);
  return status == cudaSuccess ? cudaStreamWaitEvent(stream_, handover_) : status;
}

std::byte* Context::allocate(std::size_t bytes) { return allocate_on(stream_, bytes); }

std::byte* Context::allocate_aside(std::size_t bytes) {
  const RelaxedCapture relaxed;
  std::byte* address = allocate_on(aside_, bytes);
  check(cudaStreamSynchronize(aside_), "allocating");
  return address;
}

cudaError_t Context::upload_aside(std::span<const std::byte> bytes, std::byte* target) noexcept {
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaMemcpyAsync(target, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, aside_);
  return status == cudaSuccess ? cudaStreamSynchronize(aside_) : status;
}

std::byte* Context::allocate_on(cudaStream_t stream, std::size_t bytes) {
  void* address = nullptr;
  check(cudaMallocFromPoolAsync(&address, std::max<std::size_t>(bytes, 1), pool_, stream), "allocating");
  used_bytes_ += bytes;
  set_reserve();
  return static_cast<std::byte*>(address);
}

void Context::release(std::byte* address, std::size_t bytes) noexcept {
  cudaFreeAsync(address, stream_);
  used_bytes_ -= bytes;
  set_reserve();
}

void Context::release_after(cudaStream_t reader, std::byte* address, std::size_t bytes) noexcept try {
  if (is_captured(stream_) || (reader != stream_ && is_captured(reader))) {
    put_off_.push_back({reader, address, bytes});
    return;
  }
  const RelaxedCapture relaxed;
  wait_for(reader);
  release(address, bytes);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the memory then goes with the pool.
}

void Context::keep_spare(std::size_t bytes) { workspace_bytes_ = std::max(workspace_bytes_, bytes); }

void Context::set_reserve() noexcept {
  std::uint64_t bytes = core::round_up(used_bytes_ + workspace_bytes_, kSpareBytes) + kSpareBytes;
  if (bytes != reserve_bytes_) cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &bytes);
  reserve_bytes_ = bytes;
}

const Context::Kernel& Context::prepare(const void* kernel, int shared_bytes) {
  auto found = kernels_.find(kernel);
  if (found == kernels_.end()) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    // The limit belongs to the kernel, which other contexts share: so it is raised once, as far as it goes.
    const auto most = static_cast<int>(properties.sharedMemPerBlockOptin - attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "loading a kernel");
    found = kernels_.emplace(kernel, Kernel{most, attributes.ptxVersion >= 90}).first;
  }
  if (shared_bytes > found->second.shared_bytes) check(cudaErrorLaunchOutOfResources, "reserving shared memory");
  return found->second;
}

}  // namespace longfold::cuda
