#include "cache/file/disk.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sched.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#endif

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <random>
#include <utility>
#include <vector>

namespace longfold::file {
namespace {

constexpr mode_t kPrivateMode = S_IRUSR | S_IWUSR;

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

#ifdef __linux__
/// Linux can give an unnamed file only a name that is free, so to replace a file takes two calls.
struct Naming {
  const char* source;
  const char* temporary;
  const char* target;

  /// Returns an `errno`.
  int run() const {
    if (linkat(AT_FDCWD, source, AT_FDCWD, temporary, AT_SYMLINK_FOLLOW) != 0) return errno;
    if (std::rename(temporary, target) == 0) return 0;
    const int error = errno;
    unlink(temporary);
    return error;
  }

  /// A kill between the two would leave a whole copy under the temporary name. So they are made by a child that shares
  /// this process's memory, and that neither a kill of the process nor one of its group reaches. It raises no
  /// `SIGCHLD`.
  int run_to_the_end() {
    std::vector<std::byte> stack(std::size_t{256} << 10);
    const auto child = [](void* self) {
      setpgid(0, 0);
      return static_cast<const Naming*>(self)->run();
    };
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // No handler of the program may run in the child.
    const pid_t id = clone(child, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, this);
    int status = 0;
    const bool has_exited = id > 0 && waitpid(id, &status, __WALL) == id && WIFEXITED(status);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (id < 0) return run();  // A sandbox may allow no child.
    return has_exited ? WEXITSTATUS(status) : EINTR;
  }
};
#endif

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

#ifdef __linux__
  if (access("/proc/self/fd", X_OK) == 0) {
    descriptor_.number = open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kPrivateMode);
  }
#endif
  if (descriptor_.number < 0) {
    descriptor_.number = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kPrivateMode);
    check(descriptor_.number >= 0);
    is_named_ = true;
  }
}

Replacement::~Replacement() {
  if (is_named_) unlink(temporary_.c_str());
}

void Replacement::check(bool succeeded) const {
  if (!succeeded) fail_with(errno, "save", path_);
}

void Replacement::inherit_access() const {
  const int file = descriptor_.number;
  struct stat old{};
  struct stat fresh{};
  if (stat(target_.c_str(), &old) != 0) return;
  check(fstat(file, &fresh) == 0);
  if (fresh.st_uid != old.st_uid && fchown(file, old.st_uid, -1) != 0) {
    fail_with(errno, "save", path_ + " belongs to another user, and would be taken from them");
  }
  // What the old group was allowed must not pass to another one.
  const bool keeps_group = fresh.st_gid == old.st_gid || fchown(file, -1, old.st_gid) == 0;
#ifdef __linux__
  // With an access control list, the group's bits of the mode are only an upper bound.
  constexpr const char* kList = "system.posix_acl_access";
  std::vector<char> list(std::size_t{64} << 10);
  const ssize_t size = getxattr(target_.c_str(), kList, list.data(), list.size());
  if (size > 0) {
    check(fsetxattr(file, kList, list.data(), size, 0) == 0);
  } else {
    fremovexattr(file, kList);  // One from the folder.
  }
#endif
  fchmod(file, old.st_mode & (S_IRWXU | (keeps_group ? S_IRWXG : 0) | S_IRWXO));  // Not every file system has modes.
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
  inherit_access();
  check(fsync(descriptor_.number) == 0);
  if (is_named_) {
    check(std::rename(temporary_.c_str(), target_.c_str()) == 0);
    is_named_ = false;
  } else {
#ifdef __linux__
    const std::string self = core::text("/proc/self/fd/", descriptor_.number);
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, target_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      check(errno == EEXIST);
      const int error = Naming{self.c_str(), temporary_.c_str(), target_.c_str()}.run_to_the_end();
      if (error != 0) fail_with(error, "save", path_);
    }
#endif
  }
  // The new file is in place, so it is no failure if its folder cannot be flushed.
  Descriptor folder;
  folder.number = open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder.number >= 0) fsync(folder.number);
}

}  // namespace longfold::file
