// Reading a file, and replacing one atomically. Every failure is a `FileError` that names the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "common/text.h"

namespace longfold::file {

using Cause = FileError::Cause;

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number = -1;
};

class InputFile {
 public:
  explicit InputFile(std::string path);

  std::uint64_t size() const { return size_; }
  void read(std::uint64_t offset, std::span<std::byte> bytes) const;

  /// `reason` continues a sentence that says what the cause is.
  [[noreturn]] void fail(Cause cause, const std::string& reason) const;
  template <typename... Parts>
  void expect(bool holds, const Parts&... reason) const {
    if (!holds) fail(Cause::kDamaged, core::text(reason...));
  }

 private:
  std::string path_;
  Descriptor descriptor_;
  std::uint64_t size_ = 0;
};

/// Until `commit`, whatever is at the path stays as it is. A symbolic link is followed. A new file is private to
/// its owner, and one that replaces another has that one's owner, group and permissions.
class Replacement {
 public:
  explicit Replacement(std::string path);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void commit();

 private:
  void check(bool succeeded) const;
  void inherit_access() const;

  std::string path_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  bool is_named_ = false;  ///< Where the system allows, the file has no name at first, so that a kill leaves no litter.
  Descriptor descriptor_;
};

}  // namespace longfold::file
