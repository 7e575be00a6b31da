#include "errors.h"

#include <array>

#include "longfold/error.h"
#include "pytorch.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

/// A message may hold a path, which need not be UTF-8.
nb::object message_of(const Error& error) { return nb::steal(PyUnicode_DecodeFSDefault(error.what())); }

void set_error(const nb::object& error) { PyErr_SetObject(error.type().ptr(), error.ptr()); }

void translate(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const InvalidArgument& invalid) {
    set_error(nb::handle(PyExc_ValueError)(message_of(invalid)));
  } catch (const PyTorchOutOfMemory& exhausted) {
    PyErr_SetString(PyTorchOutOfMemory::type().ptr(), exhausted.what());
  } catch (const OutOfMemory& exhausted) {
    PyErr_SetString(PyExc_MemoryError, exhausted.what());
  } catch (const FileError& refused) {
    constexpr std::array kCauses{"system", "foreign", "cut", "damaged", "newer", "mismatched"};
    if (refused.cause() == FileError::Cause::kSystem) {
      set_error(nb::handle(PyExc_OSError)(refused.code().value(), message_of(refused)));
    } else {
      const nb::object type = nb::module_::import_("longfold._errors").attr("FileError");
      set_error(type(message_of(refused), kCauses.at(static_cast<std::size_t>(refused.cause()))));
    }
  }
}

}  // namespace

void bind_errors(nb::module_& module) {
  nb::register_exception_translator(translate);
  const nb::exception<DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
}

}  // namespace longfold::python
