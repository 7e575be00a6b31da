// A safetensors file with a format version, a description in JSON, and checksums. docs/files.md specifies it.
#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "cache/file/disk.h"

namespace longfold::file {

using Json = nlohmann::json;

/// It begins as `DType` does.
enum class Element : std::uint8_t { kF32, kF16, kBF16, kI8, kBool, kU8, kI64 };

constexpr Element element_of(DType dtype) { return static_cast<Element>(dtype); }

struct TensorType {
  Element element;
  Shape shape;

  std::uint64_t bytes() const;
  bool operator==(const TensorType&) const = default;
};

using TensorTypes = std::map<std::string, TensorType>;

/// Where a tensor lies among the data, how much of it has passed, and the checksum of that.
class Stream;

/// Each tensor is written from its start to its end, in any number of pieces, and several may be under way at once.
class Writer {
 public:
  Writer(const std::string& path, TensorTypes types, Json description);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  void write(const std::string& name, std::span<const std::byte> bytes);
  void commit();

 private:
  /// With its length in front. That does not depend on the data, since checksums have a fixed width.
  std::string header() const;
  /// The description with the checksums so far, as text.
  std::string sequence() const;

  Replacement file_;
  TensorTypes types_;
  Json description_;
  std::map<std::string, std::unique_ptr<Stream>> streams_;
  std::uint64_t data_start_ = 0;
};

/// Tensors are read as they were written. Once it is open, every one of `types` is known to lie within the file.
class Reader : public InputFile {
 public:
  explicit Reader(const std::string& path);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  const Json& description() const { return description_; }
  const TensorTypes& types() const { return types_; }
  /// The last piece of a tensor is followed by the test of its checksum.
  void read_next(const std::string& name, std::span<std::byte> bytes);

  /// Takes a whole number from zero to `most` out of the header.
  std::int64_t count(const Json& value, std::string_view name, std::int64_t most) const;

 private:
  Json read_header();
  void read_metadata(const Json& header);
  /// Empties the header as it goes.
  void read_types(Json& header);

  Json description_;
  TensorTypes types_;
  std::map<std::string, std::unique_ptr<Stream>> streams_;
  std::uint64_t data_start_ = 0;
  std::size_t parsing_bytes_ = 0;
};

/// Text from a file, fit for a message: short, in quotes, and in printable ASCII.
std::string quote(const std::string& text);

}  // namespace longfold::file
