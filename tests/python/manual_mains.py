"""For each page of the manual with C++ or C, a `main` that calls its functions and checks what they give."""

_ONES = """
#include <algorithm>
#include <cmath>
#include <vector>
const std::vector<float> ones(1 << 17, 1);
longfold::Tensor of_ones(const longfold::Shape& shape) {
  return longfold::Tensor::view(ones.data(), longfold::DType::kF32, shape);
}
float first(const longfold::Tensor& tensor) {
  return *reinterpret_cast<const float*>(tensor.to_host(longfold::DType::kF32).data());
}
bool near(float got, float want) { return std::abs(got - want) < 1e-3; }
"""

MAINS = {
    "attention.cpp": _ONES
    + """
int main() {
  const longfold::Attention part = decode(ones.data(), ones.data(), ones.data());
  const std::vector<char> zeros(64);
  const longfold::BasisVectors vectors{of_ones({1, 1, 64}),
                                       longfold::Tensor::view(zeros.data(), longfold::DType::kI8, {1, 1, 64})};
  const longfold::Attention over_basis = at_200(of_ones({1, 1, 64}), vectors, vectors, {{{0, 0, 7}}});
  return !(near(first(join(part, part).lse), first(part.lse) + std::log(2)) && near(first(over_basis.out), 1));
}""",
    "delta-rule.cpp": _ONES
    + """
int main() {  // With one token, the output is v / sqrt(16).
  const longfold::Tensor x = of_ones({1, 1, 1, 16});
  const float g = -1;
  const auto gate = longfold::Tensor::view(&g, longfold::DType::kF32, {1, 1, 1});
  return !near(first(gradients_of({x, x, x, gate, of_ones({1, 1, 1})}).v), 1.0F / 16);
}""",
    "embedding.cpp": _ONES
    + """
#include <wgpu.h>
int main() {
  WGPUAdapter adapter = nullptr;
  WGPUDevice device = nullptr;
  const auto keep = [](auto, auto object, auto, void* to, void*) { *static_cast<decltype(object)*>(to) = object; };
  constexpr auto kMode = WGPUCallbackMode_AllowSpontaneous;
  wgpuInstanceRequestAdapter(wgpuCreateInstance(nullptr), nullptr, {nullptr, kMode, keep, &adapter});
  wgpuAdapterRequestDevice(adapter, nullptr, {nullptr, kMode, keep, &device});
  lf::Sequence sequence = start(adapter, device);
  sequence.cache().device().self_test();
  const lf::Tensor qkv = of_ones({48 * 128}).to_host(lf::DType::kF16).to(sequence.cache().device());
  WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(device, nullptr);
  const lf::Tensor out = decode(sequence, encoder, lf::webgpu::buffer(qkv));
  WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, nullptr);
  wgpuQueueSubmit(wgpuDeviceGetQueue(device), 1, &commands);
  return !near(first(out), 1);
}""",
    "native.cpp": _ONES + "int main() { return !near(first(decode(ones.data(), ones.data(), ones.data()).out), 1); }",
    "paged.cpp": _ONES
    + """
int main() {
  const PagedKernels kernels(
      {.kv_heads = 1, .head_dim = 64, .keys = Format::kF16, .values = Format::kF16, .device = Device("cpu")});
  const auto bytes = [](std::size_t count) { return static_cast<std::int64_t>(count); };
  const std::int32_t numbers[] = {0, 1};
  const PagedBatch batch{Tensor::empty(DType::kU8, {1, 1, bytes(kernels.head_bytes())}),
                         Tensor::view(numbers, DType::kI32, {1, 1}), Tensor::view(numbers + 1, DType::kI32, {1}),
                         Tensor::view(numbers, DType::kI32, {2})};
  const Tensor x = of_ones({1, 1, 64}), out = Tensor::empty(DType::kF32, {1, 1, 64});
  attend_layer(kernels, batch, x, x, x, out, Tensor::empty(DType::kU8, {bytes(kernels.workspace_bytes({1, 1, 1, 1}))}));
  return !near(first(out), 1);
}""",
    "native.c": """
int main(void) {
  static float token[8 * 128] = {3};
  longfold_sequence* sequence;
  longfold_tensor *x, *out;
  return start(&sequence) || longfold_tensor_view(NULL, token, LONGFOLD_F32, 3, (int64_t[]){1, 8, 128}, NULL, &x) ||
         decode(sequence, 31, x, x, x, &out) || longfold_tensor_read(out, LONGFOLD_F32, token, sizeof token) ||
         token[0] < 2.99 || token[0] > 3.01;
}""",
}
