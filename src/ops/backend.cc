#include "ops/backend.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/text.h"

namespace longfold::core {

std::span<const Span> overlapping(std::span<const Span> spans, KeyRange range) {
  const auto first = std::ranges::partition_point(spans, [&](const Span& span) { return span.end() <= range.begin; });
  return {first, std::partition_point(first, spans.end(), [&](const Span& span) { return span.position < range.end; })};
}

Backend::Backend(DeviceInfo info, const DeviceOptions& options)
    : info_(std::move(info)), options_(options), allocated_bytes_(std::make_shared<std::atomic<std::size_t>>(0)) {}

std::size_t Backend::max_buffer_bytes() const {
  return std::min(device_buffer_limit(), options_.max_buffer_bytes.value_or(std::numeric_limits<std::size_t>::max()));
}

std::shared_ptr<Buffer> Backend::allocate(std::size_t bytes) {
  if (bytes > max_buffer_bytes()) {
    throw OutOfMemory(text(info_.id, ": cannot allocate ", bytes, " bytes at once; the limit is ", max_buffer_bytes()));
  }
  struct Counted {
    Counted(std::shared_ptr<std::atomic<std::size_t>> counter, std::size_t size)
        : total(std::move(counter)), bytes(size), total_with_this(*total += size) {}
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() { *total -= bytes; }

    std::shared_ptr<std::atomic<std::size_t>> total;
    std::size_t bytes;
    std::size_t total_with_this;
    std::unique_ptr<Buffer> buffer;
  };
  const auto counted = std::make_shared<Counted>(allocated_bytes_, bytes);
  if (options_.memory_limit && counted->total_with_this > *options_.memory_limit) {
    throw OutOfMemory(text(info_.id, ": out of memory: ", bytes, " more bytes would pass the device's memory_limit of ",
                           *options_.memory_limit));
  }
  counted->buffer = allocate_buffer(bytes);
  return {counted, counted->buffer.get()};
}

}  // namespace longfold::core
