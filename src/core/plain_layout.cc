#include "core/plain_layout.h"

#include <algorithm>

#include "core/numbers.h"

namespace longfold::core {

PlainLayout::PlainLayout(const SideFormat& format)
    : format_(format),
      row_bytes_(format.is_quantized() ? stage_offset(static_cast<int>(format.stages().size()))
                                       : format.dim * size_of(format.dtype)) {}

std::size_t PlainLayout::stage_offset(int stage) const {
  std::size_t offset = 0;
  for (const Stage& earlier : format_.stages().first(stage)) offset += format_.dim * earlier.grid.bits / 8 + 2;
  return offset;
}

void PlainLayout::put_stage(std::byte* row, int stage, const std::uint8_t* codes, std::uint16_t scale) const {
  const int bits = format_.stages()[stage].grid.bits;
  std::byte* at = row + stage_offset(stage);
  for (int first = 0; first < format_.dim; first += 8) {  // Eight codes fill `bits` bytes.
    std::uint64_t packed = 0;
    for (int j = 0; j < 8; ++j) packed |= std::uint64_t{codes[first + j]} << (j * bits);
    for (int i = 0; i < bits; ++i) *at++ = static_cast<std::byte>(packed >> (8 * i));
  }
  write_as(at, scale);
}

void PlainLayout::decode(const std::byte* row, const std::byte* mean, std::span<double> vector) const {
  if (!format_.is_quantized()) {
    for (int j = 0; j < format_.dim; ++j) vector[j] = load_element(format_.dtype, row + j * size_of(format_.dtype));
    return;
  }
  std::ranges::fill(vector, 0.0);
  for (int index = static_cast<int>(format_.stages().size()) - 1; index >= 0; --index) {
    const Stage& stage = format_.stages()[index];
    const int bits = stage.grid.bits;
    const std::byte* at = row + stage_offset(index);
    const double scale = load_element(DType::kBF16, at + format_.dim * bits / 8);
    for (int first = 0; first < format_.dim; first += 8) {
      std::uint64_t packed = 0;
      for (int i = 0; i < bits; ++i) packed |= static_cast<std::uint64_t>(*at++) << (8 * i);
      for (int j = 0; j < 8; ++j) {
        const double level = stage.grid.levels[packed >> (j * bits) & ((1U << bits) - 1)];
        vector[first + j] += scale * (level - stage.grid.centre());
      }
    }
    if (index == 0 && mean != nullptr) {
      for (int j = 0; j < format_.dim; ++j) vector[j] += load_element(DType::kBF16, mean + 2 * j);
    }
    stage.rotation.undo(vector);
  }
}

void PlainLayout::decode_token(const std::byte* head, int token, std::span<double> vector) const {
  decode(head + token * row_bytes_, format_.is_centred() ? head + tail_offset() : nullptr, vector);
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
