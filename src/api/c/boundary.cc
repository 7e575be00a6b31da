#include "api/c/boundary.h"

#include <array>
#include <cstddef>
#include <cstdio>
#include <new>

namespace longfold::c {
namespace {

// No struct of options ends in padding, where a later field could hide without changing the `size`.
static_assert(offsetof(longfold_layer_options, rope_frequency_count) + sizeof(size_t) ==
              sizeof(longfold_layer_options));
static_assert(offsetof(longfold_cache_options, max_sequences) + sizeof(int64_t) == sizeof(longfold_cache_options));
static_assert(offsetof(longfold_score_options, sink_logit_count) + sizeof(size_t) == sizeof(longfold_score_options));
static_assert(offsetof(longfold_attention_options, window) + sizeof(int64_t) == sizeof(longfold_attention_options));
static_assert(offsetof(longfold_paged_options, seed) + sizeof(uint64_t) == sizeof(longfold_paged_options));
static_assert(offsetof(longfold_paged_batch, exact_slots) + sizeof(void*) == sizeof(longfold_paged_batch));
static_assert(offsetof(longfold_paged_capacity, prefill_tokens) + sizeof(int64_t) == sizeof(longfold_paged_capacity));
static_assert(offsetof(longfold_paged_attend_options, reuse_plan) + sizeof(int64_t) ==
              sizeof(longfold_paged_attend_options));
static_assert(offsetof(longfold_delta_options, dt_bias_gradient) + sizeof(void*) == sizeof(longfold_delta_options));

thread_local std::array<char, 4096> message{};  ///< Of a fixed size, so that it can tell of an exhausted heap.

longfold_status fail(int status, const char* text) noexcept {
  std::snprintf(message.data(), message.size(), "%s", text);
  return status;
}

}  // namespace

longfold_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return fail(LONGFOLD_INVALID_ARGUMENT, error.what());
  } catch (const OutOfMemory& error) {
    return fail(LONGFOLD_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return fail(LONGFOLD_OUT_OF_MEMORY, "out of memory on the host");
  } catch (const DeviceError& error) {
    return fail(LONGFOLD_DEVICE_ERROR, error.what());
  } catch (const FileError& error) {
    static_assert(LONGFOLD_FILE_MISMATCHED - LONGFOLD_FILE_REFUSED == static_cast<int>(FileError::Cause::kMismatched));
    return fail(LONGFOLD_FILE_REFUSED + static_cast<int>(error.cause()), error.what());
  } catch (const std::exception& error) {
    return fail(LONGFOLD_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(LONGFOLD_INTERNAL_ERROR, "an unknown exception");
  }
}

DType dtype_of(longfold_dtype dtype) {
  static_assert(LONGFOLD_I32 == static_cast<int>(DType::kI32));
  core::require(dtype >= LONGFOLD_F32 && dtype <= LONGFOLD_I32, "there is no dtype ", dtype);
  return static_cast<DType>(dtype);
}

}  // namespace longfold::c

const char* longfold_error_message() { return longfold::c::message.data(); }
