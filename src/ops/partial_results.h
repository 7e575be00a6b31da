// Joins attention over any number of blocks of keys, for one tile of queries after another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ops/backend.h"

namespace longfold::core {

/// Parts are f32, in the device's own memory. Two that cover as many blocks become one, so that their number, and the
/// roundings that any block passes through, grow only with the logarithm of the blocks.
class PartialResults {
 public:
  /// `shape` is [the most queries of a tile, heads, dim].
  PartialResults(Device device, Shape shape) : device_(std::move(device)), shape_(std::move(shape)) {}

  /// Where the result over the next block goes.
  Attention next(std::int64_t queries);
  /// Merges the parts into `result`, whose rows lie evenly apart, and forgets them.
  void finish(const Attention& result);

 private:
  Attention slot(std::size_t index, std::int64_t queries);
  /// Of the parts from `first` on.
  void merge(std::size_t first, const Attention& result);

  Device device_;
  Shape shape_;
  std::vector<Attention> slots_;  ///< Reused, since a GPU frees a buffer only when its queued work is done.
  std::size_t parts_ = 0;
  std::uint64_t blocks_ = 0;
};

}  // namespace longfold::core
