// The caller's own WebGPU objects, for C.
#include "longfold/webgpu.h"

#include "api/c/boundary.h"

using namespace longfold;
using namespace longfold::c;

longfold_status longfold_webgpu_adopt(WGPUAdapter adapter, WGPUDevice own, longfold_device** device) {
  return guarded([&] {
    given(device, "device");
    *device = new longfold_device{webgpu::adopt(adapter, own)};
  });
}

longfold_status longfold_webgpu_view(const longfold_device* device, WGPUBuffer buffer, longfold_dtype dtype,
                                     size_t rank, const int64_t* shape, const int64_t* strides, int64_t offset,
                                     longfold_tensor** tensor) {
  return guarded([&] {
    Result(given(tensor, "tensor"))
        .give(webgpu::view(given(device, "device")->value, buffer, dtype_of(dtype), vector_of(shape, rank, "shape"),
                           vector_of(strides, strides != nullptr ? rank : 0, "strides"), offset));
  });
}

longfold_status longfold_webgpu_buffer(const longfold_tensor* tensor, WGPUBuffer* buffer) {
  return guarded([&] { *given(buffer, "buffer") = webgpu::buffer(given(tensor, "tensor")->value); });
}

longfold_status longfold_webgpu_record(const longfold_device* device, WGPUCommandEncoder encoder,
                                       longfold_status (*calls)(void* context), void* context) {
  longfold_status of_calls = LONGFOLD_OK;
  const longfold_status of_recording = guarded([&] {
    given(calls, "calls");
    webgpu::record(given(device, "device")->value, encoder, [&] { of_calls = calls(context); });
  });
  return of_recording != LONGFOLD_OK ? of_recording : of_calls;
}
