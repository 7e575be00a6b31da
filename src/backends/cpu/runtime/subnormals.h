// A decaying state passes through the subnormal numbers, on which many x86 processors are far slower.
#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace longfold::cpu {

/// While it lives, this thread takes subnormal operands and results as zero.
class [[maybe_unused]] NoSubnormals {
#ifdef __SSE__
 public:
  NoSubnormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  ~NoSubnormals() { _mm_setcsr(saved_); }
  NoSubnormals(const NoSubnormals&) = delete;
  NoSubnormals& operator=(const NoSubnormals&) = delete;

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushOperands = 0x40;

  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace longfold::cpu
