// Devices and tensors for C.
#include "api/c/boundary.h"
#include "longfold/cuda.h"

using namespace longfold;
using namespace longfold::c;

longfold_status longfold_device_open(const char* name, longfold_device** device) {
  return guarded([&] {
    given(device, "device");
    *device = new longfold_device{Device(given(name, "name"))};
  });
}

longfold_status longfold_device_self_test(const longfold_device* device) {
  return guarded([&] { given(device, "device")->value.self_test(); });
}

void longfold_device_free(longfold_device* device) { delete device; }

longfold_status longfold_cuda_use_stream(int ordinal, void* stream) {
  return guarded([&] { cuda::use_stream(ordinal, stream); });
}

longfold_status longfold_tensor_view(const longfold_device* device, const void* data, longfold_dtype dtype, size_t rank,
                                     const int64_t* shape, const int64_t* strides, longfold_tensor** tensor) {
  return guarded([&] {
    const Shape extents = vector_of(shape, rank, "shape");
    const Shape steps = vector_of(strides, strides != nullptr ? rank : 0, "strides");
    const bool is_on_host = device == nullptr || device->value.info().backend == "cpu";
    Result(given(tensor, "tensor"))
        .give(is_on_host ? Tensor::view(data, dtype_of(dtype), extents, steps)
                         : cuda::view(device->value, data, dtype_of(dtype), extents, steps));
  });
}

longfold_status longfold_tensor_empty(const longfold_device* device, longfold_dtype dtype, size_t rank,
                                      const int64_t* shape, longfold_tensor** tensor) {
  return guarded([&] {
    Result(given(tensor, "tensor"))
        .give(Tensor::empty(dtype_of(dtype), vector_of(shape, rank, "shape"), value_if_given(device)));
  });
}

longfold_status longfold_tensor_upload(const longfold_tensor* tensor, const longfold_device* device,
                                       longfold_tensor** copy) {
  return guarded(
      [&] { Result(given(copy, "copy")).give(given(tensor, "tensor")->value.to(given(device, "device")->value)); });
}

longfold_status longfold_tensor_read(const longfold_tensor* tensor, longfold_dtype dtype, void* data, size_t bytes) {
  return guarded([&] {
    const Tensor& source = given(tensor, "tensor")->value;
    const std::size_t needed = source.size() * size_of(dtype_of(dtype));
    core::require(bytes == needed, "longfold_tensor_read: the elements take ", needed, " bytes, not ", bytes);
    if (bytes > 0) std::memcpy(given(data, "data"), source.to_host(dtype_of(dtype)).data(), bytes);
  });
}

longfold_status longfold_tensor_data(const longfold_tensor* tensor, void** data) {
  return guarded([&] {
    const Tensor& source = given(tensor, "tensor")->value;
    *given(data, "data") = source.device() ? cuda::data(source) : source.data();
  });
}

longfold_status longfold_tensor_describe(const longfold_tensor* tensor, longfold_dtype* dtype, size_t* rank,
                                         const int64_t** shape) {
  return guarded([&] {
    const Tensor& source = given(tensor, "tensor")->value;
    if (dtype != nullptr) *dtype = static_cast<longfold_dtype>(source.dtype());
    if (rank != nullptr) *rank = source.shape().size();
    if (shape != nullptr) *shape = source.shape().data();
  });
}

void longfold_tensor_free(longfold_tensor* tensor) { delete tensor; }
