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

double dot(const Vector& a, const Vector& b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0); }

bool is_bad(const Vector& key) { return std::isnan(key[0]); }

/// Stores the gains of a page, and divides its keys by them. Returns the mean of the near keys, so divided.
Vector take_gains(const core::SideFormat& format, std::vector<Vector>& keys, std::byte* codes) {
  std::vector<Vector> good = keys;
  std::erase_if(good, is_bad);
  if (good.empty()) good.emplace_back(format.dim);
  Vector mean = core::choose_gains(format.gain_table(), good, format.is_centred(), {codes, format.gains_bytes()});
  for (Vector& key : keys) core::apply_gains(format.gain_table(), codes, -1, key);
  core::apply_gains(format.gain_table(), codes, -1, mean);
  return mean;
}

struct GridPoint {
  std::vector<std::uint8_t> codes;
  Vector values;
};

GridPoint nearest(const core::Grid& grid, const Vector& y, double step) {
  const int half = grid.half();
  Vector thresholds(half);
  for (int k = 1; k < half; ++k) thresholds[k] = grid.threshold(k) * step;
  // A binary search for each magnitude, without branches, which random coordinates would mispredict.
  std::vector<int> ranks(y.size());
  for (int stride = half / 2; stride > 0; stride /= 2) {
    for (std::size_t j = 0; j < y.size(); ++j) {
      ranks[j] += stride * static_cast<int>(std::abs(y[j]) >= thresholds[ranks[j] + stride]);
    }
  }
  for (std::size_t j = 0; j < y.size(); ++j) ranks[j] = y[j] < 0 ? half - 1 - ranks[j] : half + ranks[j];
  GridPoint point{{ranks.begin(), ranks.end()}, Vector(y.size())};
  const double centre = grid.centre();
  for (std::size_t j = 0; j < y.size(); ++j) point.values[j] = grid.levels[ranks[j]] - centre;
  return point;
}

/// Of the grid's steps, the one whose nearest point makes the smallest angle with y.
GridPoint search(const core::Grid& grid, const Vector& y) {
  const double size = grid.never_clips ? std::abs(std::ranges::max(y, {}, [](double x) { return std::abs(x); }))
                                       : std::sqrt(dot(y, y) / static_cast<double>(y.size()));
  GridPoint best;
  double longest = 0;
  for (const float step : grid.steps) {
    GridPoint point = nearest(grid, y, step * size);
    const double projection = dot(y, point.values) / std::sqrt(dot(point.values, point.values));
    if (best.codes.empty() || projection > longest) {
      best = std::move(point);
      longest = projection;
    }
  }
  return best;
}

double scale_of(core::Fit fit, const Vector& y, const Vector& c) {
  if (dot(y, y) == 0) return 0;
  if (fit == core::Fit::kKeepNorm) return std::sqrt(dot(y, y) / dot(c, c));
  return fit == core::Fit::kLeastSquares ? dot(y, c) / dot(c, c) : dot(y, y) / dot(y, c);
}

void encode(const core::SideFormat& format, std::vector<Vector> tokens, std::byte* head) {
  const core::PlainLayout layout(format);
  Vector mean;
  if (format.has_gains()) mean = take_gains(format, tokens, head + layout.tail_offset() + format.gains_offset());
  for (int index = 0; index < std::ssize(format.stages()); ++index) {
    const core::Stage& stage = format.stages()[index];
    for (Vector& y : tokens) stage.rotation.apply(y);
    if (index == 0 && format.is_centred()) {
      stage.rotation.apply(mean);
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
