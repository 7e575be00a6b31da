// The gated delta rule, with q and k normalised: in f32 on the CPU, and in bf16 on a GPU.
#include "longfold/delta_rule.h"

#include <algorithm>
#include <array>
#include <random>

#include "job.h"

namespace longfold::bench {
namespace {

constexpr std::int64_t kDim = 128;
constexpr std::int64_t kCheckedTokens = 128;
constexpr float kLargestDecay = 0.1F;
constexpr std::int64_t kMargin = 512;  ///< Over so many tokens the state decays by exp(-25): later ones do not matter.
constexpr std::array kInputs{&DeltaInputs::q, &DeltaInputs::k, &DeltaInputs::v, &DeltaInputs::g, &DeltaInputs::beta};

Tensor random_gates(const Shape& shape, float low, float high, unsigned seed) {
  Tensor gates = Tensor::empty(DType::kF32, shape);
  std::mt19937 random(seed);
  std::uniform_real_distribution uniform(low, high);
  std::generate_n(reinterpret_cast<float*>(gates.data()), gates.size(), [&] { return uniform(random); });
  return gates;
}

struct Arguments {
  DeltaInputs inputs;
  Tensor out_gradient;

  template <typename Change>
  Arguments map(const Change& change) const {
    Arguments changed{inputs, change(out_gradient)};
    for (const auto input : kInputs) changed.inputs.*input = change(inputs.*input);
    return changed;
  }

  /// The output, then any gradients.
  std::vector<Tensor> run(const Device& device, bool with_backward) const {
    const DeltaOptions options{.use_qk_l2norm = true, .device = device};
    std::vector results{gated_delta_rule(inputs, options).out};
    if (with_backward) {
      const DeltaInputs gradients = gated_delta_rule_backward(inputs, {out_gradient}, options);
      for (const auto input : kInputs) results.push_back(gradients.*input);
    }
    return results;
  }
};

/// The first tokens of the last head.
Tensor corner(const Tensor& tensor, std::int64_t tokens) {
  return narrow(narrow(tensor, 1, 0, std::min(tokens, tensor.shape()[1])), 2, tensor.shape()[2] - 1, 1);
}

Job passes(const Settings& settings, bool with_backward) {
  const bool on_gpu = settings.on_gpu();
  const DType dtype = on_gpu ? DType::kBF16 : DType::kF32;
  const Shape gates{1, settings.tokens.value_or(on_gpu ? 8192 : 2048), on_gpu ? 32 : 16};
  const auto vectors = [&](unsigned seed) { return random_vectors(dtype, {1, gates[1], gates[2], kDim}, seed); };
  const Arguments host{
      {vectors(0), vectors(1), vectors(2), random_gates(gates, -kLargestDecay, 0, 3), random_gates(gates, 0, 1, 4)},
      vectors(5)};
  std::vector<Arguments> copies(
      settings.copies_to_rotate(3 * host.inputs.q.size() * static_cast<std::int64_t>(size_of(dtype))));
  std::ranges::generate(copies, [&] { return host.map([&](const Tensor& x) { return x.to(settings.device); }); });

  const std::vector<Tensor> found = copies[0].run(settings.device, with_backward);
  const std::vector<Tensor> expected =
      host.map([](const Tensor& x) { return corner(x, kCheckedTokens + kMargin).to_host(DType::kF32); })
          .run(Device("reference"), with_backward);
  double error = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    error = std::max(error, checked_error(corner(found[i], kCheckedTokens), corner(expected[i], kCheckedTokens),
                                          on_gpu ? 1e-2 : 1e-4));
  }
  return {.call = [copies, device = settings.device, with_backward](int i) { copies[i].run(device, with_backward); },
          .copies = static_cast<int>(copies.size()),
          .error = error};
}

}  // namespace

std::vector<Entry> delta_rule_entries(const Settings& settings) {
  return {{"delta_rule/forward", [=] { return passes(settings, false); }},
          {"delta_rule/forward_and_backward", [=] { return passes(settings, true); }}};
}

}  // namespace longfold::bench
