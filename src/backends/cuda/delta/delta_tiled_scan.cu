// The chunked form's serial part: it carries a state, or its gradient, from chunk to chunk.
//
// A warp keeps 16 columns of the state in f32 registers, transposed. Everything else is transposed too, so each
// product's result is the next one's left factor and never leaves the registers, and warps need nothing of each other.
// Four more warps do all the copying, a few chunks ahead, so that the first kind only multiply.
// The time of a step is then that of one warp. Where tensor cores are left idle, a helper takes its outputs off it.
#include <algorithm>

#include "backends/cuda/delta/delta_tiled.cuh"

namespace longfold::cuda::tiled {
namespace {

constexpr int kCopiers = 4 * kWarp;
constexpr int kSliceWarps = kSlice / kBlock;
constexpr int kSliceThreads = kSliceWarps * kWarp;
constexpr int kMaxSlices = 2;
constexpr int kMaxStages = 4;

/// One chunk in shared memory. A `ValueTile` follows for each of the block's slices: it brings v or the gradient of
/// out, and takes away out, e or x.
struct Stage {
  KeyTile k;
  KeyTile q;
  ScanTerms terms;

  __device__ ValueTile& values(int slice) { return reinterpret_cast<ValueTile*>(this + 1)[slice]; }
};

/// What a warp passes to its helper, lane to lane. One for each follows the stages.
struct Handover {
  uint4 state[kKeyBlocks][kWarp];
  uint4 updates[kTokenBlocks][kWarp];

  __device__ static void put(uint4 (&place)[kWarp], const Left& block) {
    place[lane()] = {block.words[0], block.words[1], block.words[2], block.words[3]};
  }
  __device__ static Left get(const uint4 (&place)[kWarp]) {
    const auto [a, b, c, d] = place[lane()];
    return {{a, b, c, d}};
  }
};

/// What the warps that carry the state make besides.
enum class Yield { kRecords, kOutputs, kHandovers };

constexpr int stage_bytes(int slices) { return sizeof(Stage) + slices * sizeof(ValueTile); }

struct Scan {
  DeltaRound round;
  int slices;  ///< Of a block.
  int stages;
};

/// What one block does.
struct Task {
  __device__ explicit Task(const Scan& launch)
      : scan(launch),
        head(blockIdx.x / (scan.round.value_dim / (kSlice * scan.slices))),
        first_column(blockIdx.x * kSlice * scan.slices - head * scan.round.value_dim),
        start(scan.round, blockIdx.y),
        steps(start.chunks_left()) {}

  __device__ static bool is_reverse() { return blockIdx.z == kReverse; }
  __device__ Chunk chunk(int step) const { return start.later(is_reverse() ? steps - 1 - step : step); }
  __device__ Stage& stage(int slot) const {
    return *reinterpret_cast<Stage*>(shared_memory<std::byte>() + slot * stage_bytes(scan.slices));
  }
  __device__ int slot_after(int slot) const { return slot + 1 == scan.stages ? 0 : slot + 1; }

  const Scan& scan;
  int head;
  int first_column;
  Chunk start;
  int steps;
};

__device__ void fetch(const Task& task, int step, Stage& stage, int thread) {
  const DeltaRound& round = task.scan.round;
  const Chunk chunk = task.chunk(step);
  const int key_head = task.head / round.group;
  stage.k.fetch<kCopiers>(rows_of(round.inputs.k, chunk, key_head, 0, round.key_dim), thread);
  if (round.pass == DeltaPass::kOutputs || task.is_reverse()) {
    stage.q.fetch<kCopiers>(rows_of(round.inputs.q, chunk, key_head, 0, round.key_dim), thread);
  }
  fetch_object<kCopiers>(stage.terms, &Record::of(round, chunk, task.head).scan, thread);
  const View& values = task.is_reverse() ? round.out : round.inputs.v;
  for (int slice = 0; slice < task.scan.slices; ++slice) {
    const int column = task.first_column + slice * kSlice;
    stage.values(slice).fetch<kCopiers>(rows_of(values, chunk, task.head, column, kSlice), thread);
  }
}

__device__ void write_back(const Task& task, int step, Stage& stage, int thread) {
  const DeltaRound& round = task.scan.round;
  const Chunk chunk = task.chunk(step);
  for (int slice = 0; slice < task.scan.slices; ++slice) {
    const int column = task.first_column + slice * kSlice;
    const GlobalRows rows =
        round.pass == DeltaPass::kOutputs || task.is_reverse()
            ? rows_of(task.is_reverse() ? round.gradients.v : round.out, chunk, task.head, column, kSlice)
            : Record::of(round, chunk, task.head).errors(round, chunk, column);
    stage.values(slice).write_back<kCopiers>(rows, thread);
  }
}

/// All roles meet before each step and after the last. The step has then arrived, and the one before it is done.
/// With helpers they also meet within each step, once the state has been read and the updates written.
__device__ void copy_ahead(const Task& task, int thread, bool has_helpers) {
  const int ahead = task.scan.stages - 1;
  for (int step = -ahead, slot = 0; step <= task.steps; ++step, slot = task.slot_after(slot)) {
    if (step >= 0) {
      wait_for_copies(ahead - 1);
      meet_other_roles();
    }
    if (step > 0) write_back(task, step - 1, task.stage(slot), thread);
    if (step + ahead < task.steps) fetch(task, step + ahead, task.stage(slot), thread);
    end_group_of_copies();
    if (has_helpers && step >= 0 && step < task.steps) meet_other_roles();
  }
}

/// One warp's columns of the state. Blocks over tokens have those columns as rows.
template <typename T>
class Strip {
 public:
  __device__ Strip(const Task& task, int warp) : task_(task), round_(task.scan.round), warp_(warp) {}

  template <Yield kYield>
  __device__ void carry() {
    visit_state(round_.states[blockIdx.z].source, [](const StateColumn& own, int key, float& x) { x = own.load(key); });
    for (int step = 0, slot = 0; step < task_.steps; ++step, slot = task_.slot_after(slot)) {
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) {
        before_[b] = rounded<T>(state_[b]);
        if constexpr (kYield == Yield::kHandovers) Handover::put(handover().state[b], before_[b]);
      }
      if constexpr (kYield == Yield::kRecords) record_state(step);
      meet_other_roles();
      if (kYield == Yield::kRecords && task_.is_reverse()) {
        go_back(task_.stage(slot));
      } else {
        go_forward<kYield>(task_.stage(slot));
      }
    }
    meet_other_roles();
    mark_unless_finite(state_);  // A state that has once met NaN or inf never becomes finite again.
    visit_state(round_.states[blockIdx.z].target, [](const StateColumn& own, int key, float& x) { own.store(key, x); });
  }

  /// In place of `carry`, for a helper.
  __device__ void help() {
    for (int step = 0, slot = 0; step < task_.steps; ++step, slot = task_.slot_after(slot)) {
      Stage& stage = task_.stage(slot);
      meet_other_roles();
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) before_[b] = Handover::get(handover().state[b]);
      Sums out[kTokenBlocks]{};
      begin_outputs(stage, out);
      meet_other_roles();
#pragma unroll
      for (int j = 0; j < kTokenBlocks; ++j) add_to_outputs(stage, j, Handover::get(handover().updates[j]), out);
      give(stage, out);
    }
    meet_other_roles();
  }

 private:
  __device__ Handover& handover() const { return reinterpret_cast<Handover*>(&task_.stage(task_.scan.stages))[warp_]; }

  template <typename Visit>
  __device__ void visit_state(const View& states, Visit visit) {
    const int first = task_.first_column + warp_ * kBlock;
    const StateColumn upper(round_, states, blockIdx.y, task_.head, first + Sums::row(0));
    const StateColumn lower(round_, states, blockIdx.y, task_.head, first + Sums::row(2));
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
#pragma unroll
      for (int e = 0; e < Sums::kSize; ++e) {
        visit(e / 2 % 2 == 0 ? upper : lower, b * kBlock + Sums::column(e), state_[b].at[e]);
      }
    }
  }

  template <int kCount>
  __device__ void mark_unless_finite(const Sums (&blocks)[kCount]) const {
    if (!are_finite(blocks) && round_.marks != nullptr) round_.marks[blockIdx.y] = 1;
  }

  __device__ void record_state(int step) const {
    StateStrip* strips = Record::of(round_, task_.chunk(step), task_.head).strips(round_, blockIdx.z);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) strips[task_.first_column / kBlock + warp_].blocks[b].store(before_[b]);
  }

  __device__ static Sums of_tokens(const float* terms, int i) { return Sums::in_each_row(terms + i * kBlock); }
  __device__ Left take(Stage& stage, int i) const {
    return stage.values(warp_ / 2).block(i, warp_ % 2).left_transposed();
  }
  __device__ void give(Stage& stage, const Sums (&blocks)[kTokenBlocks]) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i)
      stage.values(warp_ / 2).store_transposed(i, warp_ % 2, rounded<T>(blocks[i]));
    // The scores of long rows may overflow f16, and they never enter the state.
    if constexpr (std::is_same_v<T, __half>) mark_unless_finite(blocks);
  }

  /// Adds the state before the chunk times each token's row.
  __device__ void recall(KeyTile& rows, Sums (&sums)[kTokenBlocks]) const {
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
#pragma unroll
      for (int i = 0; i < kTokenBlocks; ++i) add_product<T>(sums[i], before_[b], rows.block(i, b).right_transposed());
    }
  }
  /// Adds to the state the rows of the tokens of block `i`, with these weights.
  __device__ void learn(KeyTile& rows, int i, const Sums& weights) {
    const Left left = rounded<T>(weights);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) add_product<T>(state_[b], left, rows.block(i, b).right());
  }
  __device__ void scale_state(float factor) {
#pragma unroll
    for (Sums& block : state_) block = block * factor;
  }

  __device__ void begin_outputs(Stage& stage, Sums (&out)[kTokenBlocks]) const {
    recall(stage.q, out);
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) out[i] = out[i] * of_tokens(stage.terms.q_entering, i);
  }
  __device__ static void add_to_outputs(Stage& stage, int j, const Left& updates, Sums (&out)[kTokenBlocks]) {
#pragma unroll
    for (int i = j; i < kTokenBlocks; ++i)
      add_product<T>(out[i], updates, stage.terms.scores.at(i, j).block().right_transposed());
  }

  template <Yield kYield>
  __device__ void go_forward(Stage& stage) {
    ScanTerms& terms = stage.terms;
    Sums errors[kTokenBlocks]{};
    Sums out[kTokenBlocks]{};
    recall(stage.k, errors);
    scale_state(terms.decay);
    if constexpr (kYield == Yield::kOutputs) begin_outputs(stage, out);
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
      errors[i] = widened<T>(take(stage, i)) - errors[i] * of_tokens(terms.k_entering, i);
    }
    Sums weights[kTokenBlocks];
    // The state learns the last blocks while the helper finishes the outputs.
    constexpr int kLag = kYield == Yield::kHandovers ? 2 : 0;
#pragma unroll
    for (int j = 0; j < kTokenBlocks; ++j) {
      const Sums beta = of_tokens(terms.beta, j);
      add_product<T>(errors[j], rounded<T>(errors[j] * beta), terms.solver.at(j, j).block().right_transposed());
      const Left updates = rounded<T>(errors[j] * beta);
#pragma unroll
      for (int i = j + 1; i < kTokenBlocks; ++i) {
        add_product<T>(errors[i], updates, terms.solver.at(i, j).block().right_transposed());
      }
      if constexpr (kYield == Yield::kOutputs) add_to_outputs(stage, j, updates, out);
      if constexpr (kYield == Yield::kHandovers) Handover::put(handover().updates[j], updates);
      weights[j] = errors[j] * beta * of_tokens(terms.k_leaving, j);
      if (j >= kLag) learn(stage.k, j - kLag, weights[j - kLag]);
    }
    if constexpr (kYield == Yield::kHandovers) {
      meet_other_roles();
#pragma unroll
      for (int j = kTokenBlocks - kLag; j < kTokenBlocks; ++j) learn(stage.k, j, weights[j]);
    } else {
      give(stage, kYield == Yield::kOutputs ? out : errors);
    }
  }

  /// In f16 the reverse scan's weights would underflow after a strong decay, or beside long rows. So they are raised
  /// until the chunk's largest factor is one, and the state with them.
  __device__ static float gain_for(const ScanTerms& terms) {
    if constexpr (!std::is_same_v<T, __half>) return 1;
    float largest = 0x1p-30F;
    for (const int token : {lane(), lane() + kWarp}) {
      largest = fmaxf(largest, fmaxf(fabsf(terms.q_entering[token]), terms.k_entering[token]));
    }
    return 1 / fminf(warp_max(largest), 1);
  }

  __device__ void go_back(Stage& stage) {
    ScanTerms& terms = stage.terms;
    const float gain = gain_for(terms);
    Sums x[kTokenBlocks]{};
    recall(stage.k, x);
    scale_state(terms.decay * gain);
#pragma unroll
    for (int j = 0; j < kTokenBlocks; ++j) x[j] = x[j] * of_tokens(terms.k_leaving, j);
#pragma unroll
    for (int i = kTokenBlocks - 1; i >= 0; --i) {
      const Left d_out = take(stage, i);
#pragma unroll
      for (int j = i; j >= 0; --j) add_product<T>(x[j], d_out, terms.scores.at(i, j).block().right());
      learn(stage.q, i, widened<T>(d_out) * (of_tokens(terms.q_entering, i) * gain));
      const Sums beta = of_tokens(terms.beta, i);
      add_product<T>(x[i], rounded<T>(x[i] * beta), terms.solver.at(i, i).block().right());
      const Left d_v = rounded<T>(x[i] * beta);
#pragma unroll
      for (int j = i - 1; j >= 0; --j) add_product<T>(x[j], d_v, terms.solver.at(i, j).block().right());
      learn(stage.k, i, x[i] * beta * (of_tokens(terms.k_entering, i) * -gain));
    }
    scale_state(1 / gain);
    give(stage, x);
  }

  const Task& task_;
  const DeltaRound& round_;
  const int warp_;
  Sums state_[kKeyBlocks];
  Left before_[kKeyBlocks];  ///< The state before the chunk, rounded.
};

/// With helpers a block has one slice.
template <typename T, Yield kYield>
__global__ void __launch_bounds__(kMaxSlices* kSliceThreads + kCopiers, 1)
    scan_chunks(const __grid_constant__ Scan scan) {
  const Task task(scan);
  const int warp = threadIdx.x / kWarp;
  const int copier = static_cast<int>(threadIdx.x + kCopiers - blockDim.x);
  if (copier >= 0) {
    copy_ahead(task, copier, kYield == Yield::kHandovers);
  } else if (kYield == Yield::kHandovers && warp >= kSliceWarps) {
    Strip<T>(task, warp - kSliceWarps).help();
  } else {
    Strip<T>(task, warp).template carry<kYield>();
  }
}

template <typename T>
auto kernel_for(DeltaPass pass, bool has_helpers) {
  if (pass != DeltaPass::kOutputs) return scan_chunks<T, Yield::kRecords>;
  return has_helpers ? scan_chunks<T, Yield::kHandovers> : scan_chunks<T, Yield::kOutputs>;
}

}  // namespace

void scan(Call& call, const DeltaRound& round) {
  if (round.chunks() > 0) prepare(call, round);
  const cudaDeviceProp& gpu = call.properties();
  const auto room = static_cast<int>(gpu.sharedMemPerBlockOptin);
  dim3 blocks(round.heads * round.value_dim / kSlice, round.sequences, round.directions());
  // Two slices share their copies of q and k, which pays once every multiprocessor has work.
  const bool has_enough_work = static_cast<int>(blocks.x * blocks.y * blocks.z) > gpu.multiProcessorCount;
  const bool can_share = round.value_dim % (kMaxSlices * kSlice) == 0 && 2 * stage_bytes(kMaxSlices) <= room;
  const int slices = has_enough_work && can_share ? kMaxSlices : 1;
  blocks.x /= slices;
  constexpr int kHandoverBytes = kSliceWarps * sizeof(Handover);
  const bool has_helpers =
      round.pass == DeltaPass::kOutputs && slices == 1 && 2 * stage_bytes(1) + kHandoverBytes <= room;
  const int handover_bytes = has_helpers ? kHandoverBytes : 0;
  const int stages = std::min(kMaxStages, (room - handover_bytes) / stage_bytes(slices));
  const Launch shape{blocks, (has_helpers ? 2 : slices) * kSliceThreads + kCopiers,
                     stages * stage_bytes(slices) + handover_bytes};
  const auto choose = round.inputs.q.dtype == DType::kF16 ? kernel_for<__half> : kernel_for<__nv_bfloat16>;
  call.launch(choose(round.pass, has_helpers), shape, Scan{round, slices, stages});
}

}  // namespace longfold::cuda::tiled
