#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "longfold/device.h"

namespace longfold {

namespace core {
class Buffer;
}

/// `attention` takes int8 keys and values, and bool masks. The last two are for the pools and tables of paged.h.
enum class DType : std::uint8_t { kF32, kF16, kBF16, kI8, kBool, kU8, kI32 };

constexpr bool is_float(DType dtype) { return dtype <= DType::kBF16; }
constexpr std::size_t size_of(DType dtype) {
  if (dtype == DType::kF32 || dtype == DType::kI32) return 4;
  return is_float(dtype) ? 2 : 1;
}
std::string_view name_of(DType dtype);
/// Reads "f32", "f16" or "bf16".
DType parse_dtype(std::string_view name);

using Shape = std::vector<std::int64_t>;

/// A strided array: a view of the caller's memory, or a handle to memory of its own on the host or a GPU.
/// Copies share their elements.
class Tensor {
 public:
  Tensor() = default;

  /// Views host memory, which must outlive the call that it is passed to. Strides count elements; none means row-major.
  static Tensor view(const void* data, DType dtype, Shape shape, Shape strides = {});
  /// A row-major tensor with unset elements, on the host or on `device`.
  static Tensor empty(DType dtype, Shape shape, const std::optional<Device>& device = std::nullopt);

  /// Another view of the same memory, `offset` elements from this one's first. On a GPU no stride may be negative.
  Tensor as_strided(Shape shape, Shape strides, std::int64_t offset = 0) const;

  /// A row-major copy on `device`. Calls that get only such tensors neither transfer data nor wait for the GPU.
  Tensor to(const Device& device) const;
  /// A row-major copy on the host, of another type if one is given.
  Tensor to_host(std::optional<DType> dtype = std::nullopt) const;

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  std::int64_t size() const;
  /// The GPU that holds the elements, or nothing for host memory.
  const std::optional<Device>& device() const { return device_; }
  /// The first element of a host tensor.
  std::byte* data() const { return data_; }

  /// For the library's own use.
  static Tensor over(std::shared_ptr<core::Buffer> buffer, const Device& device, DType dtype, std::int64_t size);
  const std::shared_ptr<core::Buffer>& buffer() const { return buffer_; }
  std::int64_t buffer_offset() const { return offset_; }

 private:
  DType dtype_ = DType::kF32;
  Shape shape_{0};
  Shape strides_{1};
  std::byte* data_ = nullptr;
  std::optional<Device> device_;
  std::shared_ptr<core::Buffer> buffer_;
  std::int64_t offset_ = 0;  ///< In elements, as is the capacity.
  std::int64_t capacity_ = 0;
};

}  // namespace longfold
