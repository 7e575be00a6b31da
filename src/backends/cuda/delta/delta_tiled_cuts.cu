// Lets a long sequence of few heads fill the GPU, by cutting it into pieces that are scanned side by side.
//
// A piece takes the state before it to M S + B, and the gradient after it to M^T dS + C. A first scan of all pieces at
// once finds B and C by starting from zeros, and the transition M by starting from the identity with values of zero.
// Here these are chained in f32, which gives the true state at each cut. The scan proper then starts from those.
#include <algorithm>

#include "backends/cuda/delta/delta_tiled.cuh"
#include "common/numbers.h"

namespace longfold::cuda::tiled {
namespace {

constexpr int kColumns = 8;  ///< Of a block.
/// Four threads share a key. Each sums over every fourth quad of the state's rows, and then keeps two of the columns.
constexpr int kThreads = 4 * kKeyWidth;
constexpr int kQuads = kKeyWidth / 16;

struct Joining {
  DeltaRound round;
  View transitions;
};

/// A block's columns of a state. The quads of rows are padded, so that the lanes of a key read different banks.
struct Columns {
  __device__ float* row(int key) { return elements[key / 4] + key % 4 * kColumns; }

  alignas(16) float elements[kKeyWidth / 4][4 * kColumns + 4];
};

__device__ int own_key() { return threadIdx.x / 4; }
__device__ int first_row(int quad) { return 16 * quad + 4 * place_in_quad(); }

/// All that a thread reads from global memory to get from one cut to the next.
struct Link {
  /// Step 0 is the first piece in the direction of `blockIdx.z`.
  __device__ Link(const Joining& joining, int step) {
    const DeltaRound& round = joining.round;
    if (step + 1 >= round.pieces || own_key() >= round.key_dim) return;
    const bool is_reverse = blockIdx.z == kReverse;
    const int piece = is_reverse ? round.pieces - 1 - step : step;
    const View cut = state_at(round.cuts[blockIdx.z], is_reverse ? piece : piece + 1);
    place = static_cast<float2*>(cut.data) + (blockIdx.y * cut.strides[1] + own_key() * cut.strides[2]) / 2 +
            blockIdx.x * kColumns / 2 + place_in_quad();
    pair = *place;
    const View transition = state_at(joining.transitions, piece);
    const float* matrix = static_cast<const float*>(transition.data) + blockIdx.y * transition.strides[1];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (first_row(quad) >= round.key_dim) continue;
      const float* down = matrix + first_row(quad) * kKeyWidth + own_key();
      factors[quad] = is_reverse ? float4{down[0], down[kKeyWidth], down[2 * kKeyWidth], down[3 * kKeyWidth]}
                                 : *reinterpret_cast<const float4*>(matrix + own_key() * kKeyWidth + first_row(quad));
    }
  }

  /// Adds M x, or in reverse M^T x, to the state at the cut.
  __device__ void add_transformed(Columns& x) {
    float sums[kColumns]{};
#pragma unroll
    for (int n = 0; n < 4 * kQuads; ++n) {
      const float4& quad = factors[n / 4];
      const float factor = n % 4 < 2 ? (n % 4 == 0 ? quad.x : quad.y) : (n % 4 == 2 ? quad.z : quad.w);
      const float* row = x.row(first_row(n / 4)) + n % 4 * kColumns;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[j] += factor * row[j];
    }
#pragma unroll
    for (int j = 0; j < kColumns; j += 2) {
      const float2 total{quad_sum(sums[j]), quad_sum(sums[j + 1])};
      if (place != nullptr && j == 2 * place_in_quad()) pair = {pair.x + total.x, pair.y + total.y};
    }
    if (place != nullptr) *place = pair;
  }

  float2* place = nullptr;   ///< Null past the last key.
  float2 pair{};             ///< The thread's two elements of the state at the cut.
  float4 factors[kQuads]{};  ///< They mean nothing unless a sequence passes through the piece.
};

/// A block takes some columns of one head from cut to cut, and loads each link while it works on the one before.
__global__ void __launch_bounds__(kThreads) chain_pieces(const __grid_constant__ Joining joining) {
  __shared__ Columns states[2];  // At the last cut and at this one, in turns.
  const DeltaRound& round = joining.round;
  Link link(joining, 0);
  for (int step = 0; step + 1 < round.pieces; ++step) {
    const int piece = blockIdx.z == kReverse ? round.pieces - 1 - step : step;
    // The first piece has started from the true state, and so has any in which its sequence begins.
    const bool is_incomplete = step > 0 && Span::arriving(round, piece).passes_through();
    const Link next(joining, step + 1);
    if (is_incomplete) link.add_transformed(states[(step + 1) % 2]);
    reinterpret_cast<float2*>(states[step % 2].row(own_key()))[place_in_quad()] = link.pair;
    link = next;
    __syncthreads();
  }
}

}  // namespace

void join_pieces(Call& call, const DeltaRound& round, const View& transitions) {
  const dim3 blocks(round.value_dim / kColumns, round.heads, round.directions());
  call.launch(chain_pieces, {blocks, kThreads}, Joining{round, transitions});
}

int piece_chunks(const DeltaRound& round, int multiprocessors, int chunks, int longest) {
  constexpr int kMaxPieces = 16;  // They are chained one after the other.
  constexpr int kFewestChunks = 8;
  // The first scan makes about three times the work in all, so a sequence must be cut well finer than that.
  constexpr int kFewestPieces = 6;
  const int blocks = round.heads * core::ceil_div(round.value_dim, 2 * kSlice);
  const int pieces = std::clamp(multiprocessors / blocks, 1, kMaxPieces);
  const int length = std::max(core::ceil_div(chunks, pieces), kFewestChunks);
  return std::min(longest, chunks) >= kFewestPieces * length ? length : chunks;
}

}  // namespace longfold::cuda::tiled
