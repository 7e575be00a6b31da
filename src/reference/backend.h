// The definition of each kernel: plain loops in float64 over pages in the plain layout.
#pragma once

#include <memory>

#include "core/backend.h"

namespace longfold::reference {

std::shared_ptr<core::Backend> open(const DeviceOptions& options);

void write(const core::WriteCall& call);
void attend(const core::AttendCall& call);
void merge(const core::MergeCall& call);

}  // namespace longfold::reference
