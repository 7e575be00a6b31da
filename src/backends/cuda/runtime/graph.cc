#include "backends/cuda/runtime/graph.h"

#include <atomic>
#include <utility>

#include "backends/cuda/runtime/current_gpu.h"
#include "backends/cuda/runtime/errors.h"

namespace longfold::cuda {
namespace {

std::atomic<Graph*> first_finished = nullptr;

}  // namespace

Graph::Graph(std::shared_ptr<Context> context) : context_(std::move(context)), stream_(context_->stream_of_thread()) {}

Graph::~Graph() {
  const std::scoped_lock lock(context_->mutex);
  const CurrentGpu current(context_->ordinal);
  for (const std::span<std::byte> memory : allocations_) {
    context_->release_after(context_->stream(), memory.data(), memory.size());
  }
}

Graph& Graph::of_capture(std::shared_ptr<Context> context) {
  const CurrentGpu current(context->ordinal);
  std::unique_ptr<Graph> graph(new Graph(std::move(context)));
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t captured = nullptr;
  check(cudaStreamGetCaptureInfo(graph->stream_, &status, nullptr, &captured), "looking at a capture");
  if (status != cudaStreamCaptureStatusActive) check(cudaErrorStreamCaptureInvalidated, "looking at a capture");

  const auto finish = [](void* self) {
    auto* finished = static_cast<Graph*>(self);
    while (!first_finished.compare_exchange_weak(finished->next_finished_, finished)) {
    }
  };
  cudaUserObject_t owner = nullptr;
  check(cudaUserObjectCreate(&owner, graph.get(), finish, 1, cudaUserObjectNoDestructorSync), "capturing");
  Graph& owned = *graph.release();
  const cudaError_t retained = cudaGraphRetainUserObject(captured, owner);
  cudaUserObjectRelease(owner);
  check(retained, "capturing");
  return owned;
}

void Graph::free_finished() {
  for (Graph* graph = first_finished.exchange(nullptr); graph != nullptr;) {
    delete std::exchange(graph, graph->next_finished_);
  }
}

std::byte* Graph::allocate(std::size_t bytes) {
  allocations_.reserve(allocations_.size() + 1);
  return allocations_.emplace_back(context_->allocate_aside(bytes), bytes).data();
}

}  // namespace longfold::cuda
