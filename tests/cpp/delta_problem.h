// Seeded calls of the gated delta rule, forward and backward, and how their results are compared.
#pragma once

#include <map>
#include <set>
#include <string>

#include "longfold/delta_rule.h"
#include "values.h"

namespace longfold::test {

/// By the names of the fields of `DeltaInputs`, `DeltaGate` and `DeltaOutputs`. Arguments are the inputs and the
/// gradients of the outputs; results are the outputs and the gradients of the inputs. So both have the same names and
/// shapes.
using DeltaValues = std::map<std::string, Values>;

struct DeltaSpec {
  std::int64_t batch = 1;
  std::int64_t tokens = 150;
  std::optional<std::vector<std::int64_t>> cu_seqlens{};  ///< Overrides `tokens`.
  std::int64_t unused_tokens = 0;  ///< After the last of those sequences. Their arguments are NaN.
  int key_heads = 1;
  int group = 2;
  int key_dim = 32;
  int value_dim = 32;
  DType dtype = DType::kF32;       ///< Of q, k and v.
  std::optional<DType> q_dtype{};  ///< In place of that.
  std::optional<DType> k_dtype{};
  DType gate_dtype = DType::kF32;
  std::optional<DType> gradient_dtype{};  ///< Of the gradient of out; `dtype` if unset.
  bool normalises = true;
  std::optional<float> scale{};
  float decay = 0.03F;    ///< g is -decay |N(0, 1)|. The default keeps a fifth of the state over 64 tokens.
  bool has_gate = false;  ///< The call then computes about that g from "g", "a_log" and "dt_bias".
  bool has_dt_bias = true;
  int beta_limit = 0;  ///< If it is 1 or 2, the call takes the sigmoid of beta, times this.
  bool state_v_first = false;
  bool has_initial_state = true;
  bool has_final_state = true;
  bool has_final_gradient = true;
  /// Tensor cores round the factors of each product to `dtype`, so its bound is that of the results in f32 too.
  bool on_tensor_cores = false;
  std::optional<double> bound{};  ///< In place of that of a type.
};

/// How the arguments are held.
struct Holding {
  Storage storage = Storage::kPacked;
  std::optional<Device> home{};
  std::set<std::string> left_on_host{};
  std::map<std::string, std::size_t> broadcast_axes{};  ///< These axes get a stride of zero.
  bool has_bounds_in_tensor = false;                    ///< Whether cu_seqlens are a tensor, at the same home.
};

struct DeltaProblem {
  explicit DeltaProblem(const DeltaSpec& specification);

  /// Each also checks the types of the results, and where they lie.
  DeltaValues forward(const Device& device, const Holding& holding = {}) const;
  DeltaValues backward(const Device& device, const Holding& holding = {}) const;
  DeltaValues run(const Device& device, const Holding& holding = {}) const;
  /// The results of the reference device, not rounded to 16 bits.
  DeltaValues expected() const;

  /// Holds each result to the relative bound of its type. If some vanish, a gradient may also be off by a millionth
  /// of the gradient of out.
  ::testing::AssertionResult agree(const DeltaValues& got, const DeltaValues& want, bool some_vanish = false) const;

  DeltaSpec spec;
  DeltaValues arguments;
};

inline bool is_state(const std::string& name) { return name.ends_with("_state"); }
inline bool is_output(const std::string& name) { return name == "out" || name == "final_state"; }

/// Entries [first, first + count) of an axis.
Values slice(const Values& whole, std::size_t axis, std::int64_t first, std::int64_t count);
/// Overwrites entries of an axis, from `first` on.
void paste(Values& whole, std::size_t axis, std::int64_t first, const Values& part);
/// 0, and then where each of these sequences ends.
std::vector<std::int64_t> starts_of(const std::vector<std::int64_t>& lengths);

}  // namespace longfold::test
