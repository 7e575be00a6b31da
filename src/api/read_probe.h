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
  std::size_t buffer_bytes_;
  std::vector<std::shared_ptr<core::Buffer>> buffers_;
  std::shared_ptr<core::Buffer> sum_;
  std::uint32_t block_sum_ = 0;  ///< All blocks hold the same words.
};

}  // namespace longfold
