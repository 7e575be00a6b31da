// Pages of one format, carved from a few large buffers.
#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "ops/backend.h"

namespace longfold::core {

/// Pages never move. A new slab adds an eighth to the pool, which keeps both the unused bytes and the number of
/// slabs small, and a slab is freed with its last page. Thread-safe.
class PagePool : public std::enable_shared_from_this<PagePool> {
 public:
  struct Options {
    std::size_t first_slab_pages = 1;
    std::size_t later_slab_pages = 1;  ///< Both are the least.
    std::size_t most_slab_pages = std::numeric_limits<std::size_t>::max();
    bool keeps_spare = false;  ///< Holds on to a smallest first slab, for a pool that is emptied after every call.
    /// Beyond these the pool throws `OutOfMemory`.
    std::size_t most_pages = std::numeric_limits<std::size_t>::max();
    std::size_t most_other_bytes = std::numeric_limits<std::size_t>::max();
  };

  PagePool(std::shared_ptr<Backend> backend, PageFormat format, int heads, Options options);

  /// Empty spans over `count` new pages. Throws `OutOfMemory`, and then takes none.
  std::vector<Span> take(std::size_t count);
  /// A buffer of its own, which counts among the pool's bytes while it lives.
  std::shared_ptr<Buffer> take_bytes(std::size_t bytes);

  Backend& backend() const { return *backend_; }
  const PageFormat& format() const { return format_; }
  /// Only from one 16-bit type to the other, and while no page holds a token.
  void set_dtype(Side side, DType dtype) { (side == Side::kKeys ? format_.keys : format_.values).dtype = dtype; }
  int heads() const { return heads_; }
  std::size_t side_bytes(Side side) const { return side == Side::kKeys ? key_bytes_ : page_bytes_ - key_bytes_; }
  std::size_t page_bytes() const { return page_bytes_; }
  /// Only for a pool with both limits.
  std::size_t most_bytes() const { return options_.most_pages * page_bytes_ + options_.most_other_bytes; }
  std::size_t used_bytes() const;
  std::size_t reserved_bytes() const;

 private:
  struct Slab {
    std::shared_ptr<Buffer> buffer;
    std::size_t pages;
    std::vector<std::size_t> free;  ///< Page numbers, taken from the back.
  };
  class Lease;

  Span take_one(std::size_t still_needed);
  void add_slab(std::size_t needed);
  void give_back(std::list<Slab>::iterator slab, std::size_t page) noexcept;

  std::shared_ptr<Backend> backend_;
  PageFormat format_;
  int heads_;
  Options options_;
  std::size_t key_bytes_;
  std::size_t page_bytes_;

  mutable std::mutex mutex_;
  std::list<Slab> slabs_;
  std::size_t used_pages_ = 0;
  std::size_t reserved_pages_ = 0;
  std::atomic<std::size_t> other_bytes_ = 0;
};

}  // namespace longfold::core
