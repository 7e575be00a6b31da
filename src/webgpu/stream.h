// Records dispatches and copies in order, and submits them when a result is needed or enough work has built up.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <span>
#include <vector>

#include "webgpu/pipelines.h"

namespace longfold::webgpu {

constexpr WGPUBufferUsage kStorageUsage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

/// One entry of a kernel's `tables`.
using TableEntry = std::array<std::uint32_t, 4>;

template <typename A, typename B, typename C, typename D>
TableEntry to_entry(A a, B b, C c, D d) {
  return {static_cast<std::uint32_t>(a), static_cast<std::uint32_t>(b), static_cast<std::uint32_t>(c),
          static_cast<std::uint32_t>(d)};
}

/// The lists of one dispatch. Its `params` refer to them by what `add` returned.
class Tables {
 public:
  static constexpr std::size_t kMaxEntries = 60'000;

  explicit Tables(std::vector<TableEntry>& entries) : entries_(entries) {}

  std::uint32_t add(std::span<const TableEntry> list);
  /// Four to an entry, for `table_word`.
  std::uint32_t add_words(std::span<const std::uint32_t> words);

 private:
  std::vector<TableEntry>& entries_;
};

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
  std::initializer_list<WGPUBuffer> buffers;  ///< From binding 2 on.
  std::array<std::size_t, 2> workgroups;
  std::int64_t work;  ///< Roughly, in multiply-adds.
};

/// Not thread-safe.
class Stream {
 public:
  explicit Stream(Gpu& gpu);

  /// The work that may go into one submit without nearing a driver's watchdog.
  std::int64_t work_per_submit() const;

  /// Starts a dispatch whose lists take at most `entries`.
  Tables begin_dispatch(std::size_t entries);
  template <typename Params>
  void dispatch(const Params& params, const Dispatch& dispatch) {
    static_assert(sizeof params <= kParamsBytes);
    record(std::as_bytes(std::span(&params, 1)), dispatch);
  }
  /// wgpu puts a barrier before each dispatch that writes a buffer which its pass has used. Buffers that are new to a
  /// pass get theirs at its start, so a new pass lets independent dispatches overlap.
  void end_pass();

  WGPUBuffer reserve(Scratch& scratch, std::size_t bytes);
  /// Puts bytes where the very next dispatch can read them.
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
  void forget(WGPUBuffer buffer);

  void start_timer();
  /// The device time of the submits since `start_timer`.
  double stop_timer();

 private:
  using BindingKey = std::pair<const Pipeline*, std::array<WGPUBuffer, 6>>;

  WGPUCommandEncoder encoder();
  void record(std::span<const std::byte> params, const Dispatch& dispatch);
  WGPUBindGroup bind_group(const Dispatch& dispatch);
  void write_timestamp(std::uint32_t index);
  void submit();
  void wait();
  void read_mapped(WGPUBuffer buffer, std::size_t bytes, const std::function<void(const std::byte*)>& read);

  Gpu& gpu_;
  Handle<WGPUCommandEncoder> encoder_;
  Handle<WGPUComputePassEncoder> pass_;
  std::int64_t recorded_work_ = 0;
  std::map<BindingKey, Handle<WGPUBindGroup>> bind_groups_;

  Handle<WGPUBuffer> table_buffer_;
  std::vector<TableEntry> table_entries_;  ///< Of the dispatches that are not yet submitted.
  Scratch staging_;
  std::size_t staged_bytes_ = 0;
  Scratch bounce_;
  Scratch readback_;

  Handle<WGPUQuerySet> timestamps_;
  Handle<WGPUBuffer> resolved_timestamps_;
  Handle<WGPUBuffer> mapped_timestamps_;
  bool is_timing_ = false;
  double timed_seconds_ = 0;
};

}  // namespace longfold::webgpu
