// Python arrays as tensors, and back, without a copy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "longfold/tensor.h"

namespace longfold::python {

/// A view of an argument: a `Tensor`, a CUDA tensor of PyTorch's, host memory behind DLPack or a buffer, or a 1-tuple
/// of the bits of a bf16 array.
class Argument {
 public:
  Argument(const char* name, nanobind::handle object);

  const Tensor& operator*() const { return tensor_; }

 private:
  nanobind::ndarray<nanobind::ro> array_;
  nanobind::object owner_;
  Tensor tensor_;
};

/// A result on the host: as a NumPy array, with the bits of bf16 as uint16, or else as a DLPack producer.
nanobind::object share(const Tensor& result, bool as_numpy);

}  // namespace longfold::python
