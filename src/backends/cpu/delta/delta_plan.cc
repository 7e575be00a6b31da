// Cuts the calls of the gated delta rule into tasks for the threads.
#include <algorithm>
#include <atomic>
#include <vector>

#include "backends/cpu/backend.h"
#include "backends/cpu/delta/delta_task.h"
#include "backends/cpu/runtime/parallel.h"
#include "backends/cpu/runtime/subnormals.h"
#include "common/numbers.h"

namespace longfold::cpu {
namespace {

using core::DeltaCall;

/// Each holds a segment's states, so this bounds the memory of a backward call.
constexpr int kMaxBackwardWorkers = 64;
/// A cache line of f32, and the widest vector.
constexpr int kSliceColumns = 16;

struct Load {
  explicit Load(const DeltaCall& call) {
    std::int64_t tokens = 0;
    for (const core::DeltaSequence& sequence : call.sequences) {
      tokens += sequence.count;
      longest = std::max(longest, sequence.count);
    }
    sequences = std::max<std::int64_t>(tokens / longest, 1);
    work = 3 * (tokens + std::ssize(call.sequences)) * call.heads() * call.key_dim() * call.value_dim();
  }

  std::int64_t longest = 1;
  std::int64_t sequences;  ///< How many of the longest the tokens would fill.
  std::int64_t work;
};

/// The states of a call, each cut into as few slices as give every thread one.
class Slices {
 public:
  Slices(const DeltaCall& call, std::int64_t walks) : call_(call) {
    const auto wanted = static_cast<int>(core::ceil_div<std::int64_t>(thread_count(), walks));
    columns_ = core::round_up(core::ceil_div(call.value_dim(), wanted), kSliceColumns);
    per_head_ = core::ceil_div(call.value_dim(), columns_);
  }

  std::int64_t count() const { return std::ssize(call_.sequences) * call_.heads() * per_head_; }

  DeltaSlice operator[](std::int64_t index) const {
    const std::int64_t state = index / per_head_;
    const int first = static_cast<int>(index % per_head_) * columns_;
    return {state / call_.heads(), static_cast<int>(state % call_.heads()), first,
            std::min(columns_, call_.value_dim() - first)};
  }

 private:
  const DeltaCall& call_;
  int columns_;
  int per_head_;
};

/// What a thread keeps from task to task, and frees with the call.
struct Worker {
  Scratch<float> scratch;
  Scratch<float> checkpoints;
};

/// Calls body(i, worker) for each i in [0, count).
template <typename Body>
void share(std::int64_t count, int workers, std::int64_t work, const Body& body) {
  std::atomic<std::int64_t> next = 0;
  parallel_for(std::min<std::int64_t>(count, workers), work, [&](std::int64_t) {
    const NoSubnormals no_subnormals;
    Worker worker;
    for (std::int64_t i = next++; i < count; i = next++) body(i, worker);
  });
}

/// An empty sequence has one too, which hands the state's gradient on.
std::int64_t segments_of(const core::DeltaSequence& sequence) {
  return std::max<std::int64_t>(core::ceil_div(sequence.count, kSegmentTokens), 1);
}

std::int64_t slot_floats(const DeltaCall& call) {
  return std::int64_t{call.group()} * call.key_dim() * call.value_dim();
}

/// A task takes a key head through a whole sequence, so the gradients of the states come with the rest.
void backward_by_heads(const DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients, int workers,
                       const Load& load) {
  share(std::ssize(call.sequences) * call.key_heads(), workers, load.work, [&](std::int64_t task, Worker& worker) {
    const std::int64_t sequence = task / call.key_heads();
    const auto key_head = static_cast<int>(task % call.key_heads());
    const std::int64_t segments = segments_of(call.sequences[sequence]);
    Checkpoints states{nullptr};
    Checkpoints d_states{nullptr, true};
    if (segments > 1) {
      d_states.data = worker.checkpoints.get(segments * slot_floats(call));
      states.data = d_states.data + slot_floats(call);
      for (int head = key_head * call.group(); head < (key_head + 1) * call.group(); ++head) {
        save_states(call, {sequence, head, 0, call.value_dim()}, states, worker.scratch);
      }
    }
    for (std::int64_t index = segments - 1; index >= 0; --index) {
      delta_gradients(call, {sequence, key_head, index, states, d_states}, upstream, gradients, worker.scratch);
    }
  });
}

/// Slices first find the states and their gradients between segments, which leaves the segments independent.
void backward_by_segments(const DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients,
                          int workers, const Load& load) {
  std::vector<std::int64_t> segments_before{0};
  for (const core::DeltaSequence& sequence : call.sequences) {
    segments_before.push_back(segments_before.back() + segments_of(sequence));
  }
  // [states, then gradients][key head][boundary within any sequence]
  const std::int64_t boundaries = segments_before.back() - std::ssize(call.sequences);
  Scratch<float> memory;
  float* slots = memory.get(2 * boundaries * call.key_heads() * slot_floats(call));
  const auto checkpoints = [&](int side, std::int64_t sequence, int key_head) {
    const std::int64_t slot = (side * call.key_heads() + key_head) * boundaries + segments_before[sequence] - sequence;
    return Checkpoints{slots + slot * slot_floats(call)};
  };

  const Slices slices(call, 2 * load.sequences * call.heads());
  share(2 * slices.count(), workers, load.work, [&](std::int64_t task, Worker& worker) {
    const DeltaSlice slice = slices[task / 2];
    if (segments_of(call.sequences[slice.sequence]) == 1) return;
    const int key_head = slice.head / call.group();
    if (task % 2 == 0) {
      save_states(call, slice, checkpoints(0, slice.sequence, key_head), worker.scratch);
    } else {
      save_d_states(call, slice, upstream, checkpoints(1, slice.sequence, key_head), worker.scratch);
    }
  });
  share(segments_before.back() * call.key_heads(), workers, load.work, [&](std::int64_t task, Worker& worker) {
    const std::int64_t segment = task / call.key_heads();
    const auto key_head = static_cast<int>(task % call.key_heads());
    const std::int64_t sequence = std::ranges::upper_bound(segments_before, segment) - segments_before.begin() - 1;
    delta_gradients(call,
                    {sequence, key_head, segment - segments_before[sequence], checkpoints(0, sequence, key_head),
                     checkpoints(1, sequence, key_head)},
                    upstream, gradients, worker.scratch);
  });
}

}  // namespace

void delta_forward(const DeltaCall& call, const DeltaOutputs& outputs) {
  const Load load(call);
  const Slices slices(call, load.sequences * call.heads());
  const std::optional<Tensor>& state = call.inputs.initial_state;
  const bool can_step = !state || state->strides()[call.state_v_first ? 2 : 3] == 1;
  share(slices.count(), thread_count(), load.work, [&](std::int64_t task, Worker& worker) {
    const DeltaSlice slice = slices[task];
    if (can_step && call.sequences[slice.sequence].count == 1) {
      delta_step(call, slice, outputs);
    } else {
      delta_outputs(call, slice, outputs, worker.scratch);
    }
  });
}

void delta_backward(const DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients) {
  const Load load(call);
  const int workers = std::min(thread_count(), kMaxBackwardWorkers);
  // By segments it is about a third more work, so that way pays once heads would leave a quarter of the time idle.
  const std::int64_t tasks = load.sequences * call.key_heads();
  if (4 * tasks < 3 * core::round_up<std::int64_t>(tasks, workers)) {
    backward_by_segments(call, upstream, gradients, workers, load);
  } else {
    backward_by_heads(call, upstream, gradients, workers, load);
  }
}

}  // namespace longfold::cpu
