#include "arrays.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "longfold/error.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

constexpr nb::dlpack::dtype sixteen_bits(nb::dlpack::dtype_code code) {
  return {static_cast<std::uint8_t>(code), 16, 1};
}

/// In the order of `DType`.
constexpr std::array kTypes{nb::dtype<float>(), sixteen_bits(nb::dlpack::dtype_code::Float),
                            sixteen_bits(nb::dlpack::dtype_code::Bfloat), nb::dtype<std::int8_t>(), nb::dtype<bool>()};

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
  if (array_.device_type() != nb::device::cpu::value) throw refusal(" must be in host memory");
  const auto type = std::ranges::find(kTypes, array_.dtype()) - kTypes.begin();
  if (!is_bits && type == std::ssize(kTypes)) throw refusal(" must be float32, float16 or bfloat16");
  if (array_.ndim() == 0) throw InvalidArgument(std::string(name) + " is a scalar, not an array");
  tensor_ = Tensor::view(array_.data(), is_bits ? DType::kBF16 : static_cast<DType>(type),
                         {array_.shape_ptr(), array_.shape_ptr() + array_.ndim()},
                         {array_.stride_ptr(), array_.stride_ptr() + array_.ndim()});
}

nb::object share(const Tensor& result, bool as_numpy) {
  auto* tensor = new Tensor(result.device() ? result.to_host() : result);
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
