// The seam between the library and a device: memory, and a handful of kernels. Arguments arrive validated.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "formats/format.h"
#include "longfold/attention.h"
#include "longfold/device.h"

namespace longfold {
struct DeltaInputs;
struct DeltaOutputs;
}  // namespace longfold

namespace longfold::core {

/// One allocation on a device.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  /// Null in GPU memory.
  std::byte* host() const { return host_; }

 protected:
  std::byte* host_ = nullptr;
};

struct Location {
  Buffer* buffer = nullptr;
  std::int64_t offset = 0;

  std::byte* host() const { return buffer->host() + offset; }
  Location operator+(std::size_t bytes) const { return {buffer, offset + static_cast<std::int64_t>(bytes)}; }
  bool operator==(const Location&) const = default;
};

/// The first `count` tokens of a page. Each side is its heads, one after the other.
struct Span {
  Location keys;
  Location values;
  std::int64_t position = 0;  ///< Of the first token.
  int count = 0;
  std::shared_ptr<void> page;  ///< Returns the page to its pool when the last span lets go.

  std::int64_t end() const { return position + count; }
  const Location& side(Side which) const { return which == Side::kKeys ? keys : values; }
};

/// A basis is [head][row][dim] in bf16, before RoPE and in the order of its `Rotary`'s pairs. Row 0 is zeros.
struct BasisRows {
  Buffer* buffer = nullptr;
  int rows = 0;

  Location head(int index, int dim) const { return Location{buffer} + std::size_t{2} * index * rows * dim; }
  bool operator==(const BasisRows&) const = default;
};

/// Spans of one format, in order of position.
struct Run {
  const PageFormat* format = nullptr;
  std::span<const Span> spans;
  std::array<BasisRows, 2> bases{};  ///< By side, where the format has one. The same for all such runs of an item.
  Location entries{};                ///< The spans' `PageEntry`s, if the device holds a copy of the page table.

  const BasisRows& basis(Side side) const { return bases[static_cast<std::size_t>(side)]; }
};

/// Fills slots [slot, slot + count) of one side of a page. A quantized page is always filled whole.
struct WriteJob {
  Location target;
  int slot = 0;
  int count = 0;
  std::int64_t source_token = 0;  ///< If the call reads a tensor.
  Location source_page{};         ///< If it reads exact pages.
  std::int64_t position = 0;      ///< Of the first slot.
};

/// Rounds tokens to `format.dtype`, and encodes them if the format is quantized. For a format with a basis they are
/// residuals, and the names of rows in the pages' tails stay as they are.
///
/// A head of a token that cannot be stored becomes a key of NaN and a value of zeros, so that just the queries that see
/// it get NaN. An encoder gives such a key a scale of NaN, and leaves it out of the page's mean. Only GPU tensors can
/// be out of range; the only bad number in a host tensor or an exact page is such a key.
struct WriteCall {
  const SideFormat& format;
  int heads;
  const Tensor* source;  ///< [tokens, heads, dim]; null to encode pages of `format.exact()`.
  std::span<const WriteJob> jobs;
  Buffer* fault_flag = nullptr;  ///< Its first word is set if a GPU tensor has an element out of range.
  float range = std::numeric_limits<float>::max();  ///< Of the source.
  /// With a source of keys: their values, if those are on the GPU, and the range of these.
  const Tensor* values = nullptr;
  float value_range = 0;
  /// Without a source: the bytes between the heads of an exact page, if they do not lie back to back.
  std::optional<std::int64_t> source_head_stride{};
};

/// Gives a basis new rows from the tokens of some pages, and takes from each token its nearest row. Each head is on its
/// own, and RoPE is undone first. Rows are rounded whenever they are set, and of two as near the first counts.
///
/// 1. Each of rows [old_rows, keyed_rows) is the mean of the tokens whose own row it is; zeros if there are none.
/// 2. Each of rows [keyed_rows, rows) starts as the first token of its stretch with the largest product of its draw
///    and its squared distance from rows [0, keyed_rows).
/// 3. `kSteps` times, each of those moves to the mean of the tokens to which it is the nearest row, if there are any.
///
/// A key of NaN counts as zeros in all this, and its residual is NaN.
struct BasisCall {
  static constexpr int kMaxPages = 64;
  static constexpr int kSteps = 2;
  static constexpr std::int32_t kNoRow = -1;

  const SideFormat& format;
  int heads;
  std::span<const WriteJob> pages;  ///< Their positions, and the targets whose tails are filled.
  Buffer* exact;                    ///< The tokens: one side of a page of `format.exact()` for each.
  BasisRows basis;
  int old_rows;
  int keyed_rows;
  int rows;
  std::span<const std::int32_t> own_rows;  ///< For each token.
  std::span<const float> draws;            ///< A random number for each token; positive, and at most 8,192.
  Buffer* residuals;                       ///< To be filled like `exact`, after RoPE, but in f32.

  int tokens() const { return static_cast<int>(pages.size()) * kPageTokens; }
  int stretch_begin(int row) const { return tokens() * (row - keyed_rows) / (rows - keyed_rows); }
};

/// The keys at positions [begin, end).
struct KeyRange {
  std::int64_t begin;
  std::int64_t end;
};

/// One sequence or batch row. The items of a call are views of the same tensors, so they differ only in where they
/// begin and in their number of queries, which is not zero.
struct AttendItem {
  Tensor queries;  ///< [queries, heads, key_dim]
  /// To be filled. The last stride is one, and on WebGPU each row begins a word and may be written up to a whole one.
  Tensor out;
  std::optional<Tensor> lse;
  std::optional<Tensor> mask;  ///< [queries, heads, key position]
  std::int64_t position = 0;   ///< Of the first query.
  std::vector<Run> runs;       ///< In order of position. The quantized runs of a call all have one format.

  std::int64_t count() const { return queries.shape()[0]; }
};

/// Each is [heads][dim] or empty, and only for dense runs. No kernel touches a key for them: the scale of the keys
/// goes into the query, their bias into one number for each row, and those of the values into the result.
struct Channels {
  static constexpr std::size_t kMaxEntries = 75'000;

  std::span<const float> query_bias;
  std::span<const float> key_scale;
  std::span<const float> key_bias;
  std::span<const float> value_scale;
  std::span<const float> value_bias;
};

struct AttendCall {
  static constexpr std::int64_t kUnbounded = std::int64_t{1} << 30;  ///< No position reaches this.
  static constexpr float kHidden = -1e29F;                           ///< An additive mask hides from here down.

  std::span<const AttendItem> items;  ///< At least one.
  int kv_heads;
  bool causal;
  std::int64_t window;
  float scale;
  float softcap;  ///< Zero for none.
  std::span<const float> sink_logits;
  const Tensor* device_sinks = nullptr;  ///< In their place, and only for CUDA: [heads] floats on the GPU.
  Channels channels{};

  int heads() const { return static_cast<int>(items[0].queries.shape()[1]); }
  int group() const { return heads() / kv_heads; }
  int key_dim() const { return static_cast<int>(items[0].queries.shape()[2]); }
  int value_dim() const { return static_cast<int>(items[0].out.shape()[2]); }
  /// What any of the queries at positions [first, last] sees.
  KeyRange visible(std::int64_t first, std::int64_t last) const {
    return {first + 1 - window, causal ? last + 1 : kUnbounded};
  }
};

/// Outputs are [rows, dim] and log-sum-exps [rows]. The result is laid out as an `AttendItem`'s, and may have another
/// type than the parts.
struct MergeCall {
  std::span<const Attention> parts;
  const Attention& result;
};

/// Adds the 32-bit words of a buffer to the first word of `sum`, which wraps.
struct SumCall {
  static constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

  const Buffer& words;
  std::size_t bytes;  ///< Whole blocks, and at most 1,024 of them.
  Buffer& sum;
};

struct DeltaCall;
struct ExpandCall;
class PagedBackend;
class DeviceTables;

/// The part of `spans` that overlaps `range`.
std::span<const Span> overlapping(std::span<const Span> spans, KeyRange range);

/// Any thread may call a back end. Its work takes effect in the order of the calls.
class Backend {
 public:
  Backend(DeviceInfo info, const DeviceOptions& options);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  const DeviceInfo& info() const { return info_; }
  virtual bool uses_host_memory() const = 0;
  std::size_t max_buffer_bytes() const;
  /// Throws `OutOfMemory`. A buffer may outlive its back end.
  std::shared_ptr<Buffer> allocate(std::size_t bytes);
  /// The same for a row-major tensor, which a framework may want to know as such.
  virtual std::shared_ptr<Buffer> allocate_tensor(DType /*dtype*/, const Shape& /*shape*/, std::size_t bytes) {
    return allocate(bytes);
  }

  /// Where the first element of a tensor lies, as far as its alignment goes.
  virtual std::uintptr_t address(const Tensor& tensor) const {
    return tensor.device() ? tensor.buffer_offset() * size_of(tensor.dtype())
                           : reinterpret_cast<std::uintptr_t>(tensor.data());
  }

  virtual void upload(std::span<const std::byte> bytes, Location target) = 0;
  /// Gathers `bytes_each` bytes from each source.
  virtual void download(std::span<const Location> sources, std::size_t bytes_each, std::byte* target) = 0;
  virtual void copy(Location source, Location target, std::size_t bytes) = 0;

  /// The size of one head of one side of a page, in this back end's order.
  virtual std::size_t head_bytes(const SideFormat& format) const = 0;
  /// Reorders one downloaded head into `PlainLayout`.
  virtual void to_plain(const SideFormat& format, const std::byte* head, std::byte* plain) const = 0;
  /// The inverse, for a head that is then uploaded.
  virtual void from_plain(const SideFormat& format, const std::byte* plain, std::byte* head) const = 0;

  virtual void write(const WriteCall& call) = 0;
  virtual void subtract_basis(const BasisCall& call) = 0;
  virtual void attend(const AttendCall& call) = 0;
  virtual void merge(const MergeCall& call) = 0;
  virtual void expand(const ExpandCall& call) = 0;
  virtual void delta_forward(const DeltaCall& call, const DeltaOutputs& outputs) = 0;
  virtual void delta_backward(const DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients) = 0;
  virtual void sum_words(const SumCall& call) = 0;
  virtual PagedBackend& paged() = 0;
  /// Null if the host plans every step of a cache.
  virtual DeviceTables* device_tables() { return nullptr; }
  virtual double time(const std::function<void()>& work) = 0;

 protected:
  virtual std::size_t device_buffer_limit() const = 0;
  virtual std::unique_ptr<Buffer> allocate_buffer(std::size_t bytes) = 0;

 private:
  DeviceInfo info_;
  DeviceOptions options_;
  std::shared_ptr<std::atomic<std::size_t>> allocated_bytes_;
};

}  // namespace longfold::core
