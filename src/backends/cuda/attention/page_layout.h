// How this back end orders a page, for the host and for kernels.
//
// An exact head is 64 rows. A quantized head holds, for each stage, its codes and then its 64 scales; then the tail.
//
// Codes lie as the tensor cores want them. Of 32 tokens and a group of 32 dimensions, lane 4 g + t of a warp has a
// bundle: four words with a pair of codes in each byte, squeezed into as many words as a code has bits.
//
//            word i                byte b
//   keys     token 8 i + g         dimensions 8 t + 2 b and the next
//   values   dimension 4 g + i     tokens 8 b + 2 t and the next
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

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
  core::GainTable gain_table;  ///< Of keys, as are the next two.
  int gains_offset;
  int gain_words;
  bool is_keys;
  bool is_centred;
};

SideLayout layout_of(const core::SideFormat& format);
/// Without `basis`, whose rates a call has to send.
SideCodec codec_of(const core::SideFormat& format);
void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain);
void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head);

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

/// Whether a lane's bundles lie four together, with word p of each in plane p. One load of 16 bytes then brings a word
/// of all four, whatever the bits. Otherwise the words of a bundle lie together.
__host__ __device__ constexpr bool has_planes(int dim) { return dim == 64 || dim == 128 || dim == 256; }

/// With eight bits, words 0 to 3 hold the first code of each pair, and words 4 to 7 the second.
struct Bundle {
  /// A stage has 2 dim.
  __host__ __device__ static Bundle numbered(int index, int dim, int bits, bool is_keys) {
    const int half = index >= dim ? 1 : 0;
    Bundle bundle{half, (index - half * dim) / 32, (index - half * dim) % 32, dim, bits, is_keys};
    if (const int places = bundle.places_in_quad(); places < 4)
      bundle.lane = bundle.lane / places * 4 + bundle.lane % places;
    return bundle;
  }

  /// A head's last group may be short.
  __host__ __device__ bool exists() const { return 32 * group + (is_keys ? lane % 4 * 8 : lane) < dim; }
  __host__ __device__ int places_in_quad() const { return is_keys && dim - 32 * group < 32 ? dim % 32 / 8 : 4; }
  __host__ __device__ int word_step() const { return has_planes(dim) ? 2 * dim : 1; }
  __host__ __device__ int first_word() const {
    if (!has_planes(dim)) return bits * (half * dim + 32 * group + lane / 4 * places_in_quad() + lane % 4);
    const int own = half * dim / 32 + group;
    return own / 4 * 128 + 4 * lane + own % 4;
  }

  /// Calls `visit(word, byte, first, second)` for each pair, with its places in 64 rows that lie `pitch` apart.
  template <typename Visit>
  __host__ __device__ void for_each_pair(int pitch, Visit visit) const {
    const int g = lane / 4;
    const int t = lane % 4;
    for (int word = 0; word < 4; ++word) {
      for (int byte = 0; byte < 4; ++byte) {
        const int token = 32 * half + (is_keys ? 8 * word + g : 8 * byte + 2 * t);
        const int first = token * pitch + 32 * group + (is_keys ? 8 * t + 2 * byte : 4 * g + word);
        visit(word, byte, first, first + (is_keys ? 1 : pitch));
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
      if (plane < bits) planes[first_word() + plane * word_step()] = words[plane];
    }
  }

  __host__ __device__ void unpack(const std::uint32_t* planes, std::uint8_t* codes, int pitch) const {
    std::uint32_t words[8] = {};
    for (int plane = 0; plane < 8; ++plane) {
      if (plane < bits) words[plane] = planes[first_word() + plane * word_step()];
    }
    spread_planes(bits, words[0], words[1], words[2], words[3]);
    for (int word = 0; word < 4 && bits < 8; ++word) words[4 + word] = words[word] >> bits;
    const std::uint32_t mask = (1U << bits) - 1;
    for_each_pair(pitch, [&](int word, int byte, int first, int second) {
      codes[first] = static_cast<std::uint8_t>(words[word] >> 8 * byte & mask);
      codes[second] = static_cast<std::uint8_t>(words[4 + word] >> 8 * byte & mask);
    });
  }

  int half;  ///< Of the page's tokens.
  int group;
  int lane;
  int dim;
  int bits;
  bool is_keys;
};

}  // namespace longfold::cuda
// NOLINTEND(*-avoid-c-arrays)
