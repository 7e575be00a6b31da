// The binding of attention over the caller's own basis.
#pragma once

#include <nanobind/nanobind.h>

namespace longfold::python {

void bind_basis_attention(nanobind::module_& module);

}  // namespace longfold::python
