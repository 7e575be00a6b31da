#include "backends/cuda/attention/rotation_columns.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "common/numbers.h"

namespace longfold::cuda {
namespace {

/// Of dimension j's high or low byte, in its column.
int place_of(int j, int is_low) {
  const int slice = j / 64;
  const int group = j % 64 / 32;
  const int place_in_quad = j % 32 / 8;
  const int word = (((slice * 2 + is_low) * 4 + place_in_quad) * 2 + group) * 2 + j % 2;
  return 4 * word + j % 8 / 2;
}

std::vector<std::byte> make_columns(const core::SideFormat& keys) {
  const int dim = keys.dim;
  const std::size_t column_bytes = column_pieces(dim) * sizeof(uint4);
  std::vector<std::byte> table(dim * column_bytes);
  for (int channel = 0; channel < dim; ++channel) {
    const std::span column = keys.quantizer->columns().subspan(channel * dim, dim);
    const double step = std::abs(std::ranges::max(column, {}, [](float x) { return std::abs(x); })) / kLargestQuery;
    std::byte* own = &table[channel * column_bytes];
    for (int j = 0; j < dim; ++j) {
      const double whole = std::round(column[j] / step);
      const double high = std::floor((whole + 128) / 256);
      core::write_as(own + place_of(j, 0), static_cast<std::int8_t>(high));
      core::write_as(own + place_of(j, 1), static_cast<std::int8_t>(whole - 256 * high));
    }
    core::write_as(own + column_bytes - sizeof(uint4), static_cast<float>(step));
  }
  return table;
}

}  // namespace

void send_columns(Call& call, Attend& params, const core::SideFormat& keys) {
  if (!params.has_int4()) return;
  const std::span key = std::as_bytes(keys.stages().front().rotation.flips());
  params.columns = reinterpret_cast<const uint4*>(call.constant(key, [&] { return make_columns(keys); }));
}

}  // namespace longfold::cuda
