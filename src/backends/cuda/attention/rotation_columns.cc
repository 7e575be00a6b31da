#include "backends/cuda/attention/rotation_columns.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/numbers.h"

namespace longfold::cuda {
namespace {

constexpr double kLargestElement = 127 * 256 + 127;

std::vector<std::byte> make_columns(const core::Rotation& rotation) {
  const int dim = rotation.dim();
  const std::size_t column_bytes = column_pieces(dim) * sizeof(uint4);
  std::vector<std::byte> table(dim * column_bytes);
  for (int channel = 0; channel < dim; ++channel) {
    std::vector<double> column(dim);
    column[channel] = 1;
    rotation.apply(column);
    const double step = std::abs(std::ranges::max(column, {}, [](double x) { return std::abs(x); })) / kLargestElement;
    std::byte* own = &table[channel * column_bytes];
    for (int j = 0; j < dim; ++j) {
      const double whole = std::round(column[j] / step);
      const double high = std::floor((whole + 128) / 256);
      const int place = j / 64 * 128 + j % 32 / 8 * 16 + j % 64 / 32 * 8 + j % 2 * 4 + j % 8 / 2;
      core::write_as(own + place, static_cast<std::int8_t>(high));
      core::write_as(own + place + 64, static_cast<std::int8_t>(whole - 256 * high));
    }
    core::write_as(own + column_bytes - sizeof(uint4), static_cast<float>(step));
  }
  return table;
}

}  // namespace

void send_columns(Call& call, Attend& params, const core::SideFormat& keys) {
  if (!params.has_int4()) return;
  const core::Rotation& rotation = keys.stages().front().rotation;
  params.columns = reinterpret_cast<const uint4*>(
      call.constant(std::as_bytes(rotation.flips()), [&] { return make_columns(rotation); }));
}

}  // namespace longfold::cuda
