// PyTorch's CUDA tensors, streams and allocator, through the table of C functions that DLPack defines. Nothing links to
// PyTorch, so one build serves all of its releases that have the table.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>

#include "longfold/error.h"
#include "longfold/tensor.h"

namespace longfold::python {

/// PyTorch's allocator has no room. In Python it is both a `MemoryError` and a `torch.OutOfMemoryError`.
class PyTorchOutOfMemory : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;

  static nanobind::handle type();
};

/// From now on the CUDA back end follows PyTorch's current stream, and takes its memory from PyTorch.
void use_pytorch(nanobind::handle torch);

/// Nothing unless PyTorch is in use and `object` is a tensor of its. The result is valid while that stays as it is.
std::optional<nanobind::dlpack::dltensor> describe_pytorch_tensor(nanobind::handle object);

/// Whether it is a dense CUDA tensor of floats, of PyTorch's own class, which needs nothing done before it is passed.
bool is_plain_cuda_tensor(nanobind::handle object);

/// A result whose memory is a tensor of PyTorch's, as such a tensor; or else None.
nanobind::object as_pytorch_tensor(const Tensor& result);

/// A hash of which objects some dictionaries hold, and of PyTorch's count of the writes to each for which `is_counted`
/// has a byte that is not zero. It reads no other object, since a decoding step leaves them out of the CPU's caches.
std::uint64_t stamp_of_members(const nanobind::list& dictionaries, const nanobind::bytes& is_counted);

}  // namespace longfold::python
