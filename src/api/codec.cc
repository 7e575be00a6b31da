#include "longfold/codec.h"

#include <algorithm>
#include <cstring>

#include "common/numbers.h"
#include "common/text.h"
#include "formats/plain_layout.h"
#include "ops/backend.h"
#include "ops/strided.h"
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

  // The cache's own kernel does the work, on pages of one head. Rows are independent, so leftovers do no harm.
  core::Backend& backend = *cpu.backend();
  const core::PlainLayout layout(*side_);
  const std::size_t head_bytes = backend.head_bytes(*side_);
  const std::int64_t batch = std::min<std::int64_t>(core::round_up(count, core::kPageTokens), 64 * core::kPageTokens);
  const std::shared_ptr<core::Buffer> pages = backend.allocate(batch / core::kPageTokens * head_bytes);
  std::vector<float> tokens(batch * dim);
  const Tensor source = Tensor::view(tokens.data(), DType::kF32, {batch, 1, dim});
  std::vector<std::byte> plain(layout.head_bytes());
  std::vector<std::byte> codes(count * layout.row_bytes());
  for (std::int64_t first = 0; first < count; first += batch) {
    const std::int64_t rows = std::min(batch, count - first);
    core::gather(core::slice(flat, first, rows), DType::kF32, source.data());
    std::vector<core::WriteJob> jobs;
    for (std::int64_t token = 0; token < rows; token += core::kPageTokens) {
      jobs.push_back({core::Location{pages.get()} + jobs.size() * head_bytes, 0, core::kPageTokens, token});
    }
    backend.write({*side_, 1, &source, jobs});
    for (const core::WriteJob& job : jobs) {
      backend.to_plain(*side_, job.target.host(), plain.data());
      std::memcpy(&codes[(first + job.source_token) * layout.row_bytes()], plain.data(),
                  std::min<std::int64_t>(job.count, rows - job.source_token) * layout.row_bytes());
    }
  }
  return codes;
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
    next = std::ranges::copy(vector, next).out;
  }
  return vectors;
}

}  // namespace longfold
