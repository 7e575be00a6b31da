// What a layer's formats do to attention over a sample.
#include <cmath>
#include <limits>

#include "core/cache_state.h"
#include "core/numbers.h"
#include "longfold/cache.h"

namespace longfold {

double Cache::measure_error(int layer, const Tensor& queries, const Tensor& keys, const Tensor& values,
                            const ScoreOptions& options, std::span<const std::int64_t> token_ids) const {
  const core::Layer& measured = state_->layer("measure_error", layer);
  CacheOptions scratch = state_->options();
  scratch.layers = {measured.options};
  scratch.layers[0].device = measured.device;
  scratch.capacity.reset();
  const auto attend_with = [&](std::int64_t hot_tokens) {
    scratch.hot_tokens = hot_tokens;
    const Cache cache(scratch);
    Sequence sequence = cache.sequence();
    sequence.append(0, keys, values, token_ids);
    const Tensor out = sequence.attend(0, queries, {options}).out.to_host(DType::kF32);
    cache.check();
    return out;
  };
  const Tensor exact = attend_with(std::numeric_limits<std::int64_t>::max());
  const Tensor compressed = attend_with(0);

  double error = 0;
  double size = 0;
  for (std::size_t at = 0; at < exact.size() * sizeof(float); at += sizeof(float)) {
    const double want = core::read_as<float>(exact.data() + at);
    const double difference = core::read_as<float>(compressed.data() + at) - want;
    error += difference * difference;
    size += want * want;
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

}  // namespace longfold
