#include "backends/cuda/attention/page_layout.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "common/numbers.h"
#include "formats/plain_layout.h"

namespace longfold::cuda {

SideLayout layout_of(const core::SideFormat& format) {
  const auto size = static_cast<std::int64_t>(size_of(format.dtype));
  if (const auto& dense = format.dense) {
    return {0, dense->head * size, dense->token * size, dense->dim, format.dim, format.dtype, false};
  }
  const auto head_bytes = static_cast<std::int64_t>(core::PlainLayout(format).head_bytes());
  return {head_bytes,           format.head_stride.value_or(head_bytes), format.dim * size, 1, format.dim, format.dtype,
          format.is_quantized()};
}

namespace {

SideCodec make_codec(const core::SideFormat& format) {
  SideCodec codec{};
  codec.is_keys = format.side == core::Side::kKeys;
  codec.is_centred = format.is_centred();
  for (const auto& [rotation, grid, fit] : format.stages()) {
    StageCodec& stage = codec.stages[codec.stage_count++];
    for (int round = 0; round < core::Rotation::kRounds; ++round) {
      for (int j = 0; j < format.dim; ++j) stage.flips[round][j / 32] |= (rotation.flips()[j] >> round & 1U) << j % 32;
    }
    for (int code = 0; grid.bits < 8 && code < 1 << grid.bits; ++code) {
      stage.levels[code] = static_cast<float>(grid.levels[code]) - grid.centre();
    }
    std::ranges::copy(grid.steps, std::begin(stage.steps));
    stage.step_count = static_cast<int>(grid.steps.size());
    stage.bits = grid.bits;
    stage.offset = codec.tail_offset;
    stage.fit = fit;
    stage.uniform = grid.uniform;
    stage.never_clips = grid.never_clips;
    codec.tail_offset = stage.scales_offset(format.dim) + 2 * kPageTokens;
  }
  codec.gains_offset = codec.tail_offset + static_cast<int>(format.gains_offset());
  codec.gain_words = static_cast<int>(format.gains_bytes() / sizeof(std::uint32_t));
  if (format.has_gains()) codec.gain_table = format.gain_table();
  return codec;
}

}  // namespace

SideCodec codec_of(const core::SideFormat& format) {
  // Making one takes a microsecond, which a decoding step cannot spare four times. A thread keeps its latest few.
  struct Known {
    std::shared_ptr<const core::Quantizer> quantizer;
    SideCodec codec;
  };
  thread_local std::array<Known, 16> known{};
  thread_local std::size_t made = 0;
  if (!format.is_quantized()) return make_codec(format);
  const auto* found = std::ranges::find_if(known, [&](const Known& each) {
    return each.quantizer == format.quantizer && each.codec.is_centred == format.is_centred() &&
           each.codec.is_keys == (format.side == core::Side::kKeys);
  });
  if (found != known.end()) return found->codec;
  return (known.at(made++ % known.size()) = {format.quantizer, make_codec(format)}).codec;
}

void to_plain(const core::SideFormat& format, const std::byte* head, std::byte* plain) {
  const core::PlainLayout layout(format);
  std::memcpy(plain, head, layout.head_bytes());  // Exact rows and tails are in place.
  const SideCodec codec = codec_of(format);
  const int dim = format.dim;
  std::vector<std::uint8_t> codes(std::size_t{kPageTokens} * dim);
  for (int index = 0; index < codec.stage_count; ++index) {
    const StageCodec& stage = codec.stages[index];
    const auto* planes = reinterpret_cast<const std::uint32_t*>(head + stage.offset);
    for (int bundle = 0; bundle < 2 * dim; ++bundle) {
      Bundle::numbered(bundle, dim, stage.bits, codec.is_keys).unpack(planes, codes.data(), dim);
    }
    for (int token = 0; token < kPageTokens; ++token) {
      const auto scale = core::read_as<std::uint16_t>(head + stage.scales_offset(dim) + 2 * scale_slot(token));
      layout.put_stage(plain + token * layout.row_bytes(), index, &codes[token * dim], scale);
    }
  }
}

void from_plain(const core::SideFormat& format, const std::byte* plain, std::byte* head) {
  const core::PlainLayout layout(format);
  std::memcpy(head, plain, layout.head_bytes());
  const SideCodec codec = codec_of(format);
  const int dim = format.dim;
  std::vector<std::uint8_t> codes(std::size_t{kPageTokens} * dim);
  for (int index = 0; index < codec.stage_count; ++index) {
    const StageCodec& stage = codec.stages[index];
    for (int token = 0; token < kPageTokens; ++token) {
      core::write_as(head + stage.scales_offset(dim) + 2 * scale_slot(token),
                     layout.get_stage(plain + token * layout.row_bytes(), index, &codes[token * dim]));
    }
    auto* planes = reinterpret_cast<std::uint32_t*>(head + stage.offset);
    for (int bundle = 0; bundle < 2 * dim; ++bundle) {
      Bundle::numbered(bundle, dim, stage.bits, codec.is_keys).pack(codes.data(), dim, planes);
    }
  }
}

}  // namespace longfold::cuda
