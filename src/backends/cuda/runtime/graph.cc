#include "backends/cuda/runtime/graph.h"

#include <atomic>
#include <utility>

#include "backends/cuda/runtime/errors.h"

namespace longfold::cuda {
namespace {

struct Shares {
  std::vector<std::shared_ptr<void>> owners;
  Shares* next_finished = nullptr;
};

std::atomic<Shares*> first_finished = nullptr;

}  // namespace

void keep_with_graph(cudaStream_t stream, std::vector<std::shared_ptr<void>> owners) {
  // Even after a failure they go on the list, since the caller may hold a mutex.
  const auto finish = [](void* shares) {
    auto* finished = static_cast<Shares*>(shares);
    while (!first_finished.compare_exchange_weak(finished->next_finished, finished)) {
    }
  };
  auto* shares = new Shares{std::move(owners)};
  cudaUserObject_t handle = nullptr;
  if (const cudaError_t status = cudaUserObjectCreate(&handle, shares, finish, 1, cudaUserObjectNoDestructorSync);
      status != cudaSuccess) {
    finish(shares);
    check(status, "capturing");
  }
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  cudaError_t status = cudaStreamGetCaptureInfo(stream, &capture, nullptr, &graph);
  if (status == cudaSuccess && capture != cudaStreamCaptureStatusActive) status = cudaErrorStreamCaptureInvalidated;
  if (status == cudaSuccess) status = cudaGraphRetainUserObject(graph, handle);
  cudaUserObjectRelease(handle);
  check(status, "capturing");
}

void release_finished_graphs() {
  for (Shares* shares = first_finished.exchange(nullptr); shares != nullptr;) {
    delete std::exchange(shares, shares->next_finished);
  }
}

}  // namespace longfold::cuda
