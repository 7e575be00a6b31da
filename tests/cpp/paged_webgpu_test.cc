// The paged operations within WebGPU's limits on buffers and on the work of a submit.
#include "backends/webgpu/runtime/context.h"
#include "paged_engine.h"

namespace longfold::test::paged_webgpu_test {
namespace {

class PagedRounds : public OnEachDevice {};

TEST_P(PagedRounds, SmallLimitsGiveTheSameResult) {
  constexpr std::int64_t kWork = 4'000'000;
  const Device small = own_device(GetParam(), {.max_buffer_bytes = 1 << 20, .max_work_per_submit = kWork});
  PagedEngine engine({.dim = 64, .pages = 20, .slots = 20}, small, 5);
  engine.step({300, 0, 127, 0, 60});
  engine.commit([](const PagedRow&, std::int64_t column) { return column == 1; });
  engine.step({1, 0, 1, 200, 5}, 3);
  engine.expect_right(engine.tables(), engine.random_queries(3));
  engine.expect_no_stray_write();
  EXPECT_LE(webgpu::context_of(*small.backend()).stream.statistics().largest_submit, kWork);
  const auto bytes = static_cast<std::int64_t>(engine.kernels.head_bytes());
  expect_error<OutOfMemory>([&] { Tensor::empty(DType::kU8, {200, 2, bytes}, small); }, "the limit is 1048576");
}

// A device of its own compiles every shader again, and rounds do not depend on its features.
INSTANTIATE_TEST_SUITE_P(, PagedRounds, ::testing::Values("webgpu"), [](const auto& entry) { return entry.param; });

class PagedOnWebGpu : public OnEachDevice {};

TEST_P(PagedOnWebGpu, WhatIsWrittenNeedsABufferOfItsOwn) {
  PagedEngine engine({.dim = 64, .dtype = DType::kF16, .pages = 2, .slots = 2}, device(), 1);
  engine.step({1});
  const PagedBatch good = engine.batch(engine.tables());
  const Tensor arena = Tensor::empty(DType::kU8, {1 << 20}, device());
  const auto part = [&](const Tensor& like, std::int64_t first_byte) {
    const auto size = static_cast<std::int64_t>(size_of(like.dtype()));
    return Tensor::over(arena.buffer(), device(), like.dtype(), arena.size() / size)
        .as_strided(like.shape(), like.strides(), first_byte / size);
  };
  const Tensor token = Tensor::empty(DType::kF16, {1, 2, 64}, device());
  const Tensor out = Tensor::empty(DType::kF16, {1, 2, 64}, device());
  const Tensor workspace = Tensor::empty(DType::kU8, {1 << 17}, device());
  const PagedKernels& kernels = engine.kernels;
  const auto refused = expect_error<InvalidArgument>;

  PagedBatch batch = good;
  batch.pages = part(good.pages, 0);
  refused([&] { kernels.store(batch, token, part(token, 1 << 19)); }, "store: pages and v lie in one buffer");
  batch.exact_pages = part(good.exact_pages.value_or(Tensor()), 1 << 19);
  refused([&] { kernels.encode(batch); }, "encode: pages and exact_pages lie in one buffer");
  refused([&] { kernels.attend(good, token, part(out, 1 << 19), part(workspace, 0)); }, "workspace and out lie");
  const PagedAttendOptions with_lse{.lse = part(Tensor::empty(DType::kF32, {1, 2}), 0)};
  refused([&] { kernels.attend(good, token, part(out, 1 << 19), workspace, with_lse); }, "out and lse lie");
  batch = good;
  batch.lengths = part(good.lengths, 1 << 19);
  refused([&] { kernels.attend(batch, token, out, part(workspace, 0)); }, "workspace and lengths lie");
  engine.expect_right(engine.tables(), engine.random_queries());
}

LONGFOLD_RUN_ON_WEBGPU(PagedOnWebGpu);

}  // namespace
}  // namespace longfold::test::paged_webgpu_test
