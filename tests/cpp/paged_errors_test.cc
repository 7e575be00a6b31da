// What the paged operations refuse, and what they say of their sizes.
#include "paged_engine.h"

namespace longfold::test::paged_errors_test {
namespace {

/// The arguments of one good step, for a test to spoil.
struct Arguments {
  PagedBatch batch;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor workspace;
  PagedAttendOptions options{};
};

class PagedErrors : public OnEachDevice {
 protected:
  using Change = std::function<void(Arguments&)>;

  PagedErrors() { engine_.step({2, 1}); }

  static Tensor empty(DType dtype, const Shape& shape) { return Tensor::empty(dtype, shape, device()); }
  static Tensor floats(const Shape& shape) { return empty(DType::kF32, shape); }

  Arguments changed(const Change& change) const {
    const auto bytes = static_cast<std::int64_t>(engine_.kernels.workspace_bytes({8, 2, 1, 3, 0}));
    Arguments arguments{
        engine_.batch(engine_.tables()), floats({3, 8, 64}), floats({3, 2, 64}), floats({3, 2, 64}), floats({3, 8, 64}),
        empty(DType::kU8, {bytes})};
    change(arguments);
    return arguments;
  }
  void store_refuses(const std::string& message, const Change& change) const {
    const Arguments a = changed(change);
    expect_error<InvalidArgument>([&] { engine_.kernels.store(a.batch, a.k, a.v); }, "store: " + message);
  }
  void attend_refuses(const std::string& message, const Change& change) const {
    const Arguments a = changed(change);
    expect_error<InvalidArgument>([&] { engine_.kernels.attend(a.batch, a.q, a.out, a.workspace, a.options); },
                                  "attend: " + message);
  }
  void all_refuse(const std::string& message, const Change& change) const {
    store_refuses(message, change);
    attend_refuses(message, change);
    expect_error<InvalidArgument>([&] { engine_.kernels.encode(changed(change).batch); }, "encode: " + message);
  }

  PagedEngine engine_{{.dim = 64, .pages = 4, .slots = 3}, device(), 2};
};

TEST_P(PagedErrors, BadOptionsAreRefused) {
  const auto refuses = [](const std::string& message, PagedOptions options) {
    options.device = device();
    expect_error<InvalidArgument>([&] { const PagedKernels kernels(options); }, message);
  };
  refuses("kv_heads must be from 1 to 1024, not 0", {.head_dim = 64});
  refuses("head_dim must be a multiple of 8 from 8 to 576, not 60", {2, 60});
  refuses("value_dim must be a multiple of 8 from 8 to 576, not 584", {2, 64, 584});
  refuses("basis-tq4 learns a basis", {2, 64, {}, Format::kInt4, Format::kBasisTq4});
  refuses("dtype must be f32, f16 or bf16, not int8", {.kv_heads = 2, .head_dim = 64, .dtype = DType::kI8});

  const PagedKernels& kernels = engine_.kernels;
  expect_error<InvalidArgument>([&] { kernels.workspace_bytes({7, 1, 1, 1}); }, "a multiple of 2, up to 4096, not 7");
  expect_error<InvalidArgument>([&] { kernels.workspace_bytes({8, 0, 1, 1}); }, "not 0 rows of 1");
  expect_error<InvalidArgument>([&] { kernels.workspace_bytes({8, 1, INT64_MAX, 1}); }, "a block table must have");
  expect_error<InvalidArgument>([&] { kernels.workspace_bytes({8, 1, 1, -1}); }, "tokens, not -1");
  expect_error<InvalidArgument>([&] { kernels.workspace_bytes({8, 1, 1, 1, -1}); }, "prefill_tokens must not be");
  expect_error<InvalidArgument>([&] { kernels.kernel(8, 1, DType::kI32); }, "not int32");
}

TEST_P(PagedErrors, ABadBatchIsRefusedAndNothingIsWritten) {
  const std::vector<std::byte> before = engine_.pool_bytes();
  const auto bytes = static_cast<std::int64_t>(engine_.kernels.head_bytes());
  const auto pool = [&](const Shape& strides, std::int64_t offset) {
    return [=](Arguments& a) {
      a.batch.pages = empty(DType::kU8, {20 * bytes}).as_strided({4, 2, bytes}, strides, offset);
    };
  };
  all_refuse("pages has the shape [4, 2, 16], but must be [pages, 2, " + std::to_string(bytes) + "]",
             [](Arguments& a) { a.batch.pages = empty(DType::kU8, {4, 2, 16}); });
  all_refuse("pages must be uint8, not int8", [&](Arguments& a) { a.batch.pages = empty(DType::kI8, {4, 2, bytes}); });
  all_refuse("pages must have from 1", [&](Arguments& a) { a.batch.pages = empty(DType::kU8, {0, 2, bytes}); });
  all_refuse("pages must begin at a multiple of 16 bytes", pool({2 * bytes, bytes, 1}, 8));
  all_refuse("pages has the strides", pool({2 * bytes + 8, bytes, 1}, 0));
  all_refuse("pages has the strides", pool({bytes, bytes, 1}, 0));
  all_refuse("pages has the strides", pool({4 * bytes, 2 * bytes, 2}, 0));
  all_refuse("block_table has the shape [2]", [](Arguments& a) { a.batch.block_table = a.batch.lengths; });
  all_refuse("block_table must be int32, not f32", [](Arguments& a) { a.batch.block_table = floats({2, 1}); });
  all_refuse("block_table has the strides [1, 2]",
             [](Arguments& a) { a.batch.block_table = empty(DType::kI32, {4}).as_strided({2, 2}, {1, 2}); });
  all_refuse("a block table must have", [](Arguments& a) { a.batch.block_table = empty(DType::kI32, {2, 0}); });
  all_refuse("lengths has the shape [3], but must be [2 rows]",
             [](Arguments& a) { a.batch.lengths = a.batch.query_starts; });
  all_refuse("query_starts has the shape [2], but must be [2 rows + 1]",
             [](Arguments& a) { a.batch.query_starts = a.batch.lengths; });
  all_refuse("exact_pages and exact_slots go together", [](Arguments& a) { a.batch.exact_slots.reset(); });
  all_refuse("exact_pages has the shape", [](Arguments& a) { a.batch.exact_pages = a.batch.pages; });
  all_refuse("exact_slots has the shape [2], but must be [4 pages]",
             [](Arguments& a) { a.batch.exact_slots = a.batch.lengths; });
  if (engine_.batch(engine_.tables()).pages.device()) {
    all_refuse("lengths is in host memory", [](Arguments& a) { a.batch.lengths = a.batch.lengths.to_host(); });
    attend_refuses("q is in host memory", [](Arguments& a) { a.q = a.q.to_host(); });
  }
  EXPECT_TRUE(engine_.pool_bytes() == before);
}

TEST_P(PagedErrors, BadTokensAndResultsAreRefused) {
  store_refuses("k has the shape [3, 8, 64], but must be [tokens, 2, 64]", [](Arguments& a) { a.k = a.q; });
  store_refuses("v has the shape [2, 2, 64], but must be [3, 2, 64]", [](Arguments& a) { a.v = floats({2, 2, 64}); });
  store_refuses("v must be f32, f16 or bf16", [](Arguments& a) { a.v = empty(DType::kI8, {3, 2, 64}); });
  attend_refuses("q has the shape [3, 8, 32]", [](Arguments& a) { a.q = floats({3, 8, 32}); });
  attend_refuses("the query heads must be a multiple of 2", [](Arguments& a) { a.q = floats({3, 7, 64}); });
  attend_refuses("out has the shape [3, 2, 64], but must be [3, 8, 64]", [](Arguments& a) { a.out = a.k; });
  attend_refuses("out must be f32, not f16", [](Arguments& a) { a.out = empty(DType::kF16, {3, 8, 64}); });
  attend_refuses("out has the shape [3, 8, 64] and the strides [64, 192, 1], but must be contiguous",
                 [](Arguments& a) { a.out = a.out.as_strided({3, 8, 64}, {64, 192, 1}); });
  attend_refuses("lse has the shape [8, 3]", [](Arguments& a) { a.options.lse = floats({8, 3}); });
  attend_refuses("lse must be f32", [](Arguments& a) { a.options.lse = empty(DType::kF16, {3, 8}); });
  attend_refuses("sinks has the shape [2]", [](Arguments& a) { a.options.sinks = floats({2}); });
  attend_refuses("scale must be finite", [](Arguments& a) { a.options.scale = NAN; });
  attend_refuses("softcap must be positive", [](Arguments& a) { a.options.softcap = 0; });
  attend_refuses("window must be positive, not 0", [](Arguments& a) { a.options.window = 0; });
  attend_refuses("max_queries must be positive, not 0", [](Arguments& a) { a.options.max_queries = 0; });
  attend_refuses("workspace must be uint8", [](Arguments& a) { a.workspace = floats({1 << 20}); });
  const auto least = static_cast<std::int64_t>(engine_.kernels.workspace_bytes({8, 2, 1, 3, 0}));
  if (least == 0) return;
  attend_refuses("the workspace has " + std::to_string(least - 1) + " bytes",
                 [&](Arguments& a) { a.workspace = empty(DType::kU8, {least - 1}); });
  attend_refuses("workspace must begin at a multiple of 256 bytes",
                 [&](Arguments& a) { a.workspace = empty(DType::kU8, {least + 16}).as_strided({least}, {1}, 16); });
}

TEST_P(PagedErrors, AnExactFormatTakesNoExactPool) {
  const PagedEngine exact({.keys = Format::kF16, .dim = 64, .pages = 4}, device(), 2);
  EXPECT_EQ(exact.kernels.exact_head_bytes(), 0);
  PagedBatch batch = engine_.batch(engine_.tables());
  batch.pages = exact.batch(exact.tables()).pages;
  expect_error<InvalidArgument>([&] { exact.kernels.encode(batch); }, "they take no exact_pages");
}

TEST_P(PagedErrors, SizesAreThoseOfTheFormats) {
  // 64 keys and 64 values of 64 numbers. Codes add a scale for each vector, and the keys' mean.
  EXPECT_EQ(engine_.kernels.exact_head_bytes(), 2 * 64 * 64 * 2);
  EXPECT_EQ(engine_.kernels.head_bytes(), 2 * 64 * (64 / 2 + 2) + 64 * 2 + 64 / 2);  // The mean, and gains.
}

TEST_P(PagedErrors, AWorkspaceServesEverySmallerCall) {
  const auto least = [&](std::int64_t rows, std::int64_t row_pages, std::int64_t queries) {
    return engine_.kernels.workspace_bytes({8, rows, row_pages, queries, 0});
  };
  for (const std::int64_t rows : {1, 3, 64, 500}) {
    for (const std::int64_t row_pages : {1, 9, 2048}) {
      for (const std::int64_t queries : {1, 2, 7, 64, 500, 4096}) {
        SCOPED_TRACE(::testing::Message() << rows << " rows of " << row_pages << " pages, " << queries << " queries");
        const std::size_t bytes = least(rows, row_pages, queries);
        ASSERT_LE(bytes, engine_.kernels.workspace_bytes({8, rows, row_pages, queries}));
        ASSERT_LE(bytes, least(rows + 1, row_pages, queries));
        ASSERT_LE(bytes, least(rows, 2 * row_pages, queries));
        ASSERT_LE(bytes, least(rows, row_pages, queries + 1));
        ASSERT_LE(bytes, least(500, 2048, 4096));
      }
    }
  }
}

TEST_P(PagedErrors, KernelNamesWhatServesARow) {
  const bool is_cuda = GetParam() == "cuda";
  const std::string backend = device().info().backend;
  EXPECT_EQ(engine_.kernels.kernel(8, 1, DType::kF16), is_cuda ? "decode" : backend);
  EXPECT_EQ(engine_.kernels.kernel(8, 512, DType::kF16), is_cuda ? "prefill" : backend);
}

LONGFOLD_RUN_ON_EACH_DEVICE(PagedErrors);

}  // namespace
}  // namespace longfold::test::paged_errors_test
