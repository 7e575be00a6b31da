// Pages of one format, carved from buffers that are called slabs.
#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ops/backend.h"

namespace longfold::core {

class MappedBuffer;

/// Pages never move. A new slab adds an eighth to the pool, pages come from the oldest slab that has one free, and a
/// slab is freed with its last page. Thread-safe. So that a few pages do not hold on to much memory:
///
/// - On the host, slabs are large for the sake of huge pages, and the memory behind free pages is discarded.
/// - On CUDA, whose kernels find each page by its address, slabs are small.
/// - On WebGPU a dispatch binds few buffers, so slabs are large. A long append takes a few of growing sizes, and a deep
///   truncation frees the later ones.
/// - In a browser a dispatch binds one slab, so a full slab grows instead, by a copy that keeps its pages' offsets.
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

  /// Empty spans over `count` new pages, for so many sequences. Throws `OutOfMemory`, and then takes none.
  std::vector<Span> take(std::size_t count, std::size_t sequences = 1);
  /// A buffer of its own, which counts among the pool's bytes while it lives.
  std::shared_ptr<Buffer> take_bytes(std::size_t bytes);

  /// Whether a compressed page was computed from more tokens than the span has left.
  static bool is_cut(const Span& span);
  /// For a short page that is new, and was computed from just the span's tokens.
  static void mark_uncut(const Span& span);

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
    MappedBuffer* mapped;  ///< The same buffer, if parts of it can be discarded.
    std::size_t pages;
    std::vector<std::size_t> free;  ///< Page numbers, taken from the back.
    std::size_t discarded;          ///< So many of the first of those have no memory behind them.

    std::size_t discardable() const { return mapped == nullptr ? 0 : free.size() - discarded; }
  };
  /// By age. A slab passes between two of these without an allocation, and keeps its address.
  using Slabs = std::map<std::size_t, Slab>;
  class Lease;

  Span take_one(std::size_t still_needed, std::size_t count, std::size_t sequences);
  /// In pages, for a call that takes so many for each sequence.
  std::size_t largest_slab(std::size_t for_each_sequence) const;
  void add_slab(std::size_t needed, std::size_t most);
  /// By so many pages, if its buffer prefers that and has room. All slabs are full.
  bool grow_newest_slab(std::size_t pages);
  void give_back(Slabs::value_type& entry, std::size_t page) noexcept;
  std::pair<Slabs::value_type*, std::size_t> take_from_slab(std::size_t still_needed, std::size_t count,
                                                            std::size_t sequences);
  void return_to_slab(Slabs::value_type& entry, std::size_t page) noexcept;
  void discard_free_pages() noexcept;

  std::shared_ptr<Backend> backend_;
  PageFormat format_;
  int heads_;
  Options options_;
  std::size_t key_bytes_;
  std::size_t page_bytes_;
  bool keeps_spares_;

  mutable std::mutex mutex_;
  Slabs open_;  ///< Those with a page to give.
  Slabs full_;
  /// Free slabs of one exact page on CUDA, which still count as full. They spare an allocation for every 64 steps.
  std::vector<Slabs::value_type*> spares_;
  std::size_t slabs_made_ = 0;
  std::size_t slab_pages_ = 0;
  std::size_t used_pages_ = 0;
  std::size_t discarded_pages_ = 0;
  std::size_t discardable_pages_ = 0;
  std::atomic<std::size_t> other_bytes_ = 0;
};

}  // namespace longfold::core
