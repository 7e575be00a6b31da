// The dispatches of attention, over lists that the host or a shader has made: ops/prepare.wgsl if need be,
// ops/attend.wgsl for each set of pages, and ops/merge.wgsl.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numbers>

#include "backends/webgpu/attention/attend_plan.h"
#include "backends/webgpu/runtime/operands.h"

namespace longfold::webgpu {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// Where the lists of one dispatch begin. The shaders' `Params` tell what each holds.
struct AttendLists {
  WGPUBuffer tables = nullptr;  ///< Null for the stream's own.
  std::uint32_t tiles = 0;
  std::uint32_t items = 0;
  std::uint32_t spans = 0;
  std::uint32_t query_bias = kNone;
  std::uint32_t key_scale = kNone;
  std::uint32_t key_bias = kNone;
  std::uint32_t sink_logits = kNone;
  std::uint32_t value_scale = kNone;
  std::uint32_t value_bias = kNone;
  RotationTables rotation{};  ///< Of the keys, or for `merge` of the values.
  RotaryTable rotary{};
};

/// Each dispatch must follow a `Stream::begin_dispatch`.
class AttendPasses {
 public:
  AttendPasses(Context& context, const core::AttendCall& call, const AttendPlanner& planner,
               const AttentionResults& results);

  /// Without quantizers if the call has no quantized run.
  const core::PageFormat& cold() const { return cold_; }
  bool needs_prepare() const;

  /// Without this, `attend` writes the output itself. The slots are those of all tiles together.
  void reserve_partials(std::size_t cold_slots, std::size_t exact_slots);
  const Operand& place_queries(Views queries, std::size_t tiles);
  /// After `prepare`.
  const Operand& place_mask(Views mask);

  void prepare(const AttendLists& lists, std::size_t tiles);
  void attend(const AttendLists& lists, const PageSet& set, std::size_t items);
  /// `slot_stride` leads from one slot of a tile to its next.
  void merge(const AttendLists& lists, std::size_t tiles, std::size_t slot_stride);

 private:
  OutputParams output_params(const AttendLists& lists) const;

  Context& context_;
  const core::AttendCall& call_;
  const AttendPlanner& planner_;
  const AttentionResults& results_;
  core::PageFormat cold_;
  Operand source_;
  Operand mask_;
  WGPUBuffer queries_ = nullptr;  ///< The records of `prepare`, or else the caller's queries.
  WGPUBuffer cold_partials_ = nullptr;
  WGPUBuffer exact_partials_ = nullptr;
};

}  // namespace longfold::webgpu
