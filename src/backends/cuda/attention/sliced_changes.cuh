// How a warp of the sliced kernel reads its page of int4, where the page's gains G are not the run's, F.
//
// Rotating all queries for one page, and all sums back, would take several times as long as the page. So the warp
// decodes only the channels j whose gains change. With R e the rotation's column and x a token as it is stored, that
// channel is y = R e . x, and
//
//   the token's score lacks     (G - F) q y
//   a latent's sum lacks        (G - F) w y in that channel, where w is the token's weight.
//
// F is the least of the run's gains, so these never cancel a large part. A pass over the page takes two sets of eight
// channels, each as two tiles of integer_products.cuh. Slot 2 t + e of a set is row t of its tile e.
#pragma once

#include "backends/cuda/attention/decode_queries.cuh"
#include "backends/cuda/attention/integer_products.cuh"
#include "backends/cuda/attention/rotation_columns.h"
#include "backends/cuda/attention/sliced_pieces.cuh"

namespace longfold::cuda::integers {

constexpr int kSetChannels = 8;
constexpr int kMostSets = kMostChanging / kSetChannels;
constexpr int kPassSets = 2;
constexpr float kHighByte = 256;  ///< What it is worth, in low ones.
/// Products with a column are kept in multiples of this, which brings them into the range of f16.
constexpr float kColumnUnit = 0x1p16F;

/// Byte b of each of two words, as the low bytes of a pair.
__device__ inline unsigned pair_of_bytes(unsigned first, unsigned second, int byte) {
  return __byte_perm(first, second, 0x0400 + 0x0101 * byte);
}

/// (a & b) | c, which the compiler would give two instructions if b and c are constants.
__device__ inline unsigned masked_or(unsigned a, unsigned b, unsigned c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// Signed bytes over `kColumnUnit`, in bf16: 2^-9 with the low seven bits as its fraction, less 2^-9 with the sign bit
/// added to its exponent.
__device__ inline unsigned bf16_of_bytes(unsigned pair) {
  constexpr unsigned kPowers = 0x3B003B00;
  const unsigned parts[2] = {masked_or(pair, 0x007F007F, kPowers), masked_or(pair, 0x00800080, kPowers)};
  const auto* both = reinterpret_cast<const __nv_bfloat162*>(parts);
  const __nv_bfloat162 difference = __hsub2(both[0], both[1]);
  return reinterpret_cast<const unsigned&>(difference);
}

/// It lies in a thread's local memory. Its functions are not inlined, since each needs most of the registers.
template <int kRows, bool kIsLatent>
class GainChanges {
 public:
  static constexpr int kTiles = kRows / kTileRows;

  __device__ void begin_run() {
    if constexpr (kIsLatent) {
      for (float& reference : references_) reference = kNoScore;
#pragma unroll 1
      for (int set = 0; set < sets(); ++set) {
        for (float& sum : sets_[set].sums) sum = 0;
      }
    }
  }

  /// The whole block calls this for the batch from page `visit` of the run on. It fills `lacking` for the warp's page.
  template <bool kIsRegular>
  __device__ __noinline__ void read_batch(const Attend& p, int visit) {
    const int own_warp = uniform(warp());
    const auto keys_of = [&](int page, int batch = 0) {
      return page < batch_pages() ? shared().pages[(visit + batch * batch_pages() + page) % kWarp].keys : nullptr;
    };
    const Columns columns{p.columns, p.key_dim};
    const std::byte* const keys = keys_of(own_warp);
    const int head_bytes = p.layouts[kQuantizedList].keys.head_bytes;
    const int scales = p.codecs[0].stages[0].scales_offset(p.key_dim);
    unsigned scale_word = 0;
    if (keys != nullptr) {
      load_once<1>(&scale_word, keys + scales + 4 * lane(), true, false);
      prefetch(keys, scales);
    }
    // Or the next batch's means and gains would queue behind all its codes.
    if (const std::byte* next = keys_of(own_warp, 1)) prefetch(next + scales, head_bytes - scales);
#pragma unroll 1
    for (int set = own_warp; set < sets(); set += slice_count()) describe(p.codecs[0], columns, set, keys_of);
    __syncthreads();
    if (uniform(keys == nullptr)) return;

    lacking = {};
#pragma unroll 1
    for (int first = 0; first < sets(); first += kPassSets) {
      const int slot = kSetChannels * first + lane() % (kSetChannels * kPassSets);
      if (!__any_sync(kAllLanes, slot < shared().changing && own_page().changes[slot].worth != 0)) continue;
      int products[kPassSets][2][kPageTokens / 16][4] = {};
      multiply<kIsRegular>(keys, columns, first, products);
      Scores own = lacking;
#pragma unroll
      for (int i = 0; i < kPassSets; ++i) {
        if (first + i < sets()) add_to_scores(first + i, products[i], scale_word, own.of);
      }
      lacking = own;
    }
  }

  /// For a latent, once the warp has left the weights of its page in the batch.
  __device__ __noinline__ void add_to_sums() {
    constexpr float kByteUnit = 0x1p24F;  // A byte, read as f16, is its value over this.
    unsigned weights[kTiles][kOwnTokens];
    float factors[kTiles];
    float steps[kTiles];
    float shares[kTiles];
    Set next = sets_[0];
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4 bytes = own_page().weights[kWarp * tile + lane()];
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        weights[tile][i] = pair_of_bytes(i < 4 ? bytes.x : bytes.z, i < 4 ? bytes.y : bytes.w, i % 4) & 0x00FF00FF;
      }
      const PageSummary summary = own_page().summaries[result_row(tile)];
      const float reference = fmaxf(references_[tile], summary.weights.reference);
      const float own_factor = fast_exp2(summary.weights.reference - reference);
      factors[tile] = fast_exp2(std::exchange(references_[tile], reference) - reference);
      steps[tile] = summary.step * own_factor;
      shares[tile] = summary.weights.total * own_factor;
    }
#pragma unroll 1
    for (int index = 0; index < sets(); ++index) {
      const Set set = std::exchange(next, sets_[min(index + 1, kMostSets - 1)]);
      float products[kTiles][4] = {};
#pragma unroll
      for (int i = 0; i < kOwnTokens; i += 2) {
        const unsigned operand[4] = {transpose_corner(set.levels[i]), 0, transpose_corner(set.levels[i + 1]), 0};
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          multiply_add<__half>(products[tile], operand, weights[tile][i], weights[tile][i + 1]);
        }
      }
      const Change change = own_page().changes[kSetChannels * index + quad()];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float of_levels = fmaf(products[tile][0], kHighByte, products[tile][1]) * kByteUnit * steps[tile];
        const float added = change.worth != 0 ? fmaf(change.worth, of_levels, change.mean * shares[tile]) : 0;
        sets_[index].sums[tile] = fmaf(set.sums[tile], factors[tile], added);
      }
    }
  }

  /// The whole block calls this after a run of latents. The warps add up what the sums lack, in turn.
  __device__ __noinline__ void publish_sums() const {
    float factors[kTiles];
    for (int tile = 0; tile < kTiles; ++tile) {
      factors[tile] = fast_exp2(references_[tile] - shared().totals[result_row(tile)].reference);
    }
    constexpr int kSetsAtOnce = 4;
    static_assert(kMostSets % kSetsAtOnce == 0);
#pragma unroll 1
    for (int first = 0; first < sets(); first += kSetsAtOnce) {
      float own[kSetsAtOnce * kTiles];
#pragma unroll
      for (int i = 0; i < kSetsAtOnce * kTiles; ++i)
        own[i] = factors[i % kTiles] * sets_[first + i / kTiles].sums[i % kTiles];
#pragma unroll 1
      for (int turn = 0; turn < batch_pages(); ++turn) {
        if (turn == uniform(warp())) {
#pragma unroll
          for (int i = 0; i < kSetsAtOnce * kTiles; ++i) {
            float& sum = shared().of_changing[result_row(i % kTiles)][(first + i / kTiles) * kSetChannels + quad()];
            sum = (turn > 0 ? sum : 0) + own[i];
          }
        }
        __syncthreads();
      }
    }
  }

  /// As `for_each_score` has them.
  struct alignas(16) Scores {
    float of[kTiles][kOwnTokens];
  };
  Scores lacking;  ///< What the scores of the warp's page lack. Once that is added, a mask may use the room.

 private:
  using T = __nv_bfloat16;

  /// What a latent's sums need.
  struct alignas(16) Set {
    /// The products of token 8 i + g with slots 2 t and the next, in f16. They are stale where a change is zero.
    unsigned levels[kOwnTokens];
    float sums[kTiles];  ///< Of slot g and row t of each tile, over the warp's pages.
  };

  struct Columns {
    /// A slot beyond the last repeats that.
    __device__ static int channel(int slot) { return shared().channels[min(slot, shared().changing - 1)]; }
    __device__ int slices() const { return (dim + kSliceDim - 1) / kSliceDim; }
    /// The lane's operands of a set's tile, for the first slice. Those of each next lie eight pieces on.
    __device__ const uint4* operands(int set, int tile) const {
      return table + channel(kSetChannels * set + quad() / 2 * 2 + tile) * column_pieces(dim) + lane() % 8;
    }
    __device__ float step(int slot) const {
      return __ldg(reinterpret_cast<const float*>(table + (channel(slot) + 1) * column_pieces(dim) - 1));
    }

    const uint4* table;
    int dim;
  };

  __device__ static SlicedMemory<kRows>& shared() { return *shared_memory<SlicedMemory<kRows>>(); }
  __device__ static Int4Page<kRows>& own_page() { return shared().batch()[warp()]; }
  __device__ static int sets() { return uniform(shared().changing + kSetChannels - 1) / kSetChannels; }

  /// A set's `Change`s in all pages of the batch. On 16-bit tensor cores, tile e of the columns is rows 8 e to 8 e + 7
  /// of the first operand, and the mean of page g is column g of the second.
  template <typename KeysOf>
  __device__ static void describe(const SideCodec& codec, Columns columns, int set, KeysOf keys_of) {
    const int slot = kSetChannels * set + quad();
    const int channel = Columns::channel(slot);
    const float step = columns.step(slot) * kColumnUnit;
    float gains[2];  // In pages 2 t and the next.
    for (int k = 0; k < 2; ++k) {
      const std::byte* keys = keys_of(2 * place_in_quad() + k);
      gains[k] = keys != nullptr && slot < shared().changing ? gain_of(codec, keys, channel) : shared().gains[channel];
    }
    const std::byte* const keys = keys_of(quad());
    const auto* means = reinterpret_cast<const uint4*>(keys + codec.tail_offset) + place_in_quad();
    const uint4* const operands[2] = {columns.operands(set, 0), columns.operands(set, 1)};
    constexpr int kSlicesAtOnce = 3;
    float products[4] = {};
#pragma unroll 1
    for (int first = 0; first < columns.slices(); first += kSlicesAtOnce) {
      uint4 digits[kSlicesAtOnce][2];
      uint4 mean[kSlicesAtOnce * kSliceGroups] = {};
#pragma unroll
      for (int i = 0; i < 2 * kSlicesAtOnce; ++i) {
        digits[i / 2][i % 2] = __ldg(operands[i % 2] + 8 * min(first + i / 2, columns.slices() - 1));
        const int piece = 4 * (kSliceGroups * first + i);
        if (keys != nullptr && 8 * (piece + place_in_quad()) < columns.dim) mean[i] = __ldca(means + piece);
      }
#pragma unroll
      for (int step = 0; step < kSlicesAtOnce * kSliceDim / 16; ++step) {
        unsigned operand[4];
        for (int i = 0; i < 4; ++i) {
          const uint2 bytes = of_group(digits[step / 4][i % 2], step / 2 % 2);
          operand[i] = bf16_of_bytes(pair_of_bytes(bytes.x, bytes.y, step % 2 * 2 + i / 2));
        }
        const uint2 own = of_group(mean[step / 2], step % 2);
        multiply_add<T>(products, operand, own.x, own.y);
      }
    }
    for (int k = 0; k < 2; ++k) {
      const float other = __shfl_xor_sync(kAllLanes, has_low_bytes() ? products[k] : products[2 + k], 4);
      const float mean =
          has_low_bytes() ? fmaf(other, kHighByte, products[2 + k]) : fmaf(products[k], kHighByte, other);
      const float worth = (gains[k] - shared().gains[channel]) * step;
      const int page = 2 * place_in_quad() + k;
      if (page < batch_pages()) shared().batch()[page].changes[slot] = {worth, worth * mean};
    }
  }

  __device__ static uint2 of_group(uint4 both, int group) {
    return group == 0 ? uint2{both.x, both.y} : uint2{both.z, both.w};
  }

  template <bool kIsRegular>
  __device__ static void multiply(const std::byte* keys, Columns columns, int first_set,
                                  int (&products)[kPassSets][2][kPageTokens / 16][4]) {
    constexpr int kTokenTiles = kPageTokens / 16;
    const uint4* operands[kPassSets][2];
    for (int i = 0; i < 2 * kPassSets; ++i) operands[i / 2][i % 2] = columns.operands(first_set + i / 2, i % 2);
    const int own_sets = sets() - first_set;
    const auto piece = [&](int slice) { return Piece<kIsRegular>{keys, columns.dim, slice, true}; };
    Words loaded = {};
    piece(0).load(loaded, true, false);
#pragma unroll 1
    for (int slice = 0; slice < columns.slices(); ++slice) {
      uint4 digits[kPassSets][2];
      for (int i = 0; i < 2 * kPassSets; ++i) digits[i / 2][i % 2] = __ldg(operands[i / 2][i % 2] + 8 * slice);
      Words words;
      piece(slice).take(loaded, words);
      unsigned levels[kSliceGroups][kTokenTiles][4];
#pragma unroll
      for (int i = 0; i < kSliceGroups * kTokenTiles; ++i) {
        const unsigned* own = words[i / 2 % 2][i / kTokenTiles] + i % 2 * 2;
        levels_of(own[0], own[1], levels[i / kTokenTiles][i % kTokenTiles]);
      }
      piece(slice + 1).load(loaded, slice + 1 < columns.slices(), false);
#pragma unroll
      for (int set = 0; set < kPassSets; ++set) {
        if (set > 0 && set >= own_sets) break;
#pragma unroll
        for (int i = 0; i < 2 * kSliceGroups * kTokenTiles; ++i) {
          const int tile = i % 2;
          const int tokens = i / 2 % kTokenTiles;
          const int group = i / 2 / kTokenTiles;
          const uint2 bytes = of_group(digits[set][tile], group);
          multiply_add_bytes<std::int8_t>(products[set][tile][tokens], levels[group][tokens], {bytes.x, bytes.y});
        }
      }
    }
  }

  /// On 16-bit tensor cores. A product runs over the set's channels twice: rounded, and what that left over.
  __device__ void add_to_scores(int set, const int (&products)[2][kPageTokens / 16][4], unsigned scale_word,
                                float (&scores)[kTiles][kOwnTokens]) {
    const int slot = kSetChannels * set + 2 * place_in_quad();
    const Change changes[2] = {own_page().changes[slot], own_page().changes[slot + 1]};
    uint2 channels[kOwnTokens];
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const float scale = own_scale(scale_word, i) * (1 / kLevelsPerCode);
      float levels[2];
      for (int e = 0; e < 2; ++e) {
        const int* pair = products[e][i / 2] + i % 2 * 2;
        levels[e] = fmaf(pair[0], kHighByte, pair[1]) * (1 / kColumnUnit);
      }
      if constexpr (kIsLatent) sets_[set].levels[i] = pack_pair<__half>(levels[0], levels[1]);
      const auto channel = [&](int e) { return fmaf(levels[e] * changes[e].worth, scale, changes[e].mean); };
      channels[i] = in_two_parts<T>(channel(0), channel(1));
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const float* q = &shared().of_changing[operand_row(tile + quad() % 2)][slot];
      const uint2 parts = in_two_parts<T>(slot < shared().changing ? q[0] : 0, slot + 1 < shared().changing ? q[1] : 0);
#pragma unroll
      for (int i = 0; i < kOwnTokens; i += 2) {
        const unsigned operand[4] = {channels[i].x, channels[i + 1].x, channels[i].y, channels[i + 1].y};
        const auto score = [&](int k) -> float& { return scores[tile + k % 2][i + k / 2]; };
        float sums[4] = {score(0), score(1), score(2), score(3)};
        multiply_add<T>(sums, operand, parts.y, parts.y);
        multiply_add<T>(sums, operand, parts.x, parts.x);
        for (int k = 0; k < 4; ++k) score(k) = sums[k];
      }
    }
  }

  Set sets_[kIsLatent ? kMostSets : 1];
  float references_[kTiles];  ///< Of the sums.
};

}  // namespace longfold::cuda::integers
