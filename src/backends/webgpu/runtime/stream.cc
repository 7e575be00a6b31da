#include "backends/webgpu/runtime/stream.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "backends/webgpu/runtime/runtime.h"
#include "common/numbers.h"
#include "common/text.h"

namespace longfold::webgpu {
namespace {

constexpr std::size_t kTableBytes = std::size_t{1} << 20;
constexpr std::size_t kMinTableSourceBytes = std::size_t{8} << 10;
constexpr std::size_t kParamsEntries = kParamsBytes / sizeof(TableEntry);
constexpr std::size_t kMinStagingBytes = std::size_t{1} << 20;
constexpr std::size_t kMostBytesBetweenWaits = std::size_t{16} << 20;
/// Ample for a software GPU, which also compiles its shaders while it is waited for.
constexpr std::chrono::seconds kPatience{120};
constexpr std::chrono::seconds kPatiencePerSubmit{20};
constexpr std::size_t kMaxFreshBuffers = 32;
constexpr std::size_t kTimestampBytes = 2 * sizeof(std::uint64_t);
constexpr WGPUBufferUsage kReadbackUsage = WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst;

static_assert((Tables::kMaxEntries + 2 * kParamsEntries) * sizeof(TableEntry) <= kTableBytes);

}  // namespace

Stream::Stream(Gpu& gpu)
    : gpu_(gpu),
      table_buffer_(gpu.create_buffer(kTableBytes, kStorageUsage | WGPUBufferUsage_Uniform)),
      bindings_(gpu, table_buffer_.get()) {}

WGPUCommandEncoder Stream::encoder() {
  if (borrowed_ != nullptr) return borrowed_;
  if (!encoder_) {
    Handle<WGPUCommandEncoder> fresh(wgpuDeviceCreateCommandEncoder(gpu_.device(), nullptr));
    gpu_.check("starting to record");
    encoder_ = std::move(fresh);
    if (is_timing_) write_timestamp(0);
  }
  return encoder_.get();
}

void Stream::end_pass() {
  if (pass_) wgpuComputePassEncoderEnd(pass_.get());
  pass_.reset();
  fresh_buffers_used_ = 0;
}

WGPUBuffer Stream::fresh_buffer() {
  if (fresh_buffers_used_ == kMaxFreshBuffers) end_pass();
  if (fresh_buffers_used_ == fresh_buffers_.size()) fresh_buffers_.emplace_back();
  return reserve(fresh_buffers_[fresh_buffers_used_++], kFreshBytes);
}

Tables Stream::begin_dispatch(std::size_t entries, std::int64_t work) {
  const std::size_t own_bytes = (entries + 2 * kParamsEntries) * sizeof(TableEntry);
  const std::size_t all_bytes = own_bytes + table_entries_.size() * sizeof(TableEntry);
  if (borrowed_ != nullptr) {
    if (all_bytes > table_source_.bytes) renew_table_source(own_bytes);
  } else {
    if (all_bytes > kTableBytes || recorded_work_ + work > gpu_.capabilities().work_per_submit) submit();
    recorded_work_ += work;
  }
  return Tables(table_entries_);
}

void Stream::renew_table_source(std::size_t least_bytes) {
  const std::size_t bytes =
      std::min(std::max({least_bytes, kMinTableSourceBytes, 2 * table_source_.bytes}), kTableBytes);
  Handle<WGPUBuffer> fresh = gpu_.create_buffer(bytes, WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst);
  write_tables(table_source_.buffer.get());
  table_source_ = {std::move(fresh), bytes};
  copy({table_source_.buffer.get(), 0}, {table_buffer_.get(), 0}, bytes);
}

void Stream::write_tables(WGPUBuffer target) {
  if (!table_entries_.empty()) write_padded(std::as_bytes(std::span(table_entries_)), {target, 0});
  table_entries_.clear();
}

void Stream::write_padded(std::span<const std::byte> bytes, Place target) {
  const std::size_t whole = bytes.size() / 4 * 4;
  wgpuQueueWriteBuffer(gpu_.queue(), target.buffer, target.offset, bytes.data(), whole);
  if (whole == bytes.size()) return;
  std::array<std::byte, 4> last{};
  std::ranges::copy(bytes.subspan(whole), last.begin());
  wgpuQueueWriteBuffer(gpu_.queue(), target.buffer, target.offset + whole, last.data(), last.size());
}

Handle<WGPUBuffer> Stream::constant_buffer(std::span<const std::byte> bytes) {
  Handle<WGPUBuffer> fresh = gpu_.create_buffer(core::round_up(bytes.size(), 16), kStorageUsage);
  write_padded(bytes, {fresh.get(), 0});
  gpu_.check("uploading");
  return fresh;
}

Place Stream::send_once(std::span<const std::byte> bytes) {
  Handle<WGPUBuffer> fresh = constant_buffer(bytes);
  if (sent_once_) forget(sent_once_.get());
  sent_once_ = std::move(fresh);
  return {sent_once_.get(), 0};
}

void Stream::borrow(WGPUCommandEncoder encoder) {
  core::require(gpu_.is_adopted(), "webgpu::record: the device is not from webgpu::adopt");
  core::require(borrowed_ == nullptr && !is_timing_,
                "webgpu::record: this device is already recording, or being timed");
  submit();  // What a failed call has left.
  borrowed_ = encoder;
  lender_ = std::this_thread::get_id();
}

void Stream::give_back() {
  end_pass();
  write_tables(table_source_.buffer.get());
  table_source_ = {};
  borrowed_ = nullptr;
}

void Stream::begin_call() const {
  core::require(borrowed_ == nullptr || lender_ == std::this_thread::get_id(),
                "another thread is inside webgpu::record on this device");
}

void Stream::end_call() {
  if (gpu_.is_adopted()) submit();
}

void Stream::require_own_encoder(std::string_view doing) const {
  core::require(borrowed_ == nullptr, doing, " must wait for the GPU, so it cannot be done inside webgpu::record");
}

void Stream::record(std::span<const std::byte> params, const Dispatch& dispatch) {
  const std::size_t params_entry = core::round_up(table_entries_.size(), kParamsEntries);
  table_entries_.resize(params_entry + kParamsEntries);
  std::memcpy(&table_entries_[params_entry], params.data(), params.size());
  const auto params_offset = static_cast<std::uint32_t>(params_entry * sizeof(TableEntry));

  WGPUBindGroup bindings = bindings_.of_buffers(dispatch.pipeline, dispatch.buffers, dispatch.tables);
  WGPUBindGroup slabs = dispatch.pipeline.slab_layout ? bindings_.of_slabs(dispatch.pipeline, dispatch.slabs) : nullptr;
  if (!pass_) pass_.reset(wgpuCommandEncoderBeginComputePass(encoder(), nullptr));
  wgpuComputePassEncoderSetPipeline(pass_.get(), dispatch.pipeline.handle.get());
  wgpuComputePassEncoderSetBindGroup(pass_.get(), 0, bindings, 1, &params_offset);
  if (slabs != nullptr) wgpuComputePassEncoderSetBindGroup(pass_.get(), 1, slabs, 0, nullptr);
  wgpuComputePassEncoderDispatchWorkgroups(pass_.get(), static_cast<std::uint32_t>(dispatch.workgroups[0]),
                                           static_cast<std::uint32_t>(dispatch.workgroups[1]), 1);
  ++statistics_.dispatches;
}

WGPUBuffer Stream::reserve(Scratch& scratch, std::size_t bytes) {
  if (!scratch.buffer || bytes > scratch.bytes) {
    if (bytes > gpu_.capabilities().max_buffer_bytes) {
      throw OutOfMemory(core::text("the call needs ", bytes,
                                   " bytes of working memory at once, but a buffer holds at most ",
                                   gpu_.capabilities().max_buffer_bytes));
    }
    const std::size_t size = std::max(
        bytes, std::min(std::bit_ceil(std::max<std::size_t>(bytes, 256)), gpu_.capabilities().max_buffer_bytes));
    Handle<WGPUBuffer> larger = gpu_.create_buffer(size, &scratch == &readback_ ? kReadbackUsage : kStorageUsage);
    if (scratch.buffer) forget(scratch.buffer.get());
    scratch = {std::move(larger), size};
  }
  return scratch.buffer.get();
}

Place Stream::stage(std::span<const std::byte> bytes) {
  if (borrowed_ != nullptr) return send_once(bytes);
  // A queue write lands before everything that is not yet submitted, so no part is reused without a submit between.
  if (!encoder_ && finished_submits_ == statistics_.submits) staged_bytes_ = 0;
  if (const std::size_t end = staged_bytes_ + bytes.size(); !staging_.buffer || end > staging_.bytes) {
    // The buffer grows to hold all the inputs of a step, whose only wait is then the one for its result.
    const bool grows = end <= std::min(kMostBytesBetweenWaits, gpu_.capabilities().max_buffer_bytes);
    if (!grows) wait();
    reserve(staging_, std::max(grows ? end : bytes.size(), kMinStagingBytes));
    staged_bytes_ = 0;
  }
  const Place place{staging_.buffer.get(), staged_bytes_};
  wgpuQueueWriteBuffer(gpu_.queue(), place.buffer, place.offset, bytes.data(), bytes.size());
  gpu_.check("uploading");
  staged_bytes_ += bytes.size();
  return place;
}

void Stream::upload(std::span<const std::byte> bytes, Place target) {
  if (borrowed_ != nullptr) {
    copy(send_once(bytes), target, core::round_up(bytes.size(), 4));
    return;
  }
  submit();
  write_padded(bytes, target);
  gpu_.check("uploading");
  wait();  // The write waits in the queue for a submit, and holds its memory until then.
}

void Stream::copy(Place source, Place target, std::size_t bytes) {
  end_pass();
  if (source.buffer == target.buffer) {  // Which WebGPU refuses.
    const Place between{reserve(bounce_, bytes), 0};
    wgpuCommandEncoderCopyBufferToBuffer(encoder(), source.buffer, source.offset, between.buffer, 0, bytes);
    source = between;
  }
  wgpuCommandEncoderCopyBufferToBuffer(encoder(), source.buffer, source.offset, target.buffer, target.offset, bytes);
}

void Stream::download(std::span<const Readback> readbacks) {
  if (!readbacks.empty()) require_own_encoder("reading a result on the host");
  const auto padded = [](const Readback& readback) { return core::round_up(readback.target.size(), 4); };
  while (!readbacks.empty()) {
    std::size_t bytes = padded(readbacks[0]);
    std::size_t count = 1;
    while (count < readbacks.size() && bytes + padded(readbacks[count]) <= gpu_.capabilities().max_buffer_bytes) {
      bytes += padded(readbacks[count++]);
    }
    Place place{reserve(readback_, bytes), 0};
    for (const Readback& readback : readbacks.first(count)) {
      copy(readback.source, place, padded(readback));
      place.offset += padded(readback);
    }
    submit();
    read_mapped(place.buffer, bytes, [&](const std::byte* mapped) {
      for (const Readback& readback : readbacks.first(count)) {
        std::copy_n(mapped, readback.target.size(), readback.target.begin());
        mapped += padded(readback);
      }
    });
    readbacks = readbacks.subspan(count);
  }
}

void Stream::read_mapped(WGPUBuffer buffer, std::size_t bytes, const std::function<void(const std::byte*)>& read) {
  const std::int64_t unfinished = statistics_.submits - std::exchange(finished_submits_, statistics_.submits);
  read(gpu_.map(buffer, std::max<std::size_t>(bytes, 4), kPatience + unfinished * kPatiencePerSubmit));
  wgpuBufferUnmap(buffer);
}

void Stream::submit() {
  if (!encoder_) return;
  end_pass();
  if (is_timing_) {
    write_timestamp(1);
    wgpuCommandEncoderResolveQuerySet(encoder_.get(), timestamps_.get(), 0, 2, resolved_timestamps_.get(), 0);
    copy({resolved_timestamps_.get(), 0}, {mapped_timestamps_.get(), 0}, kTimestampBytes);
  }
  write_tables(table_buffer_.get());
  const Handle<WGPUCommandBuffer> commands(wgpuCommandEncoderFinish(encoder_.get(), nullptr));
  encoder_.reset();
  ++statistics_.submits;
  statistics_.largest_submit = std::max(statistics_.largest_submit, recorded_work_);
  recorded_work_ = 0;
  try {
    gpu_.check("recording work");  // Submitting invalid commands would end the process.
  } catch (const Error& error) {
    gpu_.mark_lost(error.what());  // Appends that have already returned were among them.
    throw;
  }
  WGPUCommandBuffer list = commands.get();
  wgpuQueueSubmit(gpu_.queue(), 1, &list);

  if (is_timing_) {
    read_mapped(mapped_timestamps_.get(), kTimestampBytes, [&](const std::byte* ticks) {
      const std::uint64_t elapsed = core::read_as<std::uint64_t>(ticks + 8) - core::read_as<std::uint64_t>(ticks);
      timed_seconds_ += static_cast<double>(elapsed) * runtime::seconds_per_tick(gpu_.queue());
    });
  }
}

void Stream::wait() {
  if (runtime::is_browser()) {  // The queue's order keeps results right. A wait only bounds the memory of its writes.
    submit();
    finished_submits_ = statistics_.submits;
    return;
  }
  std::array<std::byte, 4> unread{};
  download(std::array{Readback{{table_buffer_.get(), 0}, unread}});
}

void Stream::write_timestamp(std::uint32_t index) {
  WGPUPassTimestampWrites writes = WGPU_PASS_TIMESTAMP_WRITES_INIT;
  writes.querySet = timestamps_.get();
  writes.endOfPassWriteIndex = index;
  WGPUComputePassDescriptor descriptor = WGPU_COMPUTE_PASS_DESCRIPTOR_INIT;
  descriptor.timestampWrites = &writes;
  pass_.reset(wgpuCommandEncoderBeginComputePass(encoder_.get(), &descriptor));
  end_pass();
}

void Stream::start_timer() {
  require_own_encoder("timing");
  if (!gpu_.capabilities().has_timestamps) throw DeviceError("time: this device has no timestamp queries");
  core::require(!is_timing_, "time: this device is already being timed");
  submit();
  if (!timestamps_) {
    resolved_timestamps_ = gpu_.create_buffer(kTimestampBytes, WGPUBufferUsage_QueryResolve | WGPUBufferUsage_CopySrc);
    mapped_timestamps_ = gpu_.create_buffer(kTimestampBytes, kReadbackUsage);
    WGPUQuerySetDescriptor descriptor = WGPU_QUERY_SET_DESCRIPTOR_INIT;
    descriptor.type = WGPUQueryType_Timestamp;
    descriptor.count = 2;
    timestamps_.reset(wgpuDeviceCreateQuerySet(gpu_.device(), &descriptor));
  }
  is_timing_ = true;
  timed_seconds_ = 0;
}

double Stream::stop_timer() {
  try {
    submit();
  } catch (...) {
    is_timing_ = false;
    throw;
  }
  is_timing_ = false;
  return timed_seconds_;
}

}  // namespace longfold::webgpu
