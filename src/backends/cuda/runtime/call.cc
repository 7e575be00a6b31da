#include "backends/cuda/runtime/call.h"

#include <algorithm>

#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/errors.h"
#include "backends/cuda/runtime/graph.h"
#include "backends/cuda/runtime/plumbing.h"
#include "common/numbers.h"
#include "common/text.h"
#include "ops/strided.h"

namespace longfold::cuda {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr bool kGraphsStartEarly = CUDART_VERSION >= 12030;

View view_of(const Tensor& tensor, void* data) {
  View view{data, tensor.dtype()};
  std::ranges::copy(tensor.strides(), std::begin(view.strides));
  return view;
}

View row_major(DType dtype, const Shape& shape, void* data) {
  View view{data, dtype};
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) view.strides[axis] = stride;
  return view;
}

Tensor with_unit_axis(const Tensor& tensor) {
  Shape shape = tensor.shape();
  Shape strides = tensor.strides();
  shape.push_back(1);
  strides.push_back(1);
  return tensor.as_strided(std::move(shape), std::move(strides));
}

std::size_t bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype()); }

/// Gives an allocation back when the last of its users lets go.
class Lease {
 public:
  explicit Lease(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    if (allocation.address == nullptr) return;
    const std::scoped_lock lock(context_->mutex);
    const CurrentGpu current(context_->ordinal);
    context_->release(std::move(allocation));
  }

  Allocation allocation;

 private:
  std::shared_ptr<Context> context_;
};

}  // namespace

Call::Call(const std::shared_ptr<Context>& context)
    : context_(context),
      lock_(context->mutex),
      current_(context->ordinal),
      stream_(context->stream_of_thread()),
      is_captured_(cuda::is_captured(stream_)) {
  if (!is_captured_) context_->move_to(stream_);
}

Call::~Call() { release_from(0); }

void Call::release_from(std::size_t allocation) noexcept {
  for (; allocations_.size() > allocation; allocations_.pop_back()) context_->release(std::move(allocations_.back()));
}

const cudaDeviceProp& Call::properties() const { return context_->properties; }

void Call::refuse_capture(const char* work) const {
  if (is_captured_) throw DeviceError(core::text("cuda: ", work, " cannot be captured in a CUDA graph"));
}

std::pair<std::byte*, std::shared_ptr<void>> Call::allocate(std::size_t bytes) {
  auto lease = std::make_shared<Lease>(context_);
  // A framework sets the memory of a capture aside by itself.
  if (is_captured_ && Context::framework() == nullptr) keep_with_graph(stream_, {lease});
  lease->allocation = context_->allocate(bytes, is_captured_);
  return {lease->allocation.address, std::move(lease)};
}

std::byte* Call::take(std::size_t bytes) {
  bytes = core::round_up(std::max<std::size_t>(bytes, 1), kAlignment);
  if (is_captured_ && Context::framework() == nullptr) return allocate(bytes).first;
  if (!is_captured_ && bytes <= Context::kArenaBytes - arena_used_) {
    return context_->arena() + std::exchange(arena_used_, arena_used_ + bytes);
  }
  allocations_.reserve(allocations_.size() + 1);
  return allocations_.emplace_back(context_->allocate(bytes, is_captured_)).address;
}

std::byte* Call::workspace(std::size_t bytes) {
  context_->keep_spare(bytes);
  return take(bytes);
}

std::byte* Call::send(std::span<const std::byte> bytes) {
  std::byte* target = take(bytes.size());
  send_as_parameters(*this, bytes, target);
  return target;
}

const std::byte* Call::constant(std::span<const std::byte> key, const std::function<std::vector<std::byte>()>& make) {
  if (is_captured_) keep_with_graph(stream_, {context_});
  return context_->constant({reinterpret_cast<const char*>(key.data()), key.size()}, make);
}

View Call::input(const Tensor& tensor) {
  if (tensor.device()) return view_of(tensor, address_of(tensor));
  refuse_capture("a tensor in host memory");
  Shape shape = tensor.shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (tensor.strides()[axis] == 0) shape[axis] = std::min<std::int64_t>(shape[axis], 1);
  }
  const Tensor packed = tensor.as_strided(shape, tensor.strides()).to_host();
  View view = row_major(tensor.dtype(), shape, take(bytes_of(packed)));
  check(cudaMemcpyAsync(view.data, packed.data(), bytes_of(packed), cudaMemcpyHostToDevice, stream()), "uploading");
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (tensor.strides()[axis] == 0) view.strides[axis] = 0;
  }
  return view;
}

View Call::output(const Tensor& tensor) {
  if (tensor.device()) return view_of(tensor, address_of(tensor));
  refuse_capture("a result in host memory");
  std::byte* data = take(bytes_of(tensor));
  host_outputs_.emplace_back(tensor, data);
  return row_major(tensor.dtype(), tensor.shape(), data);
}

void Call::finish() {
  std::vector<std::byte> rows;
  for (const auto& [tensor, data] : host_outputs_) {
    if (tensor.size() == 0) continue;
    rows.resize(bytes_of(tensor));
    check(cudaMemcpyAsync(rows.data(), data, rows.size(), cudaMemcpyDeviceToHost, stream()), "downloading");
    check(cudaStreamSynchronize(stream()), "waiting for a result");
    const Shape& shape = tensor.shape();
    if (tensor.strides().back() == 1) {
      core::scatter(rows.data(), shape.back() * size_of(tensor.dtype()), tensor);
    } else {
      core::scatter(rows.data(), size_of(tensor.dtype()), with_unit_axis(tensor));
    }
  }
  host_outputs_.clear();
}

void Call::launch_untyped(const void* kernel, const Launch& shape, const void* params) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const bool can_start_early =
      context_->prepare(kernel, shape.shared_bytes).starts_early && (!is_captured_ || kGraphsStartEarly);
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = stream(),
                                  .attrs = &early,
                                  .numAttrs = shape.starts_early && can_start_early ? 1U : 0U};
  void* arguments = const_cast<void*>(params);  // The runtime only copies them.
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
}

}  // namespace longfold::cuda
