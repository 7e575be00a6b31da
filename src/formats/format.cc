#include "formats/format.h"

#include <algorithm>
#include <array>
#include <string>

#include "common/text.h"

namespace longfold {
namespace {

enum class Family : std::uint8_t { kExact, kUniform, kLloydMax, kTwoStage };

struct Definition {
  std::string_view name;
  Family family;
  int bits;
  bool has_basis = false;
};

constexpr std::array kFormats{Format::kF16,      Format::kBF16,     Format::kInt8,      Format::kInt4,
                              Format::kTq4,      Format::kTq3,      Format::kTq2,       Format::kTq4Qjl,
                              Format::kTq3Qjl,   Format::kTq2Qjl,   Format::kBasisInt8, Format::kBasisTq4,
                              Format::kBasisTq3, Format::kBasisTq2, Format::kBasisTq1};

constexpr std::array<Definition, kFormats.size()> kDefinitions{{
    {"f16", Family::kExact, 16},
    {"bf16", Family::kExact, 16},
    {"int8", Family::kUniform, 8},
    {"int4", Family::kUniform, 4},
    {"tq4", Family::kLloydMax, 4},
    {"tq3", Family::kLloydMax, 3},
    {"tq2", Family::kLloydMax, 2},
    {"tq4-qjl", Family::kTwoStage, 4},
    {"tq3-qjl", Family::kTwoStage, 3},
    {"tq2-qjl", Family::kTwoStage, 2},
    {"basis-int8", Family::kUniform, 8, true},
    {"basis-tq4", Family::kLloydMax, 4, true},
    {"basis-tq3", Family::kLloydMax, 3, true},
    {"basis-tq2", Family::kLloydMax, 2, true},
    {"basis-tq1", Family::kLloydMax, 1, true},
}};

const Definition& definition_of(Format format) {
  const auto index = static_cast<std::size_t>(format);
  core::require(index < kDefinitions.size(), "unknown format number ", index);
  return kDefinitions[index];
}

}  // namespace

std::span<const Format> formats() { return kFormats; }

std::string_view name_of(Format format) { return definition_of(format).name; }

Format parse_format(std::string_view name) {
  std::string known;
  for (const Format format : kFormats) {
    if (name_of(format) == name) return format;
    known += core::text(known.empty() ? "" : ", ", name_of(format));
  }
  throw InvalidArgument(core::text("unknown format '", name, "'; the formats are ", known));
}

namespace core {

std::span<const float> Quantizer::columns() const {
  std::call_once(has_columns_, [&] {
    const std::size_t dim = stages_[0].rotation.dim();
    columns_.resize(stages_.size() * dim * dim);
    for (std::size_t channel = 0; channel < dim; ++channel) {
      std::vector<double> column(dim);
      column[channel] = 1;
      for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
        stages_[stage].rotation.apply(column);
        std::ranges::copy(column, &columns_[(stage * dim + channel) * dim]);
      }
    }
  });
  return columns_;
}

SideFormat SideFormat::make(Side side, Format format, int dim, DType dtype, std::uint64_t seed, Fit fit) {
  const auto& [name, family, bits, has_basis] = definition_of(format);
  if (family == Family::kExact) return {side, dim, format == Format::kF16 ? DType::kF16 : DType::kBF16};

  std::mt19937_64 random(seed);
  std::vector<Stage> stages;
  if (family == Family::kTwoStage) {
    stages.push_back({Rotation(dim, random), Grid::make_lloyd_max(bits - 1, dim), Fit::kLeastSquares});
    stages.push_back({Rotation(dim, random), Grid::make_uniform(1), Fit::kUnbiased});
  } else {
    stages.push_back({Rotation(dim, random),
                      family == Family::kUniform ? Grid::make_uniform(bits) : Grid::make_lloyd_max(bits, dim), fit});
  }
  return {side,         dim,
          dtype,        std::make_shared<const Quantizer>(std::move(stages)),
          std::nullopt, has_basis ? std::make_shared<const Rotary>(dim) : nullptr};
}

const GainTable& SideFormat::gain_table() const {
  int bits = 0;
  for (const Stage& stage : stages()) bits += stage.grid.bits;
  return bits < 3 ? kCoarseGains : kFineGains;
}

float SideFormat::range() const {
  if (dtype == DType::kF16) return 65504;
  // A basis is learned from squared distances in f32, and the scale of a stage of signs is larger than its vector.
  return basis || stages().size() > 1 ? 1e15F : kLargestBf16;
}

void require_valid_dim(std::string_view operation, std::string_view argument, int dim) {
  require(dim > 0 && dim % 8 == 0 && dim <= kMaxDim, operation, ": ", argument, " must be a multiple of 8 from 8 to ",
          kMaxDim, ", not ", dim);
}

}  // namespace core
}  // namespace longfold
