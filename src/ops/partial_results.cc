#include "ops/partial_results.h"

#include <bit>

#include "ops/results.h"
#include "ops/strided.h"

namespace longfold::core {
namespace {

Attention as_rows(const Attention& part) {
  const std::int64_t rows = part.lse.size();
  return {part.out.as_strided({rows, part.out.shape()[2]}, {part.out.strides()[1], 1}),
          part.lse.as_strided({rows}, {1})};
}

}  // namespace

Attention PartialResults::next(std::int64_t queries) {
  for (; parts_ > static_cast<std::size_t>(std::popcount(blocks_)); --parts_) {
    merge(parts_ - 2, slot(parts_, queries));
    std::swap(slots_[parts_ - 2], slots_[parts_]);
  }
  ++blocks_;
  return slot(parts_++, queries);
}

void PartialResults::finish(const Attention& result) {
  merge(0, result);
  parts_ = 0;
  blocks_ = 0;
}

Attention PartialResults::slot(std::size_t index, std::int64_t queries) {
  if (index == slots_.size()) {
    slots_.push_back(
        {empty_output(DType::kF32, shape_, device_), Tensor::empty(DType::kF32, {shape_[0], shape_[1]}, device_)});
  }
  return {slice(slots_[index].out, 0, queries), slice(slots_[index].lse, 0, queries)};
}

void PartialResults::merge(std::size_t first, const Attention& result) {
  std::vector<Attention> rows;
  for (std::size_t i = first; i < parts_; ++i) rows.push_back(as_rows(slot(i, result.out.shape()[0])));
  device_.backend()->merge({rows, as_rows(result)});
}

}  // namespace longfold::core
