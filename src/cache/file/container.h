// A safetensors file with a format version, a description in JSON, and checksums. docs/files.md specifies it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/file/checksum.h"
#include "cache/file/disk.h"
#include "cache/file/header_parser.h"

namespace longfold::file {

constexpr std::string_view kExtraPrefix = "extras.";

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

/// A tensor in a file, which passes in pieces.
struct StoredTensor {
  /// Returns the checksum after the last piece.
  std::optional<std::uint64_t> pass(std::span<const std::byte> bytes);

  TensorType type;
  std::uint64_t begin = 0;  ///< Among the data.
  std::uint64_t passed = 0;
  std::uint64_t checksum = 0;
  Checksum so_far;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Each tensor is written from its start to its end, in any number of pieces, and several may be under way at once.
class Writer {
 public:
  Writer(const std::string& path, const TensorTypes& types, Json description);

  void write(const std::string& name, std::span<const std::byte> bytes);
  void commit();

 private:
  /// With its length in front. That does not depend on the data, since checksums have a fixed width.
  std::string header() const;

  Replacement file_;
  Json description_;
  StoredTensors tensors_;
  std::uint64_t data_start_ = 0;
};

/// Tensors are read as they were written. Once it is open, every one of `tensors` is known to lie within the file.
///
/// A header can name 700,000 extras, or one whose name or shape is megabytes long. So until a file has passed every
/// check, the reader keeps only a few numbers for each extra.
class Reader : public InputFile {
 public:
  explicit Reader(const std::string& path);

  int version() const { return version_; }
  /// Without its checksums. It may be large, so its reader may remove what it is done with.
  Json& description() { return description_; }
  const Json& description() const { return description_; }
  /// Without the extras.
  const StoredTensors& tensors() const { return tensors_; }
  /// The last piece of a tensor is followed by the test of its checksum.
  void read_next(const std::string& name, std::span<std::byte> bytes);
  /// Tests their checksums, in little memory.
  void check_extras() const;
  /// Once that is done: by their names without `kExtraPrefix`.
  std::map<std::string, Tensor> read_extras() const;

  /// Takes a whole number from zero to `most` out of the header.
  std::int64_t count(const Json& value, std::string_view name, std::int64_t most) const;

 private:
  /// Of any tensor.
  struct Placement {
    std::uint64_t name_hash;
    std::uint64_t begin;
    std::uint64_t bytes : 63;
    std::uint64_t is_extra : 1;
    std::uint64_t checksum;
  };

  HeaderParser header_parser(std::size_t most_kept) const;
  void read_header();
  Element check_entry(const TensorEntry& entry) const;
  void add_tensor(const TensorEntry& entry);
  void read_version(const Json& metadata);
  void read_description(HeaderParser& parser, const Json& metadata);
  void check_offsets();

  int version_ = 0;
  Json description_;
  StoredTensors tensors_;
  std::vector<Placement> placements_;  ///< In the order of the data, once the file is open.
  std::uint64_t data_start_ = 0;
};

/// Text from a file, fit for a message: short, in quotes, and in printable ASCII.
std::string quote(const std::string& text);

}  // namespace longfold::file
