#include "ops/dense_runs.h"

#include <algorithm>

#include "ops/host_backend.h"
#include "ops/strided.h"

namespace longfold::core {
namespace {

constexpr std::size_t kUploadBytes = std::size_t{128} << 20;

Location& location_of(Span& span, Side side) { return side == Side::kKeys ? span.keys : span.values; }

}  // namespace

DenseRuns::DenseRuns(Backend& backend, const Tensor& keys, const Tensor& values, std::span<const KeyRange> ranges) {
  for (const auto& [begin, end] : ranges) {
    std::vector<Span>& spans = spans_.emplace_back();
    for (std::int64_t position = begin; position < end; position += kPageTokens) {
      spans.push_back(
          {{}, {}, position, static_cast<int>(std::min<std::int64_t>(kPageTokens, end - position)), nullptr});
    }
  }
  const auto present = [&](Side side, const Tensor& tensor) {
    if (tensor.device()) return locate(side, tensor, tensor.buffer().get());
    if (!backend.uses_host_memory()) return upload(backend, side, tensor);
    return locate(side, tensor, buffers_.emplace_back(std::make_shared<BorrowedHostBuffer>(tensor.data())).get());
  };
  format_ = {present(Side::kKeys, keys), present(Side::kValues, values)};
}

SideFormat DenseRuns::locate(Side side, const Tensor& tensor, Buffer* buffer) {
  std::int64_t start =
      tensor.device() ? tensor.buffer_offset() * static_cast<std::int64_t>(size_of(tensor.dtype())) : 0;
  for (std::vector<Span>& spans : spans_) {
    for (Span& span : spans) location_of(span, side) = {buffer, start + span.position * byte_stride(tensor, 1)};
    start += byte_stride(tensor, 0);
  }
  const Shape& strides = tensor.strides();
  return {side, static_cast<int>(tensor.shape()[3]), tensor.dtype(), nullptr,
          Strides{strides[1], strides[2], strides[3]}};
}

SideFormat DenseRuns::upload(Backend& backend, Side side, const Tensor& tensor) {
  const std::int64_t dim = tensor.shape()[3];
  const std::int64_t token_elements = tensor.shape()[2] * dim;
  const std::size_t token_bytes = token_elements * size_of(tensor.dtype());
  const std::size_t limit = std::min(backend.max_buffer_bytes(), std::max(kUploadBytes, kPageTokens * token_bytes));
  std::vector<std::byte> packed;
  std::vector<Location*> waiting;
  const auto send = [&] {
    Buffer* buffer = buffers_.emplace_back(backend.allocate(packed.size())).get();
    backend.upload(packed, {buffer});
    for (Location* location : waiting) location->buffer = buffer;
    packed.clear();
    waiting.clear();
  };
  for (std::int64_t row = 0; row < std::ssize(spans_); ++row) {
    const Tensor tokens = entry(tensor, row);
    for (Span& span : spans_[row]) {
      const std::size_t bytes = span.count * token_bytes;
      if (!packed.empty() && packed.size() + bytes > limit) send();
      waiting.push_back(&location_of(span, side));
      waiting.back()->offset = std::ssize(packed);
      packed.resize(packed.size() + bytes);
      gather(slice(tokens, span.position, span.count), tensor.dtype(), &packed[packed.size() - bytes]);
    }
  }
  if (!packed.empty()) send();
  return {side, static_cast<int>(dim), tensor.dtype(), nullptr, Strides{token_elements, dim, 1}};
}

}  // namespace longfold::core
