// A cache that was given no `dtype` takes it from its first tokens.
#include <thread>

#include "scratch_file.h"
#include "tokens.h"
#include "values.h"

namespace longfold::test::default_dtype_test {
namespace {

using enum DType;

constexpr int kHeads = 2;
constexpr int kDim = 64;
constexpr int kTokens = 300;  // A prefix, a cold page and a hot tier.

/// Values of about 1e5 that bf16 holds exactly.
Tokens beyond_f16(std::int64_t count = kTokens) {
  Tokens tokens = Tokens::normal(count, kHeads, kDim, 1);
  for (float& x : tokens.v.values) x *= 1e5F;
  return {tokens.k.rounded(kBF16), tokens.v.rounded(kBF16)};
}

Sequence stored_as(DType dtype, const Tokens& tokens, const Cache& cache) {
  Sequence sequence = cache.sequence();
  sequence.append(0, tokens.k.tensor(dtype), tokens.v.tensor(dtype));
  return sequence;
}

class DefaultDtype : public OnEachDevice {
 protected:
  static Cache make(std::optional<DType> dtype = std::nullopt, Format format = Format::kInt4) {
    CacheOptions options = one_layer(format, kHeads, kDim);
    options.dtype = dtype;
    return Cache(options);
  }

  ScratchFile file_;
};

TEST_P(DefaultDtype, HoldsBf16InputBeyondTheRangeOfF16) {
  const Tokens tokens = beyond_f16();
  const Array q = Array::normal(1, kHeads, kDim, 1);
  for (const Format format : {Format::kInt4, Format::kBasisTq4}) {
    const Tokens expected = Tokens::read(stored_as(kBF16, tokens, make(kBF16, format)));
    for (const std::optional<Device>& home : homes_for(device())) {
      const auto at_home = [&](const Array& x) { return home ? x.tensor(kBF16).to(*home) : x.tensor(kBF16); };
      const Cache cache = make(std::nullopt, format);
      Sequence sequence = cache.sequence();
      sequence.append(0, at_home(tokens.k), at_home(tokens.v));
      cache.check();
      EXPECT_EQ(Tokens::read(sequence).last(128), tokens.last(128));
      EXPECT_EQ(Tokens::read(sequence), expected);
      EXPECT_LE(kernel_error(sequence, q), kernel_bound(format));
    }
  }
}

TEST_P(DefaultDtype, AStepSettlesItToo) {
  const Tokens token = beyond_f16(1);
  Sequence sequence = make().sequence();
  const Tensor out = sequence.step(0, token.k.tensor(), token.k.tensor(), token.v.tensor(kBF16)).out;
  EXPECT_LE(relative_error(Array(out), token.v), kernel_bound(kF32, false));
  EXPECT_EQ(Tokens::read(sequence), token);
}

TEST_P(DefaultDtype, IsF16ForOtherInputAndStaysSo) {
  const Tokens tokens = Tokens::normal(10, kHeads, kDim, 1);
  for (const DType dtype : {kF16, kF32}) {
    const Cache cache = make();
    EXPECT_EQ(Tokens::read(stored_as(dtype, tokens, cache)), tokens);
    expect_error<InvalidArgument>([&] { stored_as(kBF16, beyond_f16(), cache); }, "exact tokens in f16");
  }
}

TEST_P(DefaultDtype, ACallThatFailsOrStoresNothingSettlesNothing) {
  const Cache cache = make();
  Tokens bad = beyond_f16(3);
  bad.k.at(2, 0, 0) = NAN;
  expect_error<InvalidArgument>([&] { stored_as(kBF16, bad, cache); }, "NaN");
  stored_as(kBF16, bad.slice(0, 0), cache).save(file_.path());
  make(kBF16).sequence().save(file_.path());
  cache.load(file_.path());
  stored_as(kBF16, beyond_f16(3), make()).save(file_.path());
  std::string damaged = file_.bytes();
  damaged.back() ^= 1;
  file_.write(damaged);
  expect_error<FileError>([&] { cache.load(file_.path()); }, "checksum");

  const Tokens tokens = Tokens::normal(10, kHeads, kDim, 1);
  EXPECT_EQ(Tokens::read(stored_as(kF16, tokens, cache)), tokens);
}

TEST_P(DefaultDtype, AFileSettlesIt) {
  const Sequence saved = stored_as(kBF16, beyond_f16(), make());
  saved.save(file_.path());
  const Cache cache = make();
  EXPECT_EQ(Tokens::read(cache.load(file_.path())), Tokens::read(saved));
  EXPECT_EQ(Tokens::read(stored_as(kF32, beyond_f16(), cache)), Tokens::read(saved));
  expect_error<FileError>([&] { make(kF16).load(file_.path()); }, R"(dtype is "bf16" in the file and "f16")");
}

TEST_P(DefaultDtype, OnceSettledItStillLoadsAFileOfTheOtherType) {
  const Tokens normal = Tokens::normal(kTokens, kHeads, kDim, 1);
  const Tokens tokens{normal.k.rounded(kBF16), normal.v.rounded(kBF16)};  // Both types hold these.
  for (const auto& [in_file, in_cache] : {std::pair(kF16, kBF16), std::pair(kBF16, kF16)}) {
    const Sequence saved = stored_as(in_file, tokens, make());
    saved.save(file_.path());
    const Cache cache = stored_as(in_cache, tokens, make()).cache();
    EXPECT_EQ(Tokens::read(cache.load(file_.path())), Tokens::read(saved));
  }
  stored_as(kBF16, beyond_f16(), make()).save(file_.path());
  const Cache in_f16 = stored_as(kF16, tokens, make()).cache();
  expect_error<FileError>([&] { in_f16.load(file_.path()); }, "beyond the range of f16");
}

LONGFOLD_RUN_ON_EACH_DEVICE(DefaultDtype);

TEST(DefaultDtypeOnCpu, ThreadsThatRaceForItEachKeepTheirTokens) {
  const Tokens normal = Tokens::normal(100, kHeads, kDim, 1);
  const Tokens tokens{normal.k.rounded(kBF16), normal.v.rounded(kBF16)};
  for (int round = 0; round < 50; ++round) {
    const Cache cache({.layers = {{.device = Device("cpu")}}, .kv_heads = kHeads, .head_dim = kDim});
    const auto store = [&](DType dtype) { EXPECT_EQ(Tokens::read(stored_as(dtype, tokens, cache)), tokens); };
    const std::jthread first(store, kF16);
    const std::jthread second(store, kBF16);
  }
}

}  // namespace
}  // namespace longfold::test::default_dtype_test
