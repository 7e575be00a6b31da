#include "api/read_probe.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "common/numbers.h"
#include "common/text.h"
#include "ops/backend.h"

namespace longfold {
namespace {

constexpr std::size_t kBlockBytes = core::SumCall::kBlockBytes;
constexpr std::size_t kMaxBlocks = 1024;

}  // namespace

ReadProbe::ReadProbe(const Device& device, std::size_t bytes)
    : backend_(device.backend()),
      buffer_bytes_(std::min<std::size_t>({core::round_up(bytes, kBlockBytes), kMaxBlocks * kBlockBytes,
                                           backend_->max_buffer_bytes() / kBlockBytes * kBlockBytes})),
      sum_(backend_->allocate(sizeof(std::uint32_t))) {
  core::require(buffer_bytes_ > 0, "ReadProbe: there is nothing to read, or the device's buffers are under 1 MiB");
  std::vector<std::uint32_t> block(kBlockBytes / sizeof(std::uint32_t));
  std::ranges::generate(block, std::mt19937(bytes));
  block_sum_ = std::reduce(block.begin(), block.end());
  const std::shared_ptr<core::Buffer> uploaded = backend_->allocate(kBlockBytes);
  backend_->upload(std::as_bytes(std::span(block)), {uploaded.get()});
  while (this->bytes() < bytes) {
    const core::Location start{buffers_.emplace_back(backend_->allocate(buffer_bytes_)).get()};
    for (std::size_t offset = 0; offset < buffer_bytes_; offset += kBlockBytes)
      backend_->copy({uploaded.get()}, start + offset, kBlockBytes);
  }
}

void ReadProbe::check() const {
  std::uint32_t sum = 0;
  const auto sum_bytes = std::as_writable_bytes(std::span(&sum, 1));
  backend_->upload(sum_bytes, {sum_.get()});
  read();
  backend_->download(std::array{core::Location{sum_.get()}}, sum_bytes.size(), sum_bytes.data());
  if (sum != static_cast<std::uint32_t>(block_sum_ * (bytes() / kBlockBytes)))
    throw DeviceError(core::text("device '", backend_->info().id, "' got a wrong sum of the memory that it read"));
}

void ReadProbe::read() const {
  for (const auto& buffer : buffers_) backend_->sum_words({*buffer, buffer_bytes_, *sum_});
}

}  // namespace longfold
