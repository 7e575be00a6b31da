// Reads JSON a token at a time, from a text that comes in pieces.
//
// The JSON library cannot do this job. A header may be 64 MiB long and nearly all one string, of which the library
// would hold several copies, and it takes a second over so much text.
#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <span>
#include <vector>

namespace longfold::file {

using Json = nlohmann::json;

/// Why a text cannot be parsed.
enum class Unreadable : std::uint8_t { kInvalid, kTooLarge };

struct UnreadableText : std::exception {
  explicit UnreadableText(Unreadable why) : reason(why) {}

  Unreadable reason;
};

/// Its functions skip white space first, and throw `UnreadableText`.
class JsonReader {
 public:
  /// Returns how much of `piece` it has filled: nothing only at the end of the text.
  using Fill = std::function<std::size_t(std::span<char> piece)>;

  explicit JsonReader(Fill fill);

  /// How many characters it has taken.
  std::uint64_t offset() const { return filled_ - (end_ - next_); }

  /// The first character of the next token, or zero at the end.
  char peek() { return next_ != end_ && *next_ > ' ' ? *next_ : peek_past_space(); }
  bool take(char wanted) {
    if (peek() != wanted) return false;
    ++next_;
    return true;
  }
  void expect(char wanted) {
    if (!take(wanted)) throw UnreadableText(Unreadable::kInvalid);
  }
  void expect_end();

  /// Calls `read_item` for each element of an array, or each member of an object.
  template <typename ReadItem>
  void for_each(char opening, char closing, const ReadItem& read_item) {
    expect(opening);
    if (take(closing)) return;
    for (bool has_more = true; has_more; has_more = take(',')) read_item();
    expect(closing);
  }

  void begin_string();
  /// The next characters of that string, which fill `piece` unless the string ends. An escape of anything but ASCII
  /// gives the byte 0xFF: Longfold writes none, and does not look at what other tools may have added.
  std::size_t read_characters(std::span<char> piece);
  /// A number, `true`, `false` or `null`.
  Json read_word();
  /// Takes any such word, and gives `kNotWhole` unless it is a whole number that is not negative.
  std::uint64_t read_whole_number();
  static constexpr std::uint64_t kNotWhole = ~std::uint64_t{0};

 private:
  bool refill();
  char peek_past_space();
  char next_in_string();
  char next_escaped();

  Fill fill_;
  std::vector<char> buffer_;
  const char* next_ = nullptr;
  const char* end_ = nullptr;
  std::uint64_t filled_ = 0;
  bool is_in_string_ = false;
};

}  // namespace longfold::file
