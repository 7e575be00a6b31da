// A back end that keeps `DeviceTables` as CUDA does, but in host memory and with the CPU's kernels. It lets the tests
// reach all that the host does for such a device, and the code that the device shares with it.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <functional>

#include "common/numbers.h"
#include "longfold/error.h"
#include "ops/device_tables.h"
#include "ops/host_backend.h"
#include "ops/strided.h"

namespace longfold::test {

class SteppingCpu final : public core::HostBackend, core::DeviceTables {
 public:
  SteppingCpu() : HostBackend({"stepping", "cpu", ""}, {}) {}

  /// Returns the graph of one step.
  std::function<void()> captured(const std::function<void()>& work) {
    is_capturing_ = true;
    const std::shared_ptr<void> ends(nullptr, [this](void*) { is_capturing_ = false; });
    work();
    return std::move(graph_);
  }

  int steps_taken = 0;
  std::size_t patches_sent = 0;
  int calls_until_failure = -1;  ///< Of those that a real device may refuse.

 private:
  void may_fail() {
    if (calls_until_failure-- == 0) throw OutOfMemory("as planned");
  }

  core::DeviceTables* device_tables() override { return this; }
  std::shared_ptr<core::Buffer> allocate_table(std::size_t bytes) override {
    may_fail();
    return allocate(bytes);
  }
  std::byte* address_of(core::Location location) const override { return location.host(); }
  void patch(std::span<const core::Patch> patches) override {
    may_fail();
    for (const auto& [target, bytes] : patches) std::ranges::copy(bytes, target);
    patches_sent += patches.size();
  }
  bool suits(const core::PageFormat& /*exact*/, const core::PageFormat& /*cold*/, int /*group*/,
             DType /*queries*/) const override {
    return true;
  }
  bool is_capturing() override { return is_capturing_; }
  void wait_for_replays() override {}
  std::int32_t read_after_replays(core::Location word) override { return core::read_as<std::int32_t>(word.host()); }
  void clear_after_replays(core::Location word) noexcept override { core::write_as(word.host(), std::int32_t{0}); }

  void step(const core::StepCall& call) override {
    // A graph keeps no page alive, and nothing of the call but its tensors.
    auto work = [this, exact = call.exact, cold = call.cold, rows = std::vector(call.rows.begin(), call.rows.end()),
                 tensors = std::array{call.queries, call.keys, call.values, call.out}, scores = call.scores,
                 kept = std::vector(call.kept.begin(), call.kept.end()), flag = call.fault_flag] {
      for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
        const auto [q, k, v, out] =
            std::apply([&](auto&... all) { return std::array{core::slice(all, i, 1)...}; }, tensors);
        const core::StepCall own{exact, cold, {}, q, k, v, out, nullptr, scores, flag, {}, {}};
        core::RowState& state = *rows[i].state;
        if (kept.empty()) {
          step_row(state, state.start + rows[i].steps_taken, own);
        } else if (state.length >= state.replay_end) {
          core::write_as(flag->host(), core::kNoRoomFault);
        } else if (const core::StepPages pages = step_row(state, state.length++, own); pages.ageing != nullptr) {
          core::BorrowedHostBuffer source(pages.ageing->keys);
          core::BorrowedHostBuffer target(pages.aged_into->keys);
          if (cold.is_quantized()) age({{&source}, {&target}}, own);
        }
      }
    };
    if (is_capturing_) {
      graph_ = work;
      return;
    }
    work();
    for (const core::Ageing& ageing : call.ageings) age(ageing, call);
    may_fail();
  }

  core::Location values_of(core::Location page, const core::PageFormat& format, const core::StepCall& call) const {
    return page + call.scores.kv_heads * head_bytes(format.keys);
  }

  core::StepPages step_row(const core::RowState& row, int length, const core::StepCall& call) {
    const core::StepPages pages = row.pages_of_step(length, static_cast<int>(call.scores.window));
    std::deque<core::BorrowedHostBuffer> buffers;
    const auto spans_of = [&](core::EntryRange range, const core::PageFormat& format) {
      std::vector<core::Span> spans;
      for (const core::PageEntry& entry : std::span(range.first, range.count)) {
        const core::Location keys{&buffers.emplace_back(entry.keys)};
        spans.push_back({keys, values_of(keys, format, call), entry.position,
                         std::min(entry.count, length + 1 - entry.position), nullptr});
      }
      return spans;
    };
    const std::array lists{spans_of(pages.prefix, call.exact), spans_of(pages.cold, call.cold),
                           spans_of(pages.hot, call.exact)};
    const core::Span& target = lists[2].empty() ? lists[0].back() : lists[2].back();
    const int heads = call.scores.kv_heads;
    write({call.exact.keys, heads, &call.keys, std::array{core::WriteJob{target.keys, target.count - 1, 1}}});
    write({call.exact.values, heads, &call.values, std::array{core::WriteJob{target.values, target.count - 1, 1}}});

    const core::AttendItem item{
        call.queries, call.out, std::nullopt,
        std::nullopt, length,   {{&call.exact, lists[0]}, {&call.cold, lists[1]}, {&call.exact, lists[2]}}};
    core::AttendCall attention = call.scores;
    attention.items = {&item, 1};
    cpu_->attend(attention);
    ++steps_taken;
    return pages;
  }

  void age(const core::Ageing& ageing, const core::StepCall& call) {
    const auto encode = [&](const core::SideFormat& side, core::Location target, core::Location source) {
      write({side, call.scores.kv_heads, nullptr, std::array{core::WriteJob{target, 0, core::kPageTokens, 0, source}}});
    };
    encode(call.cold.keys, ageing.cold, ageing.exact);
    encode(call.cold.values, values_of(ageing.cold, call.cold, call), values_of(ageing.exact, call.exact, call));
  }

  /// A real device reads the entries in place of the spans.
  void attend(const core::AttendCall& call) override {
    for (const core::AttendItem& item : call.items) {
      for (const core::Run& run : item.runs) {
        for (std::size_t i = 0; i < run.spans.size() && run.entries.buffer != nullptr; ++i) {
          const core::Span& span = run.spans[i];
          ASSERT_EQ(core::read_as<core::PageEntry>(run.entries.host() + i * sizeof(core::PageEntry)),
                    (core::PageEntry{span.keys.host(), static_cast<int>(span.position), span.count}));
        }
      }
    }
    cpu_->attend(call);
  }

  std::size_t head_bytes(const core::SideFormat& format) const override { return cpu_->head_bytes(format); }
  void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) const override {
    cpu_->to_plain(format, head, plain);
  }
  void write(const core::WriteCall& call) override { cpu_->write(call); }
  void from_plain(const core::SideFormat& /*format*/, const std::byte* /*plain*/, std::byte* /*head*/) const override {
    FAIL();
  }
  void subtract_basis(const core::BasisCall& /*call*/) override { FAIL(); }
  void merge(const core::MergeCall& /*call*/) override { FAIL(); }
  void expand(const core::ExpandCall& /*call*/) override { FAIL(); }
  void sum_words(const core::SumCall& /*call*/) override { FAIL(); }
  void delta_forward(const core::DeltaCall& /*call*/, const DeltaOutputs& /*outputs*/) override { FAIL(); }
  void delta_backward(const core::DeltaCall& /*call*/, const DeltaOutputs& /*upstream*/,
                      const DeltaInputs& /*gradients*/) override {
    FAIL();
  }

  std::shared_ptr<core::Backend> cpu_ = Device("cpu").backend();
  bool is_capturing_ = false;
  std::function<void()> graph_;
};

}  // namespace longfold::test
