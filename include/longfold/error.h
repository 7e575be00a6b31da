#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace longfold {

/// The base of every error that Longfold raises. A call that throws leaves its cache as it was.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong shape, name, option or value. The message names the operation and the argument.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The device has no room for the request.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A device is missing, was lost, or rejected the work.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// A sequence could not be saved or loaded.
class FileError : public Error {
 public:
  enum class Cause : std::uint8_t {
    kSystem,      ///< The operating system refused, and `code` says why.
    kForeign,     ///< The file is not a saved sequence.
    kCut,         ///< Its end is missing.
    kDamaged,     ///< It fails a checksum, or contradicts itself.
    kNewer,       ///< It has a later format version.
    kMismatched,  ///< It comes from a cache with other options.
  };

  FileError(Cause cause, const std::string& message, std::error_code code = {})
      : Error(message), cause_(cause), code_(code) {}

  Cause cause() const { return cause_; }
  std::error_code code() const { return code_; }

 private:
  Cause cause_;
  std::error_code code_;
};

}  // namespace longfold
