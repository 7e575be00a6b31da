#include "backends/cpu/backend.h"

#include "backends/cpu/attention/attend_plan.h"
#include "backends/cpu/runtime/parallel.h"
#include "common/text.h"
#include "formats/plain_layout.h"
#include "formats/quad_layout.h"
#include "ops/expand_call.h"
#include "ops/host_backend.h"

namespace longfold::cpu {
namespace {

auto exact_index(const core::SideFormat& format) {
  const ExactStrides bytes(format);
  return [token_step = bytes.token / size_of(format.dtype), dim_step = bytes.dim / size_of(format.dtype)](
             int token, int j) { return token * token_step + j * dim_step; };
}

class CpuBackend final : public core::HostBackend {
 public:
  explicit CpuBackend(const DeviceOptions& options)
      : HostBackend({"cpu", "cpu", core::text("CPU with ", instruction_set())}, options) {}

  std::size_t head_bytes(const core::SideFormat& format) const override { return cpu::head_bytes(format); }

  void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) const override {
    if (format.is_quantized()) {
      core::quads_to_plain(format, head, plain, kPacking);
    } else {
      core::reorder_exact<core::Towards::kPlain>(format, head, plain, exact_index(format));
    }
  }

  void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head) const override {
    if (format.is_quantized()) {
      core::plain_to_quads(format, plain, head, kPacking);
    } else {
      core::reorder_exact<core::Towards::kDevice>(format, plain, head, exact_index(format));
    }
  }

  void write(const core::WriteCall& call) override { cpu::write(call); }
  void subtract_basis(const core::BasisCall& call) override { cpu::subtract_basis(call); }
  void attend(const core::AttendCall& call) override { cpu::attend(call); }
  void merge(const core::MergeCall& call) override { cpu::merge(call); }
  void expand(const core::ExpandCall& call) override {
    const auto tokens = std::ssize(call.tokens);
    parallel_for(tokens, tokens * call.out.strides()[0], [&](std::int64_t i) { core::expand_on_host(call, i); });
  }
  void sum_words(const core::SumCall& call) override { cpu::sum_words(call); }
  void delta_forward(const core::DeltaCall& call, const DeltaOutputs& outputs) override {
    cpu::delta_forward(call, outputs);
  }
  void delta_backward(const core::DeltaCall& call, const DeltaOutputs& upstream,
                      const DeltaInputs& gradients) override {
    cpu::delta_backward(call, upstream, gradients);
  }
};

}  // namespace

std::shared_ptr<core::Backend> open(const DeviceOptions& options) { return std::make_shared<CpuBackend>(options); }

void attend(const core::AttendCall& call) {
  thread_local AttendPlan callers_plan;
  AttendPlan& plan = callers_plan;  // The other threads must not name their own.
  const std::vector<core::Run>& runs = call.items[0].runs;
  plan.make(call, !runs.empty() && runs[0].format->keys.dense ? attend_dense : attend_pages, thread_count());
  parallel_for(plan.tasks(), plan.work(), [&](std::int64_t index) { plan.run(index); });
}

std::size_t head_bytes(const core::SideFormat& format) {
  return format.is_quantized() ? core::QuadLayout(format).head_bytes
                               : size_of(format.dtype) * core::kPageTokens * format.dim;
}

}  // namespace longfold::cpu
