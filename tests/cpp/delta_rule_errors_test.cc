// Every way in which the delta rule refuses its arguments.
#include <cmath>

#include "longfold/delta_rule.h"
#include "values.h"

namespace longfold::test::delta_rule_errors_test {
namespace {

/// Takes no memory, whatever its shape.
Tensor zeros(const Shape& shape, DType dtype = DType::kF32) {
  static constexpr float kZero = 0;
  return Tensor::view(&kZero, dtype, shape, Shape(shape.size(), 0));
}

DeltaInputs inputs_of(std::int64_t batch, std::int64_t tokens = 5) {
  return {zeros({batch, tokens, 2, 8}), zeros({batch, tokens, 2, 8}), zeros({batch, tokens, 4, 6}),
          zeros({batch, tokens, 4}), zeros({batch, tokens, 4})};
}

void expect_refusal(const DeltaInputs& inputs, const DeltaOptions& options, const std::string& words) {
  expect_error<InvalidArgument>([&] { gated_delta_rule(inputs, options); }, "gated_delta_rule: " + words);
  expect_error<InvalidArgument>([&] { gated_delta_rule_backward(inputs, {zeros(inputs.v.shape())}, options); },
                                "gated_delta_rule_backward: " + words);
}

/// With one input replaced.
template <typename Input>
void expect_refusal(Input DeltaInputs::* input, const Tensor& tensor, const std::string& words) {
  DeltaInputs inputs = inputs_of(3);
  inputs.*input = tensor;
  expect_refusal(inputs, {}, words);
}

TEST(DeltaErrors, NameAWrongNumberOfAxesOrHeads) {
  const std::string axes = ", but needs four axes: [batch, tokens, heads, dim]";
  expect_refusal(&DeltaInputs::q, zeros({5, 2, 8}), "q has the shape [5, 2, 8]" + axes);
  expect_refusal(&DeltaInputs::q, Tensor(), "q has the shape [0]" + axes);
  expect_refusal(&DeltaInputs::v, zeros({1, 3, 5, 4, 6}), "v has the shape [1, 3, 5, 4, 6]" + axes);
  const std::string heads = ", but its heads, the third axis, must number from 1 to 1024";
  expect_refusal(&DeltaInputs::q, zeros({3, 5, 0, 8}), "q has the shape [3, 5, 0, 8]" + heads);
  expect_refusal(&DeltaInputs::v, zeros({3, 5, 1025, 6}), "v has the shape [3, 5, 1025, 6]" + heads);
  expect_refusal(&DeltaInputs::v, zeros({3, 5, 3, 6}), "v has 3 heads, which is no multiple of the 2 heads of q and k");
  expect_refusal(&DeltaInputs::v, zeros({3, 5, 1, 6}), "v has 1 heads, which is no multiple of the 2 heads of q and k");
}

TEST(DeltaErrors, NameAHeadSizeOutOfRange) {
  const std::string size = ", but its head size must be from 1 to ";
  expect_refusal(&DeltaInputs::q, zeros({3, 5, 2, 257}), "q has the shape [3, 5, 2, 257]" + size + "256");
  expect_refusal(&DeltaInputs::v, zeros({3, 5, 4, 513}), "v has the shape [3, 5, 4, 513]" + size + "512");
  expect_refusal(&DeltaInputs::v, zeros({3, 5, 4, 0}), "v has the shape [3, 5, 4, 0]" + size);
}

TEST(DeltaErrors, NameShapesThatDisagree) {
  expect_refusal(&DeltaInputs::k, zeros({3, 5, 2, 7}),
                 "k has the shape [3, 5, 2, 7], but needs [3, 5, 2, 8], that of q");
  const std::string values = ", but needs [3, 5, 4, 6], with the batch and tokens of q";
  expect_refusal(&DeltaInputs::v, zeros({3, 4, 4, 6}), "v has the shape [3, 4, 4, 6]" + values);
  expect_refusal(&DeltaInputs::v, zeros({1, 5, 4, 6}), "v has the shape [1, 5, 4, 6]" + values);
  const std::string gates = ", but needs [3, 5, 4], the [batch, tokens, heads] of v";
  expect_refusal(&DeltaInputs::g, zeros({3, 5, 2}), "g has the shape [3, 5, 2]" + gates);
  expect_refusal(&DeltaInputs::beta, zeros({3, 5, 4, 1}), "beta has the shape [3, 5, 4, 1]" + gates);
  expect_refusal(&DeltaInputs::initial_state, zeros({3, 4, 6, 8}),
                 "initial_state has the shape [3, 4, 6, 8], but needs [3, 4, 8, 6], which is [sequences, heads, "
                 "key_dim, value_dim]");
}

TEST(DeltaErrors, NameAWrongType) {
  for (const auto& [name, input] : {std::pair{"q", &DeltaInputs::q},
                                    {"k", &DeltaInputs::k},
                                    {"v", &DeltaInputs::v},
                                    {"g", &DeltaInputs::g},
                                    {"beta", &DeltaInputs::beta}}) {
    expect_refusal(input, zeros((inputs_of(3).*input).shape(), DType::kI8),
                   std::string(name) + " must be f32, f16 or bf16, not int8");
  }
  expect_refusal(&DeltaInputs::initial_state, zeros({3, 4, 8, 6}, DType::kBF16), "initial_state must be f32, not bf16");
}

TEST(DeltaErrors, NameAScaleThatIsNotFinite) {
  expect_refusal(inputs_of(1), {.scale = INFINITY}, "scale must be finite, not inf");
  expect_refusal(inputs_of(1), {.scale = NAN}, "scale must be finite, not nan");
}

TEST(DeltaErrors, NameTheFaultOfCuSeqlens) {
  const auto packed = [](std::vector<std::int64_t> starts) { return DeltaOptions{.cu_seqlens = std::move(starts)}; };
  DeltaInputs inputs = inputs_of(1);
  expect_refusal(inputs_of(2), packed({0, 5}), "cu_seqlens needs a batch of one, but q has the shape [2, 5, 2, 8]");
  expect_refusal(inputs, packed({}), "cu_seqlens has 0 entries, but needs from 2 to 16777217");
  expect_refusal(inputs, packed({5}), "cu_seqlens has 1 entries, but needs from 2 to 16777217");
  expect_refusal(inputs, packed({1, 5}), "cu_seqlens must begin with 0, not 1");
  expect_refusal(inputs, packed({0, 4, 3, 5}), "cu_seqlens must not decrease, but entry 2 is 3 after 4");
  expect_refusal(inputs, packed({0, INT64_MAX, INT64_MIN, 5}), "cu_seqlens must not decrease, but entry 2");
  expect_refusal(inputs, packed({0, 2, 6}), "cu_seqlens ends with 6, but there are only 5 tokens");
  expect_refusal(inputs, {.cu_seqlens_tensor = zeros({2})}, "cu_seqlens must be a vector of int32, not f32");
  expect_refusal(inputs, {.cu_seqlens_tensor = zeros({1}, DType::kI32)}, "cu_seqlens has 1 entries");
  expect_refusal(inputs, {.cu_seqlens = {{0, 5}}, .cu_seqlens_tensor = zeros({2}, DType::kI32)},
                 "cu_seqlens is given twice");
  inputs.initial_state = zeros({1, 4, 8, 6});
  expect_refusal(inputs, packed({0, 2, 5}), "initial_state has the shape [1, 4, 8, 6], but needs [2, 4, 8, 6]");
}

TEST(DeltaErrors, NameTheFaultOfAnActivationOrALayout) {
  DeltaInputs inputs = inputs_of(1);
  expect_refusal(inputs, {.gate = {{zeros({2})}}}, "A_log has the shape [2], but needs [4], the heads of v");
  expect_refusal(inputs, {.gate = {{zeros({4}), zeros({4, 1})}}}, "dt_bias has the shape [4, 1], but needs [4]");
  expect_refusal(inputs, {.allow_neg_eigval = true}, "allow_neg_eigval doubles the sigmoid of beta");
  inputs.initial_state = zeros({1, 4, 8, 6});
  expect_refusal(inputs, {.state_v_first = true}, "initial_state has the shape [1, 4, 8, 6], but needs [1, 4, 6, 8]");
}

TEST(DeltaErrors, NameTooManySequences) {
  constexpr std::int64_t kTooMany = (1 << 24) + 1;
  expect_refusal(inputs_of(kTooMany), {}, "the batch has 16777217 rows; the limit is 16777216");
  expect_refusal(inputs_of(1, 0), {.cu_seqlens = std::vector<std::int64_t>(kTooMany + 1)},
                 "cu_seqlens has 16777218 entries, but needs from 2 to 16777217");
}

TEST(DeltaErrors, NameAWrongGradient) {
  const auto refuses = [](const DeltaOutputs& gradients, const std::string& words) {
    expect_error<InvalidArgument>([&] { gated_delta_rule_backward(inputs_of(3), gradients); },
                                  "gated_delta_rule_backward: the gradient of " + words);
  };
  const Tensor out = zeros({3, 5, 4, 6});
  refuses({zeros({3, 5, 4, 8})}, "out has the shape [3, 5, 4, 8], but needs [3, 5, 4, 6], that of v");
  refuses({zeros(out.shape(), DType::kBool)}, "out must be f32, f16 or bf16, not bool");
  refuses({out, zeros({1, 4, 8, 6})}, "final_state has the shape [1, 4, 8, 6], but needs [3, 4, 8, 6]");
  refuses({out, zeros({3, 4, 8, 6}, DType::kF16)}, "final_state must be f32, not f16");
}

using DeltaGpuErrors = OnEachDevice;

TEST_P(DeltaGpuErrors, NameATensorOnAnotherDevice) {
  DeltaInputs inputs = inputs_of(1);
  const DeltaOptions on_cpu{.device = Device("cpu")};
  const std::string elsewhere = " lies on another device than ";
  expect_error<InvalidArgument>([&] { gated_delta_rule_backward(inputs, {inputs.v.to(device())}, on_cpu); },
                                "the gradient of out" + elsewhere + "cpu, which does the work");
  inputs.beta = inputs.beta.to(device());
  expect_refusal(inputs, on_cpu, "beta" + elsewhere + "cpu, which does the work");

  // With no device named, the first tensor on a GPU chooses it.
  const Device other = shared_device(GetParam() == "webgpu" ? "webgpu_portable" : "webgpu");
  inputs.k = inputs.k.to(other);
  expect_refusal(inputs, {}, "beta" + elsewhere + other.info().id + ", which does the work");
}

LONGFOLD_RUN_ON_EACH_GPU(DeltaGpuErrors);

}  // namespace
}  // namespace longfold::test::delta_rule_errors_test
