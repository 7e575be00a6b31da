#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "longfold/tensor.h"

namespace longfold {

namespace core {
struct SideFormat;
}

/// How a key or value vector is stored. All but the first two rotate the vector, then round it to a grid.
enum class Format : std::uint8_t {
  kF16,
  kBF16,
  kInt8,  ///< A uniform grid.
  kInt4,
  kTq4,  ///< The Lloyd-Max grid of TurboQuant.
  kTq3,
  kTq2,
  kTq4Qjl,  ///< One bit fewer on that grid, and one for the signs of the residual: unbiased, but noisier.
  kTq3Qjl,
  kTq2Qjl,
  /// The nearest row of a basis that the sequence learns, before RoPE, and what is left in the format named.
  kBasisInt8,
  kBasisTq4,
  kBasisTq3,
  kBasisTq2,
  kBasisTq1,  ///< Signs. For the layers that matter least.
};

std::span<const Format> formats();
std::string_view name_of(Format format);
/// Reads a name such as "int4" or "tq3-qjl".
Format parse_format(std::string_view name);

/// One format on its own, outside any cache. It makes the rows that docs/formats.md specifies. A basis format needs
/// a sequence, and is refused.
class Codec {
 public:
  Codec(Format format, int head_dim, std::uint64_t seed = 0);

  std::size_t bytes_per_vector() const;
  /// [..., head_dim] on the host -> bytes_per_vector() bytes for each vector.
  std::vector<std::byte> encode(const Tensor& vectors) const;
  /// The inverse, as [vectors, head_dim] f32.
  Tensor decode(std::span<const std::byte> codes) const;

 private:
  Format format_;
  std::shared_ptr<const core::SideFormat> side_;
};

}  // namespace longfold
