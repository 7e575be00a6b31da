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
//
// The chunks of all sequences form one list. A round takes as much of it as the workspace holds, so at most one
// sequence crosses the edge between two rounds. A round may be cut further, into pieces that are scanned side by side.
// No launch depends on the lengths of packed sequences, so the host need not know them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime/call.h"

namespace longfold::cuda {

enum class DeltaPass : std::uint8_t {
  kOutputs,    ///< The forward pass.
  kStates,     ///< Only the state of the sequence that goes on into the next round.
  kGradients,  ///< The backward pass.
};

/// Scans have their direction in `blockIdx.z`.
enum DeltaDirection : std::uint8_t { kForward, kReverse };

/// Where a chunk of packed sequences lies.
struct ChunkPlace {
  int index;  ///< In the list of all chunks.
  int sequence;
  int ordinal;  ///< Within its sequence.
  int first_token;
  int tokens_left;  ///< In the sequence, from that one on. Zero if there is no such chunk.
};

/// g becomes -exp(a_log) softplus(g + dt_bias), and beta becomes beta_limit sigmoid(beta).
struct DeltaActivations {
  View a_log;  ///< [heads]. If it is absent, g stays as it is.
  View dt_bias;
  float beta_limit;  ///< Zero to leave beta as it is.
};

struct DeltaRound {
  struct Inputs {
    View q, k, v, g, beta;
  };
  /// [index, head, key, value]. An absent source is zeros.
  struct States {
    View source, target;
  };

  Inputs inputs;
  DeltaActivations activations;
  Inputs gradients;  ///< Those of g and beta are of the activated ones.
  View out;          ///< In the backward pass, its gradient.
  // By direction: the reverse scan carries the gradients of the states.
  std::array<States, 2> states;  ///< At the ends of each sequence.
  std::array<States, 2> edges;   ///< At those of the round: one state each.
  std::array<View, 2> cuts;      ///< Before each piece but the first.

  int heads;
  int group;
  int key_dim;
  int value_dim;
  float scale;
  bool normalises;
  DeltaPass pass;

  std::byte* records;  ///< [chunk][head]
  int record_bytes;
  /// [sequence], or null. The chunked form sets marks, and the recurrence skips a sequence without one.
  int* marks;
  bool clears_marks;  ///< All of them, before the chunked form sets any.

  int sequences;  ///< Of the call.
  // If they have one length:
  std::int64_t tokens_each;
  int chunks_each;
  bool is_packed;  ///< They follow each other in one row of the batch. Otherwise each has a row.
  // If not, and else null:
  const ChunkPlace* places;  ///< [chunks]
  const ChunkPlace* starts;  ///< [entering]: each sequence's first chunk in this round, the long ones first.

  int first_chunk;   ///< In the list of all chunks.
  int chunks;        ///< Of packed sequences, the last ones may not exist,
  int entering;      ///< and fewer sequences than this may have chunks in the round.
  int piece_chunks;  ///< The last piece may have fewer.
  int pieces;

  /// A scan has this many `DeltaSpan`s.
  unsigned spans() const { return pass == DeltaPass::kStates ? 1 : entering + pieces - 1; }
  unsigned directions() const { return pass == DeltaPass::kGradients ? 2 : 1; }
};

/// The forward pass of a call whose sequences have one token each, in one launch. It returns false, and does nothing,
/// unless the states have one layout and can be moved in vectors of four.
bool try_step(Call& call, const DeltaRound& whole);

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
constexpr int kKeyWidth = 128;  ///< Shorter keys are filled with zeros.

bool takes(DType dtype, int key_dim, int value_dim);
/// The tensor itself if it has such rows, or else a copy.
View with_aligned_rows(Call& call, const View& view, const Shape& shape);
/// The length of the pieces that keep the GPU busy in a round of `chunks`, whose longest sequence has `longest`.
int piece_chunks(const DeltaRound& round, int multiprocessors, int chunks, int longest);

int record_bytes(const DeltaRound& round);
void scan(Call& call, const DeltaRound& round);
void find_gradients(Call& call, const DeltaRound& round);

}  // namespace tiled

}  // namespace longfold::cuda
