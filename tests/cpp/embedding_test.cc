// Longfold on a caller's WebGPU device, buffers and encoders.
#include <thread>
#include <utility>

#include "backends/webgpu/runtime/context.h"
#include "common/numbers.h"
#include "longfold/delta_rule.h"
#include "longfold/longfold.h"
#include "longfold/webgpu.h"
#include "paged_engine.h"

namespace longfold::test::embedding_test {
namespace {

constexpr int kHeads = 2;
constexpr int kDim = 128;
constexpr std::size_t kOffset = 3;  ///< Of a tensor in the caller's buffer, in elements.

using Encoder = webgpu::Handle<WGPUCommandEncoder>;
using OwnBuffer = webgpu::Handle<WGPUBuffer>;

/// The caller's device is one that another `Device` has opened, whose `check` tells of errors that were not caught.
class Embedding : public OnEachDevice {
 protected:
  static webgpu::Context& context_of(const Device& device) { return webgpu::context_of(*device.backend()); }
  static webgpu::Gpu& owner() { return context_of(device()).gpu; }
  static WGPUAdapter adapter() { return webgpu::all_adapters().front().handle.get(); }

  static Encoder new_encoder() { return Encoder(wgpuDeviceCreateCommandEncoder(owner().device(), nullptr)); }
  static void submit(const Encoder& encoder) {
    const webgpu::Handle<WGPUCommandBuffer> commands(wgpuCommandEncoderFinish(encoder.get(), nullptr));
    owner().check("the caller's commands");
    WGPUCommandBuffer list = commands.get();
    wgpuQueueSubmit(owner().queue(), 1, &list);
  }

  static void write(WGPUBuffer buffer, const Array& array, std::size_t offset = 0) {
    wgpuQueueWriteBuffer(owner().queue(), buffer, 4 * offset, array.values.data(), 4 * array.values.size());
  }
  /// In a buffer that only the view keeps alive.
  Tensor placed(const Array& array) const {
    const OwnBuffer buffer =
        owner().create_buffer(core::round_up(4 * (kOffset + array.values.size()), 16), webgpu::kStorageUsage);
    write(buffer.get(), array, kOffset);
    return webgpu::view(adopted_, buffer.get(), DType::kF32, {array.tokens, array.heads, array.dim}, {}, kOffset);
  }

  Sequence new_sequence(Format format) const {
    CacheOptions options = one_layer(format, kHeads, kDim);
    options.layers[0].device = adopted_;
    return Cache(options).sequence();
  }
  std::int64_t submits() const { return context_of(adopted_).stream.statistics().submits; }

  void TearDown() override { owner().check("the test"); }

  const Device adopted_ = webgpu::adopt(adapter(), owner().device());
};

TEST_P(Embedding, TakesTheFastPathsThatTheDeviceHas) {
  const webgpu::Capabilities& found = context_of(adopted_).gpu.capabilities();
  EXPECT_EQ(found.slabs_per_dispatch, owner().capabilities().slabs_per_dispatch);
  EXPECT_EQ(found.has_subgroups, owner().capabilities().has_subgroups);
  EXPECT_EQ(found.workgroup_bytes, owner().capabilities().workgroup_bytes);
  EXPECT_EQ(found.max_buffer_bytes, owner().capabilities().max_buffer_bytes);
}

// The steps age pages, and their tables outgrow several buffers.
TEST_P(Embedding, ManyStepsShareEncodersThatAreSubmittedLater) {
  for (const Format format : {Format::kInt4, Format::kBasisTq4}) {
    Sequence embedded = new_sequence(format);
    Sequence ordinary = Cache(one_layer(format, kHeads, kDim)).sequence();
    std::vector<Tensor> got;
    std::vector<Array> want;
    const std::array encoders{new_encoder(), new_encoder()};
    const std::int64_t before = submits();
    for (const Encoder& encoder : encoders) {
      webgpu::record(adopted_, encoder.get(), [&] {
        for (int i = 0; i < 20; ++i) {
          const std::int64_t count = got.empty() ? 300 : 1;
          const Tokens tokens = Tokens::normal(count, kHeads, kDim, got.size());
          const Array q = Array::normal(count, 4 * kHeads, kDim, got.size());
          const Tensor values = i % 2 == 0 ? placed(tokens.v) : tokens.v.tensor();
          got.push_back(embedded.step(0, placed(q), placed(tokens.k), values).out);
          want.emplace_back(ordinary.step(0, q.tensor(), tokens.k.tensor(), tokens.v.tensor()).out);
        }
      });
    }
    EXPECT_EQ(submits(), before);
    for (const Encoder& encoder : encoders) submit(encoder);
    for (std::size_t i = 0; i < got.size(); ++i) ASSERT_EQ(Array(got[i]), want[i]) << i;
    EXPECT_EQ(Tokens::read(embedded), Tokens::read(ordinary));
  }
}

TEST_P(Embedding, StatelessCallsAreRecordedToo) {
  const Array x = Array::normal(70, kHeads, 32, 1);
  const Array gates(70, kHeads, 1, -0.01F);
  const auto results = [&](const auto& place) {
    const Tensor tokens = place(x);
    const Attention part = attention(tokens, tokens, tokens, {{.return_lse = true}, "shd"});
    const Tensor batch = tokens.as_strided({1, 70, kHeads, 32}, {0, 64, 32, 1});
    const Tensor gate = place(gates).as_strided({1, 70, kHeads}, {0, kHeads, 1});
    const Tensor delta = gated_delta_rule({batch, batch, batch, gate, gate}).out;
    return std::array{merge(std::array{part, part}).out, delta.as_strided(tokens.shape(), tokens.strides())};
  };
  // At the same offset, since the alignment chooses the shader, and another shader may round differently.
  const auto want = results([](Array array) {
    const Tensor aligned = array.tensor();
    array.values.insert(array.values.begin(), kOffset, 0);
    const Tensor flat = Tensor::view(array.values.data(), DType::kF32, {std::ssize(array.values)}).to(device());
    return flat.as_strided(aligned.shape(), aligned.strides(), kOffset);
  });
  std::array<Tensor, 2> got;
  const Encoder encoder = new_encoder();
  webgpu::record(adopted_, encoder.get(), [&] { got = results([&](const Array& array) { return placed(array); }); });
  EXPECT_EQ(submits(), 0);
  submit(encoder);
  for (const int i : {0, 1}) EXPECT_EQ(relative_error(Array(got.at(i)), Array(want.at(i))), 0) << i;
}

TEST_P(Embedding, PagedCallsReadTheirTablesOnlyWhenTheyRun) {
  PagedEngine engine({.dim = 64, .dtype = DType::kF16, .pages = 4, .slots = 4}, adopted_, 2);
  engine.step({63, 70});
  engine.commit();
  const Tokens fresh = engine.random_tokens(2);
  for (const int row : {0, 1}) engine.extend(row, fresh.slice(row, 1));
  const Array q = engine.random_queries();
  const auto moved = [&](const Array& x) { return x.tensor(DType::kF16).to(adopted_); };
  const std::array arguments{moved(q), moved(fresh.k), moved(fresh.v), moved(q)};
  const auto bytes = static_cast<std::int64_t>(engine.kernels.workspace_bytes({q.heads, 2, 2, 2}));
  const Tensor workspace = Tensor::empty(DType::kU8, {bytes}, adopted_);
  PagedTables tables = engine.tables();
  const std::vector<std::int32_t> lengths = std::exchange(tables.lengths, {0, 0});
  const PagedBatch batch = engine.batch(tables);

  const Encoder encoder = new_encoder();
  const std::int64_t before = submits();
  webgpu::record(adopted_, encoder.get(), [&] {
    engine.kernels.store(batch, arguments[1], arguments[2]);
    engine.kernels.encode(batch);
    engine.kernels.attend(batch, arguments[0], arguments[3], workspace);
  });
  EXPECT_EQ(submits(), before);
  wgpuQueueWriteBuffer(owner().queue(), webgpu::buffer(batch.lengths), 0, lengths.data(), 4 * lengths.size());
  submit(encoder);
  const Array want = engine.in_float64(0, q.slice(0, 1)).out.followed_by(engine.in_float64(1, q.slice(1, 1)).out);
  EXPECT_LE(relative_error(Array(arguments[3]), want), kernel_bound(DType::kF16, true));

  // Without new tokens `commit` encodes nothing, so the first row now reads the codes of the recorded call.
  for (PagedRow& row : engine.rows) row.fresh = 0;
  engine.commit();
  engine.step({1, 1});
  engine.expect_right(engine.tables(), engine.random_queries());
}

TEST_P(Embedding, ACallOutsideARecordingPrecedesTheCallersNextWork) {
  const Tokens tokens = Tokens::normal(5, kHeads, kDim, 1);
  Sequence sequence = new_sequence(Format::kInt4);
  const Tensor keys = placed(tokens.k);
  sequence.append(0, keys, placed(tokens.v));
  write(webgpu::buffer(keys), tokens.v);
  EXPECT_EQ(Tokens::read(sequence), tokens);
}

TEST_P(Embedding, WhatWouldWaitIsRefusedAndEarlierCallsHold) {
  const Tokens tokens = Tokens::normal(5, kHeads, kDim, 1);
  Sequence sequence = new_sequence(Format::kInt4);
  const Encoder encoder = new_encoder();
  const auto calls = [&] {
    const Tensor keys = placed(tokens.k);
    sequence.append(0, keys, placed(tokens.v));
    expect_error<InvalidArgument>([&] { keys.to_host(); }, "inside webgpu::record");
    expect_error<InvalidArgument>([&] { sequence.cache().check(); }, "inside webgpu::record");
    expect_error<InvalidArgument>([&] { adopted_.time([] {}); }, "inside webgpu::record");
    expect_error<InvalidArgument>([&] { webgpu::record(adopted_, encoder.get(), [] {}); }, "already recording");
    std::thread([&] { expect_error<InvalidArgument>([&] { sequence.attend(0, keys); }, "another thread"); }).join();
    sequence.step(0, tokens.k.tensor(), keys, keys);
  };
  expect_error<InvalidArgument>([&] { webgpu::record(adopted_, encoder.get(), calls); }, "inside webgpu::record");
  EXPECT_EQ(submits(), 0);
  submit(encoder);
  EXPECT_EQ(Tokens::read(sequence), tokens);
}

TEST_P(Embedding, BadObjectsAreRefused) {
  const OwnBuffer buffer = owner().create_buffer(64, webgpu::kStorageUsage);
  const OwnBuffer uniform = owner().create_buffer(64, WGPUBufferUsage_Uniform);
  const OwnBuffer ragged = owner().create_buffer(60, webgpu::kStorageUsage);
  const auto refused = expect_error<InvalidArgument>;
  refused([&] { webgpu::view(adopted_, ragged.get(), DType::kF32, {1}); }, "a multiple of 16");
  refused([&] { webgpu::adopt(adapter(), nullptr); }, "null");
  refused([&] { webgpu::view(adopted_, nullptr, DType::kF32, {1}); }, "null");
  refused([&] { webgpu::view(adopted_, uniform.get(), DType::kF32, {1}); }, "Storage and CopySrc");
  refused([&] { webgpu::view(adopted_, buffer.get(), DType::kF32, {16}, {}, 1); }, "16 elements");
  refused([&] { webgpu::view(device(), buffer.get(), DType::kF32, {1}); }, "not from webgpu::adopt");
  refused([&] { webgpu::view(Device("cpu"), buffer.get(), DType::kF32, {1}); }, "the device is cpu");
  refused([&] { webgpu::record(device(), new_encoder().get(), [] {}); }, "not from webgpu::adopt");
  refused([&] { webgpu::buffer(Tensor()); }, "not on a webgpu device");

  wgpuBufferDestroy(buffer.get());
  const Tensor gone = webgpu::view(adopted_, buffer.get(), DType::kF32, {1, 1, 16});
  expect_error<DeviceError>([&] { attention(gone, gone, gone, {{}, "shd"}); }, "destroyed");
}

TEST_P(Embedding, WorksFromC) {
  struct Call {
    longfold_tensor* token = nullptr;
    longfold_tensor* out = nullptr;
  } call;
  const Array token = Array::normal(1, 1, 32, 1);
  const OwnBuffer buffer = owner().create_buffer(128, webgpu::kStorageUsage);
  write(buffer.get(), token);
  const std::array<std::int64_t, 4> shape{1, 1, 1, 32};
  longfold_device* gpu = nullptr;
  ASSERT_EQ(longfold_webgpu_adopt(adapter(), owner().device(), &gpu), LONGFOLD_OK);
  ASSERT_EQ(longfold_webgpu_view(gpu, buffer.get(), LONGFOLD_F32, 4, shape.data(), nullptr, 0, &call.token),
            LONGFOLD_OK);
  const auto attend = [](void* context) {
    auto& [input, out] = *static_cast<Call*>(context);
    return longfold_attention(input, input, input, nullptr, &out, nullptr);
  };
  const Encoder encoder = new_encoder();
  Call without_input;
  EXPECT_EQ(longfold_webgpu_record(gpu, encoder.get(), attend, &without_input), LONGFOLD_INVALID_ARGUMENT);
  ASSERT_EQ(longfold_webgpu_record(gpu, encoder.get(), attend, &call), LONGFOLD_OK);
  submit(encoder);
  WGPUBuffer result = nullptr;
  ASSERT_EQ(longfold_webgpu_buffer(call.out, &result), LONGFOLD_OK);
  EXPECT_LT(relative_error(Array(webgpu::view(adopted_, result, DType::kF32, {1, 1, 32})), token), 1e-6);
  longfold_tensor_free(call.token);
  longfold_tensor_free(call.out);
  longfold_device_free(gpu);
}

LONGFOLD_RUN_ON_WEBGPU(Embedding);

}  // namespace
}  // namespace longfold::test::embedding_test
