// The gated delta rule over one chunk of tokens, as matrix products. Included once for each instruction set.
//
// S is the state before the chunk, and H the gradient of the one after it. With D[i][j] the decay from after token j to
// after token i, and `start` and `end` those from the chunk's start and to its end:
//
//     r[i] = v[i] - start[i] S^T k[i] - sum(j < i) D[i][j] (k[i].k[j]) u[j]                 u[i] = beta[i] r[i]
//     out[i] = start[i] S^T q[i] + sum(j <= i) D[i][j] (q[i].k[j]) u[j]
//     the next S = start[last] S + sum(j) end[j] k[j] u[j]^T
//
//     du[j] = end[j] H^T k[j] + sum(i >= j) D[i][j] (q[i].k[j]) dout[i] - sum(i > j) D[i][j] (k[i].k[j]) dv[i]
//     the previous H = start[last] H + sum(i) start[i] (q[i] dout[i]^T - k[i] dv[i]^T)      dv[j] = beta[j] du[j]
#if defined(LONGFOLD_CPU_DELTA_CHUNK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_DELTA_CHUNK_INL_H
#undef LONGFOLD_CPU_DELTA_CHUNK_INL_H
#else
#define LONGFOLD_CPU_DELTA_CHUNK_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "backends/cpu/delta/delta_rows-inl.h"
#include "backends/cpu/delta/matrices-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// Deals out matrices for a slice. Without memory it only counts.
struct Arena {
  int keys;  ///< Both padded.
  int values;
  float* memory = nullptr;
  std::size_t used = 0;

  Matrix take(int rows, int columns) {
    // Long rows lie an odd number of cache lines apart, so that a column spreads over all of the cache's sets.
    const int stride = columns > kChunkTokens ? columns | kBlock : columns;
    const Matrix matrix{memory == nullptr ? nullptr : memory + used, stride};
    used += std::size_t{1} * rows * stride;
    return matrix;
  }
  Matrix key_rows() { return take(kChunkTokens, keys); }
  Matrix value_rows() { return take(kChunkTokens, values); }
  Matrix token_pairs() { return take(kChunkTokens, kChunkTokens); }
};

/// Fills [rows][columns] with `count` rows of a tensor and zeros.
HWY_NOINLINE inline void read_matrix(const TensorRows& from, int count, int rows, int columns, Matrix to) {
  for (int i = 0; i < rows; ++i) {
    const int zeros_from = i < count ? from.columns / kLanes * kLanes : 0;
    for (int j = zeros_from; j < columns; j += kLanes) store(hn::Zero(kFloats), to[i] + j);
    if (i < count) from.read(i, to[i]);
  }
}

HWY_NOINLINE inline void write_matrix(Matrix from, int count, const TensorRows& to, float gain = 1) {
  for (int i = 0; i < count; ++i) to.write(i, from[i], gain);
}

/// The columns of the blocks of a lower triangle that `row` lies in.
constexpr int triangle_width(int row) { return row / kBlock * kBlock + kBlock; }

/// The lower triangle of a x b, in whole blocks.
inline void multiply_triangle(Matrix a, Matrix b, int rows, int depth, Matrix to) {
  for (int row = 0; row < rows; row += kBlock) {
    multiply(whole(a.from(row)), b, {kBlock, depth, triangle_width(row)}, {to.from(row)});
  }
}

inline int chunk_tokens(const Place& place) {
  return static_cast<int>(std::min<std::int64_t>(kChunkTokens, place.sequence().count - place.token));
}

/// What the chunks of a task use in turn.
struct Temporaries {
  explicit Temporaries(Arena& arena)
      : columns(arena.take(std::max(arena.keys, arena.values), kChunkTokens)), scaled(arena.value_rows()) {}

  /// Has the next changes of a state fetch the chunk at `place`, if there is one, from these tensors.
  HWY_NOINLINE void expect(const Place& place, std::initializer_list<const Tensor*> keys,
                           std::initializer_list<const Tensor*> values) {
    upcoming.clear();
    if (place.token < 0 || place.token >= place.sequence().count) return;
    const int count = chunk_tokens(place);
    const auto add = [&](const TensorRows& rows) {
      if (std::cmp_not_equal(rows.column_step, size_of(rows.dtype))) return;
      for (int i = 0; i < count; ++i) upcoming.add(rows[i], rows.columns * rows.column_step);
    };
    for (const Tensor* tensor : keys) add(place.keys(*tensor));
    for (const Tensor* tensor : values) add(place.values(*tensor));
  }

  Matrix columns;  ///< The transpose of k or of u.
  Matrix scaled;
  Upcoming upcoming;
};

/// The gradients of a chunk's rows of values.
struct ValueGradients {
  explicit ValueGradients(Arena& arena) : out(arena.value_rows()), u(arena.value_rows()), v(arena.value_rows()) {}

  Matrix out;  ///< Times the call's scale.
  Matrix u;
  Matrix v;
};

/// Tokens past `count` are padding that leaves the state as it is.
struct Chunk {
  Chunk() = default;
  explicit Chunk(Arena& arena)
      : keys(arena.keys),
        values(arena.values),
        q(arena.key_rows()),
        k(arena.key_rows()),
        r(arena.value_rows()),
        u(arena.value_rows()),
        decays(arena.token_pairs()),
        reads(arena.token_pairs()),
        erasures(arena.token_pairs()) {}

  /// Reads all that does not depend on the state.
  HWY_NOINLINE void read(const Place& place, bool with_queries, Temporaries& spare) {
    count = chunk_tokens(place);
    rows = core::round_up(count, kBlock);
    read_gates(place);
    read_vectors(place, place.call.inputs.k, k, k_factors);
    transpose(k, rows, keys, spare.columns);
    multiply_triangle(k, spare.columns, rows, keys, erasures);
    decay_strictly_and_negate(erasures);
    if (!with_queries) return;
    read_vectors(place, place.call.inputs.q, q, q_factors);
    multiply_triangle(q, spare.columns, rows, keys, reads);
    decay(reads);
  }

  HWY_NOINLINE void find_updates(const Place& place, Matrix state) const {
    read_matrix(place.values(place.call.inputs.v), count, rows, values, r);
    multiply(whole(k), state, {rows, keys, values}, {r, 1, minus_start});
    substitute(whole(erasures), {beta, 1, 0}, rows, values, r, u);
  }

  void find_outputs(Matrix state, Matrix out) const {
    multiply(whole(q), state, {rows, keys, values}, {out, 0, start});
    float squares = 0;
    for (int j = 0; j < count; ++j) squares += dot(u[j], u[j], values);
    if (std::isfinite(squares)) return multiply(lower(reads), u, {rows, rows, values}, {out, 1});
    // The zeros above the diagonal would carry a NaN to earlier tokens.
    for (int i = 0; i < count; ++i) {
      for (int j = 0; j <= i; ++j) add_row(u[j], reads[i][j], values, out[i]);
    }
  }

  void advance(Matrix state, Temporaries& spare) const { add_outer(k, end, u, total(), state, spare); }

  HWY_NOINLINE void find_value_gradients(const Place& place, const Tensor& d_out, Matrix d_state,
                                         const ValueGradients& d) const {
    read_matrix(place.values(d_out), count, rows, values, d.out);
    for (int i = 0; i < count; ++i) scale_row(d.out[i], place.call.scale, values, d.out[i]);
    multiply(whole(k), d_state, {rows, keys, values}, {d.u, 0, end});
    multiply(lower_transposed(reads), d.out, {rows, rows, values}, {d.u, 1});
    // From the last token back, the transposed system is a lower triangle too.
    const int last = rows - 1;
    substitute({erasures[last] + last, -1, -erasures.stride}, {beta + last, -1, 0}, rows, values, d.u.upside_down(rows),
               d.v.upside_down(rows));
  }

  void retreat(Matrix d_state, const ValueGradients& d, Temporaries& spare) const {
    add_outer(q, start, d.out, total(), d_state, spare);
    add_outer(k, minus_start, d.v, 1, d_state, spare);
  }

  float total() const { return start[rows - 1]; }

  void decay(Matrix pairs, float gain = 1) const {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < triangle_width(i); j += kLanes) {
        store(hn::Mul(hn::Mul(load(pairs[i] + j), splat(gain)), load(decays[i] + j)), pairs[i] + j);
      }
    }
  }
  void decay_strictly_and_negate(Matrix pairs) const {
    decay(pairs, -1);
    for (int i = 0; i < rows; ++i) pairs[i][i] = 0;
  }

  int keys = 0;
  int values = 0;
  int count = 0;
  int rows = 0;
  Matrix q, k;  ///< Normalised, by `q_factors` and `k_factors`, if the call asks.
  Matrix r, u;
  Matrix decays;    ///< D
  Matrix reads;     ///< D[i][j] (q[i].k[j])
  Matrix erasures;  ///< -D[i][j] (k[i].k[j]), below the diagonal.
  float start[kChunkTokens], minus_start[kChunkTokens], end[kChunkTokens], beta[kChunkTokens];
  float q_factors[kChunkTokens], k_factors[kChunkTokens];

 private:
  /// Decays are products, never quotients or differences of sums, so that any of them may be tiny or zero.
  void read_gates(const Place& place) {
    const TensorRows g = place.gates(place.call.inputs.g);
    const TensorRows betas = place.gates(place.call.inputs.beta);
    float logarithms[kChunkTokens];
    for (int i = 0; i < rows; ++i) {
      logarithms[i] = i < count ? g.gate(i) : 0;
      beta[i] = i < count ? betas.gate(i) : 0;
    }
    double so_far = 1;  // An error in the total would compound from chunk to chunk.
    for (int i = 0; i < rows; ++i) {
      const double own = std::exp(double{logarithms[i]});
      so_far *= own;
      start[i] = static_cast<float>(so_far);
      minus_start[i] = -start[i];
      for (int j = 0; j < rows; j += kLanes) {
        const Floats earlier = i == 0 ? hn::Zero(kFloats) : hn::Mul(load(decays[i - 1] + j), splat(own));
        store(hn::IfThenElse(hn::Eq(hn::Iota(kFloats, j), splat(i)), splat(1), earlier), decays[i] + j);
      }
    }
    std::copy_n(decays[rows - 1], rows, end);
  }

  void read_vectors(const Place& place, const Tensor& tensor, Matrix to, float* factors) const {
    read_matrix(place.keys(tensor), count, rows, keys, to);
    for (int i = 0; i < count; ++i) factors[i] = place.call.normalises ? normalise(to[i], keys) : 1;
  }

  /// state = keep * state + sum(i) gains[i] left[i] right[i]^T
  HWY_NOINLINE void add_outer(Matrix left, const float* gains, Matrix right, float keep, Matrix state,
                              Temporaries& spare) const {
    for (int i = 0; i < count; ++i) scale_row(right[i], gains[i], values, spare.scaled[i]);
    multiply(transposed(left), spare.scaled, {keys, count, values}, {state, keep}, &spare.upcoming);
  }
};

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
