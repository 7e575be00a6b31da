// The host side of the kernels under wgsl/delta: each method is one dispatch.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/webgpu/delta/delta_plan.h"
#include "backends/webgpu/runtime/operands.h"

namespace longfold::webgpu {

/// The order of a call's inputs, and of their gradients. The last is the gradient of the output for `pack`, and
/// otherwise a state.
enum DeltaTensor : std::uint8_t { kQ, kK, kV, kG, kBeta, kExtra };

/// The kernels' tokens are a round's pieces that are not empty, with one view for each.
class DeltaKernels {
 public:
  DeltaKernels(Context& context, const core::DeltaCall& call);

  /// Each operand is one view, whose first axis is the sequences.
  void step(std::span<const Operand> inputs, std::int64_t sequences, const Operand& out, const Operand& final_states);

  /// Lays the workspace out for `round`, which must outlive the dispatches that follow.
  void begin(const Round& round, bool is_backward);
  void pack(std::span<const Operand> inputs, DType d_out_dtype);
  /// Carries the first of `sources` forward and the second, if there is one, in reverse. The last ends in `target`.
  void scan(std::span<const Operand> sources, const Operand& target, const Operand& out);
  void products();
  void gradients(const Results& results);
  void gate_gradients(const Results& results);

  /// Roughly the multiply-adds of the longest dispatch.
  std::int64_t work(std::int64_t tokens) const { return 8 * tokens * sizes_[0] * sizes_[2] * sizes_[3]; }

 private:
  std::array<TableEntry, 6> describe(std::span<const Operand> inputs, DType extra_dtype) const;
  /// For each chunk, the two entries of delta/pack.wgsl.
  std::vector<TableEntry> list_chunks(std::span<const Operand> tensors) const;
  std::uint32_t column_slices() const;

  Context& context_;
  const core::DeltaCall& call_;
  TableEntry sizes_;  ///< `Sizes` in delta/common.wgsl.

  const Round* round_ = nullptr;
  std::size_t chunks_ = 0;
  bool is_backward_ = false;
  DeltaWorkspace layout_;
  WGPUBuffer workspace_ = nullptr;
};

}  // namespace longfold::webgpu
