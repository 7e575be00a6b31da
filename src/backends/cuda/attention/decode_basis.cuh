// How the decode kernel gets the rows of a basis. A head's two bases fit in L1, so each token's row is loaded from
// there as an exact one would be from a page. A key's row is then turned to its position, in registers.
#pragma once

#include "backends/cuda/attention/decode_readers.cuh"
#include "backends/cuda/attention/turning.cuh"

namespace longfold::cuda {

struct alignas(16) PairRate {
  std::uint64_t rate;
  float2 by_eight;  ///< The cosine and sine of eight positions.
};

template <int kDim>
struct RateTable {
  /// The whole block calls this, and must meet before it reads.
  __device__ void fill(const Turning& turning) {
    const int pair = threadIdx.x;
    if (turning.rates == nullptr || pair >= kDim / 2) return;
    entries[pair / 16 * 4 + pair % 4][pair / 4 % 4] = {turning.rates[pair], turned(turning, pair, 8, {1, 0})};
  }

  PairRate entries[kDim / 8][4];  ///< By a lane's word of a row, and its place in the quad.
};

/// Turns one pair of dimensions for tokens that lie eight apart. Only the first angle takes a sine and a cosine; the
/// others follow from cos(a + b) = 2 cos(a) cos(b) - cos(a - b), and the same for the sine.
class Turner {
 public:
  __device__ Turner(PairRate pair, int position) : twice_cosine_(2 * pair.by_eight.x) {
    const auto phase = static_cast<std::int32_t>(pair.rate * static_cast<unsigned>(position) >> 32);
    __sincosf(static_cast<float>(phase) * (0x1p-31F * 3.14159265358979F), &now_.y, &now_.x);
    next_ = times(now_, pair.by_eight);
  }

  __device__ float2 turn_next(unsigned pair) {
    const float2 now = now_;
    now_ = next_;
    next_ = {fmaf(twice_cosine_, now_.x, -now.x), fmaf(twice_cosine_, now_.y, -now.y)};
    return times(unpack_pair<__nv_bfloat16>(pair), now);
  }

 private:
  __device__ static float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

  float twice_cosine_;
  float2 now_;
  float2 next_;
};

/// One side's basis, and the rows that a unit's tokens name.
template <int kDim>
class BasisSide {
 public:
  /// A lane reads 16 bytes of a row at a time, beginning with its `piece`.
  __device__ BasisSide(const Task& task, int side, int piece)
      : exists(task.p.codecs[side].basis.rates != nullptr),
        tail_offset_(task.p.codecs[side].tail_offset),
        last_row_(task.item.basis_rows[side] - 1),
        first_(static_cast<const uint4*>(task.item.bases[side]) + task.kv_head * (last_row_ + 1) * kDim / 8 + piece) {}

  __device__ void load_names(const std::byte* head, int first_token) {
    names_ = __ldcg(reinterpret_cast<const std::uint16_t*>(head + tail_offset_) + (first_token / 2 + lane()) % kWarp);
  }

  /// Past the end of a page that was cut short, a name may be that of a row which is gone.
  __device__ const uint4* row_of(int token) const {
    const int name = __shfl_sync(kAllLanes, names_, token / 2) >> token % 2 * 8 & 0xFF;
    return first_ + min(name, last_row_) * (kDim / 8);
  }

  const bool exists;

 private:
  int tail_offset_;
  int last_row_;
  const uint4* first_;
  unsigned names_ = 0;  ///< Of the unit's tokens 2 l and 2 l + 1, in lane l.
};

__device__ inline void load_cached(unsigned* words, const uint4* address) {
  const uint4 four = __ldca(address);
  words[0] = four.x;
  words[1] = four.y;
  words[2] = four.z;
  words[3] = four.w;
}

/// Codes of one to four bits, of which one side or both are residuals to a basis.
template <int kDim>
struct BasisReader : CodeReader<kDim, 1, 1> {
  using Residuals = CodeReader<kDim, 1, 1>;
  static constexpr bool kHasBasis = true;

  __device__ BasisReader(const Task& task, const PairTable& pair_table)
      : Residuals(task.p, pair_table), key_basis(task, 0, place_in_quad()), value_basis(task, 1, quad()) {}

  __device__ void load_keys(const Unit& unit) {
    if (!key_basis.exists) return Residuals::load_keys(unit);
    this->load_codes_of_keys(unit);
    key_basis.load_names(unit.page.keys, unit.first);
  }

  __device__ void load_values(const Unit& unit, bool is_wanted) {
    if (!is_wanted) return;
    Residuals::load_values(unit, true);
    if (value_basis.exists) value_basis.load_names(unit.page.values, unit.first);
  }

  BasisSide<kDim> key_basis;
  BasisSide<kDim> value_basis;
};

}  // namespace longfold::cuda
