#include "ops/delta_activations.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace longfold::core {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

/// Of a row-major f32 tensor on the host.
std::span<float> elements_of(const Tensor& tensor) {
  return {reinterpret_cast<float*>(tensor.data()), static_cast<std::size_t>(tensor.size())};
}

std::vector<float> copy_of(const Tensor& tensor) {
  const Tensor packed = tensor.to_host(DType::kF32);
  return {elements_of(packed).begin(), elements_of(packed).end()};
}

/// For each head, the logarithm of the decay is factor * softplus(g + bias).
struct HeadGates {
  explicit HeadGates(const DeltaGate& gate)
      : factors(copy_of(gate.a_log)), biases(gate.dt_bias ? copy_of(*gate.dt_bias) : std::vector(factors.size(), 0.F)) {
    for (float& factor : factors) factor = -std::exp(factor);
  }

  std::vector<float> factors;
  std::vector<float> biases;
};

}  // namespace

void activate_on_host(const DeltaActivations& activations, const DeltaInputs& given, const DeltaInputs& activated) {
  const std::span g = elements_of(activated.g);
  const std::span beta = elements_of(activated.beta);
  std::ranges::copy(copy_of(given.g), g.begin());
  std::ranges::copy(copy_of(given.beta), beta.begin());
  if (activations.beta_limit != 0) {
    for (float& x : beta) x = static_cast<float>(activations.beta_limit * sigmoid(x));
  }
  if (activations.gate == nullptr) return;
  const HeadGates heads(*activations.gate);
  for (std::size_t i = 0; i < g.size(); ++i) {
    const std::size_t head = i % heads.factors.size();
    g[i] = static_cast<float>(heads.factors[head] * softplus(double{g[i]} + heads.biases[head]));
  }
}

void differentiate_activations_on_host(const DeltaActivations& activations, const DeltaInputs& given,
                                       std::int64_t tokens, const DeltaInputs& gradients) {
  const auto count = static_cast<std::size_t>(tokens * given.g.shape()[2]);
  if (activations.beta_limit != 0) {
    const std::vector<float> beta = copy_of(given.beta);
    const std::span d_beta = elements_of(gradients.beta);
    for (std::size_t i = 0; i < count; ++i) {
      d_beta[i] *= static_cast<float>(activations.beta_limit * sigmoid(beta[i]) * sigmoid(-beta[i]));
    }
  }
  if (activations.gate == nullptr) return;
  const HeadGates heads(*activations.gate);
  const std::vector<float> g = copy_of(given.g);
  const std::span d_g = elements_of(gradients.g);
  std::vector<double> d_a_log(heads.factors.size());
  std::vector<double> d_bias(heads.factors.size());
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t head = i % heads.factors.size();
    const double input = double{g[i]} + heads.biases[head];
    const double d_softplus = double{d_g[i]} * heads.factors[head];
    d_g[i] = static_cast<float>(d_softplus * sigmoid(input));
    d_a_log[head] += d_softplus * softplus(input);
    d_bias[head] += d_g[i];
  }
  const DeltaGate& results = *activations.gate_gradients;
  std::ranges::copy(d_a_log, elements_of(results.a_log).begin());
  if (results.dt_bias) std::ranges::copy(d_bias, elements_of(*results.dt_bias).begin());
}

}  // namespace longfold::core
