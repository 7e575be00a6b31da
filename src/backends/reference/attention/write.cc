#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/backend.h"
#include "common/numbers.h"
#include "formats/plain_layout.h"
#include "ops/strided.h"

namespace longfold::reference {
namespace {

using Vector = std::vector<double>;

double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Vector mean_of(const std::vector<Vector>& vectors) {
  Vector mean(vectors.front().size());
  for (const Vector& x : vectors) {
    for (std::size_t j = 0; j < x.size(); ++j) mean[j] += x[j] / static_cast<double>(vectors.size());
  }
  return mean;
}

bool is_bad(const Vector& key) { return std::isnan(key[0]); }

Vector mean_without_outliers(std::vector<Vector> keys) {
  if (std::ranges::all_of(keys, is_bad)) return Vector(keys[0].size());
  std::erase_if(keys, is_bad);
  const Vector mean = mean_of(keys);
  const auto distance = [&](Vector key) {
    std::ranges::transform(key, mean, key.begin(), std::minus());
    return dot(key, key);
  };
  double typical = 0;
  for (const Vector& key : keys) typical += distance(key) / static_cast<double>(keys.size());
  std::erase_if(keys, [&](const Vector& key) { return distance(key) > core::kOutlierDistance * typical; });
  return mean_of(keys);
}

/// Chooses the gains of a page, and divides its keys by them.
std::vector<core::Gain> take_gains(const core::SideFormat& format, std::vector<Vector>& keys) {
  std::vector<core::Gain> gains(core::gain_slots(format.dim));
  std::vector<Vector> good = keys;
  std::erase_if(good, is_bad);
  if (good.empty()) return gains;
  const Vector mean = format.is_centred() ? mean_of(good) : Vector(format.dim);
  for (Vector& key : good) {
    std::ranges::transform(key, mean, key.begin(),
                           [](double x, double m) { return (x - m) * (x - m) + core::kMeanRounding * m * m; });
  }
  core::choose_gains(mean_of(good), gains);
  for (Vector& key : keys) {
    for (const core::Gain gain : gains) key[gain.channel()] /= gain.factor();
  }
  return gains;
}

struct GridPoint {
  std::vector<std::uint8_t> codes;
  Vector values;
};

GridPoint nearest(const core::Grid& grid, const Vector& y, double step) {
  GridPoint point;
  for (const double coordinate : y) {
    int k = 0;
    while (k + 1 < grid.half() && std::abs(coordinate) >= grid.threshold(k + 1) * step) ++k;
    point.codes.push_back(static_cast<std::uint8_t>(coordinate < 0 ? grid.half() - 1 - k : grid.half() + k));
    point.values.push_back(coordinate < 0 ? -grid.magnitude(k) : grid.magnitude(k));
  }
  return point;
}

/// Of the grid's steps, the one whose nearest point makes the smallest angle with y.
GridPoint search(const core::Grid& grid, const Vector& y) {
  const double size = grid.never_clips ? std::abs(std::ranges::max(y, {}, [](double x) { return std::abs(x); }))
                                       : std::sqrt(dot(y, y) / static_cast<double>(y.size()));
  std::vector<GridPoint> points;
  points.reserve(grid.steps.size());
  for (const float step : grid.steps) points.push_back(nearest(grid, y, step * size));
  return std::ranges::max(points, {},
                          [&](const GridPoint& c) { return dot(y, c.values) / std::sqrt(dot(c.values, c.values)); });
}

double scale_of(core::Fit fit, const Vector& y, const Vector& c) {
  if (dot(y, y) == 0) return 0;
  if (fit == core::Fit::kKeepNorm) return std::sqrt(dot(y, y) / dot(c, c));
  return fit == core::Fit::kLeastSquares ? dot(y, c) / dot(c, c) : dot(y, y) / dot(y, c);
}

void encode(const core::SideFormat& format, std::vector<Vector> tokens, std::byte* head) {
  const core::PlainLayout layout(format);
  if (format.has_gains()) {
    std::memcpy(head + layout.tail_offset() + format.gains_offset(), take_gains(format, tokens).data(),
                format.gains_bytes());
  }
  for (int index = 0; index < std::ssize(format.stages()); ++index) {
    const core::Stage& stage = format.stages()[index];
    for (Vector& y : tokens) stage.rotation.apply(y);
    if (index == 0 && format.is_centred()) {
      const Vector mean = mean_without_outliers(tokens);
      for (int j = 0; j < format.dim; ++j) {
        const std::uint16_t stored =
            core::to_bf16(static_cast<float>(std::clamp<double>(mean[j], -core::kLargestBf16, core::kLargestBf16)));
        core::write_as(head + layout.tail_offset() + 2 * j, stored);
        for (Vector& y : tokens) y[j] -= core::from_bf16(stored);
      }
    }
    for (int token = 0; token < core::kPageTokens; ++token) {
      Vector& y = tokens[token];
      if (is_bad(y)) {
        layout.put_stage(head + token * layout.row_bytes(), index, std::vector<std::uint8_t>(format.dim).data(),
                         core::to_bf16(NAN));
        continue;
      }
      const GridPoint point = search(stage.grid, y);
      const std::uint16_t scale = core::to_bf16(static_cast<float>(scale_of(stage.fit, y, point.values)));
      layout.put_stage(head + token * layout.row_bytes(), index, point.codes.data(), scale);
      for (int j = 0; j < format.dim; ++j) y[j] -= core::from_bf16(scale) * point.values[j];
    }
  }
}

std::vector<Vector> source_tokens(const core::WriteCall& call, const core::WriteJob& job, int head) {
  const core::PlainLayout exact(call.format.exact());
  std::vector<Vector> tokens(job.count, Vector(call.format.dim));
  for (int token = 0; token < job.count; ++token) {
    if (call.source == nullptr) {
      exact.decode_token(job.source_page.host() + head * call.source_head_stride.value_or(exact.head_bytes()), token,
                         tokens[token]);
      continue;
    }
    for (int j = 0; j < call.format.dim; ++j) {
      tokens[token][j] =
          core::round_to(call.format.dtype, core::element_of(*call.source, job.source_token + token, head, j));
    }
  }
  return tokens;
}

}  // namespace

void write(const core::WriteCall& call) {
  const core::PlainLayout layout(call.format);
  for (const core::WriteJob& job : call.jobs) {
    for (int head = 0; head < call.heads; ++head) {
      std::byte* target = job.target.host() + head * call.format.head_stride.value_or(layout.head_bytes());
      std::vector<Vector> tokens = source_tokens(call, job, head);
      if (call.format.is_quantized()) {
        encode(call.format, std::move(tokens), target);
        continue;
      }
      target += job.slot * layout.row_bytes();
      for (const Vector& token : tokens) {
        for (const double element : token) {
          core::store_element(call.format.dtype, target, static_cast<float>(element));
          target += size_of(call.format.dtype);
        }
      }
    }
  }
}

}  // namespace longfold::reference
