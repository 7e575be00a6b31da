#include "backends/reference/backend.h"

#include <cstring>

#include "common/numbers.h"
#include "formats/plain_layout.h"
#include "ops/expand_call.h"
#include "ops/host_backend.h"

namespace longfold::reference {
namespace {

class ReferenceBackend final : public core::HostBackend {
 public:
  explicit ReferenceBackend(const DeviceOptions& options)
      : HostBackend({"reference", "reference", "float64 reference"}, options) {}

  std::size_t head_bytes(const core::SideFormat& format) const override {
    return core::PlainLayout(format).head_bytes();
  }
  void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) const override {
    std::memcpy(plain, head, head_bytes(format));
  }
  void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head) const override {
    std::memcpy(head, plain, head_bytes(format));
  }
  void write(const core::WriteCall& call) override { reference::write(call); }
  void subtract_basis(const core::BasisCall& call) override { reference::subtract_basis(call); }
  void attend(const core::AttendCall& call) override { reference::attend(call); }
  void merge(const core::MergeCall& call) override { reference::merge(call); }
  void expand(const core::ExpandCall& call) override {
    for (std::int64_t token = 0; token < std::ssize(call.tokens); ++token) core::expand_on_host(call, token);
  }
  void sum_words(const core::SumCall& call) override {
    auto sum = core::read_as<std::uint32_t>(call.sum.host());
    for (std::size_t at = 0; at < call.bytes; at += sizeof sum)
      sum += core::read_as<std::uint32_t>(call.words.host() + at);
    core::write_as(call.sum.host(), sum);
  }
  void delta_forward(const core::DeltaCall& call, const DeltaOutputs& outputs) override {
    reference::delta_forward(call, outputs);
  }
  void delta_backward(const core::DeltaCall& call, const DeltaOutputs& upstream,
                      const DeltaInputs& gradients) override {
    reference::delta_backward(call, upstream, gradients);
  }
};

}  // namespace

std::shared_ptr<core::Backend> open(const DeviceOptions& options) {
  return std::make_shared<ReferenceBackend>(options);
}

}  // namespace longfold::reference
