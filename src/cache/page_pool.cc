#include "cache/page_pool.h"

#include <algorithm>
#include <memory_resource>
#include <numeric>
#include <utility>

#include "common/text.h"

namespace longfold::core {
namespace {

/// Leases are small and long-lived. Taken from malloc one by one, each lands between a model's activations and keeps
/// their freed memory from merging, so the process grows by an activation for every page.
std::pmr::memory_resource* lease_memory() {
  static auto* const memory = new std::pmr::synchronized_pool_resource;  // Never freed: pages may outlive statics.
  return memory;
}

[[noreturn]] void throw_beyond_capacity() {
  throw OutOfMemory(
      "out of memory: the cache has reached its capacity; make one for more tokens or sequences, or free some");
}

}  // namespace

class PagePool::Lease {
 public:
  Lease() = default;
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    if (pool) pool->give_back(slab, page);
  }

  std::shared_ptr<PagePool> pool;
  std::list<Slab>::iterator slab;
  std::size_t page = 0;
};

PagePool::PagePool(std::shared_ptr<Backend> backend, PageFormat format, int heads, Options options)
    : backend_(std::move(backend)),
      format_(std::move(format)),
      heads_(heads),
      options_(options),
      key_bytes_(heads * backend_->head_bytes(format_.keys)),
      page_bytes_(key_bytes_ + heads * backend_->head_bytes(format_.values)) {
  require(page_bytes_ <= backend_->max_buffer_bytes(), "a page of ", kPageTokens, " tokens and ", heads,
          " heads takes ", page_bytes_, " bytes, but a buffer on ", backend_->info().id, " holds at most ",
          backend_->max_buffer_bytes());
}

std::vector<Span> PagePool::take(std::size_t count) {
  std::vector<Span> spans;
  spans.reserve(count);
  while (spans.size() < count) spans.push_back(take_one(count - spans.size()));
  return spans;
}

std::shared_ptr<Buffer> PagePool::take_bytes(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > options_.most_other_bytes - other_bytes_) throw_beyond_capacity();
  const std::shared_ptr<Buffer> buffer = backend_->allocate(bytes);
  other_bytes_ += bytes;
  return {buffer.get(), [pool = shared_from_this(), buffer, bytes](Buffer*) { pool->other_bytes_ -= bytes; }};
}

Span PagePool::take_one(std::size_t still_needed) {
  auto lease = std::allocate_shared<Lease>(std::pmr::polymorphic_allocator<>(lease_memory()));
  const std::scoped_lock lock(mutex_);
  if (used_pages_ == reserved_pages_) add_slab(still_needed);
  lease->slab = std::ranges::find_if(slabs_, [](const Slab& slab) { return !slab.free.empty(); });
  lease->page = lease->slab->free.back();
  lease->slab->free.pop_back();
  lease->pool = shared_from_this();
  ++used_pages_;
  const Location start = Location{lease->slab->buffer.get()} + lease->page * page_bytes_;
  return {.keys = start, .values = start + key_bytes_, .page = std::move(lease)};
}

void PagePool::add_slab(std::size_t needed) {
  const std::size_t room = options_.most_pages - reserved_pages_;
  if (needed > room) throw_beyond_capacity();
  const std::size_t most = std::min({options_.most_slab_pages, backend_->max_buffer_bytes() / page_bytes_, room});
  needed = std::min(needed, most);
  const std::size_t least = slabs_.empty() ? options_.first_slab_pages : options_.later_slab_pages;
  Slab slab{nullptr, std::min(std::max({needed, least, reserved_pages_ / 8}), most), {}};
  while (!slab.buffer) {
    try {
      slab.buffer = backend_->allocate(slab.pages * page_bytes_);
    } catch (const OutOfMemory&) {
      if (slab.pages == needed) throw;
      slab.pages = std::max(needed, slab.pages / 2);  // Room for later is no reason to fail now.
    }
  }
  slab.free.resize(slab.pages);
  std::iota(slab.free.rbegin(), slab.free.rend(), 0);
  slabs_.push_back(std::move(slab));
  reserved_pages_ += slabs_.back().pages;
}

void PagePool::give_back(std::list<Slab>::iterator slab, std::size_t page) noexcept {
  const std::scoped_lock lock(mutex_);
  slab->free.push_back(page);  // Within the capacity that the list began with.
  --used_pages_;
  const bool is_spare = options_.keeps_spare && reserved_pages_ <= options_.first_slab_pages;
  if (slab->free.size() == slab->pages && !is_spare) {
    reserved_pages_ -= slab->pages;
    slabs_.erase(slab);
  }
}

std::size_t PagePool::used_bytes() const {
  const std::scoped_lock lock(mutex_);
  return used_pages_ * page_bytes_ + other_bytes_;
}

std::size_t PagePool::reserved_bytes() const {
  const std::scoped_lock lock(mutex_);
  return reserved_pages_ * page_bytes_ + other_bytes_;
}

}  // namespace longfold::core
