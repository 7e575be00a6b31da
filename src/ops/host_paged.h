// The paged operations of a back end that computes in host memory. Its tables can be read where they lie, so they are
// turned into the spans and jobs that its `attend` and `write` take.
#pragma once

#include "ops/paged_call.h"

namespace longfold::core {

class HostPaged final : public PagedBackend {
 public:
  explicit HostPaged(Backend& backend) : backend_(backend) {}

  std::size_t head_bytes(const PageFormat& format) const override;
  std::size_t workspace_bytes(const PagedFormat& /*format*/, const PagedCapacity& /*capacity*/) const override {
    return 0;
  }
  std::string_view kernel(const PagedFormat& format, int heads, std::int64_t queries, DType dtype) const override;
  void store(const PagedCall& call, const Tensor& keys, const Tensor& values) override;
  void encode(const PagedCall& call) override;
  void attend(const PagedAttendCall& call) override;

 private:
  Backend& backend_;
};

}  // namespace longfold::core
