// What the GPU does for the delta rule around its scans: it reads the bounds of packed sequences, serves the tokens and
// sequences that no chunk has, and takes gradients back through the activations.
#pragma once

#include <cstdint>

#include "backends/cuda/delta/delta_round.h"

namespace longfold::cuda {

/// Which of the tokens of a batch, counted row after row, belong to its sequences.
struct DeltaBounds {
  static constexpr int kInvalid = -1;

  std::int64_t tokens;  ///< Of the batch.
  std::int64_t used;    ///< If the sequences have one length.
  // If not, and else null:
  const int* starts;  ///< [sequences + 1], `stride` apart.
  std::int64_t stride;
  int* end;  ///< `list_chunks` writes the last of `starts` here, or `kInvalid`.
};

/// The list of all chunks, cut into rounds.
struct ChunkList {
  int chunk_tokens;
  int chunks;  ///< At least as many as there are.
  int round_chunks;
  int rounds;
  int entering;  ///< The most sequences that a round can have.
  // With `DeltaBounds::starts`:
  ChunkPlace* places;  ///< [chunks]
  ChunkPlace* starts;  ///< [rounds][entering]
};

/// Makes the two tables of `list`. Bounds that are not valid give no chunks.
void list_chunks(Call& call, const DeltaBounds& bounds, int sequences, ChunkList& list);

/// Gives zeros to the tokens after the last sequence, and hands on the states of sequences without tokens. If the
/// bounds are not valid, it makes all results NaN.
void fill_the_rest(Call& call, const DeltaBounds& bounds, const DeltaRound& whole);

/// Turns the gradients of the activated g and beta into those of the inputs, in place. The last two are f32 [heads], or
/// absent.
void differentiate_activations(Call& call, const DeltaBounds& bounds, std::int64_t row_tokens, const DeltaRound& whole,
                               const View& d_a_log, const View& d_dt_bias);

}  // namespace longfold::cuda
