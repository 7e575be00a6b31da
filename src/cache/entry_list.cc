#include "cache/entry_list.h"

#include <algorithm>

namespace longfold::core {
namespace {

constexpr std::size_t kFewestEntries = 32;

}  // namespace

Patches::~Patches() {
  for (EntryList* list : lists_) *list = {};
}

void Patches::add(std::byte* target, std::span<const std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Patch::bytes)) {
    Patch& patch = patches_.emplace_back(Patch{target + at, {}});
    std::ranges::copy(bytes.subspan(at, patch.bytes.size()), patch.bytes.begin());
  }
}

void Patches::send() {
  if (!patches_.empty()) device_.patch(patches_);
  patches_.clear();
  lists_.clear();
}

Location EntryList::list(Patches& patches, std::span<const Span> spans, std::span<const Span> more) {
  distrust();
  return extend(patches, spans, more);
}

Location EntryList::extend(Patches& patches, std::span<const Span> spans, std::span<const Span> more) {
  const std::size_t count = spans.size() + more.size();
  if (count == 0) return {};
  DeviceTables& device = patches.device();
  patches.involve(*this);

  // A window drops pages from the front, and the list then begins further on in the buffer.
  const std::int64_t position = (spans.empty() ? more : spans).front().position;
  std::size_t first = std::ranges::find(sent_, position, &PageEntry::position) - sent_.begin();
  if (first == sent_.size() || first + count > capacity_) {
    first = 0;
    sent_.clear();
    distrust();
    if (2 * count > capacity_) {
      capacity_ = std::max(2 * count, kFewestEntries);
      buffer_ = device.allocate_table(capacity_ * sizeof(PageEntry));
    }
  }
  sent_.resize(std::max(sent_.size(), first + count));

  std::byte* const entries = device.address_of({buffer_.get()});
  const Buffer* slab = nullptr;
  std::byte* slab_address = nullptr;
  std::size_t index = std::clamp(trusted_, first, first + spans.size());
  for (const std::span<const Span> part : {spans.subspan(index - first), more}) {
    for (const Span& span : part) {
      if (span.keys.buffer != slab) slab_address = device.address_of({span.keys.buffer});
      slab = span.keys.buffer;
      const PageEntry entry{slab_address + span.keys.offset, static_cast<std::int32_t>(span.position), span.count};
      if (sent_[index] != entry) {
        patches.add(entries + index * sizeof entry, std::as_bytes(std::span(&entry, 1)));
        sent_[index] = entry;
      }
      ++index;
    }
  }
  trusted_ = first + spans.size();
  return Location{buffer_.get()} + first * sizeof(PageEntry);
}

}  // namespace longfold::core
