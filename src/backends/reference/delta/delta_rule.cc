// The gated delta rule one token at a time, and its gradients by walking the same steps back.
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/reference/backend.h"
#include "ops/delta_call.h"
#include "ops/strided.h"

namespace longfold::reference {
namespace {

using Vector = std::vector<double>;

double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Vector scaled(Vector vector, double factor) {
  for (double& element : vector) element *= factor;
  return vector;
}

void add(Vector& sum, const Vector& vector, double factor = 1) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * vector[i];
}

/// [key_dim][value_dim]
struct State {
  std::vector<Vector> rows;

  Vector times(const Vector& over_values) const {
    Vector product(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) product[i] = dot(rows[i], over_values);
    return product;
  }
  Vector transposed_times(const Vector& over_keys) const {
    Vector product(rows[0].size());
    for (std::size_t i = 0; i < rows.size(); ++i) add(product, rows[i], over_keys[i]);
    return product;
  }
  void add_outer(const Vector& over_keys, const Vector& over_values) {
    for (std::size_t i = 0; i < rows.size(); ++i) add(rows[i], over_values, over_keys[i]);
  }
  void scale(double factor) {
    for (Vector& row : rows) row = scaled(std::move(row), factor);
  }
};

Vector load(const Tensor& tensor, std::int64_t i, std::int64_t j) {
  Vector row(tensor.shape()[2]);
  for (std::int64_t k = 0; k < std::ssize(row); ++k) row[k] = core::element_of(tensor, i, j, k);
  return row;
}

void store(const Tensor& tensor, std::int64_t i, std::int64_t j, const Vector& row) {
  const std::int64_t step = row.size() > 1 ? core::byte_stride(tensor, 2) : 0;  // Gates have no third axis.
  for (std::int64_t k = 0; k < std::ssize(row); ++k) {
    core::store_element(tensor.dtype(), core::row_of(tensor, i, j) + k * step, static_cast<float>(row[k]));
  }
}

struct Token {
  Vector q, k, v;
  double decay, beta;
};

/// Decays the state and returns it as it was then; then lets it learn the token.
State advance(State& state, const Token& token) {
  state.scale(token.decay);
  State decayed = state;
  Vector error = token.v;
  add(error, state.transposed_times(token.k), -1);
  state.add_outer(token.k, scaled(error, token.beta));
  return decayed;
}

/// One sequence of a call.
class Sequence {
 public:
  Sequence(const core::DeltaCall& call, std::size_t index)
      : call_(call), index_(static_cast<std::int64_t>(index)), tokens_(call.sequences[index]) {}

  void forward(int head, const DeltaOutputs& outputs) const {
    State state = load_state(call_.inputs.initial_state, head);
    for (std::int64_t t = 0; t < tokens_.count; ++t) {
      const Token token = load_token(t, head);
      advance(state, token);
      store(view(outputs.out), t, head, scaled(state.transposed_times(token.q), call_.scale));
    }
    store_state(outputs.final_state, head, state);
  }

  void backward(int key_head, const DeltaOutputs& upstream, const DeltaInputs& gradients) const {
    std::vector<Vector> d_q(tokens_.count, Vector(call_.key_dim()));
    std::vector<Vector> d_k = d_q;
    for (int head = key_head * call_.group(); head < (key_head + 1) * call_.group(); ++head) {
      backward_head(head, upstream, gradients, d_q, d_k);
    }
    for (std::int64_t t = 0; t < tokens_.count; ++t) {
      store(view(gradients.q), t, key_head, before_norm(load(view(call_.inputs.q), t, key_head), d_q[t]));
      store(view(gradients.k), t, key_head, before_norm(load(view(call_.inputs.k), t, key_head), d_k[t]));
    }
  }

 private:
  /// The states of this many tokens are held at once.
  static constexpr std::int64_t kChunk = 64;

  void backward_head(int head, const DeltaOutputs& upstream, const DeltaInputs& gradients, std::vector<Vector>& d_q,
                     std::vector<Vector>& d_k) const {
    std::vector<State> chunk_starts;
    State state = load_state(call_.inputs.initial_state, head);
    for (std::int64_t t = 0; t < tokens_.count; ++t) {
      if (t % kChunk == 0) chunk_starts.push_back(state);
      advance(state, load_token(t, head));
    }
    State d_state = load_state(upstream.final_state, head);
    std::vector<State> decayed_states;
    for (std::int64_t t = tokens_.count; t-- > 0; decayed_states.pop_back()) {
      if (decayed_states.empty()) {
        state = chunk_starts[t / kChunk];
        for (std::int64_t s = t - t % kChunk; s <= t; ++s)
          decayed_states.push_back(advance(state, load_token(s, head)));
      }
      const State& decayed = decayed_states.back();
      const Token token = load_token(t, head);
      const Vector d_out = scaled(load(view(upstream.out), t, head), call_.scale);
      Vector error = token.v;
      add(error, decayed.transposed_times(token.k), -1);

      add(d_q[t], decayed.times(d_out));
      add(d_q[t], token.k, token.beta * dot(error, d_out));
      d_state.add_outer(token.q, d_out);

      const Vector d_update = d_state.transposed_times(token.k);
      const Vector d_v = scaled(d_update, token.beta);
      add(d_k[t], d_state.times(error), token.beta);
      add(d_k[t], decayed.times(d_v), -1);
      d_state.add_outer(token.k, scaled(d_v, -1));

      double d_g = 0;
      for (int i = 0; i < call_.key_dim(); ++i) d_g += dot(d_state.rows[i], decayed.rows[i]);
      d_state.scale(token.decay);
      store(view(gradients.v), t, head, d_v);
      store(view(gradients.g), t, head, {d_g});
      store(view(gradients.beta), t, head, {dot(d_update, error)});
    }
    store_state(gradients.initial_state, head, d_state);
  }

  Tensor view(const Tensor& tensor) const { return core::tokens_of(tensor, tokens_); }

  double norm_factor(const Vector& row) const {
    return call_.normalises ? 1 / std::sqrt(dot(row, row) + core::DeltaCall::kNormFloor) : 1;
  }

  /// The gradient of a row of q or k, from that of its normalised form.
  Vector before_norm(const Vector& row, Vector gradient) const {
    const double factor = norm_factor(row);
    if (call_.normalises) add(gradient, row, -factor * factor * dot(row, gradient));
    return scaled(std::move(gradient), factor);
  }

  Token load_token(std::int64_t t, int head) const {
    const DeltaInputs& inputs = call_.inputs;
    const Vector q = load(view(inputs.q), t, head / call_.group());
    const Vector k = load(view(inputs.k), t, head / call_.group());
    const auto gate = [&](const Tensor& gates) -> double {
      return core::load_element(gates.dtype(), core::row_of(view(gates), t, head));
    };
    return {scaled(q, norm_factor(q)), scaled(k, norm_factor(k)), load(view(inputs.v), t, head),
            std::exp(gate(inputs.g)), gate(inputs.beta)};
  }

  State load_state(const std::optional<Tensor>& states, int head) const {
    State state{std::vector(call_.key_dim(), Vector(call_.value_dim()))};
    for (int i = 0; states && i < call_.key_dim(); ++i) state.rows[i] = load(core::entry(*states, index_), head, i);
    return state;
  }

  void store_state(const std::optional<Tensor>& states, int head, const State& state) const {
    for (int i = 0; states && i < call_.key_dim(); ++i) store(core::entry(*states, index_), head, i, state.rows[i]);
  }

  const core::DeltaCall& call_;
  std::int64_t index_;
  core::DeltaSequence tokens_;
};

}  // namespace

void delta_forward(const core::DeltaCall& call, const DeltaOutputs& outputs) {
  for (std::size_t index = 0; index < call.sequences.size(); ++index) {
    for (int head = 0; head < call.heads(); ++head) Sequence(call, index).forward(head, outputs);
  }
}

void delta_backward(const core::DeltaCall& call, const DeltaOutputs& upstream, const DeltaInputs& gradients) {
  for (std::size_t index = 0; index < call.sequences.size(); ++index) {
    for (int head = 0; head < call.key_heads(); ++head) Sequence(call, index).backward(head, upstream, gradients);
  }
}

}  // namespace longfold::reference
