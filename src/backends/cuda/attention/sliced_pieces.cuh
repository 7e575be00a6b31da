// How a warp of the sliced kernel loads a piece of int4, which is one slice of one side of a page.
#pragma once

#include "backends/cuda/attention/sliced_block.cuh"

namespace longfold::cuda::integers {

using Words = unsigned[2][kSliceGroups][4];  ///< A lane's bundles of a piece, by half of the page.

/// Whether all pieces are alike: whole, and with a lane's bundles in 16 bytes each. Their loads then need no branch.
__device__ inline bool is_regular(const Attend& p) {
  return p.key_dim == p.value_dim && p.key_dim % kSliceDim == 0 && !has_planes(p.key_dim);
}

template <bool kIsRegular>
struct Piece {
  /// A lane takes 32 bytes of each half of the page.
  __device__ void prefetch(bool is_wanted) const {
    is_wanted = is_wanted && head != nullptr && (kIsRegular || kSliceDim * slice + 2 * lane() < dim);
    for (int half = 0; half < 2; ++half) prefetch_line(at(half, 32), is_wanted);
  }

  /// The same piece, whose loads will not leave before these words have come. A wait for the words would otherwise be
  /// one for those loads too. The compiler cannot know that the mask is zero.
  __device__ Piece after(const Words& words) const {
    return {head, dim, slice + static_cast<int>(words[0][0][0] & (dim >> 31)), is_keys};
  }

  /// Bundles beyond the last dimension stay as they were. They meet zeros, or make sums that nothing reads.
  __device__ void load(Words& loaded, bool is_wanted, bool is_last_use) const {
    is_wanted = is_wanted && head != nullptr;
    if constexpr (kIsRegular) {
#pragma unroll
      for (int i = 0; i < 2 * kSliceGroups; ++i) {
        load_once(loaded[i / 2][i % 2], at(i / 2, 16) + i % 2 * 16 * kWarp, is_wanted, is_last_use);
      }
    } else if (has_planes(dim)) {
      // From 128 dimensions on, the halves of a page lie in different sets of four bundles.
      const int half_bytes = dim == kSliceDim ? 8 : 4 * dim;
      const std::byte* first = head + 4U * Bundle{0, kSliceGroups * slice, lane(), kSliceDim, 4, false}.first_word();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        load_once<2>(&loaded[i / 4][i / 2 % 2][i % 2 * 2], first + (i / 4 * half_bytes + i % 4 * 8 * dim),
                     is_wanted && kSliceDim * slice < dim, is_last_use);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kSliceGroups; ++i) {
        const Bundle bundle{0, kSliceGroups * slice + i % 2, lane(), dim, 4, is_keys};
        load_once(loaded[i / 2][i % 2], head + 4U * bundle.first_word() + i / 2 * 16 * dim,
                  is_wanted && bundle.exists(), is_last_use);
      }
    }
  }

  /// Planes stay in the order of their loads until they are needed, since moving a word would wait for it.
  __device__ void take(const Words& loaded, Words& words) const {
    const auto take_from = [&](int group_step, int word_step) {
#pragma unroll
      for (int i = 0; i < 8 * kSliceGroups; ++i) {
        const int group = i / 4 % kSliceGroups;
        const int place = group * group_step + i % 4 * word_step;
        words[i / 8][group][i % 4] = loaded[i / 8][place / 4][place % 4];
      }
    };
    if (!kIsRegular && has_planes(dim)) {
      take_from(1, kSliceGroups);
    } else {
      take_from(4, 1);
    }
  }

  const std::byte* head;  ///< Null if there is no such page.
  int dim;
  int slice;
  bool is_keys;

 private:
  __device__ const std::byte* at(int half, int lane_bytes) const {
    return head + static_cast<unsigned>(16 * (half * dim + kSliceDim * slice) + lane_bytes * lane());
  }
};

}  // namespace longfold::cuda::integers
