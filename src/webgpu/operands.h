// Tensors as kernels see them. One on the GPU is used where it lies; one on the host travels through scratch memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "webgpu/context.h"

namespace longfold::webgpu {

/// Views of one tensor with up to three axes, which differ only in their start and the length of their first axis.
struct Operand {
  WGPUBuffer buffer = nullptr;
  std::array<std::uint32_t, 3> strides{};  ///< In elements, as are the starts.
  std::vector<std::uint32_t> starts;

  std::uint32_t at(std::size_t view, std::int64_t index) const { return starts[view] + word(index) * strides[0]; }
};

/// Valid until the next input is placed, unless it has scratch memory of its `own`. Broadcast axes are sent once.
Operand place_input(Context& context, std::span<const Tensor> views, Scratch* own = nullptr);

/// The output and the log-sum-exp, which may be no views at all, of some queries.
class Results {
 public:
  Results(Context& context, std::vector<Tensor> out, std::vector<Tensor> lse);

  const Operand& out() const { return out_; }
  const Operand& lse() const { return lse_; }
  /// Waits for results that belong on the host, and brings them there.
  void fetch();

 private:
  Context& context_;
  std::vector<Tensor> out_views_;
  std::vector<Tensor> lse_views_;
  std::size_t out_bytes_ = 0;
  std::size_t lse_bytes_ = 0;
  Operand out_;
  Operand lse_;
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
