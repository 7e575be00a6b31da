#include "arrays.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "longfold/cuda.h"
#include "longfold/error.h"
#include "pytorch.h"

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
  const auto dtype_of = [&](nb::dlpack::dtype given, std::size_t rank) {
    const auto type = std::ranges::find(kTypes, given) - kTypes.begin();
    if (type == std::ssize(kTypes)) throw refusal(" must be float32, float16 or bfloat16");
    if (rank == 0) throw InvalidArgument(std::string(name) + " is a scalar, not an array");
    return static_cast<DType>(type);
  };
  const auto* const elsewhere = " must be in host memory, or be a CUDA tensor of PyTorch's";
  if (const std::optional<nb::dlpack::dltensor> found = describe_pytorch_tensor(object)) {
    if (found->device.device_type != nb::device::cuda::value) throw refusal(elsewhere);
    owner_ = nb::borrow(object);
    tensor_ = cuda::view(Device("cuda:" + std::to_string(found->device.device_id)), found->data,
                         dtype_of(found->dtype, found->ndim), {found->shape, found->shape + found->ndim},
                         {found->strides, found->strides + found->ndim});
    return;
  }
  const bool is_bits = nb::isinstance<nb::tuple>(object);
  if (!nb::try_cast(is_bits ? nb::object(object[0]) : nb::borrow(object), array_, false)) {
    throw refusal(" could not be read as an array");
  }
  if (array_.device_type() != nb::device::cpu::value) throw refusal(elsewhere);
  const nb::dlpack::dtype given = is_bits ? kTypes[static_cast<std::size_t>(DType::kBF16)] : array_.dtype();
  tensor_ = Tensor::view(array_.data(), dtype_of(given, array_.ndim()),
                         {array_.shape_ptr(), array_.shape_ptr() + array_.ndim()},
                         {array_.stride_ptr(), array_.stride_ptr() + array_.ndim()});
}

nb::object share(const Tensor& result, bool as_numpy) {
  const auto download = [&] {
    const nb::gil_scoped_release release;
    return result.to_host();
  };
  auto* tensor = new Tensor(result.device() ? download() : result);
  const nb::capsule owner(tensor, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(tensor->shape().begin(), tensor->shape().end());
  const nb::dlpack::dtype dtype = kTypes.at(static_cast<std::size_t>(tensor->dtype()));
  if (!as_numpy)
    return nb::ndarray<nb::array_api>(tensor->data(), shape.size(), shape.data(), owner, nullptr, dtype).cast();
  return nb::ndarray<nb::numpy>(tensor->data(), shape.size(), shape.data(), owner, nullptr,
                                tensor->dtype() == DType::kBF16 ? nb::dtype<std::uint16_t>() : dtype)
      .cast();
}

}  // namespace longfold::python
