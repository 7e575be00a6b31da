// How a warp of the sliced kernel gets its 64 dimensions of a unit of 32 tokens, from global memory into registers.
//
// A slice is two groups of 32 dimensions. With g = `quad()` and t = `place_in_quad()`, a lane has of each group:
//
//   keys     [i][p]   token 8 i + g, dimensions 8 t + 2 p and the next
//   values   [p][i]   dimension `value_dimension(p)` of the reader, tokens 8 i + 2 t and the next
#pragma once

#include "backends/cuda/attention/sliced_block.cuh"

namespace longfold::cuda {

/// A group's pairs of 16-bit numbers.
using GroupPairs = unsigned[4][4];

/// From the order of keys to that of values.
__device__ inline void transpose(const GroupPairs& rows, GroupPairs& columns) {
#pragma unroll
  for (int i = 0; i < 16; ++i) columns[i % 4][i / 4] = transpose_corner(rows[i / 4][i % 4]);
}
__device__ inline int transposed_dimension(int p) { return quad() / 2 * 8 + 2 * p + quad() % 2; }

/// Rows of f16 or bf16.
template <typename T, bool kIsLatent>
class ExactSlice {
 public:
  using Element = T;
  static constexpr bool kIsQuantized = false;
  struct Later {};

  __device__ explicit ExactSlice(const ListLayout& layout) : layout_(layout) {}

  __device__ static int value_dimension(int p) { return transposed_dimension(p); }

  __device__ void load_keys(const Unit& unit) { load(keys_, unit.page.keys, layout_.keys, unit); }
  __device__ void load_values(const Unit& unit) {
    if constexpr (!kIsLatent) load(values_, unit.page.values, layout_.values, unit);
  }

  __device__ void take_keys(int group, GroupPairs& pairs) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) pairs[i / 4][i % 4] = keys_[group][i / 4][i % 4];
  }

  __device__ void take_values(int group, const GroupPairs& keys, GroupPairs& pairs) const {
    if constexpr (kIsLatent) {
      // A bad token is NaN, which a weight of zero would not hide.
      transpose(keys, pairs);
#pragma unroll
      for (int i = 0; i < 16; ++i) pairs[i / 4][i % 4] = without_nan<T>(pairs[i / 4][i % 4]);
    } else {
      transpose(values_[group], pairs);
    }
  }

 private:
  __device__ static void load(GroupPairs (&pairs)[kSliceGroups], const std::byte* head, const SideLayout& side,
                              const Unit& unit) {
    const int first = first_of_group(0) + 8 * place_in_quad();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = unit.first + 8 * i + quad();
      const std::byte* own = head + token * side.token_bytes + 2 * first;
#pragma unroll
      for (int group = 0; group < kSliceGroups; ++group) {
        load_or_zero(pairs[group][i], own + 64 * group, token < unit.page.count && first + 32 * group < side.dim);
      }
    }
  }

  const ListLayout& layout_;
  GroupPairs keys_[kSliceGroups];
  GroupPairs values_[kSliceGroups];
};

/// A lane's bundles of one side, of any grid.
class SliceCodes {
 public:
  __device__ SliceCodes(const StageCodec& stage, int dim, bool is_keys) : stage_(stage), dim_(dim), is_keys_(is_keys) {
    level_ = pack_pair<__nv_bfloat16>(stage_.levels[lane() % (1 << min(stage_.bits, 4))], 0);
  }

  __device__ void load(const std::byte* head, int half) {
    const int bits = stage_.bits;
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const Bundle bundle{half, kSliceGroups * warp() + group, lane(), dim_, bits, is_keys_};
      const auto* first = reinterpret_cast<const unsigned*>(head) + bundle.first_word();
      if (bundle.word_step() == 1 && bits % 4 == 0) {
        load_once(words_[group], reinterpret_cast<const std::byte*>(first), bundle.exists());
        if (bits == 8) load_once(words_[group] + 4, reinterpret_cast<const std::byte*>(first + 4), bundle.exists());
        continue;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < bits && bundle.exists()) words_[group][i] = __ldca(first + i * bundle.word_step());
      }
    }
  }

  /// In bf16, by word and byte.
  __device__ void levels(int group, GroupPairs& pairs) const {
    const unsigned* own = words_[group];
    if (stage_.bits == 8) {
#pragma unroll
      for (int i = 0; i < 16; ++i) pairs[i / 4][i % 4] = levels_of_bytes(own[i / 4], own[4 + i / 4], i % 4);
    } else {
      unsigned words[4] = {own[0], own[1], own[2], own[3]};
      spread_planes(stage_.bits, words[0], words[1], words[2], words[3]);
      // The warp is the table. A shuffle takes five bits of its index, and the levels repeat to fill 32 lanes.
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const unsigned pair = words[i / 4] >> i % 4 * 8;
        pairs[i / 4][i % 4] = __byte_perm(__shfl_sync(kAllLanes, level_, pair),
                                          __shfl_sync(kAllLanes, level_, pair >> stage_.bits), 0x5410);
      }
    }
  }

 private:
  const StageCodec& stage_;
  int dim_;
  bool is_keys_;
  unsigned level_;
  unsigned words_[kSliceGroups][8] = {};
};

/// Codes of one stage without a basis.
template <bool kIsLatent>
class CodeSlice {
 public:
  using Element = __nv_bfloat16;
  static constexpr bool kIsQuantized = true;

  __device__ explicit CodeSlice(const Attend& p)
      : p_(p), keys_(p.codecs[0].stages[0], p.key_dim, true), values_(p.codecs[1].stages[0], p.value_dim, false) {}

  __device__ static int value_dimension(int p) { return kIsLatent ? transposed_dimension(p) : 4 * quad() + p; }

  __device__ void load_keys(const Unit& unit) {
    const SideCodec& codec = p_.codecs[0];
    const std::byte* head = unit.page.keys;
    keys_.load(head, unit.first / kUnitTokens);
    load_once(key_scales, head + codec.stages[0].scales_offset(p_.key_dim) + 32 * place_in_quad() + unit.first / 2);
    const std::byte* scales = unit.page.values + p_.codecs[1].stages[0].scales_offset(p_.value_dim);
    load_once<2>(later.value_scales, scales + lane() % 8 / 2 * 32 + unit.first / 2 + lane() % 2 * 8);
    if (unit.first > 0) return;
    gains.load(codec, head);
#pragma unroll
    for (int group = 0; group < kSliceGroups; ++group) {
      const int first = first_of_group(group) + 8 * place_in_quad();
      load_once(later.mean[group], head + codec.tail_offset + 2 * first, first < p_.key_dim);
    }
  }

  __device__ void load_values(const Unit& unit) {
    if constexpr (!kIsLatent) values_.load(unit.page.values, unit.first / kUnitTokens);
  }

  __device__ void take_keys(int group, GroupPairs& pairs) const { keys_.levels(group, pairs); }
  __device__ void take_values(int group, const GroupPairs& keys, GroupPairs& pairs) const {
    if constexpr (kIsLatent) {
      transpose(keys, pairs);
    } else {
      values_.levels(group, pairs);
    }
  }

  unsigned key_scales[4] = {};  ///< Of tokens 8 i + 2 t and the next.
  GainCodes gains;
  /// What is still needed once the next keys are loaded.
  struct Later {
    unsigned value_scales[2] = {};        ///< Of the lane's piece.
    unsigned mean[kSliceGroups][4] = {};  ///< In the order of one key.
  } later;

 private:
  const Attend& p_;
  SliceCodes keys_;
  SliceCodes values_;
};

}  // namespace longfold::cuda
