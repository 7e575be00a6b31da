#include "cache/page_pool.h"

#include <algorithm>
#include <functional>
#include <memory_resource>
#include <numeric>
#include <tuple>
#include <utility>

#include "common/text.h"
#include "formats/latent.h"
#include "ops/growing_buffer.h"
#include "ops/mapped_buffer.h"

namespace longfold::core {
namespace {

constexpr std::size_t kCudaSlabBytes = std::size_t{256} << 10;
/// A long append may take larger slabs, so that it needs only so many allocations for each sequence.
constexpr std::size_t kCudaSlabsPerAppend = 16;
/// A slab may have so many bytes, or so many times those of the pool so far.
constexpr std::size_t kWebGpuSlabBytes = std::size_t{8} << 20;
constexpr std::size_t kWebGpuGrowth = 3;
/// An exact page that ages is needed again a step later, and by default a sequence has three others.
constexpr std::size_t kUsedPagesPerSpare = 3;
/// Free pages keep their memory while they are no more than these and half of those in use.
constexpr std::size_t kSparePages = 8;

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
    if (pool) pool->give_back(*slab, page);
  }

  std::shared_ptr<PagePool> pool;
  Slabs::value_type* slab = nullptr;
  std::size_t page = 0;
  int encoded_tokens = kPageTokens;
};

PagePool::PagePool(std::shared_ptr<Backend> backend, PageFormat format, int heads, Options options)
    : backend_(std::move(backend)),
      format_(std::move(format)),
      heads_(heads),
      options_(options),
      key_bytes_(heads * backend_->head_bytes(format_.keys)),
      page_bytes_(key_bytes_ + (is_latent(format_) ? 0 : heads * backend_->head_bytes(format_.values))),
      keeps_spares_(backend_->info().backend == "cuda" && !format_.is_quantized() && !options.keeps_spare) {
  require(page_bytes_ <= backend_->max_buffer_bytes(), "a page of ", kPageTokens, " tokens and ", heads,
          " heads takes ", page_bytes_, " bytes, but a buffer on ", backend_->info().id, " holds at most ",
          backend_->max_buffer_bytes());
}

std::vector<Span> PagePool::take(std::size_t count, std::size_t sequences) {
  std::vector<Span> spans;
  spans.reserve(count);
  while (spans.size() < count) spans.push_back(take_one(count - spans.size(), count, sequences));
  return spans;
}

bool PagePool::is_cut(const Span& span) {
  return span.count < static_cast<const Lease*>(span.page.get())->encoded_tokens;
}

void PagePool::mark_uncut(const Span& span) { static_cast<Lease*>(span.page.get())->encoded_tokens = span.count; }

std::shared_ptr<Buffer> PagePool::take_bytes(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > options_.most_other_bytes - other_bytes_) throw_beyond_capacity();
  const std::shared_ptr<Buffer> buffer = backend_->allocate(bytes);
  other_bytes_ += bytes;
  return {buffer.get(), [pool = shared_from_this(), buffer, bytes](Buffer*) { pool->other_bytes_ -= bytes; }};
}

Span PagePool::take_one(std::size_t still_needed, std::size_t count, std::size_t sequences) {
  auto lease = std::allocate_shared<Lease>(std::pmr::polymorphic_allocator<>(lease_memory()));
  const std::scoped_lock lock(mutex_);
  if (spares_.empty()) {
    std::tie(lease->slab, lease->page) = take_from_slab(still_needed, count, sequences);
  } else {
    lease->slab = spares_.back();
    spares_.pop_back();
  }
  lease->pool = shared_from_this();
  ++used_pages_;
  const Location start = Location{lease->slab->second.buffer.get()} + lease->page * page_bytes_;
  return {.keys = start, .values = start + key_bytes_, .page = std::move(lease)};
}

std::pair<PagePool::Slabs::value_type*, std::size_t> PagePool::take_from_slab(std::size_t still_needed,
                                                                              std::size_t count,
                                                                              std::size_t sequences) {
  if (open_.empty()) {
    const std::size_t most = largest_slab(count / sequences);
    add_slab(still_needed,
             count > most ? std::min(most, still_needed) : most);  // Several slabs leave no room for later.
  }
  Slabs::value_type& entry = *open_.begin();
  Slab& slab = entry.second;
  if (slab.free.size() == slab.discarded) {
    --discarded_pages_;
    if (--slab.discarded == 0) slab.mapped->use_huge_pages();
  } else if (slab.mapped != nullptr) {
    --discardable_pages_;
  }
  const std::size_t page = slab.free.back();
  slab.free.pop_back();
  if (slab.free.empty()) full_.insert(open_.extract(open_.begin()));
  return {&entry, page};
}

std::size_t PagePool::largest_slab(std::size_t for_each_sequence) const {
  const std::size_t most = std::min(options_.most_slab_pages, backend_->max_buffer_bytes() / page_bytes_);
  if (backend_->uses_host_memory() || options_.keeps_spare) return most;
  const std::size_t pages = backend_->info().backend == "cuda"
                                ? std::max(kCudaSlabBytes / page_bytes_, for_each_sequence / kCudaSlabsPerAppend)
                                : std::max(kWebGpuSlabBytes / page_bytes_, kWebGpuGrowth * slab_pages_);
  return std::clamp<std::size_t>(pages, 1, most);
}

void PagePool::add_slab(std::size_t needed, std::size_t most) {
  const std::size_t room = options_.most_pages - slab_pages_;
  if (needed > room) throw_beyond_capacity();
  most = std::min(most, room);
  needed = std::min(needed, most);
  const std::size_t least = slab_pages_ == 0 ? options_.first_slab_pages : options_.later_slab_pages;
  Slab slab{nullptr, nullptr, std::min(std::max({needed, least, slab_pages_ / 8}), most), {}, 0};
  if (grow_newest_slab(slab.pages)) return;
  if (keeps_spares_ && kUsedPagesPerSpare * spares_.capacity() <= slab_pages_) spares_.reserve(slab_pages_ + 1);
  while (!slab.buffer) {
    try {
      slab.buffer = backend_->allocate(slab.pages * page_bytes_);
    } catch (const OutOfMemory&) {
      if (slab.pages == needed) throw;
      slab.pages = std::max(needed, slab.pages / 2);  // Room for later is no reason to fail now.
    }
  }
  // A pool that is emptied after every call frees its slabs whole.
  if (!options_.keeps_spare) slab.mapped = dynamic_cast<MappedBuffer*>(slab.buffer.get());
  slab.free.resize(slab.pages);
  std::iota(slab.free.rbegin(), slab.free.rend(), 0);
  const Slab& added = open_.emplace(slabs_made_++, std::move(slab)).first->second;
  slab_pages_ += added.pages;
  discardable_pages_ += added.discardable();
}

bool PagePool::grow_newest_slab(std::size_t pages) {
  if (full_.empty() || options_.keeps_spare) return false;
  auto& [age, slab] = *full_.rbegin();
  auto* buffer = dynamic_cast<GrowingBuffer*>(slab.buffer.get());
  const std::size_t most = std::min(options_.most_slab_pages, backend_->max_buffer_bytes() / page_bytes_);
  if (buffer == nullptr || !buffer->prefers_to_grow() || slab.pages + pages > most) return false;
  slab.free.reserve(slab.pages + pages);
  try {
    buffer->move_into(backend_->allocate((slab.pages + pages) * page_bytes_), slab.pages * page_bytes_);
  } catch (const OutOfMemory&) {
    return false;  // A slab of its own needs less.
  }
  slab.free.resize(pages);
  std::iota(slab.free.rbegin(), slab.free.rend(), slab.pages);
  slab.pages += pages;
  slab_pages_ += pages;
  open_.insert(full_.extract(age));
  return true;
}

void PagePool::give_back(Slabs::value_type& entry, std::size_t page) noexcept {
  const std::scoped_lock lock(mutex_);
  --used_pages_;
  if (entry.second.pages == 1 && spares_.size() < spares_.capacity()) {
    spares_.push_back(&entry);
  } else {
    return_to_slab(entry, page);
  }
  for (; kUsedPagesPerSpare * spares_.size() > used_pages_; spares_.pop_back()) return_to_slab(*spares_.back(), 0);
}

void PagePool::return_to_slab(Slabs::value_type& entry, std::size_t page) noexcept {
  const std::size_t age = entry.first;
  Slab& slab = entry.second;
  if (slab.free.empty()) open_.insert(full_.extract(age));
  slab.free.push_back(page);  // Within the capacity that the list began with.
  if (slab.mapped != nullptr) ++discardable_pages_;
  const bool is_spare = options_.keeps_spare && slab_pages_ <= options_.first_slab_pages;
  if (slab.free.size() == slab.pages && !is_spare) {
    slab_pages_ -= slab.pages;
    discarded_pages_ -= slab.discarded;
    discardable_pages_ -= slab.discardable();
    open_.erase(age);
  }
  if (discardable_pages_ > kSparePages + used_pages_ / 2) discard_free_pages();
}

// Each slab has a page in use, so the pages that were freed since the last time pay for this walk.
void PagePool::discard_free_pages() noexcept {
  for (auto& [age, slab] : open_) {
    const std::span pages = std::span(slab.free).last(slab.discardable());
    std::ranges::sort(pages, std::greater());
    for (std::size_t first = 0, last = 0; last < pages.size(); ++last) {
      if (last + 1 < pages.size() && pages[last + 1] + 1 == pages[last]) continue;
      slab.mapped->discard(pages[last] * page_bytes_, (last + 1 - first) * page_bytes_);
      first = last + 1;
    }
    slab.discarded += pages.size();
  }
  discarded_pages_ += std::exchange(discardable_pages_, 0);
}

std::size_t PagePool::used_bytes() const {
  const std::scoped_lock lock(mutex_);
  return used_pages_ * page_bytes_ + other_bytes_;
}

std::size_t PagePool::reserved_bytes() const {
  const std::scoped_lock lock(mutex_);
  return (slab_pages_ - discarded_pages_) * page_bytes_ + other_bytes_;
}

}  // namespace longfold::core
