#include <utility>

#include "common/text.h"
#include "longfold/attention.h"
#include "ops/backend.h"
#include "ops/results.h"
#include "ops/validation.h"

namespace longfold {
namespace {

/// With its first `axes` axes as one, by a view if its strides allow that.
Tensor flatten(const Tensor& tensor, std::size_t axes, std::string_view name) {
  Shape shape{1};
  Shape strides{0};
  for (std::size_t axis = axes; axis-- > 0;) {
    if (tensor.shape()[axis] == 1) continue;
    if (shape[0] == 1) strides[0] = tensor.strides()[axis];
    if (tensor.strides()[axis] != shape[0] * strides[0]) {
      core::require(!tensor.device(), "merge: on a GPU the rows of ", name, " must lie evenly apart, but its shape is ",
                    tensor.shape(), " and its strides are ", tensor.strides());
      return flatten(tensor.to_host(), axes, name);
    }
    shape[0] *= tensor.shape()[axis];
  }
  if (axes < tensor.shape().size()) {
    shape.push_back(tensor.shape().back());
    strides.push_back(tensor.strides().back());
  }
  return tensor.as_strided(std::move(shape), std::move(strides));
}

}  // namespace

Attention merge(std::span<const Attention> parts, const std::optional<Device>& device) {
  core::require(!parts.empty(), "merge: there are no parts");
  const Tensor& first = parts[0].out;
  const Shape& shape = first.shape();
  core::require_float("merge", "an output", first);
  core::require(shape.size() > 1 && shape.back() > 0 && shape.back() <= core::kMaxDim,
                "merge: an output has the shape ", shape, ", but it needs rows, and a last axis from 1 to ",
                core::kMaxDim);
  const Shape lse_shape(shape.begin(), shape.end() - 1);
  std::vector<const Tensor*> tensors;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto& [out, lse] = parts[i];
    core::require(out.shape() == shape && out.dtype() == first.dtype(), "merge: output ", i, " is ",
                  name_of(out.dtype()), " ", out.shape(), ", but the first is ", name_of(first.dtype()), " ", shape);
    core::require(lse.shape() == lse_shape && lse.dtype() == DType::kF32, "merge: log-sum-exp ", i, " is ",
                  name_of(lse.dtype()), " ", lse.shape(), ", but its output needs f32 ", lse_shape);
    tensors.insert(tensors.end(), {&out, &lse});
  }
  const Device chosen = core::choose_device(device, tensors);
  for (const Tensor* tensor : tensors) core::require_reachable("merge", "a part", *tensor, chosen);

  Attention result{core::empty_output(first.dtype(), shape, first.device()),
                   Tensor::empty(DType::kF32, lse_shape, first.device())};
  if (result.out.size() == 0) return result;
  const auto as_rows = [&](const Attention& part) {
    return Attention{flatten(part.out, lse_shape.size(), "an output"),
                     flatten(part.lse, lse_shape.size(), "a log-sum-exp")};
  };
  std::vector<Attention> rows;
  for (const Attention& part : parts) rows.push_back(as_rows(part));
  chosen.backend()->merge({rows, as_rows(result)});
  return result;
}

}  // namespace longfold
