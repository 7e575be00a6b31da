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

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_in_word(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || c == '.' || c == '-' || c == '+' || c == 'E';
}

template <typename Number, typename... Base>
bool convert(std::string_view word, Number& number, Base... base) {
  const char* end = std::to_address(word.end());
  const auto [stop, error] = std::from_chars(std::to_address(word.begin()), end, number, base...);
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
    next_ = std::find_if(next_, end_, [](char c) { return c != ' ' && c != '\n' && c != '\t' && c != '\r'; });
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
      if (*in == '\\') {
        if (stop - in < 2 || (in[1] != '"' && in[1] != '\\')) break;
        ++in;
      }
      *out++ = *in;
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
  constexpr std::string_view kLetters = R"("\/bfnrt)";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const char letter = next_in_string();
  if (const auto known = std::ranges::find(kLetters, letter) - kLetters.begin(); known < std::ssize(kLetters)) {
    return kMeanings[known];
  }
  const std::array digits{next_in_string(), next_in_string(), next_in_string(), next_in_string()};
  unsigned code = 0;
  if (letter != 'u' || !convert({digits.data(), digits.size()}, code, 16)) throw UnreadableText(Unreadable::kInvalid);
  return code < 0x80 ? static_cast<char>(code) : '\xFF';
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
