// The bindings of the gated delta rule.
#pragma once

#include <nanobind/nanobind.h>

namespace longfold::python {

void bind_delta_rule(nanobind::module_& module);

}  // namespace longfold::python
