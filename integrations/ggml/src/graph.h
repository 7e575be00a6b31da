// Runs a graph on ggml's CPU back end, with Longfold's kernels in place of its attention.
#pragma once

#include <ggml-backend.h>

#include <string>

namespace longfold::ggml {

using GraphCompute = ggml_status (*)(ggml_backend_t, ggml_cgraph*);

/// Calls `compute`, and leaves the graph as it was.
ggml_status compute_with_longfold(GraphCompute compute, ggml_backend_t backend, ggml_cgraph* graph);

/// Writes a line to standard error, unless it has done so before. Programs often silence ggml's own log.
void say_once(const std::string& message);

}  // namespace longfold::ggml
