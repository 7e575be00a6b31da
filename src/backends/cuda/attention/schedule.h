// Shares the items of a launch out among blocks. The host and the GPU run the same code, as a team of one or of many.
//
// A team has `rank()` and `size()`. Its `sum(values)` and `max(values)` leave the whole team's in each member, and
// `scan(values, totals)` replaces each value by the sum of the lower ranks'.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backends/cuda/attention/attend_params.h"

namespace longfold::cuda {

constexpr int kMostWaves = 4;

/// A last wave of few blocks would leave most of the GPU idle, so its items get more splits.
struct Tail {
  int first_block = kUnbounded;  ///< Of an item that does, before any has.
  int factor = 1;
};

struct Costs {
  std::array<float, kLists> page_loads;  ///< The bytes of a page of each list, in exact pages.
  int heads;
  int tile_rows;
  int slots;  ///< The blocks that the GPU runs at once.
  int fixed_cost;
  int least_load;  ///< Of a split.
  float detour;
  int most_partials;
  unsigned restored_lists;

  constexpr int blocks_of_a_split(const Item& item) const { return heads * ((item.rows + tile_rows - 1) / tile_rows); }
  constexpr float load(const Item& item, int list) const {
    return item.rows > 0 ? page_loads[list] * static_cast<float>(item.lists[list].pages) : 0;
  }
  constexpr float load(const Item& item) const { return load(item, 0) + load(item, 1) + load(item, 2); }
  constexpr int restored_pages(const Item& item) const {
    int pages = 0;
    for (int list = 0; list < kLists; ++list) pages += (restored_lists >> list & 1U) != 0 ? item.lists[list].pages : 0;
    return pages;
  }
  /// In proportion to the item's share of the `total` load, so that the launch has so many waves of blocks.
  constexpr int splits(float item_load, float total, int waves) const {
    constexpr float kAgainstRounding = 1e-3F;
    const float wanted = static_cast<float>(waves * slots) * item_load / std::max(total, 1.0F) + kAgainstRounding;
    return at_most(wanted, item_load);
  }
  constexpr int at_most(float splits, float item_load) const {
    return std::max(static_cast<int>(std::min(splits, item_load / static_cast<float>(least_load))), 1);
  }
  /// Its blocks, once they are split, are at most one wave.
  constexpr Tail tail_of(int blocks) const {
    const int left_over = blocks % slots;
    const int most = left_over + heads - 1;  // An item may begin just before the last wave.
    return blocks > slots && left_over > 0 && 2 * most <= slots ? Tail{blocks - most, slots / most} : Tail{};
  }
};

struct Waves {
  int count;
  Tail tail;
};

/// Tries no splits, then one wave of blocks, then two, and so on.
template <typename Team>
__host__ __device__ Waves choose_waves(Team& team, const Item* items, int count, const Costs& costs, float total) {
  constexpr int kTrials = kMostWaves + 1;
  std::array<float, std::size_t{2} * kTrials> sums{};  // The blocks of each trial, and then its partial results.
  std::array<float, kTrials> longest{};
  for (int i = team.rank(); i < count; i += team.size()) {
    const float load = costs.load(items[i]);
    for (int waves = 0; waves < kTrials; ++waves) {
      const auto splits = static_cast<float>(costs.splits(load, total, waves));
      sums[waves] += splits * static_cast<float>(costs.blocks_of_a_split(items[i]));
      if (splits > 1) sums[kTrials + waves] += splits * static_cast<float>(items[i].rows * costs.heads);
      longest[waves] = std::max(longest[waves], load / splits);
    }
  }
  team.sum(sums);
  team.max(longest);
  Waves best{};
  float least = std::numeric_limits<float>::max();
  for (int waves = 0; waves < kTrials; ++waves) {
    const auto fixed = static_cast<float>(costs.fixed_cost);
    const float blocks = std::max(sums[waves], 1.0F);
    const int later_waves = (static_cast<int>(blocks) - 1) / costs.slots;
    const float spare_partials = static_cast<float>(costs.most_partials) - sums[kTrials + waves];
    const bool may_split_tail =
        waves < kMostWaves && spare_partials >= static_cast<float>(costs.slots * costs.tile_rows);
    const Tail tail = may_split_tail ? costs.tail_of(static_cast<int>(blocks)) : Tail{};
    const float each = total / blocks;
    const float saved = each - each / static_cast<float>(costs.at_most(static_cast<float>(tail.factor), each));
    const float join = sums[kTrials + waves] > 0 || saved > 0 ? fixed / 2 : 0;
    const float time = longest[waves] + fixed + static_cast<float>(later_waves) * (each + fixed) - saved + join;
    // Fewer blocks than slots may already use all of the memory's bandwidth, so more must gain a tenth.
    if (time < 0.9F * least && spare_partials >= 0) {
      best = {waves, tail};
      least = time;
    }
  }
  return best;
}

/// One warp for each list that has pages. Each of the others goes to the list whose warps then have the most to read.
constexpr void deal_out_warps(Item& item, std::array<float, kLists> page_loads) {
  std::array<float, kLists> loads{};
  std::array<float, kLists> warps{};
  int dealt = 0;
  for (int list = 0; list < kLists; ++list) {
    loads[list] = page_loads[list] * static_cast<float>(item.lists[list].pages);
    warps[list] = loads[list] > 0 ? 1 : 0;
    dealt += loads[list] > 0 ? 1 : 0;
  }
  const auto needs_more = [&](int list, int other) {
    return loads[other] == 0 || (loads[list] > 0 && loads[list] * warps[other] >= loads[other] * warps[list]);
  };
  for (; dealt < kDecodeWarps; ++dealt) {
    if (loads[0] > 0 && needs_more(0, 1) && needs_more(0, 2)) {
      ++warps[0];
    } else if (needs_more(1, 2)) {
      ++warps[1];
    } else {
      ++warps[2];
    }
  }
  for (int list = 0; list < kLists; ++list) {
    item.first_warps[list + 1] = item.first_warps[list] + static_cast<int>(warps[list]);
  }
}

/// Gathers an item's exact pages in its last few splits, which get that many fewer codes.
constexpr void set_exact_pages_apart(Item& item, float cold_load, float detour) {
  const float codes = cold_load * static_cast<float>(item.lists[kQuantizedList].pages);
  const auto exact = static_cast<float>(item.lists[kExactList].pages + item.lists[kExactList + 1].pages);
  if (detour == 0 || item.splits == 1 || codes == 0 || exact == 0) return;
  const auto splits = static_cast<float>(item.splits);
  const float even = (codes + exact) / splits;
  const int in_proportion = static_cast<int>(2 * exact / even + 1) / 2;
  const int own = std::max(in_proportion, static_cast<int>(exact / (even + detour)) + 1);
  if (own >= item.splits) return;
  const float each = even + static_cast<float>(own) * detour / splits;
  item.exact_splits = own;
  item.codes_beside_exact =
      static_cast<int>(std::max(static_cast<float>(own) * (each - detour) - exact, 0.0F) / cold_load);
}

struct Schedule {
  Plan plan;
  int partials;
};

/// Fills in the schedule of each item, from its rows and the lengths of its lists.
template <typename Team>
__host__ __device__ Schedule schedule(Team& team, Item* items, int count, const Costs& costs) {
  std::array<float, 1> total{};
  for (int i = team.rank(); i < count; i += team.size()) {
    total[0] += costs.load(items[i]) * static_cast<float>(costs.blocks_of_a_split(items[i]));
  }
  team.sum(total);
  const Waves waves = choose_waves(team, items, count, costs, total[0]);

  enum Count : std::uint8_t { kBlocks, kPartials, kSplitRows, kRestored, kCounts };
  std::array<int, kCounts> before{};
  int blocks_without_tail = 0;
  for (int first = 0; first < count; first += team.size()) {
    const int i = first + team.rank();
    const float load = i < count ? costs.load(items[i]) : 0;
    int splits = costs.splits(load, total[0], waves.count);
    if (waves.tail.factor > 1) {
      std::array<int, 1> blocks{i < count ? splits * costs.blocks_of_a_split(items[i]) : 0};
      std::array<int, 1> all{};
      team.scan(blocks, all);
      if (blocks_without_tail + blocks[0] >= waves.tail.first_block) {
        splits = costs.at_most(static_cast<float>(splits * waves.tail.factor), load);
      }
      blocks_without_tail += all[0];
    }
    std::array<int, kCounts> own{};
    if (i < count) {
      Item& item = items[i];
      item.splits = splits;
      deal_out_warps(item, costs.page_loads);
      set_exact_pages_apart(item, costs.page_loads[kQuantizedList], costs.detour);
      const int split_rows = item.splits > 1 ? item.rows : 0;
      own = {item.splits * costs.blocks_of_a_split(item), item.splits * split_rows * costs.heads, split_rows,
             item.rows > 0 ? costs.restored_pages(item) : 0};
    }
    std::array<int, kCounts> totals{};
    team.scan(own, totals);
    if (i < count) {
      items[i].first_block = before[kBlocks] + own[kBlocks];
      items[i].first_partial = before[kPartials] + own[kPartials];
      items[i].first_split_row = before[kSplitRows] + own[kSplitRows];
      items[i].first_restored = before[kRestored] + own[kRestored];
    }
    for (int k = 0; k < kCounts; ++k) before[k] += totals[k];
  }
  return {{before[kBlocks], before[kSplitRows], before[kRestored], 0}, before[kPartials]};
}

/// The host.
struct TeamOfOne {
  static constexpr int rank() { return 0; }
  static constexpr int size() { return 1; }
  template <typename Values>
  constexpr void sum(Values& /*values*/) const {}
  template <typename Values>
  constexpr void max(Values& /*values*/) const {}
  template <typename Values>
  constexpr void scan(Values& values, Values& totals) const {
    totals = values;
    values = {};
  }
};

}  // namespace longfold::cuda
