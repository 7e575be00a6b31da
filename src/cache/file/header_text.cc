#include "cache/file/header_text.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace longfold::file {
namespace {

constexpr std::size_t kPieceBytes = 16 << 10;
constexpr int kMaxIdlePieces = 3;
constexpr std::size_t kRoomToPrepend = 2;

}  // namespace

PiecewiseText::PiecewiseText() : buffer_(kRoomToPrepend + kPieceBytes) {}

void PiecewiseText::prepend(std::string_view characters) {
  gbump(-static_cast<int>(characters.size()));
  std::ranges::copy(characters, gptr());
}

PiecewiseText::int_type PiecewiseText::underflow() {
  if (++idle_pieces_ > kMaxIdlePieces) throw UnreadableText(Unreadable::kTooLarge);
  char* first = &buffer_[kRoomToPrepend];
  const std::string_view piece(first, fill({first, kPieceBytes}));
  if (piece.find('\0') != std::string_view::npos) throw UnreadableText(Unreadable::kInvalid);
  setg(buffer_.data(), first, first + piece.size());
  return piece.empty() ? traits_type::eof() : traits_type::to_int_type(*first);
}

bool HeaderText::take(char wanted) {
  while (sgetc() == ' ' || sgetc() == '\t' || sgetc() == '\n' || sgetc() == '\r') sbumpc();
  return sgetc() == wanted && sbumpc() == wanted;
}

std::size_t HeaderText::fill(std::span<char> piece) {
  piece = piece.first(std::min<std::uint64_t>(piece.size(), end_ - next_));
  read_(next_, std::as_writable_bytes(piece));
  next_ += piece.size();
  return piece.size();
}

std::size_t StringText::fill(std::span<char> piece) {
  std::size_t size = 0;
  while (!has_ended_ && size < piece.size()) {
    source_.note_progress();
    const char character = next();
    has_ended_ = character == '"';
    if (!has_ended_) piece[size++] = character == '\\' ? next_escaped() : character;
  }
  return size;
}

inline char StringText::next() {
  const int_type character = source_.sbumpc();
  if (character < ' ') throw UnreadableText(Unreadable::kInvalid);  // The end of the text is negative.
  return traits_type::to_char_type(character);
}

char StringText::next_escaped() {
  constexpr std::string_view kLetters = R"("\/bfnrt)";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const char letter = next();
  if (const auto* known = std::ranges::find(kLetters, letter); known != kLetters.end()) {
    return kMeanings[known - kLetters.begin()];
  }
  const std::array digits{next(), next(), next(), next()};
  unsigned code = 0x80;
  if (letter != 'u' || std::from_chars(digits.begin(), digits.end(), code, 16).ptr != digits.end() || code >= 0x80) {
    throw UnreadableText(Unreadable::kInvalid);
  }
  return static_cast<char>(code);
}

}  // namespace longfold::file
