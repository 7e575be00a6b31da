// Where a kernel of the delta rule finds its tokens, its states and its records.
#pragma once

#include "backends/cuda/delta/delta_round.h"
#include "backends/cuda/runtime/warps.cuh"

namespace longfold::cuda {

/// The chunks of `kTokens` tokens of one sequence of a round.
template <int kTokens>
struct DeltaChunk {
  /// The first chunk of a sequence.
  __device__ DeltaChunk(const DeltaRound& round, int sequence)
      : row(round.first_row + (round.is_packed ? 0 : sequence)),
        first(round.first_token + (round.is_packed ? round.tokens_before[sequence] : 0)),
        tokens_left(round.tokens_before[sequence + 1] - round.tokens_before[sequence]),
        index(round.chunks_before[sequence]) {}

  /// Of the chunk with this index in the round.
  __device__ static int sequence_of(const DeltaRound& round, int index) {
    int sequence = 0;
    for (int end = round.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (round.chunks_before[middle] <= index) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    return sequence;
  }

  __device__ static DeltaChunk numbered(const DeltaRound& round, int index) {
    const int sequence = sequence_of(round, index);
    return DeltaChunk(round, sequence).later(index - round.chunks_before[sequence]);
  }

  __device__ DeltaChunk later(int chunks) const {
    DeltaChunk chunk = *this;
    chunk.first += chunks * kTokens;
    chunk.tokens_left -= chunks * kTokens;
    chunk.index += chunks;
    return chunk;
  }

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

  __device__ std::byte* record(const DeltaRound& round, int head) const {
    return round.records + (std::int64_t{index} * round.heads + head) * round.record_bytes;
  }

  std::int64_t row;
  std::int64_t first;
  int tokens_left;  ///< In the sequence, from this chunk's first on.
  int index;        ///< In the round.
};

/// One column of one head's state. Elements that it does not have read as zeros, and are not written.
class StateColumn {
 public:
  __device__ StateColumn(const DeltaRound& round, const View& states, int sequence, int head, int column)
      : first_(static_cast<float*>(states.data) + sequence * states.strides[0] + head * states.strides[1] +
               column * states.strides[3]),
        stride_(states.strides[2]),
        size_(states.data && column < round.value_dim ? round.key_dim : 0) {}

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
