#include "webgpu/operands.h"

#include <algorithm>

#include "core/strided.h"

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

Shape packed_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (auto axis = std::ssize(shape) - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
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
    set_strides(operand, packed_strides(shape));
    operand.starts.push_back(word(bytes / size_of(view.dtype())));
    bytes += scratch_bytes(view);
  }
  operand.buffer = context.stream.reserve(scratch, bytes);
  return operand;
}

}  // namespace

Operand place_input(Context& context, std::span<const Tensor> views, Scratch* own) {
  if (views[0].device()) return in_place(views);
  const DType dtype = views[0].dtype();
  std::vector<std::byte>& packed = context.transfer;
  packed.clear();
  Operand operand;
  for (const Tensor& view : views) {
    const Tensor elements = distinct(view);
    const std::size_t start = packed.size();
    operand.starts.push_back(word(start / size_of(dtype)));
    packed.resize(start + elements.size() * size_of(dtype));
    core::gather(elements, dtype, &packed[start]);
  }
  packed.resize(core::round_up(packed.size(), 4));
  Shape strides = packed_strides(distinct(views[0]).shape());
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (views[0].strides()[axis] == 0) strides[axis] = 0;
  }
  set_strides(operand, strides);

  Place place{nullptr, 0};
  if (own == nullptr) {
    place = context.stream.stage(packed);
  } else {
    place.buffer = context.stream.reserve(*own, packed.size());
    context.stream.upload(packed, place);
  }
  operand.buffer = place.buffer;
  for (std::uint32_t& start : operand.starts) start += word(place.offset / size_of(dtype));
  return operand;
}

Results::Results(Context& context, std::vector<Tensor> out, std::vector<Tensor> lse)
    : context_(context), out_views_(std::move(out)), lse_views_(std::move(lse)) {
  // As rows of one element, since a log-sum-exp may have any strides.
  for (Tensor& view : lse_views_) {
    Shape shape = view.shape();
    Shape strides = view.strides();
    shape.push_back(1);
    strides.push_back(1);
    view = view.as_strided(std::move(shape), std::move(strides));
  }
  out_ = place_result(context, out_views_, context.output, out_bytes_);
  lse_ = place_result(context, lse_views_, context.lse, lse_bytes_);
}

void Results::fetch() {
  if (out_bytes_ == 0) return;
  context_.transfer.resize(out_bytes_ + lse_bytes_);
  const std::span<std::byte> packed = context_.transfer;
  const std::array<Stream::Readback, 2> readbacks{
      {{{out_.buffer, 0}, packed.first(out_bytes_)}, {{lse_.buffer, 0}, packed.last(lse_bytes_)}}};
  context_.stream.download(std::span(readbacks).first(lse_bytes_ == 0 ? 1 : 2));
  const std::byte* next = packed.data();
  for (const std::vector<Tensor>* views : {&out_views_, &lse_views_}) {
    for (const Tensor& view : *views) {
      core::scatter(next, row_bytes(view), view);
      next += scratch_bytes(view);
    }
  }
}

}  // namespace longfold::webgpu
