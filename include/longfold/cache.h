#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "longfold/attention.h"
#include "longfold/codec.h"
#include "longfold/device.h"
#include "longfold/rope.h"
#include "longfold/tensor.h"

namespace longfold {

namespace core {
class CacheState;
class DeviceRow;
class PageTable;
struct BatchMember;
}  // namespace core

struct LayerOptions {
  Format keys = Format::kInt4;
  Format values = Format::kInt4;
  /// A query sees only this many of the newest keys, its own included. Older pages are freed.
  std::optional<std::int64_t> window{};
  std::optional<Device> device{};  ///< "auto" if unset.
  /// What has turned the keys, each by its position in the sequence. Only a basis format needs it, to undo it.
  std::optional<Rope> rope{};
};

/// What a cache must have room for: so many sequences, each grown to so many tokens by `step`.
struct Capacity {
  std::int64_t tokens = 0;
  int sequences = 1;
};

struct CacheOptions {
  std::vector<LayerOptions> layers{};
  int kv_heads = 0;
  int head_dim = 0;                ///< A multiple of 8, up to 576.
  std::optional<int> value_dim{};  ///< `head_dim` if unset. With 0 each key is its own value, except on WebGPU.
  /// The type of the tokens that a quantized format keeps exact. If unset, the first tokens that the cache stores or
  /// loads settle it: bf16 if they come in bf16, and otherwise f16.
  std::optional<DType> dtype{};
  std::int64_t hot_tokens = 128;  ///< At least this many of the newest tokens stay exact,
  std::int64_t exact_prefix = 4;  ///< and this many of the first.
  std::uint64_t seed = 0;         ///< Of the rotations.
  /// If set, no layer takes more than its `Cache::max_bytes`, and a call that would need more throws `OutOfMemory`.
  std::optional<Capacity> capacity{};
};

struct AttendOptions : ScoreOptions {
  bool causal = true;
  /// The position of the first query. If unset, the queries are those of the newest tokens.
  std::optional<std::int64_t> query_position{};
};

struct KeysAndValues {
  Tensor keys;
  Tensor values;
};

/// Arrays that a file holds beside its sequence, such as a hybrid model's states. They load into host memory.
using Extras = std::map<std::string, Tensor>;

class Cache;

/// The keys and values of one stream of tokens. Use it from one thread at a time; it may outlive its cache.
///
/// Keys are [tokens, kv_heads, head_dim], after RoPE; values [tokens, kv_heads, value_dim]; queries
/// [queries, heads, head_dim], where query head h reads KV head h / (heads / kv_heads).
class Sequence {
 public:
  Sequence(Sequence&&) noexcept;
  Sequence& operator=(Sequence&&) noexcept;
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence();

  /// `token_ids` are none, or one for each token. A basis format gives frequent ids rows of their own.
  void append(int layer, const Tensor& keys, const Tensor& values, std::span<const std::int64_t> token_ids = {});
  Attention attend(int layer, const Tensor& queries, const AttendOptions& options = {}) const;
  /// Attends causally over the cache and this chunk at its full precision, then appends the chunk.
  Attention step(int layer, const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const ScoreOptions& options = {}, std::span<const std::int64_t> token_ids = {});

  /// What attention sees, decoded to f32 on the host. Under a window, the tokens that are still stored.
  KeysAndValues read(int layer) const;
  /// The number of tokens appended, those that a window has dropped included.
  std::int64_t length(int layer = 0) const;

  /// An independent sequence that shares this one's pages.
  Sequence fork() const;
  /// Keeps the first `length` tokens of every layer.
  void truncate(std::int64_t length);

  /// On CUDA, sets pages aside in every layer, so that a `step` of one token can be captured in a graph and replayed
  /// this many times. Calling it again gives the same graph new room. Any other change to a layer gives up what is
  /// left, and a replay without room stores nothing, outputs NaN and makes `check` throw.
  void reserve(std::int64_t steps);

  /// Writes a safetensors file, which takes the place of any at `path` only once it is whole. It refuses a sequence
  /// that holds a token which could not be stored.
  void save(const std::string& path, const Extras& extras = {}) const;
  Cache cache() const;

 private:
  friend class Cache;
  friend Sequence load(const std::string& path, const Device& device, Extras* extras);
  explicit Sequence(std::shared_ptr<core::CacheState> cache);
  core::BatchMember member(std::string_view operation, int layer, std::int64_t tokens) const;
  /// Brings the tables up to date with the steps that a device has taken.
  void catch_up() const;
  void give_up_reservations() noexcept;

  std::shared_ptr<core::CacheState> cache_;
  mutable std::vector<core::PageTable> tables_;
  mutable std::vector<std::unique_ptr<core::DeviceRow>> device_rows_;
};

/// One sequence's share of a ragged batch: the next `tokens` rows of the call's tensors.
struct BatchEntry {
  Sequence& sequence;
  std::int64_t tokens;
};

/// The formats and the memory that its sequences share. Copies are the same cache.
class Cache {
 public:
  explicit Cache(const CacheOptions& options);

  Sequence sequence() const;
  /// Reads a sequence that a cache with the same options has saved, on whatever devices.
  Sequence load(const std::string& path, Extras* extras = nullptr) const;

  /// The calls of `Sequence` for many sequences at once, all of which succeed or none. The number of
  /// dispatches goes by the buffers that hold their pages, not by the sequences.
  void append(int layer, std::span<const BatchEntry> batch, const Tensor& keys, const Tensor& values,
              std::span<const std::int64_t> token_ids = {}) const;
  Attention attend(int layer, std::span<const BatchEntry> batch, const Tensor& queries,
                   const AttendOptions& options = {}) const;
  Attention step(int layer, std::span<const BatchEntry> batch, const Tensor& queries, const Tensor& keys,
                 const Tensor& values, const ScoreOptions& options = {},
                 std::span<const std::int64_t> token_ids = {}) const;

  /// The bytes of everything in use: codes, scales, means, bases and exact tokens.
  std::size_t nbytes() const;
  /// The bytes that the pools have taken from their devices.
  std::size_t reserved_bytes() const;
  /// The most that one layer adds to `reserved_bytes`, if the cache has a capacity.
  std::optional<std::size_t> max_bytes(int layer) const;
  const Device& device(int layer = 0) const;

  /// What a layer's formats do to attention over a sample, which is not stored: the relative error of the output for
  /// the queries of its newest tokens, with every whole page after the exact prefix compressed.
  double measure_error(int layer, const Tensor& queries, const Tensor& keys, const Tensor& values,
                       const ScoreOptions& options = {}, std::span<const std::int64_t> token_ids = {}) const;

  /// Waits for the devices, and throws if keys or values passed in GPU tensors were NaN, infinite or out of range.
  /// Queries that see such a token get NaN either way. Host tensors need no such call: they are refused at once.
  void check() const;

 private:
  friend class Sequence;
  explicit Cache(std::shared_ptr<core::CacheState> state) : state_(std::move(state)) {}

  std::vector<core::BatchMember> members(std::string_view operation, int layer,
                                         std::span<const BatchEntry> batch) const;

  std::shared_ptr<core::CacheState> state_;
};

/// Reads a saved sequence into a new cache with the file's options.
Sequence load(const std::string& path, const Device& device = Device(), Extras* extras = nullptr);

}  // namespace longfold
