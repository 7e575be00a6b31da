#include "pytorch.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/framework.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

using nb::dlpack::dltensor;

/// How DLPack's `DLManagedTensorVersioned` lies in memory.
struct OwnedTensor {
  std::array<std::uint32_t, 2> version;
  void* context;
  void (*free)(OwnedTensor* self);
  std::uint64_t flags;
  dltensor tensor;
};

/// The same for `DLPackExchangeAPI`, of major version 1. Its functions return zero for success.
struct Exchange {
  using ReportError = void (*)(void* context, const char* kind, const char* message);

  std::array<std::uint32_t, 2> version;
  const void* older;
  int (*allocate)(dltensor* like, OwnedTensor** made, void* error_context, ReportError report);
  const void* export_tensor;
  const void* import_tensor;
  int (*describe)(PyObject* tensor, dltensor* description);
  int (*current_stream)(std::int32_t device_type, std::int32_t ordinal, void** stream);
};

const Exchange& exchange_of(nb::handle tensor_type) {
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_CheckExact(capsule.ptr())) {
    const auto* exchange = static_cast<const Exchange*>(nb::borrow<nb::capsule>(capsule).data("dlpack_exchange_api"));
    if (exchange->version[0] == 1) return *exchange;
  }
  throw DeviceError("cuda: CUDA tensors need PyTorch 2.11 or newer, for version 1 of DLPack's C interface");
}

void* first_element(const dltensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

class PyTorch final : public cuda::Framework {
 public:
  explicit PyTorch(nb::handle torch)
      : tensor_type_(torch.attr("Tensor")),
        exchange_(exchange_of(tensor_type_)),
        empty_(torch.attr("empty")),
        is_negated_(tensor_type_.attr("is_neg")),
        device_type_(torch.attr("device")),
        its_memory_error_(torch.attr("OutOfMemoryError")),
        memory_error_(nb::handle(reinterpret_cast<PyObject*>(&PyType_Type))(
            "OutOfMemoryError", nb::make_tuple(its_memory_error_, nb::handle(PyExc_MemoryError)), nb::dict())),
        keywords_(nb::make_tuple(nb::steal(PyUnicode_InternFromString("dtype")),
                                 nb::steal(PyUnicode_InternFromString("device")))) {
    // In the order of `DType`.
    for (const char* name : {"float32", "float16", "bfloat16", "int8", "bool", "uint8", "int32"}) {
      dtypes_.emplace_back(torch.attr(name));
    }
  }

  nb::handle memory_error() const { return memory_error_; }

  std::optional<dltensor> describe(nb::handle object) const {
    if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) == 0) return std::nullopt;
    return described(object);
  }

  bool is_plain_on_cuda(nb::handle object) const {
    if (!object.type().is(tensor_type_)) return false;
    dltensor found;
    if (exchange_.describe(object.ptr(), &found) != 0) {
      PyErr_Clear();  // The package's own checks then say what is wrong with it.
      return false;
    }
    const auto code = static_cast<nb::dlpack::dtype_code>(found.dtype.code);
    const bool is_float =
        (code == nb::dlpack::dtype_code::Float || code == nb::dlpack::dtype_code::Bfloat) && found.dtype.bits <= 32;
    return found.device.device_type == nb::device::cuda::value && is_float && is_negated_(object).is(Py_False);
  }

  dltensor described(nb::handle tensor) const {
    dltensor description;
    if (exchange_.describe(tensor.ptr(), &description) != 0) nb::raise_python_error();
    description.data = first_element(description);
    description.byte_offset = 0;
    return description;
  }

  void* current_stream(int ordinal) const noexcept override {
    void* stream = nullptr;
    exchange_.current_stream(nb::device::cuda::value, ordinal, &stream);
    return stream;
  }

  /// This takes the GIL only under a dispatch mode, or while PyTorch records the history of its memory.
  Memory allocate(int ordinal, std::size_t bytes) const override {
    auto size = static_cast<std::int64_t>(bytes);
    dltensor like{
        .device = {nb::device::cuda::value, ordinal}, .ndim = 1, .dtype = nb::dtype<std::uint8_t>(), .shape = &size};
    OwnedTensor* made = nullptr;
    std::string error;
    const auto report = [](void* text, const char* /*kind*/, const char* message) {
      *static_cast<std::string*>(text) = message;
    };
    if (exchange_.allocate(&like, &made, &error, report) != 0) {
      error.resize(std::min(error.size(), error.find("\nException raised from")));  // What follows is a C++ stack.
      if (error.find("out of memory") != std::string::npos) throw PyTorchOutOfMemory(error);
      throw DeviceError("cuda: PyTorch could not allocate: " + error);
    }
    return {first_element(made->tensor), {made, [](OwnedTensor* owned) { owned->free(owned); }}};
  }

  /// Only a tensor that `torch.empty` has made is known to the allocator by its storage, as `record_stream` needs.
  Memory allocate_tensor(int ordinal, DType dtype, const Shape& shape) const override {
    const nb::gil_scoped_acquire acquire;
    auto device = devices_.find(ordinal);
    if (device == devices_.end()) device = devices_.emplace(ordinal, device_type_("cuda", ordinal)).first;
    const nb::object size = nb::cast(shape);
    const std::array arguments{size.ptr(), dtypes_.at(static_cast<std::size_t>(dtype)).ptr(), device->second.ptr()};
    nb::object tensor = nb::steal(PyObject_Vectorcall(empty_.ptr(), arguments.data(), 1, keywords_.ptr()));
    if (!tensor.is_valid()) {
      nb::python_error error;
      if (error.matches(its_memory_error_)) throw PyTorchOutOfMemory(nb::cast<std::string>(nb::str(error.value())));
      throw std::move(error);
    }
    const auto let_go = [](PyObject* object) {
      const nb::gil_scoped_acquire again;
      Py_DECREF(object);
    };
    return {described(tensor).data, {tensor.release().ptr(), let_go}};
  }

 private:
  nb::object tensor_type_;
  const Exchange& exchange_;
  nb::object empty_;
  nb::object is_negated_;
  nb::object device_type_;
  nb::object its_memory_error_;
  nb::object memory_error_;
  nb::object keywords_;
  std::vector<nb::object> dtypes_;
  mutable std::map<int, nb::object> devices_;  ///< Guarded by the GIL.
};

/// Never destroyed, since the back end may outlive the interpreter.
const PyTorch*& pytorch() {
  static const PyTorch* shared = nullptr;
  return shared;
}

}  // namespace

nb::handle PyTorchOutOfMemory::type() { return pytorch()->memory_error(); }

void use_pytorch(nb::handle torch) {
  if (pytorch() != nullptr) return;
  pytorch() = new PyTorch(torch);
  cuda::use_framework(*pytorch());
}

std::optional<dltensor> describe_pytorch_tensor(nb::handle object) {
  return pytorch() != nullptr ? pytorch()->describe(object) : std::nullopt;
}

bool is_plain_cuda_tensor(nb::handle object) { return pytorch() != nullptr && pytorch()->is_plain_on_cuda(object); }

nb::object as_pytorch_tensor(const Tensor& result) {
  auto* owner = static_cast<PyObject*>(cuda::framework_owner(result));
  if (owner == nullptr) return nb::none();
  nb::object whole = nb::borrow(owner);
  const dltensor made = pytorch()->described(whole);
  const auto are = [&](const Shape& wanted, const std::int64_t* given) {
    return std::ranges::equal(wanted, std::span(given, made.ndim));
  };
  if (result.buffer_offset() == 0 && are(result.shape(), made.shape) && are(result.strides(), made.strides))
    return whole;
  return whole.attr("as_strided")(result.shape(), result.strides(), result.buffer_offset());
}

std::uint64_t stamp_of_members(const nb::list& dictionaries, const nb::bytes& is_counted) {
  std::vector<std::uint64_t> words;
  std::vector<nb::object> counted;
  words.reserve(2 * is_counted.size());
  counted.reserve(is_counted.size());
  for (const nb::handle dictionary : dictionaries) {
    PyObject* member = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dictionary.ptr(), &place, nullptr, &member) != 0;) {
      if (words.size() < is_counted.size() && is_counted.c_str()[words.size()] != 0)
        counted.push_back(nb::borrow(member));
      words.push_back(reinterpret_cast<std::uintptr_t>(member));
    }
  }
  const nb::object version = nb::steal(PyUnicode_InternFromString("_version"));
  for (const nb::object& tensor : counted) words.push_back(nb::cast<std::uint64_t>(tensor.attr(version)));
  const std::span<const std::byte> bytes = std::as_bytes(std::span(words));
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace longfold::python
