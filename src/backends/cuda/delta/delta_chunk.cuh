// Where a kernel of the delta rule finds its tokens, its states and its records.
#pragma once

#include "backends/cuda/delta/delta_round.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

/// Where a float of any type lies.
struct FloatAddress {
  __device__ FloatAddress(const View& view, std::int64_t index, bool exists = true)
      : halves(view.data != nullptr && exists
                   ? static_cast<std::uint16_t*>(view.data) + (index << (view.dtype == DType::kF32 ? 1 : 0))
                   : nullptr),
        dtype(view.dtype) {}

  std::uint16_t* halves;  ///< Null if the tensor is absent, or the element does not exist.
  DType dtype;
};

/// A float on its way from global memory. Loading it takes no branch on its type, so many loads are in flight at once.
class PendingFloat {
 public:
  /// Zero for one that is not there.
  __device__ explicit PendingFloat(const FloatAddress& address) : dtype_(address.dtype) {
    if (address.halves == nullptr) return;
    low_ = address.halves[0];
    high_ = address.halves[dtype_ == DType::kF32 ? 1 : 0];
  }
  __device__ PendingFloat(const View& view, std::int64_t index, bool exists = true)
      : PendingFloat(FloatAddress(view, index, exists)) {}

  __device__ float get() const {
    const float with_long_exponent = __uint_as_float(high_ << 16 | (dtype_ == DType::kF32 ? low_ : 0));
    return dtype_ == DType::kF16 ? __half2float(__ushort_as_half(low_)) : with_long_exponent;
  }

 private:
  DType dtype_;
  unsigned low_ = 0;
  unsigned high_ = 0;
};

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/// The activations of one head.
class HeadActivations {
 public:
  __device__ HeadActivations(const DeltaActivations& all, int head)
      : all_(all),
        a_log_(all.a_log, head * all.a_log.strides[0]),
        dt_bias_(all.dt_bias, head * all.dt_bias.strides[0]) {}

  __device__ bool has_gate() const { return all_.a_log.data != nullptr; }
  __device__ float factor() const { return -expf(a_log_.get()); }
  __device__ float bias() const { return dt_bias_.get(); }

  __device__ float log_decay(float g) const { return has_gate() ? factor() * softplus(g + bias()) : g; }
  __device__ float strength(float beta) const { return all_.beta_limit != 0 ? all_.beta_limit * sigmoid(beta) : beta; }

 private:
  const DeltaActivations& all_;
  PendingFloat a_log_;
  PendingFloat dt_bias_;
};

/// Up to `kTokens` tokens of one sequence.
template <int kTokens>
struct DeltaChunk {
  __device__ static DeltaChunk placed(const DeltaRound& round, const ChunkPlace& place) {
    return {0, place.first_token, place.tokens_left, place.index - round.first_chunk, place.sequence, place.ordinal};
  }

  /// The chunk with this index in the round.
  __device__ static DeltaChunk numbered(const DeltaRound& round, int index) {
    if (round.places != nullptr) return placed(round, round.places[index]);
    constexpr std::int64_t kBeyondAnyRound = 1 << 30;
    const int sequence = (round.first_chunk + index) / round.chunks_each;
    const int ordinal = round.first_chunk + index - sequence * round.chunks_each;
    const std::int64_t before = std::int64_t{ordinal} * kTokens;
    const std::int64_t left = round.tokens_each - before;
    return {round.is_packed ? 0 : sequence,
            before + (round.is_packed ? sequence * round.tokens_each : 0),
            static_cast<int>(left < kBeyondAnyRound ? left : kBeyondAnyRound),
            index,
            sequence,
            ordinal};
  }

  /// The first that the round has of one of its `entering` sequences.
  __device__ static DeltaChunk entering(const DeltaRound& round, int number) {
    if (round.starts != nullptr) return placed(round, round.starts[number]);
    return numbered(round, max(number * round.chunks_each - round.first_chunk % round.chunks_each, 0));
  }

  __device__ DeltaChunk later(int chunks) const {
    return {row, first + chunks * kTokens, tokens_left - chunks * kTokens, index + chunks, sequence, ordinal + chunks};
  }

  __device__ bool exists() const { return tokens_left > 0; }
  __device__ int count() const { return min(tokens_left, kTokens); }
  __device__ int chunks_left() const { return (tokens_left + kTokens - 1) / kTokens; }

  /// The index of an element of [batch, tokens, heads] or [batch, tokens, heads, dim].
  __device__ std::int64_t at(const View& view, int token, int head, int column = 0) const {
    return row * view.strides[0] + (first + token) * view.strides[1] + head * view.strides[2] +
           column * view.strides[3];
  }
  /// Zero past the last token.
  __device__ float load(const View& view, int token, int head, int column = 0) const {
    return token < tokens_left ? load_element(view.data, view.dtype, at(view, token, head, column)) : 0;
  }
  __device__ void store(const View& view, int token, int head, int column, float value) const {
    if (token < tokens_left) store_element(view.data, view.dtype, at(view, token, head, column), value);
  }

  /// The logarithm of a token's decay, and the strength of its update. Zeros past the last token.
  __device__ float2 load_gates(const DeltaRound& round, int token, int head) const {
    const HeadActivations activations(round.activations, head);
    const PendingFloat g(round.inputs.g, at(round.inputs.g, token, head), token < tokens_left);
    const PendingFloat beta(round.inputs.beta, at(round.inputs.beta, token, head), token < tokens_left);
    if (token >= tokens_left) return {};
    return {activations.log_decay(g.get()), activations.strength(beta.get())};
  }

  __device__ std::byte* record(const DeltaRound& round, int head) const {
    return round.records + (std::int64_t{index} * round.heads + head) * round.record_bytes;
  }

  std::int64_t row;
  std::int64_t first;
  int tokens_left;  ///< In the sequence, from this chunk's first on.
  int index;        ///< In the round.
  int sequence;
  int ordinal;  ///< Within the sequence.
};

/// One state of a tensor of them, as such a tensor.
__device__ inline View state_at(View states, int index) {
  if (states.data != nullptr) states.data = static_cast<float*>(states.data) + index * states.strides[0];
  return states;
}

/// The chunks that one sequence has in one piece of a round: what a block of a scan walks over.
template <int kTokens>
struct DeltaSpan {
  using Chunk = DeltaChunk<kTokens>;

  __device__ DeltaSpan(const DeltaRound& round, const Chunk& first, bool exists)
      : start(first),
        piece(first.index / round.piece_chunks),
        steps(exists && first.exists() ? min(first.chunks_left(), end_of(round, piece) - first.index) : 0) {}

  /// One of `round.spans()`.
  __device__ static DeltaSpan numbered(const DeltaRound& round, int number) {
    if (round.pass == DeltaPass::kStates) return leaving(round, round.pieces - 1);
    if (number >= round.entering) return arriving(round, number - round.entering + 1);
    return {round, Chunk::entering(round, number), true};
  }
  /// Of the sequence that has begun before a piece, if there is one.
  __device__ static DeltaSpan arriving(const DeltaRound& round, int piece) {
    const Chunk first = Chunk::numbered(round, piece * round.piece_chunks);
    return {round, first, first.ordinal > 0};
  }
  /// Of the sequence that goes on after a piece, if there is one.
  __device__ static DeltaSpan leaving(const DeltaRound& round, int piece) {
    const Chunk last = Chunk::numbered(round, end_of(round, piece) - 1);
    return {round, last.later(-min(last.ordinal, last.index - piece * round.piece_chunks)), last.chunks_left() > 1};
  }

  __device__ bool begins() const { return start.ordinal == 0; }
  __device__ bool ends() const { return steps == start.chunks_left(); }
  /// Whether its sequence is in the whole piece, and on both sides of it.
  __device__ bool passes_through() const { return steps > 0 && !begins() && !ends(); }

  /// Whether a scan in this direction starts from a cut within the round.
  __device__ bool follows_cut(const DeltaRound& round, int direction) const {
    return direction == kForward ? !begins() && piece > 0 : !ends() && piece + 1 < round.pieces;
  }
  __device__ View source(const DeltaRound& round, int direction) const {
    if (follows_cut(round, direction)) return state_at(round.cuts[direction], piece + direction);
    const bool is_own = direction == kForward ? begins() : ends();
    return is_own ? state_at(round.states[direction].source, start.sequence) : round.edges[direction].source;
  }
  /// Absent at a cut, whose state is known before the scan.
  __device__ View target(const DeltaRound& round, int direction) const {
    if (follows_cut(round, 1 - direction)) return {};
    const bool is_own = direction == kForward ? ends() : begins();
    return is_own ? state_at(round.states[direction].target, start.sequence) : round.edges[direction].target;
  }

  Chunk start;
  int piece;
  int steps;  ///< Zero if there is no such span.

 private:
  __device__ static int end_of(const DeltaRound& round, int piece) {
    return min((piece + 1) * round.piece_chunks, round.chunks);
  }
};

/// One column of one head's state. Elements that it does not have read as zeros, and are not written.
class StateColumn {
 public:
  __device__ StateColumn(const View& state, int head, int column, int keys)
      : first_(static_cast<float*>(state.data) + head * state.strides[1] + column * state.strides[3]),
        stride_(state.strides[2]),
        size_(state.data ? keys : 0) {}

  __device__ float load(int key) const { return key < size_ ? first_[key * stride_] : 0; }
  __device__ void store(int key, float value) const {
    if (key < size_) first_[key * stride_] = value;
  }

 private:
  float* first_;
  std::int64_t stride_;
  int size_;
};

/// The sum over the lanes whose numbers differ only in the bits of `kBits`.
template <int kBits>
__device__ float sum_across(float value) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    if ((kBits & gap) != 0) value += __shfl_xor_sync(kAllLanes, value, gap);
  }
  return value;
}

}  // namespace longfold::cuda
