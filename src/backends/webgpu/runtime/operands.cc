#include "backends/webgpu/runtime/operands.h"

#include <algorithm>
#include <numeric>

#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

void set_strides(Operand& operand, const Shape& strides) {
  std::ranges::transform(strides, operand.strides.begin(), [](std::int64_t stride) { return word(stride); });
}

Operand in_place(std::span<const Tensor> views) {
  Operand operand{handle_of(views[0].buffer().get()), {}, {}};
  set_strides(operand, views[0].strides());
  for (const Tensor& view : views) operand.starts.push_back(word(view.buffer_offset()));
  return operand;
}

/// Without the repeats along axes of stride zero.
Tensor distinct(const Tensor& view) {
  Shape shape = view.shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (view.strides()[axis] == 0) shape[axis] = 1;
  }
  return view.as_strided(std::move(shape), view.strides());
}

/// The size in scratch memory of one row of a result: whole words.
std::size_t row_bytes(const Tensor& view) { return core::round_up(view.shape().back() * size_of(view.dtype()), 4); }

std::size_t scratch_bytes(const Tensor& view) { return view.size() / view.shape().back() * row_bytes(view); }

Operand place_result(Context& context, std::span<const Tensor> views, Scratch& scratch, std::size_t& bytes) {
  if (!views.empty() && views[0].device()) return in_place(views);
  Operand operand;
  for (const Tensor& view : views) {
    Shape shape = view.shape();
    shape.back() = static_cast<std::int64_t>(row_bytes(view) / size_of(view.dtype()));
    set_strides(operand, core::row_major_strides(shape));
    operand.starts.push_back(word(bytes / size_of(view.dtype())));
    bytes += scratch_bytes(view);
  }
  operand.buffer = context.stream.reserve(scratch, bytes);
  return operand;
}

/// Appends the views to `packed`. Their starts count from its beginning.
Operand pack(std::span<const Tensor> views, std::vector<std::byte>& packed) {
  const DType dtype = views[0].dtype();
  Operand operand;
  for (const Tensor& view : views) {
    const Tensor elements = distinct(view);
    const std::size_t start = packed.size();
    operand.starts.push_back(word(start / size_of(dtype)));
    packed.resize(start + elements.size() * size_of(dtype));
    core::gather(elements, dtype, &packed[start]);
  }
  packed.resize(core::round_up(packed.size(), 4));
  Shape strides = core::row_major_strides(distinct(views[0]).shape());
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (views[0].strides()[axis] == 0) strides[axis] = 0;
  }
  set_strides(operand, strides);
  return operand;
}

/// A log-sum-exp may have any strides.
Views as_rows_of_one(Views views) {
  for (Tensor& view : views) {
    Shape shape = view.shape();
    Shape strides = view.strides();
    shape.push_back(1);
    strides.push_back(1);
    view = view.as_strided(std::move(shape), std::move(strides));
  }
  return views;
}

}  // namespace

std::vector<Operand> place_inputs(Context& context, std::span<const Views> inputs, Scratch* own) {
  std::vector<std::byte>& packed = context.transfer;
  packed.clear();
  std::vector<Operand> operands(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].empty()) operands[i] = inputs[i][0].device() ? in_place(inputs[i]) : pack(inputs[i], packed);
  }
  Place place{nullptr, 0};
  if (!packed.empty() && own == nullptr) {
    place = context.stream.stage(packed);
  } else if (!packed.empty()) {
    place.buffer = context.stream.reserve(*own, packed.size());
    context.stream.upload(packed, place);
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Operand& operand = operands[i];
    if (operand.buffer != nullptr) continue;
    operand.buffer = inputs[i].empty() ? context.stream.reserve(context.unused_input, 0) : place.buffer;
    for (std::uint32_t& start : operand.starts) start += word(place.offset / size_of(inputs[i][0].dtype()));
  }
  return operands;
}

Results::Results(Context& context, std::vector<Views> results)
    : context_(context), results_(std::move(results)), operands_(results_.size()), scratch_bytes_(results_.size()) {
  for (std::size_t i = 0; i < results_.size(); ++i) {
    operands_[i] = place_result(context, results_[i], context.results.at(i), scratch_bytes_[i]);
  }
}

void Results::fetch() {
  context_.transfer.resize(std::reduce(scratch_bytes_.begin(), scratch_bytes_.end()));
  std::vector<Stream::Readback> readbacks;
  std::byte* next = context_.transfer.data();
  for (std::size_t i = 0; i < results_.size(); next += scratch_bytes_[i++]) {
    if (scratch_bytes_[i] > 0) readbacks.push_back({{operands_[i].buffer, 0}, {next, scratch_bytes_[i]}});
  }
  context_.stream.download(readbacks);
  next = context_.transfer.data();
  for (std::size_t i = 0; i < results_.size(); ++i) {
    if (scratch_bytes_[i] == 0) continue;
    for (const Tensor& view : results_[i]) {
      core::scatter(next, row_bytes(view), view);
      next += scratch_bytes(view);
    }
  }
}

AttentionResults::AttentionResults(Context& context, Views out, Views lse)
    : Results(context, {std::move(out), as_rows_of_one(std::move(lse))}) {}

}  // namespace longfold::webgpu
