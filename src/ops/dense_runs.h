// Presents the caller's own keys and values to a back end as runs of spans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ops/backend.h"

namespace longfold::core {

/// Tensors that the device can reach are read where they lie. Host tensors bound for a GPU are uploaded, packed into
/// as few buffers as its limit allows.
class DenseRuns {
 public:
  /// Both are [batch, tokens, kv_heads, dim]. Of batch row b, the tokens of `ranges[b]` are needed.
  DenseRuns(Backend& backend, const Tensor& keys, const Tensor& values, std::span<const KeyRange> ranges);

  Run run(std::size_t batch_row) const { return {&format_, spans_[batch_row]}; }

 private:
  SideFormat locate(Side side, const Tensor& tensor, Buffer* buffer);
  SideFormat upload(Backend& backend, Side side, const Tensor& tensor);

  PageFormat format_;
  std::vector<std::vector<Span>> spans_;
  std::vector<std::shared_ptr<Buffer>> buffers_;
};

}  // namespace longfold::core
