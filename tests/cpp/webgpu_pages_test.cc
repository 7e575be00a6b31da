// Ways into and over pages that only WebGPU's kernels tell apart.
#include <vector>

#include "tokens.h"

namespace longfold::test::webgpu_pages_test {
namespace {

constexpr int kHeads = 2;
constexpr int kDim = 128;

class WebGpuPages : public OnEachDevice {};

/// In f16 on the device, with `gap` elements from one dimension to the next, from element `offset` on. The rest is NaN.
Tensor spread_out(const Array& x, int gap, int offset, const Device& device) {
  const int row = gap * x.dim + 2;
  Array memory(x.tokens, x.heads, row, NAN);
  for (std::int64_t i = 0; i < std::ssize(x.values); ++i) {
    memory.values[i / x.dim * row + i % x.dim * gap + offset] = x.values[i];
  }
  const Shape strides{std::int64_t{x.heads} * row, row, gap};
  return memory.tensor(DType::kF16).to(device).as_strided({x.tokens, x.heads, x.dim}, strides, offset);
}

TEST_P(WebGpuPages, ElementsThatDoNotPairUpInWordsAreStoredAndCheckedAlike) {
  constexpr int kTokens = 203;
  Tokens tokens = Tokens::normal(kTokens, kHeads, kDim, 1);
  const std::vector bad_tokens{5, 66, 130, kTokens - 1};
  for (const int token : bad_tokens) tokens.v.at(token, 1, kDim - 1 - token % 2) = INFINITY;
  const auto stored = [&](int gap, int offset) {
    Sequence sequence = Cache(all_cold(one_layer(Format::kInt4, kHeads, kDim))).sequence();
    sequence.append(0, spread_out(tokens.k, gap, offset, device()), spread_out(tokens.v, gap, offset, device()));
    Tokens read = Tokens::read(sequence);
    for (const int token : bad_tokens) {
      EXPECT_TRUE(std::isnan(read.k.at(token, 1, 0))) << token;
      read.k.fill_token(token, 0);
    }
    return read;
  };
  const Tokens paired = stored(1, 0);
  EXPECT_EQ(stored(1, 1), paired);
  EXPECT_EQ(stored(2, 0), paired);
}

// With so many rows, a workgroup of a small GPU takes all the pages of one.
TEST_P(WebGpuPages, ALongSplitFindsItsFewPagesWithGains) {
  constexpr int kSmallDim = 8;
  constexpr int kRows = 50;
  Tokens tokens = Tokens::normal(std::int64_t{64} * 290, kHeads, kSmallDim, 1);
  for (const int page : {3, 170, 277}) {
    for (int token = 64 * page; token < 64 * (page + 1); ++token) tokens.k.at(token, page % kHeads, 2) *= 8;
  }
  const Cache cache(all_cold(one_layer(Format::kTq3Qjl, kHeads, kSmallDim)));
  Sequence sequence = tokens.stored_in(cache);
  std::vector<Sequence> forks;
  std::vector<BatchEntry> batch;
  forks.reserve(kRows);
  while (std::ssize(batch) < kRows) batch.push_back({forks.emplace_back(sequence.fork()), 1});
  const Array q = Array::normal(kRows, 4 * kHeads, kSmallDim, 2);
  const Array got(cache.attend(0, batch, q.tensor()).out);
  const Tokens read = Tokens::read(sequence);
  const Expected want = attention_in_float64(q.slice(0, 1), read.k, read.v, {tokens.count() - 1});
  EXPECT_LE(relative_error(got.slice(0, 1), want.out), kernel_bound(Format::kTq3Qjl));
}

TEST_P(WebGpuPages, ValuesNearTheTopOfBf16KeepTheirSmallWeights) {
  Tokens tokens = Tokens::normal(256, kHeads, kDim, 1);
  for (float& element : tokens.v.values) element *= 3e37F;
  CacheOptions options = all_cold(one_layer(Format::kInt4, kHeads, kDim));
  options.dtype = DType::kBF16;
  EXPECT_LE(kernel_error(tokens.stored_in(Cache(options)), Array::normal(1, 4 * kHeads, kDim, 2)),
            kernel_bound(Format::kInt4));
}

INSTANTIATE_TEST_SUITE_P(, WebGpuPages, ::testing::Values("webgpu"), [](const auto& entry) { return entry.param; });

}  // namespace
}  // namespace longfold::test::webgpu_pages_test
