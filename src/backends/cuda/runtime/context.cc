#include "backends/cuda/runtime/context.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

#include "backends/cuda/runtime/current_gpu.h"
#include "backends/cuda/runtime/errors.h"
#include "common/numbers.h"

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
  const RelaxedCapture relaxed;
  const CurrentGpu current(ordinal);
  check(cudaEventCreateWithFlags(&handover_, cudaEventDisableTiming), "opening the GPU");
  check(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking), "opening the GPU");
  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location = {cudaMemLocationTypeDevice, ordinal};
  check(cudaMemPoolCreate(&pool_, &pool), "making a memory pool");
  arena_ = allocate_from_pool(kArenaBytes, true);
}

Context::~Context() {
  const CurrentGpu current(ordinal);
  cudaFreeAsync(arena_.address, stream_);
  for (const auto& [key, address] : constants_) cudaFreeAsync(const_cast<std::byte*>(address), stream_);
  for (Allocation& late : std::exchange(put_off_, {})) release(std::move(late));
  cudaMemPoolDestroy(pool_);
  cudaStreamDestroy(aside_);
  cudaEventDestroy(handover_);
}

std::map<int, cudaStream_t>& Context::streams_of_thread() {
  thread_local std::map<int, cudaStream_t> streams;
  return streams;
}

std::atomic<const Framework*>& Context::framework() {
  static std::atomic<const Framework*> shared = nullptr;
  return shared;
}

cudaStream_t Context::stream_of_thread() const noexcept {
  if (const Framework* shared = framework()) return static_cast<cudaStream_t>(shared->current_stream(ordinal));
  const auto found = streams_of_thread().find(ordinal);
  return found != streams_of_thread().end() ? found->second : nullptr;
}

void Context::move_to(cudaStream_t stream) {
  // Waiting for a stream that another thread has begun to capture would draw this one into its graph.
  if (stream != stream_ && !is_captured(stream_)) check(order(stream_, stream), "changing streams");
  stream_ = stream;
  for (Allocation& late : std::exchange(put_off_, {})) release(std::move(late));
}

cudaError_t Context::order(cudaStream_t other, cudaStream_t waiter) noexcept {
  if (other == waiter) return cudaSuccess;
  const cudaError_t status = cudaEventRecord(handover_, other);
  return status == cudaSuccess ? cudaStreamWaitEvent(waiter, handover_) : status;
}

Allocation Context::allocate(std::size_t bytes, bool is_for_graph) {
  bytes = std::max<std::size_t>(bytes, 1);
  const Framework* shared = framework();
  if (shared == nullptr) return allocate_from_pool(bytes, is_for_graph);
  Framework::Memory memory = shared->allocate(ordinal, bytes);
  if (is_for_graph) return {static_cast<std::byte*>(memory.address), 0, nullptr, std::move(memory.owner)};
  return {static_cast<std::byte*>(memory.address), bytes, stream_, std::move(memory.owner)};
}

Allocation Context::allocate_from_pool(std::size_t bytes, bool is_aside) {
  const RelaxedCapture relaxed;
  void* address = nullptr;
  check(cudaMallocFromPoolAsync(&address, bytes, pool_, is_aside ? aside_ : stream_), "allocating");
  used_bytes_ += bytes;
  set_reserve();
  if (is_aside) check(cudaStreamSynchronize(aside_), "allocating");
  return {static_cast<std::byte*>(address), bytes, is_aside ? aside_ : stream_};
}

void Context::release(Allocation allocation) noexcept try {
  if (allocation.owner && (allocation.bytes == 0 || allocation.stream == stream_)) return;
  if (is_captured(stream_) || (allocation.stream != stream_ && is_captured(allocation.stream))) {
    put_off_.push_back(std::move(allocation));
    return;
  }
  const RelaxedCapture relaxed;
  if (allocation.owner) {
    order(stream_, allocation.stream);  // The framework may hand it out on that stream at once.
    return;
  }
  order(allocation.stream, stream_);  // The caller may still be reading a result there.
  cudaFreeAsync(allocation.address, stream_);
  used_bytes_ -= allocation.bytes;
  set_reserve();
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the memory then goes with the pool.
}

cudaError_t Context::clear_aside(std::byte* target, std::size_t bytes) noexcept {
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaMemsetAsync(target, 0, bytes, aside_);
  return status == cudaSuccess ? cudaStreamSynchronize(aside_) : status;
}

const std::byte* Context::constant(std::string_view key, const std::function<std::vector<std::byte>()>& make) {
  if (const auto found = constants_.find(key); found != constants_.end()) return found->second;
  const std::vector<std::byte> bytes = make();
  const RelaxedCapture relaxed;
  Allocation memory = allocate_from_pool(bytes.size(), true);
  try {
    check(cudaMemcpyAsync(memory.address, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, aside_), "uploading");
    check(cudaStreamSynchronize(aside_), "uploading");
    return constants_[std::string(key)] = memory.address;
  } catch (...) {
    release(std::move(memory));
    throw;
  }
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
    const RelaxedCapture relaxed;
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
