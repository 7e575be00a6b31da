#include "longfold/codec.h"

#include <algorithm>

#include "common/numbers.h"
#include "common/text.h"
#include "formats/plain_layout.h"
#include "ops/encode_rows.h"
#include "ops/validation.h"

namespace longfold {

Codec::Codec(Format format, int head_dim, std::uint64_t seed) : format_(format) {
  core::require_valid_dim("Codec", "head_dim", head_dim);
  side_ = std::make_shared<core::SideFormat>(
      core::SideFormat::make(core::Side::kValues, format, head_dim, DType::kF32, seed, core::Fit::kLeastSquares));
  core::require(!side_->basis, "Codec: ", name_of(format),
                " learns its basis from a sequence, so only a Cache can use it");
}

std::size_t Codec::bytes_per_vector() const { return core::PlainLayout(*side_).row_bytes(); }

std::vector<std::byte> Codec::encode(const Tensor& vectors) const {
  const Device cpu("cpu");
  const int dim = side_->dim;
  core::require(vectors.shape().back() == dim, "encode: x has the shape ", vectors.shape(),
                ", but the codec takes [..., ", dim, "]");
  const std::int64_t count = vectors.size() / dim;
  core::require_float("encode", "x", vectors);
  core::require_reachable("encode", "x", vectors, cpu);
  core::require_storable("encode", "x", vectors, *side_, format_);

  const Tensor flat = vectors.shape().size() == 2 ? vectors : vectors.to_host().as_strided({count, dim}, {dim, 1});
  return core::encode_rows(*side_, flat);
}

Tensor Codec::decode(std::span<const std::byte> codes) const {
  const core::PlainLayout layout(*side_);
  core::require(codes.size() % layout.row_bytes() == 0, "decode: ", codes.size(), " bytes are not whole vectors of ",
                layout.row_bytes(), " bytes");
  Tensor vectors =
      Tensor::empty(DType::kF32, {static_cast<std::int64_t>(codes.size() / layout.row_bytes()), side_->dim});
  auto* next = reinterpret_cast<float*>(vectors.data());
  std::vector<double> vector(side_->dim);
  for (std::size_t offset = 0; offset < codes.size(); offset += layout.row_bytes()) {
    layout.decode(&codes[offset], nullptr, vector);
    next = std::ranges::transform(vector, next, core::saturated).out;
  }
  return vectors;
}

}  // namespace longfold
