// The running softmax of a row whose scores lie in the four lanes of a quad, as tensor cores leave them.
//
// The reference score is raised only when a weight would outgrow f16, which spares most tiles the shuffles and the
// rescaling. It stays below the largest score, so that f16 keeps a long tail of small weights.
#pragma once

#include "backends/cuda/attention/attend_task.cuh"

namespace longfold::cuda {

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The logarithms of the largest weight that there may be, and of the largest just after a reference has risen.
constexpr float kMostLead = 14;
constexpr float kNewLead = 6;

__device__ inline bool is_outgrown(const Weights& weights, float score) {
  return score - weights.reference > kMostLead;
}

/// Takes a row's largest score, and returns the factor for its earlier sums.
__device__ inline float raise_reference_to(Weights& weights, float top) {
  if (!is_outgrown(weights, top)) return 1;
  const float reference = top - kNewLead;
  const float factor = fast_exp2(weights.reference - reference);
  weights = {reference, weights.total * factor};
  return factor;
}

/// The same from each lane's largest score.
__device__ inline float raise_reference(Weights& weights, float top) {
  top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
  return raise_reference_to(weights, fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2)));
}

}  // namespace longfold::cuda
