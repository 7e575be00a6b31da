#include "cache/file/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <utility>

namespace longfold::file {
namespace {

constexpr mode_t kNewFileMode = 0666;

[[noreturn]] void fail_with(int error, std::string_view operation, const std::string& path) {
  const std::error_code code(error, std::generic_category());
  throw FileError(Cause::kSystem, core::text(operation, ": ", path, ": ", code.message()), code);
}

void require_valid_path(std::string_view operation, const std::string& path) {
  core::require(path.find('\0') == std::string::npos, operation, ": the path holds a zero byte");
  if (path.empty()) fail_with(ENOENT, operation, path);
}

void require_regular(std::string_view operation, const std::string& path, const struct stat& status) {
  if (S_ISDIR(status.st_mode)) fail_with(EISDIR, operation, path);
  core::require(S_ISREG(status.st_mode), operation, ": ", path, " is not a regular file");
}

std::string_view verdict_of(Cause cause) {
  switch (cause) {
    case Cause::kForeign:
      return "is not a saved Longfold sequence";
    case Cause::kCut:
      return "is cut short";
    case Cause::kNewer:
      return "needs a newer Longfold";
    case Cause::kMismatched:
      return "does not match this cache";
    default:
      return "is damaged";
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  require_valid_path("load", path_);
  descriptor_.number = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // A pipe would wait for a writer.
  struct stat status{};
  if (descriptor_.number < 0 || fstat(descriptor_.number, &status) != 0) fail_with(errno, "load", path_);
  require_regular("load", path_, status);
  size_ = status.st_size;
}

void InputFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_.number, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_with(errno, "load", path_);
    if (count == 0) fail(Cause::kCut, "it shrank while it was being read");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void InputFile::fail(Cause cause, const std::string& reason) const {
  throw FileError(cause, core::text("load: ", path_, " ", verdict_of(cause), ": ", reason));
}

Replacement::Replacement(std::string path) : path_(std::move(path)) {
  require_valid_path("save", path_);
  struct stat old{};
  const bool exists = stat(path_.c_str(), &old) == 0;
  check(exists || errno == ENOENT);
  if (exists) require_regular("save", path_, old);

  std::error_code code;
  target_ = std::filesystem::absolute(path_, code);
  for (std::error_code absent;
       !code && std::filesystem::is_symlink(target_, absent);) {  // `stat` has ruled out a loop.
    target_ = target_.parent_path() / std::filesystem::read_symlink(target_, code);
  }
  if (code) fail_with(code.value(), "save", path_);
  std::random_device random;
  temporary_ = target_.parent_path() / core::text(".longfold-", random(), "-", random(), ".tmp");

  const mode_t mode = exists ? old.st_mode & (S_IRWXU | S_IRWXG | S_IRWXO) : kNewFileMode;
#ifdef O_TMPFILE
  if (access("/proc/self/fd", X_OK) == 0) {
    descriptor_.number = open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  }
#endif
  if (descriptor_.number < 0) {
    descriptor_.number = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    check(descriptor_.number >= 0);
    is_named_ = true;
  }
  if (exists) fchmod(descriptor_.number, mode);  // Gives back what the umask took, where the file system has modes.
}

Replacement::~Replacement() {
  if (is_named_) unlink(temporary_.c_str());
}

void Replacement::check(bool succeeded) const {
  if (!succeeded) fail_with(errno, "save", path_);
}

void Replacement::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_.number, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    check(count > 0);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void Replacement::commit() {
  check(fsync(descriptor_.number) == 0);
  if (!is_named_) {
    const std::string self = core::text("/proc/self/fd/", descriptor_.number);
    check(linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0);
    is_named_ = true;
  }
  check(std::rename(temporary_.c_str(), target_.c_str()) == 0);
  is_named_ = false;
  // The new file is in place, so it is no failure if its folder cannot be flushed.
  Descriptor folder;
  folder.number = open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder.number >= 0) fsync(folder.number);
}

}  // namespace longfold::file
