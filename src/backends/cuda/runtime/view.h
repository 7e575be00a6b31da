// A tensor as kernels see it.
#pragma once

#include <cstdint>

#include "longfold/tensor.h"

namespace longfold::cuda {

struct View {
  void* data = nullptr;  ///< Null for one that is absent.
  DType dtype = DType::kF32;
  std::int64_t strides[4] = {};  ///< In elements. NOLINT(*-avoid-c-arrays)
};

}  // namespace longfold::cuda
