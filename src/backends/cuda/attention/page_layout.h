// How this back end orders a page, for the host and for kernels.
//
// An exact head is 64 rows. A quantized head holds, for each stage, its codes and then its 64 scales; then the tail.
//
// Codes go in pairs, because a register of a tensor core's operand holds two elements. Sixteen pairs are a bundle: four
// words with a pair in each byte, squeezed into as many words as a code has bits. Word p of every bundle lies in plane
// p, so a warp loads 128 bundles with one 16-byte load for each plane. Where the head size is a multiple of 64, each
// lane then holds just the pairs that `mma` expects of it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats/format.h"

// NOLINTBEGIN(*-avoid-c-arrays): kernels index these.
namespace longfold::cuda {

using core::kPageTokens;

/// Where the elements of one side lie.
struct SideLayout {
  std::int64_t head_bytes;  ///< Zero for a dense tensor.
  std::int64_t head_stride;
  std::int64_t token_bytes;  ///< Of an exact side, as is the step.
  std::int64_t step;         ///< In elements.
  int dim;
  DType dtype;
  bool is_quantized;
};

struct StageCodec {
  /// Bit l of word [r][i] says whether round r negates coordinate 32 i + l.
  std::uint32_t flips[core::Rotation::kRounds][core::kMaxDim / 32];
  float levels[16];  ///< Less the centre. Eight bits need no table.
  float steps[8];
  int step_count;
  int bits;
  int offset;  ///< Of the codes, in bytes from the start of the head.
  core::Fit fit;
  bool uniform;
  bool never_clips;

  __host__ __device__ int scales_offset(int dim) const { return offset + 8 * dim * bits; }
};

/// RoPE, as `core::Rotary` defines it.
struct Turning {
  const std::uint64_t* rates;  ///< For each pair, on the GPU.
  int split_pairs;
};

/// What the codes of one side mean.
struct SideCodec {
  StageCodec stages[core::kMaxStages];
  Turning basis;  ///< Without rates if there is no basis.
  int stage_count;
  int tail_offset;
  int gains_offset;  ///< Of keys.
  bool is_keys;
  bool is_centred;
};

SideLayout layout_of(const core::SideFormat& format);
/// Without `basis`, whose rates a call has to send.
SideCodec codec_of(const core::SideFormat& format);
void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain);
void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head);

/// `Quantizer::columns` of one stage, twice: as floats, and then as operands of `mma`. Of those, a word holds an
/// element rounded to bf16 and what that left over. Each 32 are ordered so that a quad loads its four words at once.
std::vector<std::uint32_t> columns_for_decode(const core::Quantizer& quantizer);

/// Lane t of a quad finds the scales of its sixteen tokens side by side.
__host__ __device__ inline int scale_slot(int token) { return token % 8 / 2 * 16 + token / 8 * 2 + token % 2; }

/// Turns the planes of a bundle of up to four bits into its words. A byte's bits above its pair are left as they fall.
__host__ __device__ inline void spread_planes(int bits, std::uint32_t& w0, std::uint32_t& w1, std::uint32_t& w2,
                                              std::uint32_t& w3) {
  if (bits == 3) w3 = (w0 >> 6 & 0x03030303U) | (w1 >> 4 & 0x0C0C0C0CU) | (w2 >> 2 & 0x30303030U);
  if (bits == 1) w1 = w0 >> 2;
  if (bits <= 2) {
    w2 = w0 >> 4;
    w3 = w1 >> 4;
  }
}

/// One of the 2 dim bundles of a stage. With eight bits, planes 0 to 3 hold the first code of each pair, and planes 4
/// to 7 the second.
struct Bundle {
  /// Calls `visit(word, byte, first, second)` for each pair, with its places in 64 rows that lie `pitch` apart.
  template <typename Visit>
  __host__ __device__ void for_each_pair(int pitch, Visit visit) const {
    const int row = index / 16 % 8;  // Of the lane, in the 8 by 4 grid by which `mma` deals out its operands.
    const int column = index / 4 % 4;
    for (int word = 0; word < 4; ++word) {
      const int fragment = index / 128 * 16 + index % 4 * 4 + word;
      const int tile = dim % 64 == 0 ? fragment / (dim / 16) : 0;
      const int step = fragment - tile * (dim / 16);
      for (int byte = 0; byte < 4; ++byte) {
        int token = 16 * tile + byte / 2 * 8;
        int j = 0;
        if (dim % 64 != 0) {
          token = (32 * index + 8 * word) / dim;
          j = 32 * index + 8 * word - token * dim + 2 * byte;
        } else if (is_keys) {
          token += row;
          j = step / 2 * 32 + 8 * column + step % 2 * 4 + byte % 2 * 2;
        } else {
          token += 2 * column;
          j = step / 4 * 64 + 8 * row + step % 4 * 2 + byte % 2;
        }
        const int first = token * pitch + j;
        visit(word, byte, first, first + (dim % 64 == 0 && !is_keys ? pitch : 1));
      }
    }
  }

  /// From a byte for each code to the planes.
  __host__ __device__ void pack(const std::uint8_t* codes, int pitch, std::uint32_t* planes) const {
    std::uint32_t words[8] = {};
    for_each_pair(pitch, [&](int word, int byte, int first, int second) {
      words[word] |= std::uint32_t{codes[first]} << 8 * byte;
      words[4 + word] |= std::uint32_t{codes[second]} << 8 * byte;
    });
    for (int word = 0; word < 4 && bits < 8; ++word) words[word] |= words[4 + word] << bits;
    for (int word = 0; word < 3 && bits == 3; ++word) words[word] |= (words[3] >> 2 * word & 0x03030303U) << 6;
    for (int word = 0; word < 2 && bits <= 2; ++word) words[word] |= words[2 + word] << 4;
    if (bits == 1) words[0] |= words[1] << 2;
    for (int plane = 0; plane < 8; ++plane) {
      if (plane < bits) planes[plane * 2 * dim + index] = words[plane];
    }
  }

  __host__ __device__ void unpack(const std::uint32_t* planes, std::uint8_t* codes, int pitch) const {
    std::uint32_t words[8] = {};
    for (int plane = 0; plane < 8; ++plane) {
      if (plane < bits) words[plane] = planes[plane * 2 * dim + index];
    }
    spread_planes(bits, words[0], words[1], words[2], words[3]);
    for (int word = 0; word < 4 && bits < 8; ++word) words[4 + word] = words[word] >> bits;
    const std::uint32_t mask = (1U << bits) - 1;
    for_each_pair(pitch, [&](int word, int byte, int first, int second) {
      codes[first] = static_cast<std::uint8_t>(words[word] >> 8 * byte & mask);
      codes[second] = static_cast<std::uint8_t>(words[4 + word] >> 8 * byte & mask);
    });
  }

  int index;
  int dim;
  int bits;
  bool is_keys;
};

}  // namespace longfold::cuda
// NOLINTEND(*-avoid-c-arrays)
