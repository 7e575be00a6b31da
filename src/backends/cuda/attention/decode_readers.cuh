// How the decode kernel gets a unit of a page, which is a few tiles of 16 tokens, from global memory straight into the
// registers that `mma` reads. Keys are its second operand and values its first. A product does not depend on the order
// of the dimensions, so they are dealt out in the order that gives each lane 16 bytes at a time.
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/runtime/instructions.cuh"

namespace longfold::cuda {

/// The first of the two dimensions that a lane has of the values, in each step of 16.
__device__ inline int value_dimension(bool of_codes, int step) {
  return of_codes ? step / 2 * 32 + 4 * quad() + step % 2 * 2 : step / 4 * 64 + 8 * quad() + step % 4 * 2;
}

/// One, two or four words that L1 does not keep, nor L2 after their last use. They stay as they are unless wanted.
template <int kWords = 4>
__device__ void load_once(unsigned* words, const std::byte* address, bool is_wanted = true, bool is_last_use = true) {
  std::uint64_t policy = 0;
  if (is_last_use) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
#define LONGFOLD_LOAD(wanted, operands, ...)                                                   \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, " wanted                              \
               ", 0; @wanted ld.global.L1::no_allocate.L2::cache_hint.L2::128B" operands "; }" \
               : __VA_ARGS__                                                                   \
               : "r"(static_cast<int>(is_wanted)), "l"(address), "l"(policy))
  if constexpr (kWords == 1) {
    LONGFOLD_LOAD("%1", ".b32 %0, [%2], %3", "+r"(words[0]));
  } else if constexpr (kWords == 2) {
    LONGFOLD_LOAD("%2", ".v2.b32 {%0, %1}, [%3], %4", "+r"(words[0]), "+r"(words[1]));
  } else {
    LONGFOLD_LOAD("%4", ".v4.b32 {%0, %1, %2, %3}, [%5], %6", "+r"(words[0]), "+r"(words[1]), "+r"(words[2]),
                  "+r"(words[3]));
  }
#undef LONGFOLD_LOAD
}

__device__ inline void load_or_zero(unsigned* words, const std::byte* address, bool exists) {
  words[0] = words[1] = words[2] = words[3] = 0;
  load_once(words, address, exists);
}

__device__ inline void prefetch_line(const std::byte* address, bool is_wanted = true) {
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0; @wanted prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(static_cast<int>(is_wanted)));
}

/// Starts to bring bytes into L2, for a whole warp. Their address and number are multiples of 16.
__device__ inline void prefetch(const std::byte* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (lane() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
  for (int at = 128 * lane(); at < bytes; at += 128 * kWarp) prefetch_line(address + at);
#endif
}

/// One head of a page, if it has tokens and they lie together. L2 is coherent, so earlier kernels need not have ended.
__device__ inline void prefetch_page(const ListLayout& layout, const Page& page) {
  if (page.count <= 0) return;
  const auto fetch = [&](const std::byte* head, const SideLayout& side) {
    if (side.is_quantized) prefetch(head, side.head_bytes);
    if (!side.is_quantized && side.token_bytes == 2 * side.dim) prefetch(head, page.count * side.token_bytes);
  };
  fetch(page.keys, layout.keys);
  if (page.values != page.keys) fetch(page.values, layout.values);
}

/// Lane l gets word l of the codes of a head's gains.
__device__ inline void load_gains(unsigned& word, const std::byte* codes, int words, bool is_wanted = true) {
  load_once<1>(&word, codes + 4 * lane(), is_wanted && lane() < words);
}

/// Of one channel, from those words. The whole warp calls this.
__device__ inline float gain_in(const core::GainTable& table, unsigned words, int channel) {
  const unsigned bit = channel * table.bits;
  return power_of_two(table.exponent(__shfl_sync(kAllLanes, words, bit / 32) >> bit % 32));
}

/// A warp's way through a list, which it shares with the others from `first_warp` to `end_warp`. They take the units of
/// the pages in turn: codes from the first warp on, and exact pages from the last, so that few of each overlap.
struct Walk {
  __device__ Walk(const Task& of_task, int list_index, int first_warp, int end_warp, int unit_tiles)
      : task(&of_task),
        list(list_index),
        warps(end_warp - first_warp),
        rank(list == kQuantizedList ? uniform(warp()) - first_warp : end_warp - 1 - uniform(warp())),
        unit_shift(unit_tiles == 4 ? 0 : (unit_tiles == 2 ? 1 : 2)),
        pages(of_task.share(list)) {
    if (!is_empty()) ahead.start([&](int visit) { return find(visit); });
  }

  __device__ Page find(int visit) const {
    const int index = pages.begin + ((rank + visit * warps) >> unit_shift);
    return index < pages.end ? page_of(task->p, task->item, list, task->kv_head, index) : Page{};
  }
  __device__ Page at(int visit) {
    return ahead.at(visit, [&](int later) { return find(later); });
  }

  __device__ bool is_empty() const { return pages.begin == pages.end; }

  /// Starts the memory on the warp's first page of codes, or on one of the first few exact ones. The warps that share
  /// an exact page each take that of another visit.
  __device__ void prefetch_first_page() const {
    prefetch_page(task->p.layouts[list], ahead.held(list == kQuantizedList ? 0 : rank % (1 << unit_shift)));
  }

  const Task* task;
  int list;
  int warps;
  int rank;
  int unit_shift;  ///< A page has two to this power of units.
  Range pages;
  PagesAhead ahead;
};

/// Tokens [first, first + 16 tiles) of a head, of which those below `count` exist.
struct Unit {
  Page page;
  int first;
};

/// A step of a tile of values, from the words of a lane's four rows.
template <int kSteps>
__device__ void operand_of_rows(const unsigned (*rows)[kSteps], int step, unsigned (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = __byte_perm(rows[i / 2 * 2][step], rows[i / 2 * 2 + 1][step], i % 2 == 0 ? 0x5410 : 0x7632);
  }
}

/// The token of a lane's row of values, counted from the first tile.
__device__ inline int value_token(int row) { return row / 2 * 8 + 2 * place_in_quad() + row % 2; }

/// Rows of f16 or bf16, of at most kDim elements.
template <int kDim, typename T>
struct ExactReader {
  using Element = T;
  static constexpr int kTiles = kDim == 64 ? 2 : 1;
  static constexpr bool kIsQuantized = false;
  static constexpr bool kHasBasis = false;

  __device__ explicit ExactReader(const ListLayout& layout) : key_layout(layout.keys), value_layout(layout.values) {}

  __device__ void load_keys(const Unit& unit) {
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      const int token = unit.first + 8 * row + quad();
      load_row<32>(keys[row], unit.page.keys, key_layout, token, token < unit.page.count, 8 * place_in_quad());
    }
  }

  __device__ void load_values(const Unit& unit, bool is_wanted) {
    if (!is_wanted) return;
#pragma unroll
    for (int row = 0; row < 4 * kTiles; ++row) {
      const int token = unit.first + value_token(row);
      load_row<64>(values[row], unit.page.values, value_layout, token, token < unit.page.count, 8 * quad());
    }
  }

  /// Eight elements of every kStride, from the `first`.
  template <int kStride>
  __device__ static void load_row(unsigned* words, const std::byte* head, const SideLayout& layout, int token,
                                  bool exists, int first) {
    const std::byte* own = head + token * layout.token_bytes + 2 * first;
    const int length = exists ? layout.dim - first : 0;
#pragma unroll
    for (int j = 0; j < kDim; j += kStride) load_or_zero(words + j / kStride * 4, own + 2 * j, j < length);
  }

  __device__ void key_operands(int tile, int step, unsigned (&words)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = keys[2 * tile + i / 2][2 * step + i % 2];
  }

  __device__ void value_operand(int tile, int step, unsigned (&words)[4]) const {
    operand_of_rows(&values[4 * tile], step, words);
  }

  SideLayout key_layout;
  SideLayout value_layout;
  unsigned keys[2 * kTiles][kDim / 8];
  unsigned values[4 * kTiles][kDim / 16];
};

/// Turns a byte with a pair of codes into their two levels in bf16, whatever the grid. Each lane has a copy of its
/// own in a bank of its own, and one `prmt` makes an address: so a pair costs two instructions.
struct PairTable {
  /// The whole block calls this, and must meet before it reads.
  __device__ void fill(const SideCodec (&codecs)[2]) {
    const int side = lane() / 8 % 2;
    const int bits = min(codecs[side].stages[0].bits, 4);
    const float level = codecs[lane() / 16].stages[0].levels[lane() % 16];
    const auto level_of = [&](int code) { return __shfl_sync(kAllLanes, level, 16 * side + code % (1 << bits)); };
#pragma unroll 4
    for (int byte = threadIdx.x / 16; byte < 256; byte += blockDim.x / 16) {
      const unsigned pair = pack_pair<__nv_bfloat16>(level_of(byte), level_of(byte >> bits));
      *reinterpret_cast<uint4*>(&entries[byte][side][lane() % 8 * 4]) = {pair, pair, pair, pair};
    }
  }

  /// In shared memory. A reduction leaves it in a uniform register, which a load adds for free; in any other it would
  /// cost each pair a third instruction.
  __device__ unsigned address() const {
    return __reduce_max_sync(kAllLanes, static_cast<unsigned>(__cvta_generic_to_shared(entries)));
  }

  __device__ static unsigned look_up(unsigned table, int side, unsigned word, int byte) {
    const unsigned offset = __byte_perm(word, 4 * lane(), 0x7604 + 0x10 * byte);
    return static_cast<const unsigned*>(__cvta_shared_to_generic(table + offset))[side * kWarp];
  }

  unsigned entries[256][2][kWarp];
};

/// The levels of byte b of two words of `int8`, in bf16. A byte in the second place of the float 2^15 adds itself to
/// it. The lane's number there is never read: it keeps the float in a register, so that the selector can be the one
/// constant that `prmt` takes.
__device__ inline unsigned levels_of_bytes(unsigned firsts, unsigned seconds, int byte) {
  constexpr float kCentre = 0x1p15F + 127.5F;
  const unsigned two_to_15 = 0x47000000U | lane() << 8;
  const auto level = [&](unsigned codes) {
    return __float_as_uint(__uint_as_float(__byte_perm(codes, two_to_15, 0x7404 + 0x10 * byte)) - kCentre);
  };
  return __byte_perm(level(firsts), level(seconds), 0x7632);
}

/// The codes and scales of one side of a unit, in planes as page_layout.h says. They have eight bits, or else from
/// kFewestBits to four.
template <int kDim, int kTiles, int kFewestBits>
struct Codes {
  static constexpr bool kHasBytes = kFewestBits == 8;
  static constexpr int kGroups = kTiles * kDim / 256;  ///< Of 128 bundles.
  static constexpr int kPlanes = kHasBytes ? 8 : 4;

  __device__ void load(const std::byte* head, int first_token, int bits, bool is_wanted = true) {
    load_words(head, first_token, bits, is_wanted);
#pragma unroll
    for (int i = 0; i < kTiles / 2; ++i) {
      load_once(&scales[4 * i], head + 8 * kDim * bits + 32 * place_in_quad() + first_token / 2 + 16 * i, is_wanted);
    }
  }

  __device__ void load_words(const std::byte* head, int first_token, int bits, bool is_wanted) {
    const std::byte* own = head + first_token * kDim / 8 + 16 * lane();
#pragma unroll
    for (int i = 0; i < kGroups * kPlanes; ++i) {
      const int plane = i % kPlanes;
      load_once(words[i / kPlanes][plane], own + 8 * kDim * plane + i / kPlanes * 512,
                is_wanted && (plane < kFewestBits || plane < bits));
    }
  }

  __device__ void spread(int bits) {
    if (bits == 4) return;
#pragma unroll
    for (int i = 0; i < (kHasBytes ? 0 : 4 * kGroups); ++i) {
      auto& planes = words[i / 4];
      spread_planes(bits == 3 ? 3 : (kFewestBits == 1 && bits == 1 ? 1 : 2), planes[0][i % 4], planes[1][i % 4],
                    planes[2][i % 4], planes[3][i % 4]);
    }
  }

  /// `half` counts from the unit's first token.
  __device__ unsigned word(int half, int group, int index) const {
    const int bundle = half * kDim / 32 + group;
    return words[bundle / 4][index][bundle % 4];
  }

  /// Keys give two second operands, and values one first.
  __device__ void operand(unsigned table, int side, int tile, int step, unsigned (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int of_token = tile % 2 * 2 + i / 2;
      const int of_dimension = step % 2 * 2 + i % 2;
      const int index = side == 0 ? of_token : of_dimension;
      const int byte = side == 0 ? of_dimension : of_token;
      const unsigned own = word(tile / 2, step / 2, index);
      if constexpr (kHasBytes) {
        pairs[i] = levels_of_bytes(own, word(tile / 2, step / 2, 4 + index), byte);
      } else {
        pairs[i] = PairTable::look_up(table, side, own, byte);
      }
    }
  }

  unsigned words[kGroups][kPlanes][4] = {};
  unsigned scales[2 * kTiles] = {};  ///< Of a lane's two tokens in each eight.
};

template <int kDim, int kFewestKeyBits, int kFewestValueBits>
struct CodeReader {
  using Element = __nv_bfloat16;
  /// Bytes need more registers, and so does a basis, which comes with codes of one bit.
  static constexpr int kTiles = kDim == 256 || (kDim == 128 && kFewestKeyBits != 2) ? 2 : 4;
  static constexpr bool kIsQuantized = true;
  static constexpr bool kHasBasis = false;

  __device__ CodeReader(const Attend& p, const PairTable& pair_table)
      : table(pair_table.address()),
        key_bits(p.codecs[0].stages[0].bits),
        value_bits(p.codecs[1].stages[0].bits),
        gains_offset(p.codecs[0].gains_offset),
        gain_words(p.codecs[0].gain_words) {}

  __device__ void load_codes_of_keys(const Unit& unit) {
    load_gains(gains, unit.page.keys + gains_offset, gain_words);
    keys.load(unit.page.keys, unit.first, key_bits);
  }
  __device__ void load_keys(const Unit& unit) {
    load_codes_of_keys(unit);
    const std::byte* tail = unit.page.keys + 8 * kDim * key_bits + 2 * kPageTokens;
    load_once(mean, tail + 16 * lane(), lane() < kDim / 8);
  }
  /// With no branch around them, the loads can leave as soon as their registers are free, among the last products.
  __device__ void load_values(const Unit& unit, bool is_wanted) {
    values.load(unit.page.values, unit.first, value_bits, is_wanted);
  }
  __device__ void key_operands(int tile, int step, unsigned (&words)[4]) const {
    keys.operand(table, 0, tile, step, words);
  }
  __device__ void value_operand(int tile, int step, unsigned (&words)[4]) const {
    values.operand(table, 1, tile, step, words);
  }
  /// The mean is eight more keys, each of which has 32 of its dimensions and zeros for the rest.
  __device__ unsigned mean_operand(int step, int i) const { return quad() == step / 2 ? mean[step % 2 * 2 + i] : 0; }

  unsigned table;
  int key_bits;
  int value_bits;
  int gains_offset;
  int gain_words;
  Codes<kDim, kTiles, kFewestKeyBits> keys;
  Codes<kDim, kTiles, kFewestValueBits> values;
  unsigned mean[4] = {};
  unsigned gains = 0;
};

}  // namespace longfold::cuda
