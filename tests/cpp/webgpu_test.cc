// What the WebGPU back end promises beyond right results: little work, short submits, and failures that throw.
#include <cstdlib>

#include "backends/webgpu/attention/attend_plan.h"
#include "backends/webgpu/runtime/context.h"
#include "backends/webgpu/runtime/runtime.h"
#include "dense_problem.h"
#include "tokens.h"

namespace longfold::test::webgpu_test {
namespace {

constexpr int kHeads = 2;
constexpr int kDim = 128;

webgpu::Context& context_of(const Device& device) { return webgpu::context_of(*device.backend()); }

DenseProblem causal_problem(int queries, int keys) {
  DenseProblem problem{Values::normal({1, 6, queries, 32}, 1), Values::normal({1, 2, keys, 32}, 2),
                       Values::normal({1, 2, keys, 32}, 3)};
  problem.options.causal = true;
  return problem;
}

class Dispatches : public OnEachDevice {
 protected:
  static std::int64_t count(const std::function<void()>& work) {
    const webgpu::Stream::Statistics& statistics = context_of(device()).stream.statistics();
    const std::int64_t before = statistics.dispatches;
    work();
    return statistics.dispatches - before;
  }

  /// Those of a batched attend, and then those of an append that ages a page of each sequence.
  static std::pair<std::int64_t, std::int64_t> of_decoding(int sequence_count) {
    const Cache cache(one_layer(Format::kInt4, kHeads, kDim));
    std::vector<Sequence> sequences;
    std::vector<BatchEntry> prompts;
    std::vector<BatchEntry> next_tokens;
    sequences.reserve(sequence_count);
    std::int64_t total = 0;
    for (int i = 0; i < sequence_count; ++i) {
      prompts.push_back({sequences.emplace_back(cache.sequence()), 4 + 128 + 63 + 64 * (1 + i % 2)});
      next_tokens.push_back({sequences.back(), 1});
      total += prompts.back().tokens;
    }
    const auto random = [](std::int64_t tokens, int heads) {
      return Array::normal(tokens, heads, kDim, 1).tensor().to(device());
    };
    if (context_of(device()).gpu.capabilities().slabs_per_dispatch > 1) {
      for (const auto& [sequence, tokens] : prompts) sequence.append(0, random(tokens, kHeads), random(tokens, kHeads));
    } else {
      // Without binding arrays each slab takes a dispatch. One append takes one slab.
      cache.append(0, prompts, random(total, kHeads), random(total, kHeads));
    }
    const Tensor token = random(sequence_count, kHeads);
    const Tensor q = random(sequence_count, 4 * kHeads);
    const std::int64_t of_attend = count([&] { cache.attend(0, next_tokens, q); });
    return {of_attend, count([&] { cache.append(0, next_tokens, token, token); })};
  }
};

TEST_P(Dispatches, DoNotGrowWithTheBatch) {
  const auto of_two = of_decoding(2);
  EXPECT_GT(of_two.first, 0);
  EXPECT_GT(of_two.second, 0);
  EXPECT_EQ(of_decoding(32), of_two);
}

TEST_P(Dispatches, OneSplitSkipsTheMerge) {
  EXPECT_EQ(count([] { causal_problem(13, 64).run(device()); }), 1);
  EXPECT_EQ(count([] { causal_problem(13, 640).run(device()); }), 2);
}

// Every wait follows a submit of its own, so this counts the waits too.
TEST_P(Dispatches, AStepOnHostTensorsTakesOneSubmit) {
  const Cache cache(one_layer(Format::kInt4, kHeads, kDim));
  Sequence sequence = cache.sequence();
  const webgpu::Stream::Statistics& statistics = context_of(device()).stream.statistics();
  // The prompt outgrows the first staging buffer, and the single tokens age a page.
  std::vector<std::int64_t> chunks(66, 1);
  chunks[0] = 300;
  for (const std::int64_t tokens : chunks) {
    const Array chunk = Array::normal(tokens, kHeads, kDim, 1);
    const Array q = Array::normal(tokens, 4 * kHeads, kDim, 2);
    const std::int64_t before = statistics.submits;
    sequence.step(0, q.tensor(), chunk.tensor(), chunk.tensor());
    ASSERT_EQ(statistics.submits - before, 1) << "at " << sequence.length(0) << " tokens";
  }
}

LONGFOLD_RUN_ON_WEBGPU(Dispatches);

/// The plan for the newest queries of 32 heads over 8 KV heads of f16. It needs no device and no memory.
struct Plan {
  static constexpr std::int64_t kWorkLimit = std::int64_t{1} << 33;
  static constexpr std::int64_t kWorkPerPair = 32 * 2 * kDim;

  Plan(std::int64_t queries, std::int64_t keys, bool causal, std::int64_t window = core::AttendCall::kUnbounded) {
    const core::PageFormat format{{core::Side::kKeys, kDim, DType::kF16, nullptr},
                                  {core::Side::kValues, kDim, DType::kF16, nullptr}};
    std::vector<core::Span> spans;
    for (std::int64_t position = 0; position < keys; position += core::kPageTokens) {
      spans.push_back({{}, {}, position, core::kPageTokens, nullptr});
    }
    const Tensor rows = Tensor::empty(DType::kF16, {1}).as_strided({queries, 32, kDim}, {0, 0, 0});
    const core::AttendItem item{rows, rows, std::nullopt, std::nullopt, keys - queries, {{&format, spans}}};
    const core::AttendCall call{{&item, 1}, 8, causal, window, 1, 0, {}};
    webgpu::AttendPlanner planner(call, {std::size_t{128} << 20, kWorkLimit, 32, 1});
    while (!planner.is_done()) {
      const webgpu::Batch batch = planner.next_batch();
      std::int64_t batch_work = 0;
      for (const webgpu::PageSet& set : batch.page_sets) {
        for (const webgpu::WorkItem& split : set.items) {
          batch_work +=
              static_cast<std::int64_t>(split.spans) * core::kPageTokens * batch.tiles[split.tile].rows * 8 * 2 * kDim;
        }
        declared_work += set.work;
      }
      work += batch_work;
      largest_batch = std::max(largest_batch, batch_work);
    }
  }

  std::int64_t work = 0;           ///< In multiply-adds, counted from the work items.
  std::int64_t declared_work = 0;  ///< What the stream is told.
  std::int64_t largest_batch = 0;
};

TEST(AttendPlan, SkipsTheTilesThatCausalityAndAWindowHide) {
  constexpr std::int64_t kTokens = 4096;
  EXPECT_EQ(Plan(kTokens, kTokens, false).work, kTokens * kTokens * Plan::kWorkPerPair);
  // A query may pay for the rest of a page at each end of what it sees.
  const std::int64_t causal = Plan(kTokens, kTokens, true).work / (kTokens * Plan::kWorkPerPair);
  EXPECT_GE(causal, kTokens / 2);
  EXPECT_LE(causal, kTokens / 2 + core::kPageTokens);
  const std::int64_t windowed = Plan(kTokens, 2 * kTokens, true, 256).work / (kTokens * Plan::kWorkPerPair);
  EXPECT_GE(windowed, 256);
  EXPECT_LE(windowed, 256 + 2 * core::kPageTokens);
}

TEST(AttendPlan, CutsALongPrefillIntoBoundedBatches) {
  const Plan plan(2048, 53'248, true);
  EXPECT_GE(plan.work, 2048 * (53'248 - 1024) * Plan::kWorkPerPair);
  EXPECT_EQ(plan.declared_work, plan.work);
  EXPECT_LE(plan.largest_batch, Plan::kWorkLimit);
  EXPECT_GE(plan.largest_batch, Plan::kWorkLimit / 2);
}

TEST(AttendPlan, BoundsItsBatchesUnderAWindow) {
  // Without causality, a window leaves a query every later key.
  for (const bool causal : {false, true}) {
    for (const std::int64_t window : {1, 63, 256, 1023}) {
      EXPECT_LE(Plan(16'384, 16'384, causal, window).largest_batch, Plan::kWorkLimit) << causal << ", " << window;
    }
  }
}

class Watchdog : public OnEachDevice {};

TEST_P(Watchdog, ATinyBudgetGivesManyBoundedSubmitsAndTheSameResult) {
  constexpr std::int64_t kBudget = 100'000;
  const Device hurried = own_device(GetParam(), {.max_work_per_submit = kBudget});
  const webgpu::Stream::Statistics& statistics = context_of(hurried).stream.statistics();
  // Even one query is more than the budget. Tensors on the device force no submit of their own.
  const DenseProblem problem = causal_problem(13, 1000);
  EXPECT_TRUE(matches(problem.run(hurried, hurried), problem.in_float64()));
  EXPECT_GE(statistics.submits, 13 * 6 * 990 * 64 / kBudget);
  EXPECT_LE(statistics.largest_submit, kBudget);

  DenseProblem windowed = causal_problem(100, 300);
  windowed.options.window = 60;
  EXPECT_TRUE(matches(windowed.run(hurried, hurried), windowed.in_float64()));
  EXPECT_LE(statistics.largest_submit, kBudget);
}

LONGFOLD_RUN_ON_WEBGPU(Watchdog);

/// A device of its own, which a test may break.
class Failure : public OnEachDevice {
 protected:
  const Device& victim() const { return victim_; }
  webgpu::Context& context() const { return context_of(victim_); }
  void expect_usable() const {
    const Array x = Array::normal(3, kHeads, kDim, 1);
    EXPECT_EQ(Array(x.tensor().to(victim_)), x);
  }

 private:
  Device victim_ = own_device(GetParam(), {});
};

TEST_P(Failure, ADeviceDestroyedBetweenCallsSaysThatItIsLost) {
  const Cache cache({.layers = {{Format::kF16, Format::kF16, std::nullopt, victim()}}, .kv_heads = 1, .head_dim = 8});
  const Tokens tokens = Tokens::normal(3, 1, 8, 1);
  const Tensor resident = tokens.k.tensor().to(victim());
  Sequence sequence = tokens.stored_in(cache);
  wgpuDeviceDestroy(context().gpu.device());

  expect_error<DeviceError>([&] { sequence.attend(0, tokens.k.tensor()); }, "is lost");
  expect_error<DeviceError>([&] { tokens.append_to(sequence); }, "is lost");
  expect_error<DeviceError>([&] { sequence.read(0); }, "is lost");
  expect_error<DeviceError>([&] { resident.to_host(); }, "is lost");
  expect_error<DeviceError>([&] { causal_problem(1, 1).run(victim()); }, "is lost");
  EXPECT_EQ(sequence.length(), 3);
}

TEST_P(Failure, AnyFirstCallOnADestroyedDeviceSaysThatItIsLost) {
  const Tensor host = Array(1, 1, 8).tensor();
  const Tensor lse = Values(Shape{1, 1}).tensor();
  const std::vector<std::function<void(const Device&, const Tensor&)>> calls{
      [](const Device&, const Tensor& resident) { resident.to_host(); },
      [&](const Device& on, const Tensor&) { host.to(on); },
      [&](const Device& on, const Tensor&) { merge(std::vector{Attention{host, lse}}, on); },
      [](const Device& on, const Tensor&) { causal_problem(1, 1).run(on); },
  };
  for (const bool has_recorded_work : {false, true}) {
    for (const auto& call : calls) {
      const Device doomed = own_device(GetParam(), {});
      const Tensor resident = host.to(doomed);
      resident.to_host();
      if (has_recorded_work) doomed.backend()->copy({resident.buffer().get(), 0}, {resident.buffer().get(), 16}, 16);
      wgpuDeviceDestroy(context_of(doomed).gpu.device());
      expect_error<DeviceError>([&] { call(doomed, resident); }, "is lost");
    }
  }
}

TEST_P(Failure, AValidationErrorThrowsAndLeavesTheDeviceUsable) {
  const WGPUBufferUsage contradictory = WGPUBufferUsage_MapRead | WGPUBufferUsage_Storage;
  expect_error<DeviceError>([&] { context().gpu.create_buffer(16, contradictory); }, "failed while allocating 16");
  expect_usable();
}

TEST_P(Failure, AnInvalidCommandIsNeverSubmitted) {
  const Tensor source = Array(1, 1, 8).tensor().to(victim());
  const Tensor target = Array(1, 1, 8).tensor().to(victim());
  victim().backend()->copy({source.buffer().get()}, {target.buffer().get()}, 4096);
  expect_error<DeviceError>([&] { target.to_host(); }, "failed while recording work");
  expect_error<DeviceError>([&] { target.to_host(); }, "is lost");
}

TEST_P(Failure, AFailedAllocationThrowsAndLeavesTheDeviceUsable) {
  expect_error<OutOfMemory>([&] { Tensor::empty(DType::kF32, {std::int64_t{1} << 40}, victim()); }, "bytes");
  expect_error<Error>([&] { context().gpu.create_buffer(std::size_t{1} << 42, webgpu::kStorageUsage); }, "allocating");
  expect_usable();
}

LONGFOLD_RUN_ON_WEBGPU(Failure);

/// As a shader sees it: wgpu-native leaves the adapter's own account of it at zero.
float subgroup_width(const Device& device) {
  const Tensor width = Array(1, 1, 1).tensor().to(device);
  const webgpu::Gpu& gpu = context_of(device).gpu;
  const std::string source = std::string(webgpu::runtime::subgroups_directive()) + R"(
      @group(0) @binding(0) var<storage, read_write> width: f32;
      @compute @workgroup_size(128) fn main(@builtin(subgroup_size) size: u32) { width = f32(size); })";
  WGPUShaderSourceWGSL wgsl = WGPU_SHADER_SOURCE_WGSL_INIT;
  wgsl.code = webgpu::to_wgpu(source);
  const auto module = webgpu::runtime::compile(gpu.device(), {&wgsl.chain, WGPU_STRING_VIEW_INIT});
  WGPUComputePipelineDescriptor stages = WGPU_COMPUTE_PIPELINE_DESCRIPTOR_INIT;
  stages.compute.module = module.get();
  const webgpu::Handle<WGPUComputePipeline> pipeline(wgpuDeviceCreateComputePipeline(gpu.device(), &stages));

  const webgpu::Handle<WGPUBindGroupLayout> layout(wgpuComputePipelineGetBindGroupLayout(pipeline.get(), 0));
  WGPUBindGroupEntry entry = WGPU_BIND_GROUP_ENTRY_INIT;
  entry.buffer = webgpu::handle_of(width.buffer().get());
  const WGPUBindGroupDescriptor entries{nullptr, WGPU_STRING_VIEW_INIT, layout.get(), 1, &entry};
  const webgpu::Handle<WGPUBindGroup> group(wgpuDeviceCreateBindGroup(gpu.device(), &entries));

  const webgpu::Handle<WGPUCommandEncoder> encoder(wgpuDeviceCreateCommandEncoder(gpu.device(), nullptr));
  const webgpu::Handle<WGPUComputePassEncoder> pass(wgpuCommandEncoderBeginComputePass(encoder.get(), nullptr));
  wgpuComputePassEncoderSetPipeline(pass.get(), pipeline.get());
  wgpuComputePassEncoderSetBindGroup(pass.get(), 0, group.get(), 0, nullptr);
  wgpuComputePassEncoderDispatchWorkgroups(pass.get(), 1, 1, 1);
  wgpuComputePassEncoderEnd(pass.get());
  const webgpu::Handle<WGPUCommandBuffer> commands(wgpuCommandEncoderFinish(encoder.get(), nullptr));
  WGPUCommandBuffer list = commands.get();
  wgpuQueueSubmit(gpu.queue(), 1, &list);
  return Array(width).values[0];
}

class Subgroups : public OnEachDevice {};

TEST_P(Subgroups, HaveTheWidthThatLavapipeWasAskedFor) {
  const char* bits = std::getenv("LP_NATIVE_VECTOR_WIDTH");
  if (bits == nullptr || !device().info().name.starts_with("llvmpipe")) GTEST_SKIP() << "no width was asked for";
  ASSERT_TRUE(context_of(device()).gpu.capabilities().has_subgroups);
  EXPECT_EQ(subgroup_width(device()), std::stoi(bits) / 32);
}

INSTANTIATE_TEST_SUITE_P(, Subgroups, ::testing::Values("webgpu"), [](const auto& entry) { return entry.param; });

}  // namespace
}  // namespace longfold::test::webgpu_test
