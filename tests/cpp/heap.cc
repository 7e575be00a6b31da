#include "heap.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace longfold::test {
namespace {

thread_local std::int64_t live_bytes = 0;
thread_local std::int64_t successes_left = -1;

void* take(std::size_t bytes, std::align_val_t alignment) noexcept {
  if (successes_left-- == 0) return nullptr;
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(static_cast<std::size_t>(alignment), sizeof(void*)), bytes) != 0) return nullptr;
  live_bytes += static_cast<std::int64_t>(malloc_usable_size(memory));
  return memory;
}

void* take_or_throw(std::size_t bytes, std::align_val_t alignment) {
  void* memory = take(bytes, alignment);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void give_back(void* memory) noexcept {
  live_bytes -= static_cast<std::int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

constexpr std::align_val_t kUsualAlignment{__STDCPP_DEFAULT_NEW_ALIGNMENT__};

}  // namespace

std::int64_t live_heap_bytes() { return live_bytes; }

FailingAllocation::FailingAllocation(std::int64_t successes) { successes_left = successes; }
FailingAllocation::~FailingAllocation() { successes_left = -1; }

}  // namespace longfold::test

using longfold::test::give_back;
using longfold::test::kUsualAlignment;
using longfold::test::take;
using longfold::test::take_or_throw;

// NOLINTBEGIN(readability-named-parameter, readability-inconsistent-declaration-parameter-name)
void* operator new(std::size_t bytes) { return take_or_throw(bytes, kUsualAlignment); }
void* operator new(std::size_t bytes, std::align_val_t alignment) { return take_or_throw(bytes, alignment); }
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return take(bytes, kUsualAlignment); }
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return take(bytes, alignment);
}
void operator delete(void* memory) noexcept { give_back(memory); }
void operator delete(void* memory, std::size_t) noexcept { give_back(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { give_back(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { give_back(memory); }
void operator delete(void* memory, const std::nothrow_t&) noexcept { give_back(memory); }
void operator delete(void* memory, std::align_val_t, const std::nothrow_t&) noexcept { give_back(memory); }
// NOLINTEND(readability-named-parameter, readability-inconsistent-declaration-parameter-name)
