// The arguments of one call of `attention` as plain numbers, and its result in float64.
#pragma once

#include "values.h"

namespace longfold::test {

struct DenseProblem {
  ExpectedValues in_float64() const;
  /// Calls `attention` on `device` with the tensors in `home`, and asks for the log-sum-exp.
  Attention run(const Device& device, const std::optional<Device>& home = std::nullopt) const;
  /// With tensors on the host, and on the device if it can hold them.
  void expect_right_on(const Device& device) const;

  /// [batch, heads, sequence, dim], whatever the layout. Keys and values of one batch row serve all, by a stride of 0.
  Values q;
  Values k;
  Values v;
  std::optional<Values> mask{};
  DType q_dtype = DType::kF32;
  DType k_dtype = DType::kF32;
  DType v_dtype = DType::kF32;
  DType mask_dtype = DType::kF32;
  Storage storage = Storage::kPacked;
  /// Without its mask and its device.
  AttentionOptions options = AttentionOptions();
};

}  // namespace longfold::test
