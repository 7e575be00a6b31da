// What must live as long as a CUDA graph can be replayed.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

namespace longfold::cuda {

/// Gives the graph that `stream` is capturing a share in each.
void keep_with_graph(cudaStream_t stream, std::vector<std::shared_ptr<void>> owners);
/// Lets go of the shares of graphs that are gone. The driver's callback may make no call of CUDA's, so it only puts
/// them on a list. No context's mutex may be held.
void release_finished_graphs();

}  // namespace longfold::cuda
