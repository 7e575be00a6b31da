// What a layer's formats do to attention over a sample.
#include <limits>

#include "cache/cache_state.h"
#include "longfold/cache.h"
#include "ops/strided.h"

namespace longfold {

double Cache::measure_error(int layer, const Tensor& queries, const Tensor& keys, const Tensor& values,
                            const ScoreOptions& options, std::span<const std::int64_t> token_ids) const {
  const core::Layer& measured = state_->layer("measure_error", layer);
  CacheOptions scratch = state_->options();
  scratch.layers = {measured.options};
  scratch.layers[0].device = measured.device;
  scratch.capacity.reset();
  scratch.dtype = state_->settled_dtype();
  const auto attend_with = [&](std::int64_t hot_tokens) {
    scratch.hot_tokens = hot_tokens;
    const Cache cache(scratch);
    Sequence sequence = cache.sequence();
    sequence.append(0, keys, values, token_ids);
    Tensor out = sequence.attend(0, queries, {options}).out;
    cache.check();
    return out;
  };
  const Tensor exact = attend_with(std::numeric_limits<std::int64_t>::max());
  return core::relative_error(attend_with(0), exact);
}

}  // namespace longfold
