// A shader is a header of constants and some of the embedded .wgsl files.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format.h"

namespace longfold::webgpu {

/// The text of a file under wgsl/, such as "ops/attend.wgsl". The build generates its definition.
std::string_view wgsl_file(std::string_view path);

class Shader {
 public:
  /// After `params` and `tables` come `reads` read-only storage bindings, then `writes` writable ones.
  Shader(std::string_view operation, int reads, int writes);

  /// A second group binds two lists of up to `slabs` buffers: keys and values, or sources and writable pages.
  Shader& bind_slabs(std::size_t slabs, bool writes_pages);
  /// Leaves out the binding of `tables`, to make room for an eighth buffer.
  Shader& without_tables();
  Shader& include(std::string_view path);
  Shader& begin_with(std::string_view directive);
  template <typename T>
  Shader& define(std::string_view name, const T& value) {
    return define_as(name, literal(value));
  }
  /// The constants of a quantized side's layout and grids, with offsets in units of `unit_bytes`. Those that differ
  /// between stages are pairs.
  Shader& define_quantizer(const std::string& prefix, const core::SideFormat& format, std::size_t unit_bytes);
  /// The same for the gains of quantized keys.
  Shader& define_gains(const std::string& prefix, const core::SideFormat& keys, std::size_t unit_bytes);

  std::string_view operation() const { return operation_; }
  int reads() const { return reads_; }
  int writes() const { return writes_; }
  std::size_t slabs() const { return slabs_; }
  bool writes_pages() const { return writes_pages_; }
  bool has_tables() const { return has_tables_; }
  std::string source() const;

 private:
  static std::string literal(bool value) { return value ? "true" : "false"; }
  static std::string literal(float value);
  template <typename T>
    requires std::integral<T> || std::is_enum_v<T>
  static std::string literal(T value) {
    return std::to_string(static_cast<std::uint32_t>(value)) + "u";
  }
  template <typename T>
  static std::string literal(const std::vector<T>& values) {
    std::string list = values.size() == 2 ? "vec2(" : "array(";
    for (const T value : values) list += literal(value) + ",";
    return list + ")";
  }
  Shader& define_as(std::string_view name, const std::string& value);

  std::string_view operation_;
  int reads_;
  int writes_;
  std::size_t slabs_ = 0;
  bool writes_pages_ = false;
  bool has_tables_ = true;
  std::string header_;
  std::vector<std::string_view> files_;
};

}  // namespace longfold::webgpu
