#pragma once

#include <stdexcept>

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

}  // namespace longfold
