// What a page holds, whatever order a back end keeps it in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "formats/grid.h"
#include "formats/key_gains.h"
#include "formats/rotary.h"
#include "formats/rotation.h"
#include "longfold/codec.h"

namespace longfold::core {

constexpr int kPageTokens = 64;
constexpr int kMaxDim = 576;
constexpr int kMaxHeads = 4096;
constexpr int kMaxKvHeads = 1024;
constexpr int kMaxStages = 2;
constexpr int kMaxBasisRows = 256;  ///< A byte names one.
constexpr float kLargestBf16 = 0x1.FEp127F;

/// How the scale s of a vector y and its grid point c is chosen.
enum class Fit : std::uint8_t {
  kKeepNorm,      ///< |s c| = |y|
  kLeastSquares,  ///< The residual is smallest.
  kUnbiased,      ///< <s c, y> = |y|^2, which makes inner products right on average.
};

/// A stage rotates what the stages before it left over, and rounds that to a grid with one bf16 scale a vector.
struct Stage {
  Rotation rotation;
  Grid grid;
  Fit fit;
};

/// The stages of a format.
class Quantizer {
 public:
  explicit Quantizer(std::vector<Stage> stages) : stages_(std::move(stages)) {}

  std::span<const Stage> stages() const { return stages_; }
  /// [stage][channel][dim]: the unit vector of each channel, rotated by the stages up to that one. With these a query
  /// that is rotated already takes the gains of a page. They are made on first use.
  std::span<const float> columns() const;

 private:
  std::vector<Stage> stages_;
  mutable std::once_flag has_columns_;
  mutable std::vector<float> columns_;
};

enum class Side : std::uint8_t { kKeys, kValues };

/// Real models do best with these: values are averaged, so only their bias stays, while a key's noise meets exp.
constexpr Fit fit_of(Side side) { return side == Side::kKeys ? Fit::kKeepNorm : Fit::kUnbiased; }

/// In elements.
struct Strides {
  std::int64_t token;
  std::int64_t head;
  std::int64_t dim;

  bool operator==(const Strides&) const = default;
};

/// The keys or the values of a page: exact elements of `dtype`, or codes that were made from such elements.
struct SideFormat {
  Side side = Side::kValues;
  int dim = 0;
  DType dtype = DType::kF16;
  std::shared_ptr<const Quantizer> quantizer{};
  /// Set for 64 tokens of the caller's own tensor, which may have any dim and hold NaN. Both sides are then such.
  std::optional<Strides> dense{};
  /// Set if each vector is its codes plus a row of its sequence's basis, which this turns to the vector's position.
  std::shared_ptr<const Rotary> basis{};
  /// The bytes from one head of a page to the next, if they do not lie back to back.
  std::optional<std::int64_t> head_stride{};

  /// `dtype` applies to the quantized formats, and `fit` to those of one stage. A basis turns by nothing.
  static SideFormat make(Side side, Format format, int dim, DType dtype, std::uint64_t seed, Fit fit);

  bool is_quantized() const { return quantizer != nullptr; }
  /// Quantized keys are stored as differences from a mean for each page and head, which lies in the first stage's
  /// rotated space. Real keys share a large offset, and it would take up the whole grid.
  bool is_centred() const { return is_quantized() && side == Side::kKeys && !basis; }
  /// Such keys are divided by the gains of their page and head before all else. A row of the basis has no gain.
  bool has_gains() const { return is_quantized() && side == Side::kKeys; }
  /// What ends one head of a page: its mean in bf16, or a byte for each token that names its row of the basis; and from
  /// `gains_offset` on, its gains.
  std::size_t tail_bytes() const { return gains_offset() + gains_bytes(); }
  std::size_t gains_offset() const { return basis ? kPageTokens : (is_centred() ? 2 * dim : 0); }
  /// Zeros pad the codes of the gains to a multiple of 16 bytes.
  std::size_t gains_bytes() const { return has_gains() ? (gain_table().code_bytes(dim) + 15) / 16 * 16 : 0; }
  const GainTable& gain_table() const;
  std::span<const Stage> stages() const { return quantizer ? quantizer->stages() : std::span<const Stage>(); }
  SideFormat exact() const { return {side, dim, dtype}; }
  /// The largest magnitude that an element may have.
  float range() const;

  bool operator==(const SideFormat&) const = default;
};

struct PageFormat {
  SideFormat keys;
  SideFormat values;

  const SideFormat& side(Side which) const { return which == Side::kKeys ? keys : values; }
  bool is_quantized() const { return keys.is_quantized() || values.is_quantized(); }
  bool operator==(const PageFormat&) const = default;
};

void require_valid_dim(std::string_view operation, std::string_view argument, int dim);

}  // namespace longfold::core
