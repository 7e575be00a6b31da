// A call that cannot be served raises a typed error that names the cause, and leaves the cache as it was.
#include <set>

#include "tokens.h"
#include "values.h"

namespace longfold::test::errors_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;

Tensor zeros(std::int64_t tokens, int heads = kHeads, int dim = kDim) { return Array(tokens, heads, dim).tensor(); }

void expect_invalid(const std::function<void()>& call, const std::string& cause) {
  expect_error<InvalidArgument>(call, cause);
}

TEST(WrongOptions, OfACache) {
  const auto expect_refused = [](const std::function<void(CacheOptions&)>& change, const std::string& cause) {
    CacheOptions options{.layers = {{.device = Device("cpu")}}, .kv_heads = kHeads, .head_dim = kDim};
    change(options);
    expect_invalid([&] { const Cache cache(options); }, cause);
  };
  expect_refused([](auto& o) { o.layers.clear(); }, "layers must be from 1");
  expect_refused([](auto& o) { o.kv_heads = 0; }, "kv_heads must be from 1");
  expect_refused([](auto& o) { o.kv_heads = INT32_MAX; }, "kv_heads must be from 1");
  for (const int dim : {-8, 0, 100, 584}) {
    expect_refused([&](auto& o) { o.head_dim = dim; }, "head_dim must be a multiple of 8");
    if (dim != 0) expect_refused([&](auto& o) { o.value_dim = dim; }, "value_dim must be a multiple of 8");
  }
  expect_refused([](auto& o) { o.hot_tokens = -1; }, "hot_tokens must not be negative");
  expect_refused([](auto& o) { o.exact_prefix = -1; }, "exact_prefix must not be negative");
  expect_refused([](auto& o) { o.layers[0].window = 0; }, "window must be positive");
  expect_refused([](auto& o) { o.layers[0].device = Device("cpu", {.max_buffer_bytes = 1000}); }, "holds at most 1000");

  const std::vector<std::pair<Rope, std::string>> ropes{
      {{.rotary_dim = 0}, "the RoPE must turn an even number of dimensions, from 2 to the head size of 128, not 0"},
      {{.rotary_dim = 7}, "head size of 128, not 7"},
      {{.rotary_dim = 130}, "head size of 128, not 130"},
      {{.frequencies = std::vector<double>(65)}, "head size of 128, not 130"},
      {{.rotary_dim = 8, .frequencies = {1, 2}}, "the RoPE has 2 frequencies, but its rotary_dim of 8 needs 4"},
      {{.frequencies = {1, INFINITY}}, "the RoPE's frequency 1 is inf"},
      {{.theta = 0}, "theta must be positive and finite"},
      {{.theta = NAN}, "theta must be positive and finite"},
      {{.attention_factor = -1}, "attention_factor must be positive and finite"},
      {{.attention_factor = INFINITY}, "attention_factor must be positive and finite"},
  };
  for (const auto& wrong : ropes) expect_refused([&](auto& o) { o.layers[0].rope = wrong.first; }, wrong.second);
}

TEST(WrongOptions, UnknownNamesListTheKnownOnes) {
  expect_invalid([] { parse_format("int3"); }, "unknown format 'int3'; the formats are f16, bf16, int8");
  expect_invalid([] { parse_dtype("f64"); }, "unknown dtype 'f64'; the types are f32, f16, bf16");
  for (const char* name : {"", "gpu", "webgpu:", "webgpu:-1", "webgpu:0x"}) {
    expect_invalid([&] { const Device device(name); }, "unknown device '" + std::string(name) + "'; use auto, cpu");
  }
  expect_error<DeviceError>([] { const Device device("webgpu:99"); }, "webgpu");
}

TEST(WrongOptions, OfATensor) {
  const std::vector<float> data(8);
  expect_invalid([&] { Tensor::view(data.data(), DType::kF32, {}); }, "at least one axis");
  expect_invalid([&] { Tensor::view(data.data(), DType::kF32, {2, -4}); }, "cannot have the shape [2, -4]");
  expect_invalid([&] { Tensor::view(data.data(), DType::kF32, {2, 4}, {1}); }, "do not match the shape [2, 4]");
  expect_invalid([&] { Tensor::view(nullptr, DType::kF32, {2, 4}); }, "data is null");
  expect_invalid([&] { Tensor::view(reinterpret_cast<const char*>(data.data()) + 1, DType::kF16, {4}); }, "aligned");
  expect_invalid([] { Tensor::empty(DType::kF32, {INT64_MAX, INT64_MAX}); }, "cannot have the shape");
  expect_error<OutOfMemory>([] { Tensor::empty(DType::kF32, {std::int64_t{1} << 55}); }, "out of memory");
}

TEST(WrongOptions, OfACodec) {
  expect_invalid([] { const Codec codec(kInt4, 12); }, "head_dim must be a multiple of 8");
  expect_invalid([] { const Codec codec(kBasisTq4, 8); }, "basis-tq4 learns its basis from a sequence");
  const Codec codec(kInt4, 8);
  std::vector<float> x(16);
  expect_invalid([&] { codec.encode(Tensor::view(x.data(), DType::kF32, {1, 16})); }, "x has the shape [1, 16]");
  expect_invalid([&] { codec.decode(std::vector<std::byte>(7)); }, "7 bytes are not whole vectors of 6");
  x[11] = NAN;
  expect_invalid([&] { codec.encode(Tensor::view(x.data(), DType::kF32, {2, 8})); }, "x[1, 3] is NaN");
  x[11] = 3.4e38F;
  expect_invalid([&] { codec.encode(Tensor::view(x.data(), DType::kF32, {2, 8})); }, "beyond the range of int4");
}

/// The arguments of a right call of `attention`, for a test to spoil.
struct DenseArguments {
  static Tensor of(const Shape& shape, DType dtype = DType::kF32) { return Values(shape).tensor(dtype); }

  Tensor q = of({2, 4, 3, 8});
  Tensor k = of({2, 2, 5, 8});
  Tensor v = of({2, 2, 5, 8});
  AttentionOptions options;
};

void expect_attention_refused(const std::function<void(DenseArguments&)>& spoil, const std::string& cause) {
  DenseArguments arguments;
  spoil(arguments);
  expect_invalid([&] { attention(arguments.q, arguments.k, arguments.v, arguments.options); }, "attention: " + cause);
}

TEST(WrongAttention, ShapesAndTypes) {
  for (const char* layout : {"", "bhds", "bhhd", "bsd", "BHSD"}) {
    expect_attention_refused([&](auto& a) { a.options.layout = layout; }, "unknown layout '" + std::string(layout));
  }
  expect_attention_refused([](auto& a) { a.options.layout = "shd"; },
                           "q has the shape [2, 4, 3, 8], but the layout shd has 3 axes");
  expect_attention_refused([](auto& a) { a.v = Tensor(); }, "v has the shape [0]");
  expect_attention_refused([](auto& a) { a.q = a.of({1, 4, 3, 8}); },
                           "q, k and v need the same batch size, but in the layout bhsd q is [1, 4, 3, 8], k is "
                           "[2, 2, 5, 8] and v is [2, 2, 5, 8]");
  expect_attention_refused([](auto& a) { a.v = a.of({2, 2, 6, 8}); }, "k and v need the same tokens and heads");
  expect_attention_refused([](auto& a) { a.v = a.of({2, 1, 5, 8}); }, "k and v need the same tokens and heads");
  expect_attention_refused([](auto& a) { a.k = a.of({2, 2, 5, 9}); }, "q and k need the same head size");
  expect_attention_refused([](auto& a) { a.q = a.of({2, 3, 3, 8}); }, "the heads of q must be a positive multiple");
  expect_attention_refused([](auto& a) { a.k = a.v = a.of({2, 0, 5, 8}); }, "the heads of q must be a positive");
  for (const int dim : {0, 577}) {
    expect_attention_refused([&](auto& a) { a.v = a.of({2, 2, 5, dim}); }, "head sizes must be from 1 to 576");
  }
  expect_attention_refused([](auto& a) { a.k = a.v = a.k.as_strided({2, 2, INT32_MAX, 8}, {0, 0, 0, 1}); },
                           "there may be at most");
  expect_attention_refused([](auto& a) { a.q = a.of(a.q.shape(), DType::kI8); }, "q must be f32, f16 or bf16");
  expect_attention_refused([](auto& a) { a.k = a.of(a.k.shape(), DType::kBool); }, "k must be f32, f16, bf16 or int8");
  expect_attention_refused([](auto& a) { a.k = a.of(a.k.shape(), DType::kI8); }, "k is int8, so it needs k_scale");
  expect_attention_refused([](auto& a) { a.v = a.of(a.v.shape(), DType::kI8); }, "v is int8, so it needs v_scale");
}

TEST(WrongAttention, Options) {
  expect_attention_refused([](auto& a) { a.options.scale = NAN; }, "scale must be finite");
  expect_attention_refused([](auto& a) { a.options.softcap = 0; }, "softcap must be positive");
  expect_attention_refused([](auto& a) { a.options.sink_logits = {1, 2}; }, "sink_logits has 2 entries for 4");
  expect_attention_refused([](auto& a) { a.options.window = 0; }, "window must be positive, not 0");
  expect_attention_refused([](auto& a) { a.options.kv_lengths = Shape{5}; },
                           "kv_lengths has 1 entries for a batch of 2");
  expect_attention_refused([](auto& a) { a.options.kv_lengths = Shape{5, 6}; }, "kv_lengths holds 6, but k has 5");
  expect_attention_refused([](auto& a) { a.options.kv_lengths = Shape{-1, 5}; }, "kv_lengths holds -1");
  expect_attention_refused([](auto& a) { a.options.mask = a.of({5, 3}); },
                           "mask has the shape [5, 3], which does not broadcast to [batch, heads, queries, keys] = "
                           "[2, 4, 3, 5]");
  expect_attention_refused([](auto& a) { a.options.mask = a.of({1, 2, 4, 3, 5}); },
                           "mask has the shape [1, 2, 4, 3, 5]");
  expect_attention_refused([](auto& a) { a.options.mask = a.of({5}, DType::kI8); }, "mask must be bool");
  expect_attention_refused([](auto& a) { a.options.q_bias = a.of({2, 8}); },
                           "q_bias has the shape [2, 8], which is not [32] and does not broadcast to [4, 8]");
  expect_attention_refused([](auto& a) { a.options.k_bias = a.of({8}, DType::kI8); }, "k_bias must be f32");
  expect_attention_refused([](auto& a) { a.options.v_scale = Values({1}, INFINITY).tensor(); },
                           "v_scale holds NaN or inf");
}

class WrongPlace : public OnEachDevice {};

TEST_P(WrongPlace, OfAnArgumentOfAttention) {
  const auto expect_unreachable = [](const std::function<void(DenseArguments&)>& move, const std::string& name) {
    expect_attention_refused(
        [&](DenseArguments& a) {
          a.options.device = Device("cpu");
          move(a);
        },
        name + " lies on another device than cpu");
  };
  expect_unreachable([](auto& a) { a.q = a.q.to(device()); }, "q");
  expect_unreachable([](auto& a) { a.k = a.k.to(device()); }, "k");
  expect_unreachable([](auto& a) { a.v = a.v.to(device()); }, "v");
  expect_unreachable([](auto& a) { a.options.mask = a.of({5}).to(device()); }, "mask");
  expect_attention_refused([](auto& a) { a.options.v_bias = a.of({8}).to(device()); }, "v_bias must be a host tensor");
}

LONGFOLD_RUN_ON_EACH_GPU(WrongPlace);

/// A sequence with tokens in each tier, which must be the same after each refusal.
class Refusal : public OnEachDevice {
 protected:
  void expect_refused(const std::function<void()>& call, const std::string& cause) {
    expect_invalid(call, cause);
    EXPECT_EQ(sequence_.length(), before_.count()) << cause;
    EXPECT_EQ(Tokens::read(sequence_), before_) << cause;
    EXPECT_EQ(cache_.nbytes(), bytes_) << cause;
  }
  const Cache& cache() const { return cache_; }
  Sequence& sequence() { return sequence_; }

 private:
  Cache cache_{one_layer(kInt4, kHeads, kDim)};
  Sequence sequence_ = Tokens::normal(260, kHeads, kDim, 1).stored_in(cache_);
  Tokens before_ = Tokens::read(sequence_);
  std::size_t bytes_ = cache_.nbytes();
};

TEST_P(Refusal, OfWrongShapes) {
  const Tensor flat = Tensor::empty(DType::kF32, {3, kHeads * kDim});
  expect_refused([&] { sequence().append(0, zeros(3, 1), zeros(3)); },
                 "append: k has the shape [3, 1, 128], but the cache takes [tokens, 2, 128]");
  expect_refused([&] { sequence().append(0, flat, zeros(3)); }, "append: k has the shape [3, 256]");
  expect_refused([&] { sequence().append(0, Tensor(), Tensor()); }, "append: k has the shape [0]");
  expect_refused([&] { sequence().append(0, zeros(3), zeros(4)); }, "append: v has the shape [4, 2, 128]");
  expect_refused([&] { sequence().append(0, zeros(3), zeros(3, kHeads, 64)); }, "append: v has the shape [3, 2, 64]");
  expect_refused([&] { sequence().attend(0, zeros(1, 3)); }, "attend: q has the shape [1, 3, 128]");
  expect_refused([&] { sequence().attend(0, zeros(1, 0)); }, "attend: q has the shape [1, 0, 128]");
  expect_refused([&] { sequence().attend(0, zeros(1, kHeads, 64)); }, "attend: q has the shape [1, 2, 64]");
  expect_refused([&] { sequence().attend(0, flat); }, "attend: q has the shape [3, 256]");
  expect_refused([&] { sequence().step(0, zeros(2), zeros(3), zeros(3)); }, "each token needs one query");
  expect_refused([&] { sequence().step(0, zeros(3), zeros(3), zeros(2)); }, "step: v has the shape [2, 2, 128]");
}

TEST_P(Refusal, OfWrongTokenIds) {
  for (const auto& wrong : {std::pair{Shape{5, 6}, std::string("token_ids has 2 entries for 3 tokens")},
                            {{5, -1, 6}, "token_ids holds -1"}}) {
    expect_refused([&] { sequence().append(0, zeros(3), zeros(3), wrong.first); }, "append: " + wrong.second);
    expect_refused([&] { sequence().step(0, zeros(3), zeros(3), zeros(3), {}, wrong.first); }, "step: " + wrong.second);
  }
}

TEST_P(Refusal, OfWrongLayersAndPositions) {
  for (const int layer : {-1, 1}) {
    const std::string cause = ": layer " + std::to_string(layer) + " is not in a cache of 1";
    expect_refused([&] { sequence().append(layer, zeros(1), zeros(1)); }, "append" + cause);
    expect_refused([&] { sequence().attend(layer, zeros(1)); }, "attend" + cause);
    expect_refused([&] { sequence().step(layer, zeros(1), zeros(1), zeros(1)); }, "step" + cause);
    expect_refused([&] { sequence().read(layer); }, "read" + cause);
    expect_refused([&] { sequence().length(layer); }, "length" + cause);
    expect_refused([&] { cache().device(layer); }, "device" + cause);
  }
  expect_refused([&] { sequence().attend(0, zeros(261)); }, "q has 261 queries, but layer 0 holds only 260");
  for (const std::int64_t wrong : {std::int64_t{-1}, INT64_MAX}) {
    expect_refused([&] { sequence().attend(0, zeros(1), {{}, true, wrong}); }, "query_position must be from 0");
  }
  for (const int wrong : {-1, 261}) {
    expect_refused([&] { sequence().truncate(wrong); }, "length must be from 0 to the sequence's 260");
  }
  const float zero = 0;
  const Tensor endless = Tensor::view(&zero, DType::kF32, {std::int64_t{1} << 32, kHeads, kDim}, {0, 0, 0});
  expect_refused([&] { sequence().append(0, endless, endless); }, "cannot take 4294967296 tokens; the limit is");
  const Tensor longest = endless.as_strided({(1 << 30) - 1, kHeads, kDim}, {0, 0, 0});
  expect_refused([&] { sequence().append(0, longest, longest); }, "would pass the limit");
}

TEST_P(Refusal, OfWrongScoreOptions) {
  const std::vector<std::pair<ScoreOptions, std::string>> cases{
      {{.scale = NAN}, "scale must be finite"},
      {{.scale = INFINITY}, "scale must be finite"},
      {{.softcap = 0.0F}, "softcap must be positive"},
      {{.softcap = -1.0F}, "softcap must be positive"},
      {{.softcap = INFINITY}, "softcap must be positive and finite"},
      {{.sink_logits = {1, 2, 3}}, "sink_logits has 3 entries for 2 query heads"},
      {{.sink_logits = {0, NAN}}, "sink_logits holds"},
      {{.sink_logits = {INFINITY, 0}}, "sink_logits holds inf"},
  };
  for (const auto& wrong : cases) {
    expect_refused([&] { sequence().attend(0, zeros(1), {wrong.first}); }, "attend: " + wrong.second);
    expect_refused([&] { sequence().step(0, zeros(1), zeros(1), zeros(1), wrong.first); }, "step: " + wrong.second);
  }
}

TEST_P(Refusal, OfElementsThatCannotBeStored) {
  const auto expect_element_refused = [&](float element, DType dtype, const std::string& cause) {
    Array bad(150, kHeads, kDim);
    bad.at(149, 1, 127) = element;
    const std::string where = "[149, 1, 127] is " + cause;
    expect_refused([&] { sequence().append(0, bad.tensor(dtype), zeros(150)); }, "append: k" + where);
    expect_refused([&] { sequence().append(0, zeros(150), bad.tensor(dtype)); }, "append: v" + where);
    expect_refused([&] { sequence().step(0, zeros(150), zeros(150), bad.tensor(dtype)); }, "step: v" + where);
  };
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    expect_element_refused(NAN, dtype, "NaN");
    expect_element_refused(INFINITY, dtype, "inf");
    expect_element_refused(-INFINITY, dtype, "-inf");
  }
  expect_element_refused(-65536, DType::kF32, "-65536, beyond the range of int4");
  expect_element_refused(65536, DType::kBF16, "65536, beyond the range of int4");
}

LONGFOLD_RUN_ON_EACH_DEVICE(Refusal);

class NanQuery : public OnEachDevice {};

TEST_P(NanQuery, GivesANanRowAndSparesTheOthers) {
  for (const Format format : {kF16, kInt4}) {
    const Sequence sequence = Tokens::normal(256, 1, kDim, 1).stored_in(Cache(all_cold(one_layer(format, 1, kDim))));
    for (const int queries : {1, 70}) {
      SCOPED_TRACE(std::string(name_of(format)) + " with " + std::to_string(queries) + " queries");
      Array q = Array::normal(queries, 4, kDim, 2);
      const Array clean(sequence.attend(0, q.tensor()).out);
      const int row = queries / 2;
      q.at(row, 2, 77) = NAN;
      const Attention got = sequence.attend(0, q.tensor(), {{.return_lse = true}});
      EXPECT_TRUE(std::isnan(Array(got.lse).at(row, 2, 0)));
      Array out(got.out);
      const std::span poisoned(&out.at(row, 2, 0), kDim);
      EXPECT_TRUE(std::ranges::all_of(poisoned, [](float value) { return std::isnan(value); }));
      for (int j = 0; j < kDim; ++j) poisoned[j] = clean.at(row, 2, j);
      EXPECT_TRUE(out == clean);
    }
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(NanQuery);

/// A device whose memory is nearly all held by tiny caches, which let go of it one by one.
class FullDevice : public OnEachDevice {
 protected:
  /// Tries `call` with a little more room each time until it succeeds, so that each of its allocations fails in turn.
  /// The sequence is a fork, whose last page must be copied, and the call needs both exact and cold pages.
  static void sweep(Format format, const std::function<Array(Sequence&)>& call) {
    const Device limited = own_device(GetParam(), {.memory_limit = std::size_t{2} << 20});
    const Tokens prompt = Tokens::normal(300, 1, kDim, 1);
    const Cache cache({.layers = {{format, format, std::nullopt, limited}}, .kv_heads = 1, .head_dim = kDim});
    const Sequence parent = prompt.stored_in(cache);
    Sequence sequence = parent.fork();
    const Tokens before = Tokens::read(sequence);
    const std::size_t bytes = cache.nbytes();

    std::vector<Sequence> ballast = fill(limited);
    std::set<std::string> failed_allocations;
    std::optional<Array> result;
    for (; !result; ballast.pop_back()) {
      ASSERT_FALSE(ballast.empty()) << "the call never succeeded";
      try {
        result = call(sequence);
      } catch (const OutOfMemory& error) {
        ASSERT_NE(std::string(error.what()).find("memory_limit of 2097152"), std::string::npos) << error.what();
        ASSERT_EQ(sequence.length(), prompt.count());
        ASSERT_EQ(Tokens::read(sequence), before);
        ASSERT_EQ(cache.nbytes(), bytes);
        failed_allocations.insert(error.what());
      }
    }
    EXPECT_GE(failed_allocations.size(), 2U);

    Sequence with_room = prompt.stored_in(Cache(one_layer(format, 1, kDim)));
    EXPECT_LE(relative_error(*result, call(with_room)), kernel_bound(format));
    EXPECT_EQ(Tokens::read(sequence), Tokens::read(with_room));
    EXPECT_EQ(Tokens::read(parent), before);
  }

 private:
  static std::vector<Sequence> fill(const Device& limited) {
    const CacheOptions tiny{.layers = {{kF16, kF16, std::nullopt, limited}}, .kv_heads = 1, .head_dim = 8};
    const Tokens token = Tokens::normal(1, 1, 8, 1);
    std::vector<Sequence> ballast;
    expect_error<OutOfMemory>(
        [&] {
          while (ballast.size() < 10'000) ballast.push_back(token.stored_in(Cache(tiny)));
        },
        "out of memory");
    return ballast;
  }
};

TEST_P(FullDevice, AnAppendThatFailsChangesNothing) {
  const Tokens chunk = Tokens::normal(600, 1, kDim, 2);
  for (const Format format : {kInt4, kBasisTq4}) {
    SCOPED_TRACE(name_of(format));
    sweep(format, [&](Sequence& sequence) {
      chunk.append_to(sequence);
      return Tokens::read(sequence).v;
    });
  }
}

TEST_P(FullDevice, AStepThatFailsChangesNothing) {
  const Tokens chunk = Tokens::normal(600, 1, kDim, 2);
  const Tensor q = Array::normal(600, 3, kDim, 1).tensor();
  sweep(kInt4, [&](Sequence& sequence) { return Array(sequence.step(0, q, chunk.k.tensor(), chunk.v.tensor()).out); });
}

LONGFOLD_RUN_ON_EACH_DEVICE(FullDevice);

}  // namespace
}  // namespace longfold::test::errors_test
