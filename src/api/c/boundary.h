// What every function of the C API needs: handles, arguments that may be null, and no exception past it.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <span>

#include "common/text.h"
#include "longfold/cache.h"
#include "longfold/longfold.h"

// NOLINTBEGIN(readability-identifier-naming): the C header names these.
struct longfold_device {
  longfold::Device value;
};
struct longfold_tensor {
  longfold::Tensor value;
};
struct longfold_cache {
  longfold::Cache value;
};
struct longfold_sequence {
  longfold::Sequence value;
};
// NOLINTEND(readability-identifier-naming)

namespace longfold::c {

/// Of the exception that is being handled. It also keeps the message.
longfold_status status_of_exception() noexcept;

template <typename Call>
longfold_status guarded(const Call& call) noexcept try {
  call();
  return LONGFOLD_OK;
} catch (...) {
  return status_of_exception();
}

template <typename T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw InvalidArgument(core::text(name, " is NULL"));
  return pointer;
}

template <typename Handle>
auto value_if_given(const Handle* handle) {
  return handle != nullptr ? std::optional(handle->value) : std::nullopt;
}

template <typename T>
std::span<T> array_of(T* first, std::size_t count, const char* name) {
  return {count == 0 ? first : given(first, name), count};
}

template <typename T>
std::vector<T> vector_of(const T* first, std::size_t count, const char* name) {
  const std::span entries = array_of(first, count, name);
  return {entries.begin(), entries.end()};
}

template <typename T>
std::optional<T> unless_zero(T value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

DType dtype_of(longfold_dtype dtype);

/// The caller's struct, or `defaults`. One that an earlier header made with `earlier_size` has defaults for the rest.
template <typename Options>
Options options_or(const Options* options, Options defaults, std::size_t earlier_size = sizeof(Options)) {
  if (options == nullptr) return defaults;
  core::require(options->size == sizeof(Options) || options->size == earlier_size, "a struct of options has the size ",
                options->size, ", not ", sizeof(Options),
                ": start it from its _INIT macro, and use a library as new as the header");
  std::memcpy(&defaults, options, options->size);
  return defaults;
}

/// A tensor for the caller, if it has asked for one. The handle is made first, so that nothing can fail after the work.
class Result {
 public:
  explicit Result(longfold_tensor** target)
      : target_(target), handle_(target != nullptr ? std::make_unique<longfold_tensor>() : nullptr) {}

  void give(Tensor tensor) noexcept {
    if (!handle_) return;
    handle_->value = std::move(tensor);
    *target_ = handle_.release();
  }

 private:
  longfold_tensor** target_;
  std::unique_ptr<longfold_tensor> handle_;
};

}  // namespace longfold::c
