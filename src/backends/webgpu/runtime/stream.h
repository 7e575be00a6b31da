// Records dispatches and copies in order, and submits them when a result is needed or enough work has built up.
// While it has borrowed a caller's encoder, it records there and submits nothing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "backends/webgpu/runtime/bindings.h"
#include "backends/webgpu/runtime/tables.h"

namespace longfold::webgpu {

constexpr WGPUBufferUsage kStorageUsage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

struct Place {
  WGPUBuffer buffer;
  std::size_t offset;
};

/// A buffer that is reused, and replaced by a larger one when need be.
struct Scratch {
  Handle<WGPUBuffer> buffer;
  std::size_t bytes = 0;
};

struct Dispatch {
  const Pipeline& pipeline;
  std::vector<WGPUBuffer> buffers;  ///< From binding 2 on.
  std::array<std::size_t, 2> workgroups;
  std::array<std::vector<WGPUBuffer>, 2> slabs{};
  WGPUBuffer tables = nullptr;  ///< Lists that a shader has made, in place of those of `begin_dispatch`.
};

/// Not thread-safe.
class Stream {
 public:
  explicit Stream(Gpu& gpu);

  struct Statistics {
    std::int64_t dispatches = 0;
    std::int64_t submits = 0;
    std::int64_t largest_submit = 0;  ///< In work.
  };
  const Statistics& statistics() const { return statistics_; }

  /// Starts a dispatch whose lists take at most `entries`. `work` is roughly its multiply-adds.
  Tables begin_dispatch(std::size_t entries, std::int64_t work = 0);
  template <typename Params>
  void dispatch(const Params& params, const Dispatch& dispatch) {
    static_assert(sizeof params <= kParamsBytes);
    record(std::as_bytes(std::span(&params, 1)), dispatch);
  }

  /// wgpu puts a barrier before each dispatch that writes a buffer which its pass has already used, and a new pass
  /// costs more than a barrier. A dispatch that writes only this buffer, new to the pass, overlaps with the one before.
  WGPUBuffer fresh_buffer();
  static constexpr std::size_t kFreshBytes = std::size_t{512} << 10;

  WGPUBuffer reserve(Scratch& scratch, std::size_t bytes);
  /// A new buffer, which is never written again. It is filled before the next submit, whoever makes that.
  Handle<WGPUBuffer> constant_buffer(std::span<const std::byte> bytes);
  /// Puts bytes where dispatches can read them until the next call.
  Place stage(std::span<const std::byte> bytes);
  void upload(std::span<const std::byte> bytes, Place target);
  void copy(Place source, Place target, std::size_t bytes);

  struct Readback {
    Place source;
    std::span<std::byte> target;
  };
  /// Waits for all work so far.
  void download(std::span<const Readback> readbacks);

  /// Must be called before a buffer that a dispatch has bound is released.
  void forget(WGPUBuffer buffer) { bindings_.forget(buffer); }

  void borrow(WGPUCommandEncoder encoder);
  void give_back();
  /// Throws if another thread has lent its encoder.
  void begin_call() const;
  /// The owner of an adopted device submits work of its own, so none of ours may stay behind.
  void end_call();

  void start_timer();
  /// The device time of the submits since `start_timer`.
  double stop_timer();

 private:
  WGPUCommandEncoder encoder();
  void record(std::span<const std::byte> params, const Dispatch& dispatch);
  void end_pass();
  /// A `constant_buffer` that is kept until the next.
  Place send_once(std::span<const std::byte> bytes);
  void renew_table_source(std::size_t least_bytes);
  void write_tables(WGPUBuffer target);
  void write_padded(std::span<const std::byte> bytes, Place target);
  void require_own_encoder(std::string_view doing) const;
  void write_timestamp(std::uint32_t index);
  void submit();
  void wait();
  void read_mapped(WGPUBuffer buffer, std::size_t bytes, const std::function<void(const std::byte*)>& read);

  Gpu& gpu_;
  Handle<WGPUCommandEncoder> encoder_;
  Handle<WGPUComputePassEncoder> pass_;
  std::int64_t recorded_work_ = 0;
  Statistics statistics_;
  std::int64_t finished_submits_ = 0;

  Handle<WGPUBuffer> table_buffer_;
  Bindings bindings_;
  std::vector<TableEntry> table_entries_;  ///< Of the dispatches that are not yet submitted.
  std::vector<Scratch> fresh_buffers_;
  std::size_t fresh_buffers_used_ = 0;
  Scratch staging_;
  std::size_t staged_bytes_ = 0;
  Scratch bounce_;
  Scratch readback_;

  /// A queue write lands before the next submit, and nothing tells when a borrowed encoder's will be. So what its
  /// commands need from the host goes into new buffers, and one of its commands copies the tables from there.
  WGPUCommandEncoder borrowed_ = nullptr;
  std::thread::id lender_;
  Scratch table_source_;
  Handle<WGPUBuffer> sent_once_;

  Handle<WGPUQuerySet> timestamps_;
  Handle<WGPUBuffer> resolved_timestamps_;
  Handle<WGPUBuffer> mapped_timestamps_;
  bool is_timing_ = false;
  double timed_seconds_ = 0;
};

}  // namespace longfold::webgpu
