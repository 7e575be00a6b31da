// Parses the header of a file in bounded memory and time, whatever it holds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cache/file/json_reader.h"
#include "longfold/tensor.h"

namespace longfold::file {

/// Fills `bytes` from this offset in the header.
using ReadHeader = std::function<void(std::uint64_t offset, std::span<std::byte> bytes)>;

/// A string of any length.
struct HashedText {
  std::string start;  ///< As much of it as the parser keeps.
  std::uint64_t hash = 0;
  bool is_printable = true;
};

/// What the header says of a tensor.
struct TensorEntry {
  static constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 56;

  HashedText name;
  bool is_complete = false;  ///< Whether the rest is all there, in whole numbers up to `kMaxElements`.
  std::string dtype;
  Shape shape;  ///< As many axes as the parser keeps.
  std::uint64_t elements = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// A header has two parts that may fill it: the tensors' entries, and their checksums in the description. Those are
/// handed over one by one. All else becomes a tree, of at most 32 MB, which 4,096 layers of the largest kind fit.
/// The functions throw `UnreadableText`.
class HeaderParser {
 public:
  using TakeTensor = std::function<void(const TensorEntry& entry)>;
  using TakeChecksum = std::function<void(const HashedText& name, std::string_view digits)>;

  /// More than fit the longest header together with their checksums.
  static constexpr std::size_t kMaxTensors = 750'000;

  /// It keeps the first `most_kept` characters of a name, and as many axes of a shape.
  HeaderParser(ReadHeader read, std::uint64_t length, std::size_t most_kept);

  /// Returns `__metadata__` or null. The description is left out.
  Json parse_metadata(const TakeTensor& take_tensor);
  /// Once that is done: of the description's text, if there is one.
  std::optional<std::uint64_t> description_checksum() const { return description_checksum_; }
  /// Returns it without its checksums.
  Json parse_description(const TakeChecksum& take_checksum);

 private:
  JsonReader text_from(std::uint64_t offset) const;
  void read_text(JsonReader& json, HashedText& text) const;
  void read_entry(JsonReader& json, TensorEntry& entry);
  template <typename TakeNumber>
  bool read_numbers(JsonReader& json, const TakeNumber& take_number);
  template <typename ReadOwn>
  Json read_object(JsonReader& json, int depth, const ReadOwn& read_own);
  Json read_tree(JsonReader& json, int depth);
  std::string read_string(JsonReader& json);
  void spend(std::size_t bytes);

  ReadHeader read_;
  std::uint64_t length_;
  std::size_t most_kept_;
  std::uint64_t description_offset_ = 0;
  std::optional<std::uint64_t> description_checksum_;
  std::size_t spent_bytes_ = 0;
};

}  // namespace longfold::file
