#include "formats/plain_layout.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/numbers.h"

namespace longfold::core {
namespace {

static_assert(std::endian::native == std::endian::little, "pages and files are read as little-endian words");

constexpr std::uint64_t kEvenBytes = 0x00FF00FF00FF00FFU;
constexpr std::uint64_t kEvenPairs = 0x0000FFFF0000FFFFU;
constexpr std::uint64_t kLowHalf = 0xFFFFFFFFU;

}  // namespace

PlainLayout::PlainLayout(const SideFormat& format)
    : format_(format),
      row_bytes_(format.is_quantized() ? stage_offset(static_cast<int>(format.stages().size()))
                                       : format.dim * size_of(format.dtype)) {}

std::size_t PlainLayout::stage_offset(int stage) const {
  std::size_t offset = 0;
  for (const Stage& earlier : format_.stages().first(stage)) offset += format_.dim * earlier.grid.bits / 8 + 2;
  return offset;
}

// Eight codes fill `bits` bytes. The gaps close between neighbours, then between pairs, then between halves.
void PlainLayout::put_stage(std::byte* row, int stage, const std::uint8_t* codes, std::uint16_t scale) const {
  const int bits = format_.stages()[stage].grid.bits;
  std::byte* at = row + stage_offset(stage);
  for (const std::uint8_t* end = codes + format_.dim; codes < end; codes += 8) {
    auto x = read_as<std::uint64_t>(reinterpret_cast<const std::byte*>(codes));
    x = (x & kEvenBytes) | (x >> 8 & kEvenBytes) << bits;
    x = (x & kEvenPairs) | (x >> 16 & kEvenPairs) << 2 * bits;
    x = (x & kLowHalf) | (x >> 32) << 4 * bits;
    for (int i = 0; i < bits; ++i, x >>= 8) *at++ = static_cast<std::byte>(x);
  }
  write_as(at, scale);
}

std::uint16_t PlainLayout::get_stage(const std::byte* row, int stage, std::uint8_t* codes) const {
  const int bits = format_.stages()[stage].grid.bits;
  const std::uint64_t mask = 0x0101010101010101U * ((1U << bits) - 1);
  const std::byte* at = row + stage_offset(stage);
  for (const std::uint8_t* end = codes + format_.dim; codes < end; codes += 8) {
    std::uint64_t x = 0;
    for (int i = 0; i < bits; ++i) x |= static_cast<std::uint64_t>(*at++) << 8 * i;
    x = (x & kLowHalf) | (x >> 4 * bits) << 32;
    x = (x & kEvenPairs) | (x >> 2 * bits & kEvenPairs) << 16;
    x = (x & kEvenBytes) | (x >> bits & kEvenBytes) << 8;
    write_as(reinterpret_cast<std::byte*>(codes), x & mask);
  }
  return read_as<std::uint16_t>(at);
}

float PlainLayout::scale(const std::byte* row, int stage) const {
  return load_element(DType::kBF16, row + stage_offset(stage + 1) - 2);
}

void PlainLayout::decode(const std::byte* row, const std::byte* mean, std::span<double> vector) const {
  if (!format_.is_quantized()) {
    for (int j = 0; j < format_.dim; ++j) vector[j] = load_element(format_.dtype, row + j * size_of(format_.dtype));
    return;
  }
  std::ranges::fill(vector, 0.0);
  std::array<std::uint8_t, kMaxDim> codes{};
  for (int index = static_cast<int>(format_.stages().size()) - 1; index >= 0; --index) {
    const Stage& stage = format_.stages()[index];
    const double scale = from_bf16(get_stage(row, index, codes.data()));
    const double centre = stage.grid.centre();
    for (int j = 0; j < format_.dim; ++j) vector[j] += scale * (stage.grid.levels[codes[j]] - centre);
    if (index == 0 && mean != nullptr) {
      for (int j = 0; j < format_.dim; ++j) vector[j] += load_element(DType::kBF16, mean + 2 * j);
    }
    stage.rotation.undo(vector);
  }
}

void PlainLayout::decode_token(const std::byte* head, int token, std::span<double> vector) const {
  decode(head + token * row_bytes_, format_.is_centred() ? head + tail_offset() : nullptr, vector);
  if (format_.has_gains()) apply_gains(format_.gain_table(), head + tail_offset() + format_.gains_offset(), 1, vector);
}

void PlainLayout::add_basis_row(const std::byte* head, int token, const std::byte* basis, std::int64_t position,
                                std::span<double> vector) const {
  if (!format_.basis) return;
  const std::byte* stored = basis + 2 * format_.dim * static_cast<int>(head[tail_offset() + token]);
  std::vector<double> row(format_.dim);
  for (int j = 0; j < format_.dim; ++j) row[j] = load_element(DType::kBF16, stored + 2 * j);
  std::ranges::transform(vector, format_.basis->turned(row, position), vector.begin(), std::plus());
}

}  // namespace longfold::core
