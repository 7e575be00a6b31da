// Threads come from OpenMP, so that a process that also runs PyTorch has one pool and one thread count. A build
// without OpenMP works on the calling thread.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include <cstdint>
#include <exception>

#include "common/process.h"

namespace longfold::cpu {

#ifdef _OPENMP

/// Waking the other threads costs about as much as this many multiply-adds.
constexpr std::int64_t kWorkWorthSharing = 100'000;

/// A forked child would wait for ever for its parent's threads, so it works alone.
inline const core::ProcessMark kLoader;

inline int thread_count() { return omp_get_max_threads(); }

/// Calls body(i) for each i in [0, count), starting them in order. `work` is a rough count of multiply-adds.
template <typename Body>
void parallel_for(std::int64_t count, std::int64_t work, const Body& body) {
  if (count < 2 || work < kWorkWorthSharing || kLoader.is_in_forked_child()) {
    for (std::int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic)
  for (std::int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {  // An exception that left the region would end the process.
#pragma omp critical(longfold_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

#else

inline int thread_count() { return 1; }

template <typename Body>
void parallel_for(std::int64_t count, std::int64_t /*work*/, const Body& body) {
  for (std::int64_t i = 0; i < count; ++i) body(i);
}

#endif

}  // namespace longfold::cpu
