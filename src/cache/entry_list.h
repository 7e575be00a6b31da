// Lists of pages in a device's memory, which are kept up to date by sending what has changed.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "ops/device_tables.h"

namespace longfold::core {

class EntryList;

/// The changes of one call, which travel together. If they are never sent, the lists that they belong to start afresh.
class Patches {
 public:
  explicit Patches(DeviceTables& device) : device_(device) {}
  Patches(const Patches&) = delete;
  Patches& operator=(const Patches&) = delete;
  ~Patches();

  DeviceTables& device() const { return device_; }
  /// Before the list's first change.
  void involve(EntryList& list) { lists_.push_back(&list); }
  /// A multiple of 16 bytes.
  void add(std::byte* target, std::span<const std::byte> bytes);
  void send();

 private:
  DeviceTables& device_;
  std::vector<Patch> patches_;
  std::vector<EntryList*> lists_;
};

class EntryList {
 public:
  /// Where the entries of `spans` and then of `more` will lie. Those that the device has already stay where they are,
  /// as do any after them, so listing a part of the list changes nothing.
  Location list(Patches& patches, std::span<const Span> spans, std::span<const Span> more = {});
  /// The same for spans that have only gained some at the end, or lost some at the front, since the last such call or
  /// `distrust`. It does not look at the others again.
  Location extend(Patches& patches, std::span<const Span> spans, std::span<const Span> more = {});
  void distrust() { trusted_ = 0; }
  /// A larger list gets a new one.
  const std::shared_ptr<Buffer>& buffer() const { return buffer_; }

 private:
  std::shared_ptr<Buffer> buffer_;
  std::size_t capacity_ = 0;
  std::vector<PageEntry> sent_;  ///< What the buffer begins with.
  std::size_t trusted_ = 0;      ///< So many of those were spans of the last `extend`, or came before them.
};

}  // namespace longfold::core
