#include "backends/cuda/attention/replay.h"

#include <algorithm>
#include <array>

#include "backends/cuda/attention/attend_launch.h"
#include "backends/cuda/runtime/context.h"
#include "common/text.h"
#include "ops/strided.h"

namespace longfold::cuda {
namespace {

constexpr std::array kSides{core::Side::kKeys, core::Side::kValues};

/// With one item for each stretch of each sequence.
Decoding describe_stretches(Call& call, const core::ReplayCall& replay) {
  std::vector<core::AttendItem> items;
  for (std::size_t i = 0; i < replay.sequences.size(); ++i) {
    for (const core::Stretch& stretch : replay.sequences[i].stretches) {
      items.push_back(replay.attend.items[i]);
      items.back().position = stretch.position();
      items.back().runs = replay.runs(stretch);
    }
  }
  core::AttendCall all = replay.attend;
  all.items = items;
  return describe_decoding(call, all);
}

/// One sequence's stretches.
struct Course {
  const core::ReplayedSequence& sequence;
  std::span<const Work> works;
  std::array<const std::byte*, 2> token;  ///< By side.
  int first_extent;                       ///< In the live table.

  /// Each list at its longest, for which the one grid of all steps is planned.
  Work longest() const {
    Work work{works.front().item, {}};
    for (int list = 0; list < kLists; ++list) {
      const auto pages = [&](const Work& each) { return each.pages(list); };
      work.lists.at(list) = std::ranges::max_element(works, {}, pages)->lists.at(list);
    }
    return work;
  }

  int most_extents() const {
    const auto extents = [](const Work& work) {
      std::size_t count = 0;
      for (const std::vector<Extent>& list : work.lists) count += list.size();
      return count;
    };
    return static_cast<int>(extents(*std::ranges::max_element(works, {}, extents)));
  }

  /// Appends the stretch's extents to `extents`.
  Stretch lay_out(std::size_t index, const Item& planned, std::vector<Extent>& extents) const {
    const core::Stretch& stretch = sequence.stretches[index];
    Stretch laid{};
    laid.first_step = stretch.first_step;
    laid.last_step = stretch.first_step + stretch.steps - 1;
    laid.item = planned;
    laid.item.position = works[index].item.position;
    for (int list = 0; list < kLists; ++list) {
      const std::vector<Extent>& own = works[index].lists.at(list);
      laid.item.lists[list] = {first_extent + laid.extent_count, static_cast<int>(own.size()),
                               works[index].pages(list)};
      laid.extent_count += static_cast<int>(own.size());
      const bool has_token = !own.empty() && own.back().position + own.back().tokens == stretch.position() + 1;
      if (has_token) laid.growing_extent = laid.extent_count - 1;
      extents.insert(extents.end(), own.begin(), own.end());
    }
    for (const core::Side side : kSides) {
      const auto i = static_cast<std::size_t>(side);
      laid.stores[i] = {address_of(stretch.target().side(side)), token.at(i), stretch.target().count - 1, 1};
      if (stretch.aged == nullptr) continue;
      laid.ageings[i] = {address_of(stretch.aged->side(side)), address_of(stretch.hot.front().side(side)), 0,
                         kPageTokens};
    }
    return laid;
  }

  Schedule send(Call& call, const Item& planned, Extent* live_extents) const {
    std::vector<Stretch> stretches;
    stretches.reserve(works.size());
    std::vector<Extent> extents;
    for (std::size_t index = 0; index < works.size(); ++index) stretches.push_back(lay_out(index, planned, extents));
    const auto* next = call.table<Extent>(extents);
    for (Stretch& stretch : stretches) stretch.extents = std::exchange(next, next + stretch.extent_count);
    return {reinterpret_cast<int*>(address_of({sequence.counter.get()})), sequence.steps(),
            call.table<Stretch>(stretches), live_extents + first_extent};
  }
};

}  // namespace

void capture_step(Call& call, const core::ReplayCall& replay) {
  core::require(replay.keys.device() && replay.values.device() && replay.attend.items[0].queries.device(),
                "step: in a CUDA graph q, k and v must be on the GPU");
  Decoding decoding = describe_stretches(call, replay);
  std::vector<Course> courses;
  std::vector<Work> planned;
  std::span<const Work> works = decoding.works;
  int extents = 0;
  for (const core::ReplayedSequence& sequence : replay.sequences) {
    const auto row = [&](const Tensor& tensor) { return address_of(core::slice(tensor, std::ssize(courses), 1)); };
    courses.push_back(
        {sequence, works.first(sequence.stretches.size()), {row(replay.keys), row(replay.values)}, extents});
    works = works.subspan(sequence.stretches.size());
    extents += courses.back().most_extents();
    planned.push_back(courses.back().longest());
  }
  Attend& params = decoding.params;
  plan_attention(call, params, planned, decoding.kernel);

  const std::size_t count = courses.size();
  auto* table = call.scratch<std::byte>(count * sizeof(Item) + extents * sizeof(Extent));
  params.items = static_cast<int>(count);
  params.large_table = table;
  std::vector<Schedule> schedules;
  schedules.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    schedules.push_back(
        courses[i].send(call, planned[i].item, reinterpret_cast<Extent*>(table + count * sizeof(Item))));
  }
  auto* jobs = call.scratch<Job>(4 * count);
  const Advance live{call.table<Schedule>(schedules),
                     reinterpret_cast<int*>(address_of({replay.fault_flag.get()})),
                     reinterpret_cast<Item*>(table),
                     {jobs, jobs + count},
                     {jobs + 2 * count, jobs + 3 * count}};

  const int heads = replay.attend.kv_heads;
  core::Buffer* flag = replay.fault_flag.get();
  advance(call, live, params.items);
  write_listed(call, {replay.exact.keys, heads, &replay.keys, {}, flag}, live.live_stores[0], count);
  write_listed(call, {replay.exact.values, heads, &replay.values, {}, flag}, live.live_stores[1], count);
  launch_planned(call, params, planned, decoding.kernel);
  if (!replay.cold.is_quantized()) return;
  write_listed(call, {replay.cold.keys, heads, nullptr, {}}, live.live_ageings[0], count);
  write_listed(call, {replay.cold.values, heads, nullptr, {}}, live.live_ageings[1], count);
}

}  // namespace longfold::cuda
