// Ragged batches, tables and histories through the paged operations.
#include <cstdlib>

#include "paged_engine.h"

namespace longfold::test::paged_test {
namespace {

class Paged : public OnEachPagedVariant {
 protected:
  /// Rows that are empty, idle, decoding, drafting and in prefill, over pages of which some have kept their slots.
  static void make_ragged(PagedEngine& engine, int padding = 0) {
    engine.step({0, 700, 127, 90, 0, 190, 64, 0, 0});
    engine.commit([](const PagedRow&, std::int64_t column) { return column % 3 == 1; });
    engine.step({0, 1, 1, 0, 70, 5, 150, 1, 0}, padding);
  }
  static constexpr int kRaggedRows = 9;
};

TEST_P(Paged, ARaggedBatchMixesDecodeDraftsAndPrefill) {
  PagedEngine engine(setup(), device(), kRaggedRows);
  make_ragged(engine, 5);
  engine.expect_right(engine.tables(), engine.random_queries());
  engine.expect_right(engine.tables(), engine.random_queries(5));
  engine.expect_right(engine.tables(), engine.random_queries(200), {.with_lse = false});
  engine.expect_no_stray_write();
}

TEST_P(Paged, ManyRowsDecodeAtOnce) {
  constexpr int kRows = 300;
  PagedSetup many = setup();
  many.pages = many.slots = 340;
  PagedEngine engine(many, device(), kRows);
  std::vector<int> counts(kRows);
  for (int row = 0; row < kRows; ++row) counts[row] = row % 50 == 7 ? 127 + row / 50 : row % 5;
  engine.step(counts);
  engine.commit();
  engine.step(std::vector(kRows, 1));
  engine.expect_right(engine.tables(), engine.random_queries());
}

TEST_P(Paged, LayersShareAPlan) {
  constexpr int kRows = 220;  // More blocks than a GPU runs at once.
  PagedSetup many = setup();
  many.pages = many.slots = 240;
  PagedEngine engine(many, device(), kRows);
  std::vector<int> counts(kRows, 2);
  counts[3] = 700;
  engine.step(counts);
  engine.commit();
  engine.step(std::vector(kRows, 1));
  PagedTables tables = engine.tables();
  tables.block_table[5][0] = -1;
  engine.expect_right(tables, engine.random_queries(3), {.max_queries = 1, .earlier_layers = 2}, 5);
}

TEST_P(Paged, APlanThatWasNeverMadeGivesNaNOrIsMade) {
  PagedEngine engine(setup(), device(), 2);
  engine.step({70, 5});
  engine.commit();
  engine.step({1, 1});
  const Array q = engine.random_queries();
  if (device().info().backend == "cuda") {
    EXPECT_TRUE(is_all_nan(engine.attend(engine.tables(), q, {.earlier_layers = 0}).out));
  } else {
    engine.expect_right(engine.tables(), q, {.earlier_layers = 0});
  }
}

TEST_P(Paged, ALongRowDecodesBesideShortOnes) {
  PagedSetup large = setup();
  large.kv_heads = 1;
  large.pages = large.slots = 310;
  PagedEngine engine(large, device(), 3);
  engine.step({5, 300 * 64 + 9, 70});
  engine.commit([](const PagedRow&, std::int64_t column) { return column % 7 == 0; });
  engine.step({1, 1, 1});
  engine.expect_right(engine.tables(), engine.random_queries());
}

TEST_P(Paged, ABatchWithoutNewTokensGivesZeros) {
  PagedEngine engine(setup(), device(), 2);
  engine.step({70, 0});
  engine.commit();
  const std::vector<std::byte> before = engine.pool_bytes();
  for (const int padding : {0, 2, 80}) {
    engine.step({0, 0}, padding);
    engine.expect_right(engine.tables(), engine.random_queries(padding));
    engine.commit();
  }
  EXPECT_TRUE(engine.pool_bytes() == before);
}

TEST_P(Paged, ScoreOptionsApplyToEveryRow) {
  PagedEngine engine(setup(), device(), kRaggedRows);
  make_ragged(engine);
  const Array q = engine.random_queries(1);
  std::vector<float> sinks = Array::normal(q.heads, 1, 1, 5).values;
  sinks[0] = 8;
  sinks[1] = -INFINITY;
  engine.expect_right(engine.tables(), q, {.scores = {{.scale = 0.2F, .softcap = 3.0F}}});
  engine.expect_right(engine.tables(), q, {.scores = {{.sink_logits = sinks}}});
}

TEST_P(Paged, EntriesBeforeTheWindowAreNotRead) {
  PagedEngine engine(setup(), device(), kRaggedRows);
  make_ragged(engine);
  for (const int window : {1, 61, 64, 125, 330}) {
    SCOPED_TRACE(window);
    PagedTables tables = engine.tables();
    for (int row = 0; row < kRaggedRows; ++row) {
      const std::int64_t first_seen = tables.lengths[row] - engine.rows[row].fresh + 1 - window;
      for (int column = 0; column < first_seen / 64; ++column) tables.block_table[row][column] = column % 2 ? -1 : 999;
    }
    engine.expect_right(tables, engine.random_queries(), {.window = window});
  }
}

TEST_P(Paged, AnyWorkspaceAndAnyHintGiveTheRightResult) {
  PagedEngine engine(setup(), device(), kRaggedRows);
  make_ragged(engine);
  const Array q = engine.random_queries();
  for (const PagedQuery& query : std::vector<PagedQuery>{{.prefill_tokens = 0},
                                                         {.prefill_tokens = 130},
                                                         {.max_queries = 150, .prefill_tokens = 1 << 20},
                                                         {.max_queries = 1},
                                                         {.max_queries = 5, .prefill_tokens = 0},
                                                         {.max_queries = 1 << 30}}) {
    SCOPED_TRACE(::testing::Message() << query.max_queries.value_or(-1) << ", " << query.prefill_tokens.value_or(-1));
    engine.expect_right(engine.tables(), q, query);
  }
  // As many queries as rows, which looks like plain decoding.
  engine.commit();
  engine.step({0, 0, 0, 0, 0, kRaggedRows, 0, 0, 0});
  engine.expect_right(engine.tables(), engine.random_queries());
}

TEST_P(Paged, WholePagesNeedNoExactPool) {
  PagedSetup without = setup();
  without.slots = 0;
  PagedEngine engine(without, device(), 3);
  for (const std::vector<int>& counts : {std::vector{128, 0, 64}, {64, 64, 0}}) {
    engine.step(counts);
    engine.expect_right(engine.tables(), engine.random_queries());
    engine.commit();
  }
  engine.rows[0].fresh = engine.rows[2].fresh = 1;
  engine.expect_right(engine.tables(), engine.random_queries());
  engine.expect_no_stray_write();
}

TEST_P(Paged, RowsShareAPrefix) {
  PagedEngine engine(setup(), device(), 3);
  engine.step({200, 0, 0});
  engine.commit([](const PagedRow&, std::int64_t column) { return column == 0; });
  engine.share(1, 0, 3);
  engine.share(2, 0, 2);
  engine.step({1, 1, 80});
  engine.expect_right(engine.tables(), engine.random_queries());
}

TEST_P(Paged, ArgumentsMayBePartsOfOneProjection) {
  PagedSetup square = setup();
  square.value_dim.reset();
  PagedEngine engine(square, device(), 2);
  engine.extend(0, engine.random_tokens(70), false);
  engine.extend(1, engine.random_tokens(1));
  const Tokens fresh = engine.rows[0].tokens.followed_by(engine.rows[1].tokens);
  const Array q = engine.random_queries();
  const std::int64_t dim = q.dim;
  for (const int offset : {0, 1}) {
    // A token's queries, keys and values lie side by side, aligned or not.
    const int width = (q.heads + 2 * square.kv_heads) * q.dim + offset;
    Array fused(q.tokens, 1, width);
    std::vector<int> firsts{offset};
    for (const Array* x : {&q, &fresh.k, &fresh.v}) {
      for (int token = 0; token < q.tokens; ++token) {
        std::ranges::copy(x->slice(token, 1).values, &fused.at(token, 0, firsts.back()));
      }
      firsts.push_back(firsts.back() + x->heads * q.dim);
    }
    const Tensor whole = fused.tensor(square.dtype).to(device());
    const auto part = [&](int index, int heads) {
      return whole.as_strided({q.tokens, heads, dim}, {width, dim, 1}, firsts[index]);
    };
    const PagedBatch batch = engine.batch(engine.tables());
    engine.kernels.store(batch, part(1, square.kv_heads), part(2, square.kv_heads));
    const Tensor out = Tensor::empty(square.dtype, {q.tokens, q.heads, dim}, device());
    const auto bytes = static_cast<std::int64_t>(engine.kernels.workspace_bytes({q.heads, 2, 2, q.tokens}));
    engine.kernels.attend(batch, part(0, q.heads), out, Tensor::empty(DType::kU8, {bytes}, device()));
    const Array want = engine.in_float64(0, q.slice(0, 70)).out.followed_by(engine.in_float64(1, q.slice(70, 1)).out);
    EXPECT_LE(relative_error(Array(out), want), kernel_bound(square.dtype, square.has_codes())) << offset;
  }
}

/// One step of an engine: rows leave, join with a shared prefix, decode, draft or take a chunk of their prompts.
void take_a_random_step(PagedEngine& engine) {
  const auto below = [&](std::int64_t limit) { return static_cast<int>(engine.random() % limit); };
  const int rows = static_cast<int>(engine.rows.size());
  for (int row = 0; row < rows; ++row) {
    if (below(8) > 0 && engine.rows[row].tokens.count() < 300) continue;
    const int source = below(rows);
    engine.share(row, source, below(std::min<std::int64_t>(engine.rows[source].tokens.count() / 64, 3) + 1));
  }
  for (int row = 0; row < rows; ++row) {
    const int to_the_page_end = static_cast<int>(64 - engine.rows[row].tokens.count() % 64);
    const std::array counts{0, 1, 1, 2 + below(7), to_the_page_end - 1, to_the_page_end, 9 + below(130)};
    engine.extend(row, engine.random_tokens(counts.at(below(counts.size()))), below(2) == 0);
  }
  const int padding = below(2) * below(9);
  engine.store(engine.tables(), padding);
  PagedQuery query;
  if (below(3) == 0) query.window = 1 + below(200);
  if (below(3) == 0) query.max_queries = 1 + below(20);
  if (below(4) == 0) query.earlier_layers = 1;
  if (below(3) == 0) query.prefill_tokens = below(400);
  engine.expect_right(engine.tables(), engine.random_queries(padding), query);
  for (int row = 0; row < rows; ++row) {
    const PagedRow& own = engine.rows[row];
    if (own.fresh > 1 && own.fresh < 9) engine.cut(row, own.tokens.count() - below(own.fresh + 1));
  }
  engine.commit([&](const PagedRow&, std::int64_t) { return below(2) == 0; });
}

TEST_P(Paged, RandomHistoriesMatchFloat64) {
  const char* factor = std::getenv("LONGFOLD_HISTORIES");
  for (int seed = 0; seed < (factor != nullptr ? std::stoi(factor) : 1); ++seed) {
    PagedSetup small = setup();
    small.pages = small.slots = 30;
    small.seed = 100 + seed;
    PagedEngine engine(small, device(), 4);
    for (int step = 0; step < 30 && !HasFailure(); ++step) {
      SCOPED_TRACE(::testing::Message() << "seed " << small.seed << ", step " << step);
      take_a_random_step(engine);
    }
    engine.expect_no_stray_write();
  }
}

TEST_P(Paged, ARejectedDraftLeavesNoTraceInTheCodes) {
  PagedEngine engine(setup(), device(), 1);
  engine.step({61});
  engine.commit();
  Tokens draft = engine.random_tokens(6);
  for (int token = 1; token < 6; ++token) draft.k.fill_token(token, token == 2 ? NAN : 100);
  engine.extend(0, draft);
  engine.store(engine.tables());
  engine.cut(0, 62);
  engine.commit();
  for (const int count : {1, 3, 1}) {
    engine.step({count});
    engine.expect_right(engine.tables(), engine.random_queries());
    engine.commit();
  }
}

LONGFOLD_RUN_ON_EACH_PAGED_VARIANT(Paged);

}  // namespace
}  // namespace longfold::test::paged_test
