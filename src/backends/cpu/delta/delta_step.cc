// The gated delta rule for one token, straight from the caller's state to the new one.
#include <algorithm>
#include <cmath>

#include "backends/cpu/delta/delta_task.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/delta/delta_step.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/delta/delta_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMaxDim = std::max(core::DeltaCall::kMaxKeyDim, core::DeltaCall::kMaxValueDim);
HWY_ALIGN constexpr float kZeros[kMaxDim] = {};

struct Step {
  HWY_ALIGN float q[kMaxDim];
  HWY_ALIGN float k[kMaxDim];
  HWY_ALIGN float v[kMaxDim];
  HWY_ALIGN float out[kMaxDim];
  int key_dim;
  float decay;
  float beta;
  const std::byte* state;
  std::int64_t state_step;  ///< In bytes, between rows; with `state_v_first` between columns, as is the next stride.
  float* new_state;         ///< Null if it is not wanted.
  int new_state_stride;
};

/// Takes `kVectors` vectors of columns; a lone one may be partial. The second sweep finds them in the cache.
template <int kVectors>
void step_columns(Step& step, int column, int count) {
  const auto state = [&](int row, int v) HWY_ATTR {
    const float* at = reinterpret_cast<const float*>(step.state + row * step.state_step) + column + v * kLanes;
    return kVectors == 1 ? load_first(at, count) : load(at);
  };
  const Floats decay = splat(step.decay);
  Floats update[kVectors];
  Floats out[kVectors];
  for (int v = 0; v < kVectors; ++v) update[v] = out[v] = hn::Zero(kFloats);
  for (int row = 0; row < step.key_dim; ++row) {
    for (int v = 0; v < kVectors; ++v) {
      update[v] = hn::MulAdd(splat(step.k[row]), state(row, v), update[v]);
      out[v] = hn::MulAdd(splat(step.q[row]), state(row, v), out[v]);
    }
  }
  const Floats overlap = splat(dot(step.q, step.k, step.key_dim));
  for (int v = 0; v < kVectors; ++v) {
    update[v] = hn::Mul(splat(step.beta), hn::NegMulAdd(decay, update[v], load(step.v + column + v * kLanes)));
    store(hn::MulAdd(decay, out[v], hn::Mul(overlap, update[v])), step.out + column + v * kLanes);
  }
  if (step.new_state == nullptr) return;
  for (int row = 0; row < step.key_dim; ++row) {
    float* to = step.new_state + row * step.new_state_stride + column;
    const Floats key = splat(step.k[row]);
    for (int v = 0; v < kVectors; ++v) {
      const Floats next = hn::MulAdd(decay, state(row, v), hn::Mul(key, update[v]));
      kVectors == 1 ? store_first(next, to, count) : store(next, to + v * kLanes);
    }
  }
}

void step_key_first(Step& step, int columns) {
  constexpr int kWide = HWY_REGISTERS / 4;
  int column = 0;
  for (; column + kWide * kLanes <= columns; column += kWide * kLanes) step_columns<kWide>(step, column, kLanes);
  for (; column + 2 * kLanes <= columns; column += 2 * kLanes) step_columns<2>(step, column, kLanes);
  for (; column < columns; column += kLanes) step_columns<1>(step, column, columns - column);
}

/// Each column lies in one piece.
void step_value_first(Step& step, int columns) {
  const float overlap = dot(step.q, step.k, step.key_dim);
  HWY_ALIGN float state[kMaxDim];
  std::fill_n(step.out, core::round_up(columns, kLanes), 0);
  for (int column = 0; column < columns; ++column) {
    const auto* from = reinterpret_cast<const float*>(step.state + column * step.state_step);
    for (int i = 0; i < step.key_dim; i += kLanes) {
      store(hn::Mul(splat(step.decay), load_first(from + i, std::min(kLanes, step.key_dim - i))), state + i);
    }
    const float update = step.beta * (step.v[column] - dot(state, step.k, step.key_dim));
    step.out[column] = dot(state, step.q, step.key_dim) + overlap * update;
    if (step.new_state == nullptr) continue;
    add_row(step.k, update, step.key_dim, state);
    std::copy_n(state, step.key_dim, step.new_state + column * step.new_state_stride);
  }
}

void delta_step(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& outputs) {
  const DeltaInputs& inputs = call.inputs;
  const Place place{call, slice};
  Step step;
  step.key_dim = call.key_dim();
  place.keys(inputs.q).read(0, step.q);
  place.keys(inputs.k).read(0, step.k);
  place.values(inputs.v).read(0, step.v);
  if (call.normalises) {
    normalise(step.q, step.key_dim);
    normalise(step.k, step.key_dim);
  }
  step.decay = std::exp(place.gates(inputs.g).gate(0));
  step.beta = place.gates(inputs.beta).gate(0);
  step.state =
      inputs.initial_state ? place.state(*inputs.initial_state)[0] : reinterpret_cast<const std::byte*>(kZeros);
  step.state_step = inputs.initial_state ? core::byte_stride(*inputs.initial_state, call.state_v_first ? 3 : 2) : 0;
  step.new_state = outputs.final_state ? reinterpret_cast<float*>(place.state(*outputs.final_state)[0]) : nullptr;
  step.new_state_stride = call.state_v_first ? call.key_dim() : call.value_dim();
  (call.state_v_first ? step_value_first : step_key_first)(step, slice.columns);
  place.values(outputs.out).write(0, step.out, call.scale);
}

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(delta_step);

void delta_step(const core::DeltaCall& call, const DeltaSlice& slice, const DeltaOutputs& outputs) {
  HWY_DYNAMIC_DISPATCH(delta_step)(call, slice, outputs);
}

}  // namespace longfold::cpu
#endif
