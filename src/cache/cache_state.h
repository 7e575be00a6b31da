// What the sequences of one cache share.
#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <tuple>
#include <vector>

#include "cache/page_pool.h"
#include "longfold/cache.h"

namespace longfold::core {

constexpr int kMaxLayers = 4096;

using PoolBytes = std::size_t (PagePool::*)() const;

/// Each layer has pools of its own, so that the pages that one call reads lie in few buffers.
struct Layer {
  Device device;
  LayerOptions options;
  std::int64_t window;        ///< `AttendCall::kUnbounded` for none.
  std::int64_t hot_tokens;    ///< Both are zero if nothing is quantized.
  std::int64_t exact_prefix;  ///< Whole pages: the rest of its last one is paid for anyway.
  std::int64_t rollback;      ///< Tokens kept behind the window, so that drafts can be undone.
  int basis_rows;             ///< The most that a basis may have; zero if neither side has one.
  std::shared_ptr<PagePool> exact;
  std::shared_ptr<PagePool> cold;  ///< The same pool if nothing is quantized.

  std::size_t sum_over_pools(PoolBytes bytes) const;
};

/// All that can be refused whatever the devices.
void validate(const CacheOptions& options);

class CacheState {
 public:
  explicit CacheState(const CacheOptions& options);

  const CacheOptions& options() const { return options_; }
  /// The type of exact tokens, unless the first tokens have yet to settle it.
  std::optional<DType> settled_dtype() const { return is_settled_ ? std::optional(dtype_) : std::nullopt; }
  int layer_count() const { return static_cast<int>(layers_.size()); }
  /// Validates the index.
  const Layer& layer(std::string_view operation, int index) const;
  /// Where `step` holds its chunk, at full precision, for the length of the call.
  PagePool& chunk_pool(const Layer& layer, DType keys, DType values);
  /// Those of the layers. The pools for chunks are workspace.
  std::size_t sum_over_pools(PoolBytes bytes) const;

  /// The flag for a write of GPU tensors, which `check` will then read.
  const std::shared_ptr<Buffer>& arm_fault_flag(const Layer& layer);
  /// The same for a captured step. From then on, `check` waits for all work on the layer's device.
  const std::shared_ptr<Buffer>& arm_fault_flag_for_replays(const Layer& layer);
  void check();

 private:
  friend class DtypeGuard;

  void set_dtype(DType dtype) noexcept;

  CacheOptions options_;
  std::vector<Layer> layers_;

  std::atomic<bool> is_settled_;
  std::mutex dtype_mutex_;  ///< Until then, it guards `dtype_` and the types in the pools' formats.
  DType dtype_;

  std::mutex mutex_;
  std::map<std::tuple<Backend*, DType, DType>, std::shared_ptr<PagePool>> chunk_pools_;
  std::map<Backend*, std::shared_ptr<Buffer>> fault_flags_;
  std::set<Backend*> replaying_;
};

/// Every call that reads the type of exact tokens holds one. Until that type is settled such calls take turns, each
/// with the type that it would choose, and the first that stores tokens and ends without an exception settles it.
class DtypeGuard {
 public:
  /// `choice` is f16 or bf16, or nothing for a call that stores no token.
  DtypeGuard(CacheState& cache, std::optional<DType> choice) : cache_(cache) {
    if (!cache.is_settled_) try_out(choice);
  }
  /// For a call that stores these tokens.
  DtypeGuard(CacheState& cache, const Tensor& keys, const Tensor& values) : cache_(cache) {
    if (!cache.is_settled_) try_out(choice_for(keys, values));
  }
  DtypeGuard(const DtypeGuard&) = delete;
  DtypeGuard& operator=(const DtypeGuard&) = delete;
  ~DtypeGuard() {
    if (is_choosing_ && std::uncaught_exceptions() == exceptions_before_) cache_.is_settled_ = true;
  }

  DType dtype() const { return cache_.dtype_; }

 private:
  static std::optional<DType> choice_for(const Tensor& keys, const Tensor& values);
  void try_out(std::optional<DType> choice);

  CacheState& cache_;
  std::unique_lock<std::mutex> lock_;
  bool is_choosing_ = false;
  int exceptions_before_ = 0;
};

}  // namespace longfold::core
