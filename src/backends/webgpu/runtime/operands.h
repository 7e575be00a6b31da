// Tensors as kernels see them. One on the GPU is used where it lies; one on the host travels through scratch memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/webgpu/runtime/context.h"

namespace longfold::webgpu {

/// Views of one tensor with up to four axes, which differ only in their start and the length of their first axis.
using Views = std::vector<Tensor>;

struct Operand {
  WGPUBuffer buffer = nullptr;
  std::array<std::uint32_t, 4> strides{};  ///< In elements, as are the starts.
  std::vector<std::uint32_t> starts;

  std::uint32_t at(std::size_t view, std::int64_t index) const { return starts[view] + word(index) * strides[0]; }
  /// `kNone` if there are no views.
  std::uint32_t start() const { return starts.empty() ? kNone : starts[0]; }
  std::array<std::uint32_t, 3> three_strides() const { return {strides[0], strides[1], strides[2]}; }
};

/// Valid until the next inputs are placed, unless they have scratch memory of their `own`. Broadcast axes are sent
/// once. An input without views still gets a buffer, to fill its binding.
std::vector<Operand> place_inputs(Context& context, std::span<const Views> inputs, Scratch* own = nullptr);

inline Operand place_input(Context& context, Views views, Scratch* own = nullptr) {
  return place_inputs(context, std::array{std::move(views)}, own)[0];
}

/// The tensors that some dispatches fill. Any may be no views at all. The last stride of each is one.
class Results {
 public:
  Results(Context& context, std::vector<Views> results);

  const Operand& operator[](std::size_t index) const { return operands_[index]; }
  std::span<const Operand> operands() const { return operands_; }
  /// Waits for results that belong on the host, and brings them there.
  void fetch();

 private:
  Context& context_;
  std::vector<Views> results_;
  std::vector<Operand> operands_;
  std::vector<std::size_t> scratch_bytes_;  ///< Zero for a result that lies on the GPU.
};

/// The output and the log-sum-exp of some queries.
class AttentionResults : public Results {
 public:
  AttentionResults(Context& context, Views out, Views lse);

  const Operand& out() const { return (*this)[0]; }
  const Operand& lse() const { return (*this)[1]; }
};

/// `Output` in lib/output.wgsl.
struct OutputParams {
  std::uint32_t tiles = 0;
  std::uint32_t sink_logits = kNone;
  std::uint32_t value_scale = kNone;
  std::uint32_t value_bias = kNone;
  std::array<std::uint32_t, 2> strides{};
  std::array<std::uint32_t, 2> lse_strides{kNone, kNone};
  std::uint32_t group = 1;
  std::uint32_t dim = 0;
  std::array<std::uint32_t, 2> unused{};
};

}  // namespace longfold::webgpu
