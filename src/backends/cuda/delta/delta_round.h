// What the delta rule's kernels are given, and the two methods that they make up.
//
// Both methods cut sequences into chunks. With e = v - (decayed S)^T k a token's error, and x = dS^T k the gradient of
// its update beta e, the backward pass has two stages:
//
// 1. A forward scan records S before each chunk, and every e. A reverse scan records dS after each chunk, and every x.
//    Neither needs the other, and in both each column of the state is on its own.
// 2. Each chunk finds its tokens' gradients from its record alone.
//
// Tensor cores multiply whole blocks in 16 bits. So a NaN reaches the earlier tokens of its chunk, and in f16 a state
// may overflow that f32 holds. The chunked form marks each sequence in which it meets a number that is not finite, and
// the recurrence then takes those sequences again.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime/call.h"

namespace longfold::cuda {

enum class DeltaPass : std::uint8_t {
  kOutputs,    ///< The forward pass.
  kStates,     ///< Only the states that the forward pass ends with.
  kGradients,  ///< The backward pass.
};

/// Scans have their direction in `blockIdx.z`.
enum DeltaDirection : std::uint8_t { kForward, kReverse };

/// As much of a call as the workspace holds: some whole sequences, or a piece of one.
struct DeltaRound {
  static constexpr int kMaxSequences = 128;

  struct Inputs {
    View q, k, v, g, beta;
  };
  /// [sequence of this round, head, key, value]. An absent source is zeros. The two may be the same.
  struct States {
    View source, target;
  };

  Inputs inputs;
  Inputs gradients;
  View out;                      ///< In the backward pass, its gradient.
  std::array<States, 2> states;  ///< By direction: the reverse scan carries their gradients.

  int heads;
  int group;
  int key_dim;
  int value_dim;
  float scale;
  bool normalises;
  DeltaPass pass;

  std::byte* records;  ///< [chunk][head]
  int record_bytes;
  /// [sequence of this round], or null. The chunked form sets marks, and the recurrence skips a sequence without one.
  int* marks;
  bool clears_marks;  ///< Before the chunked form sets any. Without chunks they stay as they fall, which does no harm.

  bool is_packed;  ///< Sequences follow each other in one row of the batch. Otherwise each has a row.
  std::int64_t first_row;
  std::int64_t first_token;
  int sequences;
  std::array<int, kMaxSequences + 1> tokens_before;
  std::array<int, kMaxSequences + 1> chunks_before;

  int chunks() const { return chunks_before[sequences]; }
  unsigned directions() const { return pass == DeltaPass::kGradients ? 2 : 1; }
};

// In each method, `record_bytes` looks only at the sizes and the pass, and `find_gradients` follows `scan`.

/// The recurrence in f32, for any sizes, types and strides.
namespace plain {

constexpr int kTokens = 32;

int record_bytes(const DeltaRound& round);
void scan(Call& call, const DeltaRound& round);
void find_gradients(Call& call, const DeltaRound& round);

}  // namespace plain

/// The chunked form on tensor cores. Rows of q, k, v and out are contiguous, aligned to 16 bytes and of one type.
namespace tiled {

constexpr int kTokens = 64;

bool takes(DType dtype, int key_dim, int value_dim);
/// The tensor itself if it has such rows, or else a copy.
View with_aligned_rows(Call& call, const View& view, const Shape& shape);

int record_bytes(const DeltaRound& round);
void scan(Call& call, const DeltaRound& round);
void find_gradients(Call& call, const DeltaRound& round);

}  // namespace tiled

}  // namespace longfold::cuda
