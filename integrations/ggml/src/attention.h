// A FLASH_ATTN_EXT node as a call to Longfold's CPU kernels.
#pragma once

#include <ggml.h>

#include <optional>
#include <string>
#include <vector>

#include "backends/cpu/attention/attend_plan.h"
#include "ops/host_backend.h"

namespace longfold::ggml {

/// What the kernels cannot serve about a node, if anything. It reads no data.
std::optional<std::string> obstacle(const ggml_tensor& node);

/// Working memory for one node at a time.
class NodePlanner {
 public:
  /// The plan holds until the next one is made.
  cpu::AttendPlan& plan(const ggml_tensor& node, int threads);

 private:
  void add_sequence(const ggml_tensor& node, std::int64_t sequence, std::span<core::Span> spans);

  core::PageFormat format_;
  std::optional<core::BorrowedHostBuffer> keys_;
  std::optional<core::BorrowedHostBuffer> values_;
  std::vector<core::Span> spans_;
  std::vector<core::AttendItem> items_;
  std::vector<cpu::ForeignRows> foreign_;
  core::AttendCall call_{};
  cpu::AttendPlan plan_;
};

}  // namespace longfold::ggml
