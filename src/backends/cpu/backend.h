// The SIMD back end. Highway compiles its kernels for each instruction set, and picks one at run time.
#pragma once

#include <cstddef>
#include <memory>

#include "formats/quad_layout.h"
#include "ops/backend.h"

namespace longfold::cpu {

std::shared_ptr<core::Backend> open(const DeviceOptions& options);

constexpr auto kPacking = core::QuadLayout::Packing::kNibbles;

/// A quantized head is in `core::QuadLayout`. An exact one is [dim][token] for keys and [token][dim] for values, so
/// that in both products of attention the axis that is not summed over is the one that fills a vector.
std::size_t head_bytes(const core::SideFormat& format);
inline std::int64_t head_stride(const core::SideFormat& format) {
  return format.head_stride ? *format.head_stride : static_cast<std::int64_t>(head_bytes(format));
}

struct ExactStrides {
  explicit ExactStrides(const core::SideFormat& format)
      : token(size_of(format.dtype) * (format.side == core::Side::kKeys ? 1 : format.dim)),
        dim(size_of(format.dtype) * (format.side == core::Side::kKeys ? core::kPageTokens : 1)) {}

  std::size_t token;  ///< In bytes.
  std::size_t dim;
};

void write(const core::WriteCall& call);
void subtract_basis(const core::BasisCall& call);
void attend(const core::AttendCall& call);
void merge(const core::MergeCall& call);
void expand(const core::ExpandCall& call);
void sum_words(const core::SumCall& call);
void delta_forward(const core::DeltaCall& call, const DeltaOutputs& outputs);
void delta_backward(const core::DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients);

}  // namespace longfold::cpu
