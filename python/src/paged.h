// The bindings of the operations on the caller's pages.
#pragma once

#include <nanobind/nanobind.h>

namespace longfold::python {

void bind_paged(nanobind::module_& module);

}  // namespace longfold::python
