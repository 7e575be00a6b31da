// Parses the header of a file in bounded memory and time, whatever it holds.
#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "cache/file/header_text.h"

namespace longfold::file {

using Json = nlohmann::json;

/// Its functions throw `UnreadableText`. What they may take in all suffices for 4,096 layers of the largest kind.
class HeaderParser {
 public:
  using TakeTensor = std::function<void(const std::string& name, const Json& entry)>;

  HeaderParser(ReadHeader read, std::uint64_t length) : read_(std::move(read)), length_(length) {}

  /// Hands over each tensor's entry as it comes, and returns `__metadata__` or null. The description is left out.
  Json parse_metadata(const TakeTensor& take_tensor);
  /// Once that is done: of the description's text, if there is one.
  std::optional<std::uint64_t> description_checksum() const { return description_checksum_; }
  Json parse_description();

 private:
  class TreeBuilder;
  class HeaderBuilder;

  ReadHeader read_;
  std::uint64_t length_;
  std::uint64_t description_offset_ = 0;
  std::optional<std::uint64_t> description_checksum_;
  std::size_t spent_bytes_ = 0;
  std::size_t value_count_ = 0;
  std::size_t fraction_count_ = 0;
};

}  // namespace longfold::file
