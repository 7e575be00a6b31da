// Rows of the gated delta rule's tensors, and arithmetic on them. Included once for each instruction set.
#if defined(LONGFOLD_CPU_DELTA_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LONGFOLD_CPU_DELTA_ROWS_INL_H
#undef LONGFOLD_CPU_DELTA_ROWS_INL_H
#else
#define LONGFOLD_CPU_DELTA_ROWS_INL_H
#endif

#include <cmath>

#include "backends/cpu/delta/delta_task.h"
#include "backends/cpu/runtime/vectors-inl.h"
#include "ops/strided.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {

/// A matrix within a tensor. Steps count bytes.
struct TensorRows {
  DType dtype;
  std::byte* first;
  std::int64_t row_step;
  std::int64_t column_step;
  int columns;

  std::byte* operator[](int row) const { return first + row * row_step; }
  void read(int row, float* to) const { read_row(dtype, (*this)[row], column_step, columns, to); }
  void write(int row, const float* from, float gain = 1) const { write_row(from, gain, columns, dtype, (*this)[row]); }
  float gate(int row) const { return core::load_element(dtype, (*this)[row]); }
};

/// Finds a slice's part of each tensor. Rows are tokens from `token` on, but for those of a state.
struct Place {
  const core::DeltaCall& call;
  DeltaSlice slice;
  std::int64_t token = 0;

  const core::DeltaSequence& sequence() const { return call.sequences[slice.sequence]; }
  Place after(std::int64_t tokens) const { return {call, slice, token + tokens}; }

  TensorRows keys(const Tensor& tensor) const {
    return of_head(tensor, slice.head / call.group(), core::byte_stride(tensor, 3), 0, call.key_dim());
  }
  TensorRows values(const Tensor& tensor) const {
    return of_head(tensor, slice.head, core::byte_stride(tensor, 3), slice.first_column, slice.columns);
  }
  TensorRows gates(const Tensor& tensor) const { return of_head(tensor, slice.head, 0, 0, 1); }

  TensorRows state(const Tensor& tensor) const {
    const std::int64_t step = core::byte_stride(tensor, 3);
    return {DType::kF32, core::row_of(tensor, slice.sequence, slice.head) + slice.first_column * step,
            core::byte_stride(tensor, 2), step, slice.columns};
  }
  /// The one before `token`, which begins a segment other than the first.
  TensorRows state(Checkpoints checkpoints) const {
    const std::int64_t slot = checkpoints.is_rolling ? 0 : token / kSegmentTokens - 1;
    const std::int64_t row = (slot * call.group() + slice.head % call.group()) * call.key_dim();
    const std::int64_t step = sizeof(float);
    return {DType::kF32, reinterpret_cast<std::byte*>(checkpoints.data + row * call.value_dim() + slice.first_column),
            call.value_dim() * step, step, slice.columns};
  }

 private:
  TensorRows of_head(const Tensor& tensor, int head, std::int64_t step, int first_column, int columns) const {
    std::byte* heads = core::row_of(tensor, sequence().row, sequence().first + token);
    return {tensor.dtype(), heads + head * core::byte_stride(tensor, 2) + first_column * step,
            core::byte_stride(tensor, 1), step, columns};
  }
};

// The rows below hold zeros up to a whole vector.

HWY_INLINE float dot(const float* a, const float* b, int count) {
  Floats sum = hn::Zero(kFloats);
  for (int j = 0; j < count; j += kLanes) sum = hn::MulAdd(load(a + j), load(b + j), sum);
  return hn::ReduceSum(kFloats, sum);
}

HWY_INLINE void scale_row(const float* from, float gain, int count, float* to) {
  for (int j = 0; j < count; j += kLanes) store(hn::Mul(load(from + j), splat(gain)), to + j);
}

HWY_INLINE void add_row(const float* from, float gain, int count, float* to) {
  for (int j = 0; j < count; j += kLanes) store(hn::MulAdd(load(from + j), splat(gain), load(to + j)), to + j);
}

/// Returns the factor that it applied.
HWY_INLINE float normalise(float* row, int count) {
  const float factor = 1 / std::sqrt(dot(row, row, count) + core::DeltaCall::kNormFloor);
  scale_row(row, factor, count, row);
  return factor;
}

}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
