#include "ops/encode_rows.h"

#include <algorithm>
#include <cstring>

#include "common/numbers.h"
#include "formats/plain_layout.h"
#include "ops/backend.h"
#include "ops/strided.h"

namespace longfold::core {

// The CPU's kernel for the cache does the work, on pages of one head. Rows are independent, so leftovers do no harm.
std::vector<std::byte> encode_rows(const SideFormat& format, const Tensor& vectors) {
  const SideFormat alone{Side::kValues, format.dim, format.is_quantized() ? DType::kF32 : format.dtype,
                         format.quantizer};
  const Device cpu("cpu");
  Backend& backend = *cpu.backend();
  const PlainLayout layout(alone);
  const std::size_t head_bytes = backend.head_bytes(alone);
  const std::int64_t count = vectors.shape()[0];
  const std::int64_t batch = std::min<std::int64_t>(round_up(count, kPageTokens), 64 * kPageTokens);
  const std::shared_ptr<Buffer> pages = backend.allocate(batch / kPageTokens * head_bytes);
  std::vector<float> tokens(batch * format.dim);
  const Tensor source = Tensor::view(tokens.data(), DType::kF32, {batch, 1, format.dim});
  std::vector<std::byte> plain(layout.head_bytes());
  std::vector<std::byte> codes(count * layout.row_bytes());
  for (std::int64_t first = 0; first < count; first += batch) {
    const std::int64_t rows = std::min(batch, count - first);
    gather(slice(vectors, first, rows), DType::kF32, source.data());
    std::vector<WriteJob> jobs;
    for (std::int64_t token = 0; token < rows; token += kPageTokens) {
      jobs.push_back({Location{pages.get()} + jobs.size() * head_bytes, 0, kPageTokens, token});
    }
    backend.write({alone, 1, &source, jobs});
    for (const WriteJob& job : jobs) {
      backend.to_plain(alone, job.target.host(), plain.data());
      std::memcpy(&codes[(first + job.source_token) * layout.row_bytes()], plain.data(),
                  std::min<std::int64_t>(job.count, rows - job.source_token) * layout.row_bytes());
    }
  }
  return codes;
}

}  // namespace longfold::core
