// For callers with CUDA memory and streams of their own. It needs no header of CUDA's.
#pragma once

#include "longfold/tensor.h"

namespace longfold::cuda {

/// Views memory on the GPU of a "cuda" device. It must stay valid until the stream has run the calls that it is passed
/// to. Strides count elements and are not negative; none means row-major.
Tensor view(const Device& device, const void* data, DType dtype, Shape shape, Shape strides = {});

/// The first element of a tensor on a "cuda" device. A result is ready in the order of the stream that made it.
void* data(const Tensor& tensor);

/// Sends this thread's later calls on GPU `ordinal` to a `cudaStream_t`, where they follow all of Longfold's earlier
/// work on that GPU. Until then they go to the default stream. The stream must outlive the devices that it has served.
void use_stream(int ordinal, void* stream);

}  // namespace longfold::cuda
