// Measures how fast a device reads its own memory: the ceiling of decode. It serves the benchmarks, and is no public
// API.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "longfold/device.h"

namespace longfold {
namespace core {

class Buffer;

/// Adds the 32-bit words of a buffer to the first word of `sum`, which wraps.
struct SumCall {
  static constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

  const Buffer& words;
  std::size_t bytes;  ///< Whole blocks, and at most 1,024 of them.
  Buffer& sum;
};

}  // namespace core

namespace cpu {
void sum_words(core::Backend& backend, const core::SumCall& call);
}
namespace cuda {
void sum_words(core::Backend& backend, const core::SumCall& call);
}
namespace webgpu {
void sum_words(core::Backend& backend, const core::SumCall& call);
}

class ReadProbe {
 public:
  /// Fills at least `bytes` of the device with random words.
  ReadProbe(const Device& device, std::size_t bytes);

  std::size_t bytes() const { return buffers_.size() * buffer_bytes_; }
  /// Reads each byte once. `Device::time` tells how long that takes.
  void read() const;
  /// Reads once, and throws `DeviceError` unless every word was summed.
  void check() const;

 private:
  std::shared_ptr<core::Backend> backend_;
  void (*sum_words_)(core::Backend&, const core::SumCall&);
  std::size_t buffer_bytes_;
  std::vector<std::shared_ptr<core::Buffer>> buffers_;
  std::shared_ptr<core::Buffer> sum_;
  std::uint32_t block_sum_ = 0;  ///< All blocks hold the same words.
};

}  // namespace longfold
