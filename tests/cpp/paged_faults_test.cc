// Bad tables and bad numbers reach their own rows of the paged operations, and nothing else.
#include "paged_engine.h"

namespace longfold::test::paged_faults_test {
namespace {

class PagedFaults : public OnEachPagedVariant {};

TEST_P(PagedFaults, ABadEntrySpoilsOnlyItsRow) {
  const int pages = setup().pages;
  const int slots = setup().slots;
  using Spoil = std::function<void(PagedTables&)>;
  for (const int count : {1, 70}) {
    PagedEngine engine(setup(), device(), 3);
    engine.step({70, 1200, 10});
    engine.commit();
    engine.step({1, count, 3});
    const std::vector<std::int32_t>& own = engine.rows[1].pages;
    std::vector<Spoil> spoils;
    for (const std::size_t column : {std::size_t{0}, own.size() - 1}) {
      for (const int page : {-1, pages, INT32_MAX, INT32_MIN}) {
        spoils.emplace_back([=](PagedTables& tables) { tables.block_table[1][column] = page; });
      }
      for (const int slot : {-2, slots, INT32_MAX}) {
        if (!setup().has_codes()) continue;
        spoils.emplace_back([=](PagedTables& tables) { tables.exact_slots[own[column]] = slot; });
      }
    }
    for (const int length : {count - 1, -1, INT32_MIN, static_cast<int>(own.size()) * 64 + 1, INT32_MAX}) {
      spoils.emplace_back([=](PagedTables& tables) { tables.lengths[1] = length; });
    }
    const Array q = engine.random_queries(1);
    for (std::size_t i = 0; i < spoils.size(); ++i) {
      SCOPED_TRACE(::testing::Message() << "fault " << i << " in a row of " << count << " queries");
      PagedTables tables = engine.tables();
      spoils[i](tables);
      engine.store(tables);
      engine.kernels.encode(engine.batch(tables));
      engine.expect_right(tables, q, {}, 1);
    }
    engine.expect_right(engine.tables(), q);
    engine.expect_no_stray_write();
  }
}

TEST_P(PagedFaults, ARowWithoutNewTokensMayHoldAnything) {
  PagedEngine engine(setup(), device(), 3);
  engine.extend(1, engine.random_tokens(64));
  PagedTables tables = engine.tables();
  tables.lengths[0] = INT32_MAX;
  tables.lengths[2] = -5;
  engine.store(tables);
  engine.kernels.encode(engine.batch(tables));
  engine.expect_right(tables, engine.random_queries());
  engine.expect_no_stray_write();
}

TEST_P(PagedFaults, BadQueryStartsWriteNothingAndGiveNan) {
  PagedEngine engine(setup(), device(), 3);
  for (int row = 0; row < 3; ++row) engine.extend(row, engine.random_tokens(64));
  const std::vector<std::byte> before = engine.pool_bytes();
  for (const std::vector<std::int32_t>& starts : {std::vector{1, 64, 128, 192},
                                                  {-1, 63, 127, 191},
                                                  {0, 64, 63, 127},
                                                  {0, INT32_MIN, 128, 192},
                                                  {0, INT32_MAX, 128, 192},
                                                  {0, 64, 128, 195},
                                                  {0, 64, 128, INT32_MAX}}) {
    SCOPED_TRACE(::testing::PrintToString(starts));
    PagedTables tables = engine.tables();
    tables.query_starts = starts;
    engine.store(tables, 2);
    // `encode` has no tensor of tokens that the last start could pass.
    if (starts.back() <= 192) engine.kernels.encode(engine.batch(tables));
    const Expected got = engine.attend(tables, engine.random_queries(2));
    EXPECT_TRUE(is_all_nan(got.out) && is_all_nan(got.lse));
    EXPECT_TRUE(engine.pool_bytes() == before);
  }
}

TEST_P(PagedFaults, PartOfAPageWithoutASlotGivesNan) {
  if (!setup().has_codes()) GTEST_SKIP() << "an exact format has no slots";
  PagedEngine engine(setup(), device(), 2);
  engine.step({64, 64});
  engine.commit();
  engine.step({1, 1});
  PagedTables tables = engine.tables();
  tables.exact_slots[engine.rows[1].pages[1]] = -1;
  // The page holds the codes of an earlier request, which must not pass for this one's.
  tables.block_table[1][1] = engine.rows[1].pages[0];
  engine.store(tables);
  engine.expect_right(tables, engine.random_queries(), {}, 1);
}

TEST_P(PagedFaults, ABadNumberSpoilsJustTheQueriesThatSeeIt) {
  constexpr int kTokens = 200;
  constexpr int kBad = 90;
  const PagedQuery query{.scores = {{.softcap = 30.0F}}, .window = 80};
  const PagedSetup& given = setup();
  const float too_large = given.exact_dtype == DType::kF16 ? 1e5F : 3.4e38F;
  struct Fault {
    Array Tokens::* side;
    float number;
    bool exact;
  };
  for (const Fault& fault : {Fault{&Tokens::k, NAN, true},
                             {&Tokens::v, INFINITY, true},
                             {&Tokens::k, -too_large, false},
                             {&Tokens::v, NAN, false}}) {
    SCOPED_TRACE(::testing::Message() << fault.number << (fault.side == &Tokens::k ? " in a key" : " in a value"));
    PagedEngine engine(given, device(), 2);
    const Tokens clean = engine.random_tokens(kTokens);
    Tokens bad = clean;
    (bad.*fault.side).at(kBad, 1, 5) = fault.number;
    engine.extend(0, bad, fault.exact);
    engine.extend(1, clean, fault.exact);
    engine.store(engine.tables());
    // Before and after the page is encoded, and for prefill and decode.
    for (const int length : {kTokens, kTokens, kBad + 80 + 1, kBad + 80, kBad + 1, kBad}) {
      PagedTables tables = engine.tables();
      const int count = length == kTokens ? kTokens : 1;
      tables.lengths = {length, length};
      tables.query_starts = {0, count, 2 * count};
      const Array q = Array::normal(count, given.kv_heads * given.group, given.dim, 3).rounded(given.dtype);
      const Array both = engine.attend(tables, q.followed_by(q), query).out;
      Array got = both.slice(0, count);
      Array unspoilt = both.slice(count, count);
      Array want = attention_in_float64(q, clean.k, clean.v, {length - count, 0, 80}, query.scores).out;
      for (int i = 0; i < count; ++i) {
        const int position = length - count + i;
        for (int head = given.group; head < 2 * given.group && position >= kBad && position < kBad + 80; ++head) {
          const std::span row(&got.at(i, head, 0), got.dim);
          ASSERT_TRUE(std::ranges::all_of(row, [](float x) { return std::isnan(x); })) << position << " of " << length;
          for (Array* x : {&got, &unspoilt, &want}) std::fill_n(&x->at(i, head, 0), got.dim, 0);
        }
      }
      // The page's mean has one key fewer, so its codes differ, but are no worse.
      EXPECT_LE(relative_error(got, want), 1.5 * relative_error(unspoilt, want) + kernel_bound(given.dtype, true))
          << length;
      engine.commit();
    }
  }
}

LONGFOLD_RUN_ON_EACH_PAGED_VARIANT(PagedFaults);

}  // namespace
}  // namespace longfold::test::paged_faults_test
