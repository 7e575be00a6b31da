#include "cache/file/json_cost.h"

#include <algorithm>
#include <cstdint>

namespace longfold::file {
namespace {

// In bytes of a 64-bit heap.
constexpr std::size_t kContainer = 64;
constexpr std::size_t kString = 48;
constexpr std::size_t kLongestInlineString = 15;
constexpr std::size_t kAllocation = 24;
constexpr std::size_t kMember = 48;   ///< Beside its name.
constexpr std::size_t kElement = 40;  ///< An array is copied as it grows.
/// The parser keeps all that it has read since the last string began, and an error message repeats that, with each
/// control character spelt out.
constexpr std::size_t kCopies = 8;
constexpr std::size_t kSpeltOut = sizeof("<U+0000>");
constexpr std::size_t kMaxDepth = 64;

}  // namespace

JsonCost cost_of(std::string_view text) {
  JsonCost cost{0, text.size()};
  std::size_t depth = 0;
  std::uint64_t is_array = 0;  // A bit for each open container, with the innermost lowest.
  bool is_in_string = false;
  bool is_escaped = false;
  std::size_t kept = 0;
  std::size_t most_kept = 0;
  for (const char c : text) {
    kept += static_cast<unsigned char>(c) < ' ' ? kSpeltOut : 1;
    most_kept = std::max(most_kept, kept);
    if (is_in_string) {
      is_in_string = is_escaped || c != '"';
      is_escaped = !is_escaped && c == '\\';
      if (!is_in_string) cost.bytes += kString + (kept - 1 > kLongestInlineString ? kept + kAllocation : 0);
    } else if (c == '"') {
      is_in_string = true;
      kept = 0;
    } else if (c == '{' || c == '[') {
      cost.bytes += kContainer;
      cost.depth = std::max(cost.depth, ++depth);
      if (depth > kMaxDepth) break;
      is_array = is_array << 1U | (c == '[' ? 1U : 0U);
    } else if ((c == '}' || c == ']') && depth > 0) {
      --depth;
      is_array >>= 1U;
    } else if (c == ':') {
      cost.bytes += kMember;
    } else if (c == ',' && (is_array & 1U) != 0) {
      cost.bytes += kElement;
    }
  }
  cost.bytes += kCopies * most_kept;
  return cost;
}

}  // namespace longfold::file
