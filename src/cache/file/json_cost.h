// What it would take to parse a text as JSON, found before any of it is parsed.
#pragma once

#include <cstddef>
#include <string_view>

namespace longfold::file {

struct JsonCost {
  std::size_t depth = 0;
  /// Of the text, of nlohmann-json's tree for it, and of the parser's buffers and error message. It holds for any text.
  std::size_t bytes = 0;
};

/// It stops once the depth passes 64.
JsonCost cost_of(std::string_view text);

}  // namespace longfold::file
