// Walks over the chunks of a sequence, forwards and backwards. The notation is that of delta_chunk-inl.h.
#include "backends/cpu/delta/delta_task.h"

#include <algorithm>
#include <optional>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/delta/delta_task.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/delta/delta_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

/// Constructs `Work` twice: to learn its size, and then in that much scratch.
template <typename Work, typename... Arguments>
Work lay_out(const Place& place, Scratch<float>& scratch, const Arguments&... arguments) {
  Arena arena{core::round_up(place.call.key_dim(), kBlock), core::round_up(place.slice.columns, kBlock)};
  [[maybe_unused]] const Work measured(arena, arguments...);
  arena.memory = scratch.get(arena.used);
  arena.used = 0;
  return Work(arena, arguments...);
}

struct State {
  explicit State(Arena& arena) : keys(arena.keys), values(arena.values), matrix(arena.take(keys, values)) {}

  void read(const Place& place, Checkpoints from) const {
    read_matrix(place.state(from), place.call.key_dim(), keys, values, matrix);
  }
  void read(const Place& place, const std::optional<Tensor>& from) const {
    read_matrix(from ? place.state(*from) : TensorRows{}, from ? place.call.key_dim() : 0, keys, values, matrix);
  }
  void write(const Place& place, Checkpoints to) const { write_matrix(matrix, place.call.key_dim(), place.state(to)); }
  void write(const Place& place, const std::optional<Tensor>& to) const {
    if (!to) return;
    const TensorRows rows = place.state(*to);
    if (!place.call.state_v_first) return write_matrix(matrix, place.call.key_dim(), rows);
    for (int j = 0; j < rows.columns; ++j) {
      for (int i = 0; i < place.call.key_dim(); ++i) core::write_as(rows[i] + j * rows.column_step, matrix[i][j]);
    }
  }

  int keys;
  int values;
  Matrix matrix;
};

struct Walk {
  explicit Walk(Arena& arena) : state(arena), chunk(arena), spare(arena), d(arena) {}

  State state;
  Chunk chunk;
  Temporaries spare;
  ValueGradients d;
};

void delta_outputs(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& outputs,
                   Scratch<float>& scratch) {
  Place place{call, slice};
  auto [state, chunk, spare, unused] = lay_out<Walk>(place, scratch);
  state.read(place, call.inputs.initial_state);
  for (; place.token < place.sequence().count; place.token += kChunkTokens) {
    chunk.read(place, true, spare);
    chunk.find_updates(place, state.matrix);
    chunk.find_outputs(state.matrix, spare.scaled);
    write_matrix(spare.scaled, chunk.count, place.values(outputs.out), call.scale);
    spare.expect(place.after(kChunkTokens), {&call.inputs.k, &call.inputs.q}, {&call.inputs.v, &outputs.out});
    chunk.advance(state.matrix, spare);
  }
  state.write(place, outputs.final_state);
}

void save_states(const core::DeltaCall& call, const DeltaSlice& slice, Checkpoints states, Scratch<float>& scratch) {
  Place place{call, slice};
  auto [state, chunk, spare, unused] = lay_out<Walk>(place, scratch);
  state.read(place, call.inputs.initial_state);
  for (std::int64_t boundary = kSegmentTokens; boundary < place.sequence().count; boundary += kSegmentTokens) {
    for (; place.token < boundary; place.token += kChunkTokens) {
      chunk.read(place, false, spare);
      chunk.find_updates(place, state.matrix);
      spare.expect(place.after(kChunkTokens), {&call.inputs.k}, {&call.inputs.v});
      chunk.advance(state.matrix, spare);
    }
    state.write(place, states);
  }
}

void save_d_states(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& upstream,
                   Checkpoints d_states, Scratch<float>& scratch) {
  Place place{call, slice};
  auto [d_state, chunk, spare, d] = lay_out<Walk>(place, scratch);
  d_state.read(place, upstream.final_state);
  place.token = core::round_up(place.sequence().count, kChunkTokens) - kChunkTokens;
  for (; place.token >= kSegmentTokens; place.token -= kChunkTokens) {
    chunk.read(place, true, spare);
    chunk.find_value_gradients(place, upstream.out, d_state.matrix, d);
    spare.expect(place.after(-kChunkTokens), {&call.inputs.k, &call.inputs.q}, {&upstream.out});
    chunk.retreat(d_state.matrix, d, spare);
    if (place.token % kSegmentTokens == 0) d_state.write(place, d_states);
  }
}

/// The gradients of q, k and the gates, which sum over the state's columns.
class KeyGradients {
 public:
  explicit KeyGradients(Arena& arena)
      : q(arena.key_rows()),
        k(arena.key_rows()),
        k_from_state_(arena.key_rows()),
        d_state_transposed_(arena.take(arena.values, arena.keys)),
        d_reads_(arena.token_pairs()),
        d_erasures_(arena.token_pairs()) {}

  HWY_NOINLINE void find(const Chunk& chunk, Matrix state_transposed, Matrix d_state, const ValueGradients& d,
                         const Temporaries& spare) {
    const Extent through_state{chunk.rows, chunk.values, chunk.keys};
    transpose(d_state, chunk.keys, chunk.values, d_state_transposed_);
    multiply(whole(chunk.u), d_state_transposed_, through_state, {k, 0, chunk.end});
    multiply(whole(d.out), state_transposed, through_state, {q, 0, chunk.start});
    multiply(whole(d.v), state_transposed, through_state, {k_from_state_, 0, chunk.minus_start});

    transpose(chunk.u, chunk.rows, chunk.values, spare.columns);
    multiply_triangle(d.out, spare.columns, chunk.rows, chunk.values, d_reads_);
    multiply_triangle(d.v, spare.columns, chunk.rows, chunk.values, d_erasures_);
    find_g(chunk, state_transposed);
    for (int i = 0; i < chunk.count; ++i) {
      beta[i] = dot(d.u[i], chunk.r[i], chunk.values);
      add_row(k_from_state_[i], 1, chunk.keys, k[i]);
    }

    const Extent within_chunk{chunk.rows, chunk.rows, chunk.keys};
    chunk.decay(d_reads_);
    chunk.decay_strictly_and_negate(d_erasures_);
    multiply(lower(d_reads_), chunk.k, within_chunk, {q, 1});
    multiply(lower_transposed(d_reads_), chunk.q, within_chunk, {k, 1});
    multiply(lower(d_erasures_), chunk.k, within_chunk, {k, 1});
    multiply(lower_transposed(d_erasures_), chunk.k, within_chunk, {k, 1});
  }

  Matrix q, k;
  float g[kChunkTokens], beta[kChunkTokens];

 private:
  /// A token's decay scales each path from S or an earlier token to H, itself or a later token, and its gradient is
  /// their sum. No other path is added and taken away again, so the sum is accurate however small the decay is.
  /// `q`, `k` and `k_from_state_` hold only what comes through S and H.
  void find_g(const Chunk& chunk, Matrix state_transposed) {
    Floats across = hn::Zero(kFloats);
    for (int j = 0; j < chunk.values; ++j) {
      Floats of_row = hn::Zero(kFloats);
      for (int i = 0; i < chunk.keys; i += kLanes) {
        of_row = hn::MulAdd(load(state_transposed[j] + i), load(d_state_transposed_[j] + i), of_row);
      }
      across = hn::Add(across, of_row);
    }
    float from_state = chunk.total() * hn::ReduceSum(kFloats, across);
    HWY_ALIGN float from_token[kChunkTokens] = {};
    for (int j = 0; j < chunk.count; ++j) from_token[j] = dot(chunk.k[j], k[j], chunk.keys);
    for (int i = chunk.count - 1; i >= 0; --i) {
      from_state += dot(chunk.q[i], q[i], chunk.keys) + dot(chunk.k[i], k_from_state_[i], chunk.keys);
      Floats from_earlier = hn::Zero(kFloats);
      for (int j = 0; j < i; j += kLanes) {
        Floats paths = hn::MulAdd(load(d_reads_[i] + j), load(chunk.reads[i] + j), load(from_token + j));
        paths = hn::MulAdd(load(d_erasures_[i] + j), load(chunk.erasures[i] + j), paths);
        store(paths, from_token + j);
        from_earlier = hn::Add(from_earlier, hn::IfThenElseZero(hn::FirstN(kFloats, i - j), paths));
      }
      g[i] = from_state + hn::ReduceSum(kFloats, from_earlier);
    }
  }

  Matrix k_from_state_;
  Matrix d_state_transposed_;
  Matrix d_reads_;     ///< dout[i].u[j], and then that times D.
  Matrix d_erasures_;  ///< dv[i].u[j], and then that times -D.
};

/// Adds a head's gradient of q or k to those of its group so far, in `sums`. The group's last head writes the result.
HWY_NOINLINE void join_group(const Place& place, const Chunk& chunk, Matrix gradient, Matrix sums, Matrix normalised,
                             const float* factors, const Tensor& result) {
  const int member = place.slice.head % place.call.group();
  const bool is_last = member + 1 == place.call.group();
  const auto first = static_cast<int>(place.token % kSegmentTokens);
  const TensorRows to = place.keys(result);
  for (int i = 0; i < chunk.count; ++i) {
    float* row = gradient[i];
    if (member > 0) add_row(sums[first + i], 1, chunk.keys, row);
    if (!is_last) {
      std::copy_n(row, chunk.keys, sums[first + i]);
      continue;
    }
    if (place.call.normalises) add_row(normalised[i], -dot(normalised[i], row, chunk.keys), chunk.keys, row);
    to.write(i, row, factors[i]);
  }
}

struct SegmentWork {
  static constexpr int kMaxChunks = kSegmentTokens / kChunkTokens;

  SegmentWork(Arena& arena, int chunk_count, bool is_grouped)
      : state(arena),
        spare(arena),
        d(arena),
        d_keys(arena),
        q_sums(arena.take(is_grouped ? chunk_count * kChunkTokens : 0, arena.keys)),
        k_sums(arena.take(is_grouped ? chunk_count * kChunkTokens : 0, arena.keys)) {
    for (int c = 0; c < chunk_count; ++c) {
      chunks[c] = Chunk(arena);
      states_transposed[c] = arena.take(arena.values, arena.keys);
    }
  }

  State state;  ///< S on the way out, and H on the way back.
  Temporaries spare;
  ValueGradients d;
  KeyGradients d_keys;
  Matrix q_sums, k_sums;
  Chunk chunks[kMaxChunks];
  Matrix states_transposed[kMaxChunks];
};

void delta_gradients(const core::DeltaCall& call, const DeltaSegment& segment, const DeltaOutputs& upstream,
                     const DeltaInputs& gradients, Scratch<float>& scratch) {
  Place first{call, {segment.sequence, 0, 0, call.value_dim()}, segment.index * kSegmentTokens};
  const std::int64_t end = std::min(first.token + kSegmentTokens, first.sequence().count);
  const auto count = static_cast<int>(core::ceil_div(end - first.token, kChunkTokens));
  auto [state, spare, d, d_keys, q_sums, k_sums, chunks, states_transposed] =
      lay_out<SegmentWork>(first, scratch, count, call.group() > 1);

  for (int member = 0; member < call.group(); ++member) {
    first.slice.head = segment.key_head * call.group() + member;
    segment.index == 0 ? state.read(first, call.inputs.initial_state) : state.read(first, segment.states);
    for (int c = 0; c < count; ++c) {
      const Place place = first.after(c * kChunkTokens);
      chunks[c].read(place, true, spare);
      chunks[c].find_updates(place, state.matrix);
      transpose(state.matrix, state.keys, state.values, states_transposed[c]);
      spare.expect(place.after(kChunkTokens), {&call.inputs.k, &call.inputs.q}, {&call.inputs.v});
      if (c + 1 < count) chunks[c].advance(state.matrix, spare);
    }

    end == first.sequence().count ? state.read(first, upstream.final_state)
                                  : state.read(first.after(kSegmentTokens), segment.d_states);
    for (int c = count - 1; c >= 0; --c) {
      const Place place = first.after(c * kChunkTokens);
      const Chunk& chunk = chunks[c];
      chunk.find_value_gradients(place, upstream.out, state.matrix, d);
      write_matrix(d.v, chunk.count, place.values(gradients.v));
      d_keys.find(chunk, states_transposed[c], state.matrix, d, spare);
      join_group(place, chunk, d_keys.q, q_sums, chunk.q, chunk.q_factors, gradients.q);
      join_group(place, chunk, d_keys.k, k_sums, chunk.k, chunk.k_factors, gradients.k);
      const TensorRows d_g = place.gates(gradients.g);
      const TensorRows d_beta = place.gates(gradients.beta);
      for (int i = 0; i < chunk.count; ++i) {
        core::write_as(d_g[i], d_keys.g[i]);
        core::write_as(d_beta[i], d_keys.beta[i]);
      }
      spare.expect(place.after(-kChunkTokens), {&gradients.q, &gradients.k}, {&upstream.out, &gradients.v});
      chunk.retreat(state.matrix, d, spare);
    }
    if (segment.index == 0) {
      state.write(first, gradients.initial_state);
    } else if (segment.d_states.is_rolling) {
      state.write(first, segment.d_states);
    }
  }
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(delta_outputs);
HWY_EXPORT(save_states);
HWY_EXPORT(save_d_states);
HWY_EXPORT(delta_gradients);

void delta_outputs(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& outputs,
                   Scratch<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(delta_outputs)(call, slice, outputs, scratch);
}

void save_states(const core::DeltaCall& call, const DeltaSlice& slice, Checkpoints states, Scratch<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(save_states)(call, slice, states, scratch);
}

void save_d_states(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& upstream,
                   Checkpoints d_states, Scratch<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(save_d_states)(call, slice, upstream, d_states, scratch);
}

void delta_gradients(const core::DeltaCall& call, const DeltaSegment& segment, const DeltaOutputs& upstream,
                     const DeltaInputs& gradients, Scratch<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(delta_gradients)(call, segment, upstream, gradients, scratch);
}

}  // namespace longfold::cpu
#endif
