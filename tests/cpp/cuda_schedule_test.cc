// How the CUDA back end shares a batch out among blocks. The host runs the same code as the GPU.
#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "backends/cuda/attention/schedule.h"

namespace longfold::test {
namespace {

constexpr cuda::Costs kCosts{.page_loads = {0.25F, 1, 1},
                             .heads = 8,
                             .tile_rows = 4,
                             .slots = 396,
                             .fixed_cost = 2,
                             .least_load = 1,
                             .detour = 2,
                             .most_partials = cuda::kMostWaves * 396 * 4,
                             .restored_lists = 0};

std::vector<cuda::Item> batch_of(int count, int pages) {
  cuda::Item item{};
  item.rows = 4;
  item.lists[cuda::kQuantizedList].pages = pages;
  item.lists[cuda::kExactList].pages = 3;
  std::vector items(count, item);
  return items;
}

cuda::Schedule schedule_of(std::vector<cuda::Item>& items, const cuda::Costs& costs = kCosts) {
  cuda::TeamOfOne team;
  return cuda::schedule(team, items.data(), static_cast<int>(items.size()), costs);
}

TEST(CudaSchedule, SplitsOnlyTheItemsOfAShortLastWave) {
  std::vector items = batch_of(256, 13);  // Five waves, and 68 blocks.
  schedule_of(items);
  for (int i = 0; i < 256; ++i) EXPECT_EQ(items[i].splits, i < 247 ? 1 : 5) << i;
}

TEST(CudaSchedule, GivesTheSplitsOfExactPagesFewerCodes) {
  const auto apart = [](int pages, int splits) {
    cuda::Item item = batch_of(1, pages)[0];
    item.splits = splits;
    cuda::set_exact_pages_apart(item, 0.25F, 2);
    return std::pair<int, int>(item.exact_splits, item.codes_beside_exact);
  };
  EXPECT_EQ(apart(28, 10), std::pair(3, 0));
  EXPECT_EQ(apart(124, 16), std::pair(1, 0));
  EXPECT_EQ(apart(580, 6), std::pair(1, 80));  // Each then takes as long as 100 pages of codes.
  EXPECT_EQ(apart(1, 2), std::pair(0, 0));
  EXPECT_EQ(apart(580, 1), std::pair(0, 0));
}

TEST(CudaSchedule, StaysWithinTheGridAndThePartialResults) {
  for (const int most_partials : {0, 1000, 2000, kCosts.most_partials}) {
    cuda::Costs costs = kCosts;
    costs.most_partials = most_partials;
    for (int count = 1; count < 300; ++count) {
      std::vector items = batch_of(count, 1 + 997 * count % 600);
      items[count / 2].lists[cuda::kQuantizedList].pages *= 1 + count % 3 * 20;
      const cuda::Schedule made = schedule_of(items, costs);
      ASSERT_LE(made.partials, most_partials) << count;
      ASSERT_LE(made.plan.blocks, count * costs.heads + cuda::kMostWaves * costs.slots) << count;
      ASSERT_EQ(made.plan.blocks, items.back().first_block + items.back().splits * costs.heads) << count;
    }
  }
}

}  // namespace
}  // namespace longfold::test
