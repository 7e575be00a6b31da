// The library's exceptions as Python's.
#pragma once

#include <nanobind/nanobind.h>

namespace longfold::python {

void bind_errors(nanobind::module_& module);

}  // namespace longfold::python
