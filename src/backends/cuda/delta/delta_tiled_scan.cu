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
enum class Yield { kNothing, kRecords, kOutputs, kHandovers };

constexpr int stage_bytes(int slices) { return sizeof(Stage) + slices * sizeof(ValueTile); }

/// A launch that sums up each piece on its own has one of these in `blockIdx.z`. See delta_tiled_cuts.cu.
enum Summary : std::uint8_t { kOfState, kOfTransition, kOfGradient };

struct Scan {
  DeltaRound round;
  View transitions;  ///< Present only in a launch of summaries.
  int columns;       ///< That have blocks, of each head.
  int slices;        ///< Of a block.
  int stages;
};

/// What one block does.
template <Yield kYield>
struct Task {
  __device__ explicit Task(const Scan& launch)
      : scan(launch),
        head(blockIdx.x / (scan.columns / (kSlice * scan.slices))),
        first_column(blockIdx.x * kSlice * scan.slices - head * scan.columns),
        span(is_summary() ? summed_up() : Span::numbered(scan.round, blockIdx.y)) {}

  __device__ bool is_summary() const { return kYield == Yield::kNothing && scan.transitions.data != nullptr; }
  __device__ bool is_transition() const { return is_summary() && blockIdx.z == kOfTransition; }
  __device__ static bool is_reverse() {
    return kYield == Yield::kNothing ? blockIdx.z == kOfGradient : kYield == Yield::kRecords && blockIdx.z == kReverse;
  }
  __device__ static bool gives_outputs() { return kYield == Yield::kOutputs || kYield == Yield::kHandovers; }
  __device__ static int direction() { return is_reverse() ? kReverse : kForward; }

  __device__ bool has_work() const {
    if (span.steps == 0) return false;
    if (!is_summary()) return true;
    const DeltaRound& round = scan.round;
    if (!is_transition()) return first_column < round.value_dim && span.follows_cut(round, 1 - direction());
    return first_column < round.key_dim && span.follows_cut(round, kForward) && span.follows_cut(round, kReverse);
  }
  __device__ View source() const {
    return is_summary() && span.follows_cut(scan.round, direction()) ? View{} : span.source(scan.round, direction());
  }
  __device__ View target() const {
    if (!is_summary()) return span.target(scan.round, direction());
    if (is_transition()) return state_at(scan.transitions, span.piece);
    return state_at(scan.round.cuts[direction()], span.piece + 1 - direction());
  }

  __device__ Chunk chunk(int step) const { return span.start.later(is_reverse() ? span.steps - 1 - step : step); }
  __device__ Stage& stage(int slot) const {
    return *reinterpret_cast<Stage*>(shared_memory<std::byte>() + slot * stage_bytes(scan.slices));
  }
  __device__ int slot_after(int slot) const { return slot + 1 == scan.stages ? 0 : slot + 1; }

  const Scan& scan;
  int head;
  int first_column;
  Span span;

 private:
  __device__ Span summed_up() const {
    return is_reverse() ? Span::arriving(scan.round, blockIdx.y) : Span::leaving(scan.round, blockIdx.y);
  }
};

template <Yield kYield>
__device__ void fetch(const Task<kYield>& task, int step, Stage& stage, int thread) {
  const DeltaRound& round = task.scan.round;
  const Chunk chunk = task.chunk(step);
  const int key_head = task.head / round.group;
  stage.k.fetch<kCopiers>(rows_of(round.inputs.k, chunk, key_head, 0, round.key_dim), thread);
  if (task.gives_outputs() || task.is_reverse()) {
    stage.q.fetch<kCopiers>(rows_of(round.inputs.q, chunk, key_head, 0, round.key_dim), thread);
  }
  fetch_object<kCopiers>(stage.terms, &Record::of(round, chunk, task.head).scan, thread);
  const View& values = task.is_reverse() ? round.out : round.inputs.v;
  const int width = task.is_transition() ? 0 : kSlice;  // A transition is that of values of zero.
  for (int slice = 0; slice < task.scan.slices; ++slice) {
    const int column = task.first_column + slice * kSlice;
    stage.values(slice).fetch<kCopiers>(rows_of(values, chunk, task.head, column, width), thread);
  }
}

template <Yield kYield>
__device__ void write_back(const Task<kYield>& task, int step, Stage& stage, int thread) {
  const DeltaRound& round = task.scan.round;
  const Chunk chunk = task.chunk(step);
  for (int slice = 0; slice < task.scan.slices; ++slice) {
    const int column = task.first_column + slice * kSlice;
    const GlobalRows rows =
        task.gives_outputs() || task.is_reverse()
            ? rows_of(task.is_reverse() ? round.gradients.v : round.out, chunk, task.head, column, kSlice)
            : Record::of(round, chunk, task.head).errors(round, chunk, column);
    stage.values(slice).write_back<kCopiers>(rows, thread);
  }
}

/// All roles meet before each step and after the last. The step has then arrived, and the one before it is done.
/// With helpers they also meet within each step, once the state has been read and the updates written.
template <Yield kYield>
__device__ void copy_ahead(const Task<kYield>& task, int thread) {
  const int ahead = task.scan.stages - 1;
  const int steps = task.span.steps;
  for (int step = -ahead, slot = 0; step <= steps; ++step, slot = task.slot_after(slot)) {
    if (step >= 0) {
      wait_for_copies(ahead - 1);
      meet_other_roles();
    }
    if (kYield != Yield::kNothing && step > 0) write_back(task, step - 1, task.stage(slot), thread);
    if (step + ahead < steps) fetch(task, step + ahead, task.stage(slot), thread);
    end_group_of_copies();
    if (kYield == Yield::kHandovers && step >= 0 && step < steps) meet_other_roles();
  }
}

/// One warp's columns of the state. Blocks over tokens have those columns as rows.
template <typename T, Yield kYield>
class Strip {
 public:
  __device__ Strip(const Task<kYield>& task, int warp) : task_(task), round_(task.scan.round), warp_(warp) {}

  __device__ void carry() {
    visit_state(task_.source(), [&](const StateColumn& own, int key, int column, float& x) {
      x = task_.is_transition() ? static_cast<float>(key == column) : own.load(key);
    });
    for (int step = 0, slot = 0; step < task_.span.steps; ++step, slot = task_.slot_after(slot)) {
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) {
        before_[b] = rounded<T>(state_[b]);
        if constexpr (kYield == Yield::kHandovers) Handover::put(handover().state[b], before_[b]);
      }
      if constexpr (kYield == Yield::kRecords) record_state(step);
      meet_other_roles();
      if (task_.is_reverse()) {
        go_back(task_.stage(slot));
      } else {
        go_forward(task_.stage(slot));
      }
    }
    meet_other_roles();
    // A state that has once met NaN or inf never becomes finite again. So a later scan also finds that of a summary.
    if (!task_.is_summary()) mark_unless_finite(state_);
    visit_state(task_.target(), [](const StateColumn& own, int key, int, float& x) { own.store(key, x); });
  }

  /// In place of `carry`, for a helper.
  __device__ void help() {
    for (int step = 0, slot = 0; step < task_.span.steps; ++step, slot = task_.slot_after(slot)) {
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
  __device__ void visit_state(const View& state, Visit visit) {
    const int first = task_.first_column + warp_ * kBlock;
    const StateColumn upper(state, task_.head, first + Sums::row(0), round_.key_dim);
    const StateColumn lower(state, task_.head, first + Sums::row(2), round_.key_dim);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
#pragma unroll
      for (int e = 0; e < Sums::kSize; ++e) {
        visit(e / 2 % 2 == 0 ? upper : lower, b * kBlock + Sums::column(e), first + Sums::row(e), state_[b].at[e]);
      }
    }
  }

  template <int kCount>
  __device__ void mark_unless_finite(const Sums (&blocks)[kCount]) const {
    if (!are_finite(blocks) && round_.marks != nullptr) round_.marks[task_.span.start.sequence] = 1;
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
    } else if constexpr (kYield != Yield::kNothing) {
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
    if constexpr (kYield == Yield::kRecords) give(stage, x);
  }

  const Task<kYield>& task_;
  const DeltaRound& round_;
  const int warp_;
  Sums state_[kKeyBlocks];
  Left before_[kKeyBlocks];  ///< The state before the chunk, rounded.
};

/// With helpers a block has one slice.
template <typename T, Yield kYield>
__global__ void __launch_bounds__(kMaxSlices* kSliceThreads + kCopiers, 1)
    scan_chunks(const __grid_constant__ Scan scan) {
  const Task<kYield> task(scan);
  if (!task.has_work()) return;
  const int warp = threadIdx.x / kWarp;
  const int copier = static_cast<int>(threadIdx.x + kCopiers - blockDim.x);
  if (copier >= 0) {
    copy_ahead(task, copier);
  } else if (kYield == Yield::kHandovers && warp >= kSliceWarps) {
    Strip<T, kYield>(task, warp - kSliceWarps).help();
  } else {
    Strip<T, kYield>(task, warp).carry();
  }
}

template <typename T>
auto kernel_for(Yield yield) {
  if (yield == Yield::kNothing) return scan_chunks<T, Yield::kNothing>;
  if (yield == Yield::kRecords) return scan_chunks<T, Yield::kRecords>;
  return yield == Yield::kOutputs ? scan_chunks<T, Yield::kOutputs> : scan_chunks<T, Yield::kHandovers>;
}

void launch_scan(Call& call, Scan scan, Yield yield, unsigned spans, unsigned kinds) {
  const DeltaRound& round = scan.round;
  const cudaDeviceProp& gpu = call.properties();
  const auto room = static_cast<int>(gpu.sharedMemPerBlockOptin);
  dim3 blocks(round.heads * scan.columns / kSlice, spans, kinds);
  // Two slices share their copies of q and k, which pays once every multiprocessor has work.
  const bool has_enough_work = std::int64_t{blocks.x} * blocks.y * blocks.z > gpu.multiProcessorCount;
  const bool can_share = round.value_dim % (kMaxSlices * kSlice) == 0 && 2 * stage_bytes(kMaxSlices) <= room;
  scan.slices = has_enough_work && can_share ? kMaxSlices : 1;
  blocks.x /= scan.slices;
  constexpr int kHandoverBytes = kSliceWarps * sizeof(Handover);
  const bool has_helpers = yield == Yield::kOutputs && scan.slices == 1 && 2 * stage_bytes(1) + kHandoverBytes <= room;
  const int handover_bytes = has_helpers ? kHandoverBytes : 0;
  scan.stages = std::min(kMaxStages, (room - handover_bytes) / stage_bytes(scan.slices));
  const Launch shape{blocks, (has_helpers ? 2 : scan.slices) * kSliceThreads + kCopiers,
                     scan.stages * stage_bytes(scan.slices) + handover_bytes};
  const auto choose = round.inputs.q.dtype == DType::kF16 ? kernel_for<__half> : kernel_for<__nv_bfloat16>;
  call.launch(choose(has_helpers ? Yield::kHandovers : yield), shape, scan);
}

/// Fills `round.cuts`.
void find_cuts(Call& call, DeltaRound& round) {
  const auto one_for_each_piece = [&](std::int64_t columns) {
    const std::int64_t head = round.key_dim * columns;
    return View{
        call.scratch<float>(round.pieces * round.heads * head), DType::kF32, {round.heads * head, head, columns, 1}};
  };
  for (unsigned direction = 0; direction < round.directions(); ++direction) {
    round.cuts.at(direction) = one_for_each_piece(round.value_dim);
  }
  const View transitions = one_for_each_piece(kKeyWidth);
  const Scan summaries{round, transitions, std::max(round.value_dim, kKeyWidth)};
  launch_scan(call, summaries, Yield::kNothing, round.pieces, 1 + round.directions());
  join_pieces(call, round, transitions);
}

}  // namespace

void scan(Call& call, const DeltaRound& round) {
  prepare(call, round);
  call.reusing_memory([&] {
    Scan scan{round, {}, round.value_dim};
    if (round.pieces > 1) find_cuts(call, scan.round);
    const Yield yield = round.pass == DeltaPass::kGradients ? Yield::kRecords : Yield::kOutputs;
    launch_scan(call, scan, round.pass == DeltaPass::kStates ? Yield::kNothing : yield, round.spans(),
                round.directions());
  });
}

}  // namespace longfold::cuda::tiled
