// What the sequences of one cache share.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>
#include <tuple>
#include <vector>

#include "cache/page_pool.h"
#include "longfold/cache.h"

namespace longfold::core {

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
  CacheOptions options_;
  std::vector<Layer> layers_;

  std::mutex mutex_;
  std::map<std::tuple<Backend*, DType, DType>, std::shared_ptr<PagePool>> chunk_pools_;
  std::map<Backend*, std::shared_ptr<Buffer>> fault_flags_;
  std::set<Backend*> replaying_;
};

}  // namespace longfold::core
