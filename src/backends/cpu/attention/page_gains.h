// The gains of one head of a page of keys, in the two forms that attention takes them in.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/numbers.h"
#include "formats/format.h"

namespace longfold::cpu {

/// Rotating is linear, so a few gains need no new rotation: R G x = R x + the sum of (g - 1) x_c R e_c over the
/// channels c that have one. For more than this many, rotating G x afresh costs less.
constexpr int kMostListedGains = 12;

class PageGains {
 public:
  /// Starts with no gains.
  explicit PageGains(const core::SideFormat& keys)
      : table_(keys.gain_table()), dim_(keys.dim), words_(static_cast<int>(keys.gains_bytes() / sizeof(Word))) {
    for (int code = 0; code <= table_.mask(); ++code) by_code_.at(code) = std::ldexp(1.0F, table_.exponent(code));
  }

  bool has_any(const std::byte* codes) const {
    Word all = 0;
    for (int i = 0; i < words_; ++i) all |= core::read_as<Word>(codes + i * sizeof(Word));
    return all != 0;
  }

  /// Returns whether they differ from those before.
  bool take(const std::byte* codes) {
    const int bytes = table_.code_bytes(dim_);
    if (std::memcmp(codes_.data(), codes, bytes) == 0) return false;
    std::memcpy(codes_.data(), codes, bytes);
    list();
    if (!is_listed()) expand();
    return true;
  }

  bool is_listed() const { return count <= kMostListedGains; }

  int count = 0;  ///< If they are listed.
  std::array<int, kMostListedGains> channels{};
  std::array<float, kMostListedGains> excesses{};  ///< g - 1
  std::array<float, core::kMaxDim> factors{};      ///< Of every channel, if they are not listed.

 private:
  using Word = std::uint64_t;

  /// Stops counting at the first that is one too many.
  void list() {
    count = 0;
    const int bits_log2 = std::countr_zero(static_cast<unsigned>(table_.bits));
    for (int i = 0; i < words_; ++i) {
      for (Word word = codes_[i]; word != 0;) {
        const int slot = count++;
        if (!is_listed()) return;
        const int shift = std::countr_zero(word) & -table_.bits;
        channels[slot] = (64 * i + shift) >> bits_log2;
        excesses[slot] = by_code_[word >> shift & table_.mask()] - 1;
        word &= ~(static_cast<Word>(table_.mask()) << shift);
      }
    }
  }

  void expand() {
    const int bits = table_.bits;
    const int mask = table_.mask();
    for (int j = 0; j < dim_; j += 8) {
      const Word word = codes_[j * bits / 64] >> j * bits % 64;
      for (int i = 0; i < 8; ++i) factors[j + i] = by_code_[word >> i * bits & mask];
    }
  }

  core::GainTable table_;
  int dim_;
  int words_;
  std::array<float, 1 << core::kFineGains.bits> by_code_{};
  std::array<Word, core::kFineGains.code_bytes(core::kMaxDim) / sizeof(Word)> codes_{};
};

}  // namespace longfold::cpu
