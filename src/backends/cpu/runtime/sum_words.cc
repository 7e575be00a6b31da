// Reads memory as fast as the cores can. A task sums one block, as several streams: one alone has too few lines in
// flight.
#include <atomic>

#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/runtime/sum_words.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

std::uint32_t sum_block(const std::uint32_t* words) {
  constexpr std::size_t kStreams = 4;
  constexpr std::size_t kStreamWords = core::SumCall::kBlockBytes / sizeof(*words) / kStreams;
  const hn::ScalableTag<std::uint32_t> tag;
  auto sums = hn::Zero(tag);
  for (std::size_t i = 0; i < kStreamWords; i += hn::Lanes(tag)) {
    for (std::size_t stream = 0; stream < kStreams; ++stream)
      sums = hn::Add(sums, hn::Load(tag, words + stream * kStreamWords + i));
  }
  return hn::ReduceSum(tag, sums);
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(sum_block);

void sum_words(const core::SumCall& call) {
  constexpr std::int64_t kBlockBytes = core::SumCall::kBlockBytes;
  const auto bytes = static_cast<std::int64_t>(call.bytes);
  const std::atomic_ref sum(*reinterpret_cast<std::uint32_t*>(call.sum.host()));
  parallel_for(bytes / kBlockBytes, bytes, [&](std::int64_t block) {
    sum += HWY_DYNAMIC_DISPATCH(sum_block)(reinterpret_cast<std::uint32_t*>(call.words.host() + block * kBlockBytes));
  });
}

}  // namespace longfold::cpu
#endif
