#include "backends/cuda/attention/attend_launch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/numbers.h"
#include "common/text.h"

namespace longfold::cuda {
namespace {

constexpr int kMostWaves = 4;
constexpr double kMostPartialBytes = 64 << 20;

/// The bytes of a list's pages, in exact pages.
double load_of(const Attend& params, const Work& work, int list) {
  const ListLayout& layout = params.layouts[list];
  if (!layout.keys.is_quantized || !layout.values.is_quantized) return work.pages(list);
  const auto bytes = static_cast<double>(layout.keys.head_bytes + layout.values.head_bytes);
  return work.pages(list) * bytes / (2 * kPageTokens * (params.key_dim + params.value_dim));
}

std::int64_t blocks_of_a_split(const Attend& params, const Work& work, const AttendKernel& kernel) {
  return std::int64_t{params.heads} * core::ceil_div(work.item.rows, kernel.tile_rows);
}

/// Tries to fill one wave of blocks, then two, and so on, with splits in proportion to each item's pages.
void choose_splits(const Attend& params, std::span<Work> works, const AttendKernel& kernel, int slots) {
  std::vector<double> loads;
  double total = 0;
  for (const Work& work : works) {
    loads.push_back(load_of(params, work, 0) + load_of(params, work, 1) + load_of(params, work, 2));
    total += loads.back() * static_cast<double>(blocks_of_a_split(params, work, kernel));
  }
  const auto split_for = [&](int waves) {
    double blocks = 0;
    double longest = 0;
    double partial_bytes = 0;
    for (std::size_t i = 0; i < works.size(); ++i) {
      const double wanted = std::min(waves * slots * loads[i] / std::max(total, 1.0) + 1e-6, loads[i] / 2);
      const double splits = std::max(std::floor(wanted), 1.0);
      works[i].item.splits = static_cast<int>(splits);
      blocks += splits * static_cast<double>(blocks_of_a_split(params, works[i], kernel));
      longest = std::max(longest, loads[i] / splits);
      if (splits > 1) partial_bytes += splits * works[i].item.rows * params.heads * params.value_dim * sizeof(float);
    }
    if (partial_bytes > kMostPartialBytes) return std::numeric_limits<double>::infinity();
    const double mean = total / blocks;
    return longest + kernel.fixed_cost + (std::ceil(blocks / slots) - 1) * (mean + kernel.fixed_cost);
  };
  int best = 0;
  double least = split_for(0);
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const double time = split_for(waves);
    if (time < 0.9 * least) {  // Fewer blocks than slots may already use all of the memory's bandwidth.
      best = waves;
      least = time;
    }
  }
  split_for(best);
}

/// In proportion to the lists' bytes, and at least one for each that has pages.
void deal_out_warps(Attend& params, std::span<const Work> works) {
  std::array<double, kLists> loads{};
  for (const Work& work : works) {
    for (int list = 0; list < kLists; ++list) loads.at(list) += load_of(params, work, list);
  }
  if (loads == decltype(loads){}) loads.back() = 1;
  std::array<int, kLists> warps{};
  for (int dealt = 0; dealt < kDecodeWarps; ++dealt) {
    const auto need = [&](int list) { return loads.at(list) / (warps.at(list) + 1e-12); };
    ++warps.at(std::ranges::max({0, 1, 2}, {}, need));
  }
  for (int list = 0; list < kLists; ++list) params.first_warps[list + 1] = params.first_warps[list] + warps.at(list);
}

void number_blocks(Attend& params, std::span<Work> works, const AttendKernel& kernel) {
  std::int64_t blocks = 0;
  for (Work& work : works) {
    work.item.first_block = static_cast<int>(blocks);
    blocks += work.item.splits * blocks_of_a_split(params, work, kernel);
    core::require(blocks < std::int64_t{1} << 30, "attention on CUDA: too many queries and heads for one call");
  }
  params.blocks = static_cast<int>(blocks);
}

}  // namespace

void set_table(Call& call, Attend& params, std::span<const Work> works) {
  std::vector<std::byte> table(works.size() * sizeof(Item));
  int extents = 0;
  for (std::size_t i = 0; i < works.size(); ++i) {
    Item item = works[i].item;
    for (int list = 0; list < kLists; ++list) {
      const std::span<const Extent> own = works[i].lists.at(list);
      item.lists[list] = {extents, static_cast<int>(own.size()), works[i].pages(list)};
      extents += item.lists[list].extents;
      const std::span<const std::byte> bytes = std::as_bytes(own);
      table.insert(table.end(), bytes.begin(), bytes.end());
    }
    core::write_as(&table[i * sizeof(Item)], item);
  }
  params.items = static_cast<int>(works.size());
  const bool fits = table.size() <= Attend::kTableBytes;
  params.large_table = fits ? nullptr : call.table<std::byte>(table);
  if (fits) std::ranges::copy(table, std::begin(params.small_table));
}

void plan_attention(Call& call, Attend& params, std::span<Work> works, const AttendKernel& kernel) {
  choose_splits(params, works, kernel, call.properties().multiProcessorCount * kernel.blocks_per_multiprocessor);
  deal_out_warps(params, works);
  number_blocks(params, works, kernel);
  int partials = 0;
  for (Work& work : works) {
    if (work.item.splits == 1) continue;
    work.item.first_partial = std::exchange(partials, partials + params.heads * work.item.rows * work.item.splits);
  }
  params.partial_weights = call.scratch<float2>(partials);
  params.partial_sums = call.scratch<float>(static_cast<std::size_t>(partials) * params.value_dim);
}

void launch_planned(Call& call, const Attend& params, std::span<const Work> works, const AttendKernel& kernel) {
  call.launch(kernel.function, {dim3(params.blocks), kernel.threads, kernel.shared_bytes, true}, params);
  int most_split_rows = 0;
  for (const Work& work : works) {
    if (work.item.splits > 1) most_split_rows = std::max(most_split_rows, work.item.rows);
  }
  if (most_split_rows > 0) join_splits(call, params, most_split_rows);
}

void launch_attention(Call& call, Attend& params, std::span<Work> works, const AttendKernel& kernel) {
  plan_attention(call, params, works, kernel);
  set_table(call, params, works);
  launch_planned(call, params, works, kernel);
}

void launch_repair(Call& call, Attend& params, std::span<Work> works) {
  const AttendKernel kernel = general_kernel(params);
  for (Work& work : works) work.item.splits = 1;
  number_blocks(params, works, kernel);
  set_table(call, params, works);
  const int blocks = std::min(params.blocks, 2 * call.properties().multiProcessorCount);
  call.launch(kernel.function, {dim3(blocks), kernel.threads, kernel.shared_bytes, true}, params);
}

}  // namespace longfold::cuda
