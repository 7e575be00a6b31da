#include "cache/file/json_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <utility>

namespace longfold::file {
namespace {

constexpr std::size_t kPieceBytes = 64 << 10;
constexpr std::size_t kMaxWordLength = 32;
/// So many fit 64 bits. A double needs 17, and converting more than 19 may take a hundred times as long.
constexpr std::ptrdiff_t kMaxDigits = 19;

// Escapes are decoded by tables, since a hostile text can make a branch on them go wrong at each of its millions.
constexpr std::ptrdiff_t kCodeDigits = 4;  // After a backslash and `u`.

/// By the letter after a backslash: what it stands for, or zero.
constexpr auto kEscapes = [] {
  constexpr std::string_view kLetters = R"("\/bfnrt)";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  std::array<char, 256> table{};
  for (std::size_t at = 0; at < kLetters.size(); ++at) table.at(kLetters[at]) = kMeanings[at];
  return table;
}();

constexpr unsigned kNoCode = 1 << 16;
constexpr auto kHexDigits = [] {
  std::array<unsigned, 256> table{};
  table.fill(kNoCode);
  for (unsigned digit = 0; digit < 10; ++digit) table.at('0' + digit) = digit;
  for (unsigned letter = 0; letter < 6; ++letter) table.at('a' + letter) = table.at('A' + letter) = 10 + letter;
  return table;
}();

char meaning_of(char letter) { return kEscapes.at(static_cast<unsigned char>(letter)); }

char character_of(std::string_view digits) {
  unsigned code = 0;
  for (const char digit : digits) code = code << 4 | kHexDigits.at(static_cast<unsigned char>(digit));
  if (code >= kNoCode) throw UnreadableText(Unreadable::kInvalid);
  return static_cast<char>(code | (code < 0x80 ? 0 : 0xFF));
}

bool is_space(char c) {
  constexpr std::uint64_t kSpaces = std::uint64_t{1} << ' ' | 1U << '\n' | 1U << '\t' | 1U << '\r';
  const auto code = static_cast<unsigned char>(c);
  return code <= ' ' && (kSpaces >> code & 1) != 0;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_in_word(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || c == '.' || c == '-' || c == '+' || c == 'E';
}

template <typename Number>
bool convert(std::string_view word, Number& number) {
  const char* end = std::to_address(word.end());
  const auto [stop, error] = std::from_chars(std::to_address(word.begin()), end, number);
  return stop == end && error == std::errc();
}

#ifndef __cpp_lib_to_chars
/// LLVM's standard library may have no `from_chars` for floats, and `strtod` goes by the locale.
bool convert(std::string_view word, double& number) {
  const Json parsed = Json::parse(word, nullptr, false);
  if (parsed.is_number()) number = parsed.get<double>();
  return parsed.is_number();
}
#endif

Json value_of(std::string_view word) {
  if (word == "null") return nullptr;
  if (word == "true" || word == "false") return word == "true";
  const std::string_view size = word.substr(word.starts_with('-') ? 1 : 0);
  if (size.empty() || !is_digit(size[0])) throw UnreadableText(Unreadable::kInvalid);
  if (std::uint64_t whole = 0; convert(word, whole)) return whole;
  if (std::int64_t negative = 0; convert(word, negative)) return negative;

  std::ptrdiff_t digits = 0;  // The significant ones.
  for (const char c : size) {
    if (c == 'e' || c == 'E') break;
    if (is_digit(c) && (digits > 0 || c != '0')) ++digits;
  }
  if (digits > kMaxDigits) throw UnreadableText(Unreadable::kTooLarge);
  if (double fraction = 0; convert(word, fraction)) return fraction;
  throw UnreadableText(Unreadable::kInvalid);
}

}  // namespace

JsonReader::JsonReader(Fill fill) : fill_(std::move(fill)), buffer_(kPieceBytes) {}

bool JsonReader::refill() {
  const std::size_t size = fill_(buffer_);
  filled_ += size;
  next_ = buffer_.data();
  end_ = next_ + size;
  return size > 0;
}

char JsonReader::peek_past_space() {
  while (next_ != end_ || refill()) {
    next_ = std::find_if(next_, end_, [](char c) { return !is_space(c); });
    if (next_ != end_) return *next_;
  }
  return 0;
}

void JsonReader::expect_end() {
  peek();
  if (next_ != end_) throw UnreadableText(Unreadable::kInvalid);
}

void JsonReader::begin_string() {
  expect('"');
  is_in_string_ = true;
}

std::size_t JsonReader::read_characters(std::span<char> piece) {
  char* out = piece.data();
  const char* const full = out + piece.size();
  while (is_in_string_ && out != full) {
    // With locals, since a store of a `char` might change any member.
    const char* in = next_;
    for (const char* const stop = in + std::min(end_ - in, full - out); in != stop; ++in) {
      if (*in == '"' || static_cast<unsigned char>(*in) < ' ') break;
      if (*in != '\\') {
        *out++ = *in;
      } else if (stop - in >= 2 && meaning_of(in[1]) != 0) {
        *out++ = meaning_of(*++in);
      } else if (stop - in >= 2 + kCodeDigits && in[1] == 'u') {
        *out++ = character_of({in + 2, kCodeDigits});
        in += 1 + kCodeDigits;
      } else {
        break;
      }
    }
    next_ = in;
    if (out == full) break;
    const char character = next_in_string();
    is_in_string_ = character != '"';
    if (is_in_string_) *out++ = character == '\\' ? next_escaped() : character;
  }
  return out - piece.data();
}

char JsonReader::next_in_string() {
  if ((next_ == end_ && !refill()) || static_cast<unsigned char>(*next_) < ' ') {
    throw UnreadableText(Unreadable::kInvalid);
  }
  return *next_++;
}

char JsonReader::next_escaped() {
  const char letter = next_in_string();
  if (meaning_of(letter) != 0) return meaning_of(letter);
  if (letter != 'u') throw UnreadableText(Unreadable::kInvalid);
  const std::array digits{next_in_string(), next_in_string(), next_in_string(), next_in_string()};
  return character_of({digits.data(), digits.size()});
}

Json JsonReader::read_word() {
  peek();
  std::array<char, kMaxWordLength> word{};
  std::size_t length = 0;
  while ((next_ != end_ || refill()) && is_in_word(*next_)) {
    if (length == word.size()) throw UnreadableText(Unreadable::kTooLarge);
    word.at(length++) = *next_++;
  }
  return value_of({word.data(), length});
}

std::uint64_t JsonReader::read_whole_number() {
  if (is_digit(peek()) && end_ - next_ > kMaxDigits) {  // The usual case needs no copy.
    const char* in = next_;
    std::uint64_t number = 0;
    for (; in - next_ < kMaxDigits && is_digit(*in); ++in) number = 10 * number + (*in - '0');
    if (!is_in_word(*in)) {
      next_ = in;
      return number;
    }
  }
  const Json word = read_word();
  return word.is_number_unsigned() ? word.get<std::uint64_t>() : kNotWhole;
}

}  // namespace longfold::file
