#include "arrays.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "longfold/cuda.h"
#include "longfold/error.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

constexpr nb::dlpack::dtype sixteen_bits(nb::dlpack::dtype_code code) {
  return {static_cast<std::uint8_t>(code), 16, 1};
}

/// In the order of `DType`.
constexpr std::array kTypes{nb::dtype<float>(),
                            sixteen_bits(nb::dlpack::dtype_code::Float),
                            sixteen_bits(nb::dlpack::dtype_code::Bfloat),
                            nb::dtype<std::int8_t>(),
                            nb::dtype<bool>(),
                            nb::dtype<std::uint8_t>(),
                            nb::dtype<std::int32_t>()};

}  // namespace

Argument::Argument(const char* name, nb::handle object) {
  if (nb::isinstance<Tensor>(object)) {
    tensor_ = nb::cast<Tensor>(object);
    return;
  }
  const auto refusal = [&](const char* reason) { return nb::type_error((std::string(name) + reason).c_str()); };
  const bool is_bits = nb::isinstance<nb::tuple>(object);
  if (!nb::try_cast(is_bits ? nb::object(object[0]) : nb::borrow(object), array_, false)) {
    throw refusal(" could not be read as an array");
  }
  // A capsule comes from the package, which has also named its stream.
  const bool is_on_cuda = array_.device_type() == nb::device::cuda::value && PyCapsule_CheckExact(object.ptr());
  if (array_.device_type() != nb::device::cpu::value && !is_on_cuda) {
    throw refusal(" must be in host memory, or be a CUDA tensor of PyTorch's");
  }
  const auto type = std::ranges::find(kTypes, array_.dtype()) - kTypes.begin();
  if (!is_bits && type == std::ssize(kTypes)) throw refusal(" must be float32, float16 or bfloat16");
  if (array_.ndim() == 0) throw InvalidArgument(std::string(name) + " is a scalar, not an array");
  tensor_ = Tensor::view(array_.data(), is_bits ? DType::kBF16 : static_cast<DType>(type),
                         {array_.shape_ptr(), array_.shape_ptr() + array_.ndim()},
                         {array_.stride_ptr(), array_.stride_ptr() + array_.ndim()});
  if (!is_on_cuda) return;
  const Device device("cuda:" + std::to_string(array_.device_id()));
  tensor_ = cuda::view(device, tensor_.data(), tensor_.dtype(), tensor_.shape(), tensor_.strides());
}

nb::object share(const Tensor& result, bool as_numpy) {
  const std::optional<Device>& device = result.device();
  const bool stays_on_cuda = !as_numpy && device && device->info().backend == "cuda";
  auto* tensor = new Tensor(device && !stays_on_cuda ? result.to_host() : result);
  const nb::capsule owner(tensor, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(tensor->shape().begin(), tensor->shape().end());
  const nb::dlpack::dtype dtype = kTypes.at(static_cast<std::size_t>(tensor->dtype()));
  if (stays_on_cuda) {
    const int ordinal = std::stoi(device->info().id.substr(std::string_view("cuda:").size()));
    return nb::ndarray<nb::array_api>(cuda::data(*tensor), shape.size(), shape.data(), owner, tensor->strides().data(),
                                      dtype, nb::device::cuda::value, ordinal)
        .cast();
  }
  if (!as_numpy)
    return nb::ndarray<nb::array_api>(tensor->data(), shape.size(), shape.data(), owner, nullptr, dtype).cast();
  return nb::ndarray<nb::numpy>(tensor->data(), shape.size(), shape.data(), owner, nullptr,
                                tensor->dtype() == DType::kBF16 ? nb::dtype<std::uint16_t>() : dtype)
      .cast();
}

}  // namespace longfold::python
