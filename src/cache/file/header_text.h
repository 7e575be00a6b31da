// The text of a file's header, a small piece at a time. It may be 64 MiB long, and the description is most of that as
// one JSON string, of which the JSON library would hold several copies. So that string is taken out of the library's
// way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <span>
#include <streambuf>
#include <string_view>
#include <vector>

namespace longfold::file {

/// Why a text cannot be parsed.
enum class Unreadable : std::uint8_t { kInvalid, kTooLarge };

struct UnreadableText : std::exception {
  explicit UnreadableText(Unreadable why) : reason(why) {}

  Unreadable reason;
};

/// Fills `bytes` from this offset in the header.
using ReadHeader = std::function<void(std::uint64_t offset, std::span<std::byte> bytes)>;

/// It throws `UnreadableText` at a zero byte, which the JSON library would take for the end.
class PiecewiseText : public std::streambuf {
 public:
  /// The JSON library keeps all that it has read since the last string or number, and copies that into its errors. So
  /// reading throws unless this is called at least every 32 KiB.
  void note_progress() { idle_pieces_ = 0; }
  /// Puts up to two characters in front of the rest.
  void prepend(std::string_view characters);

 protected:
  PiecewiseText();
  /// Returns how much of `piece` it has filled: nothing only at the end.
  virtual std::size_t fill(std::span<char> piece) = 0;

 private:
  int_type underflow() final;

  std::vector<char> buffer_;
  int idle_pieces_ = 0;
};

class HeaderText final : public PiecewiseText {
 public:
  HeaderText(const ReadHeader& read, std::uint64_t first, std::uint64_t end) : read_(read), next_(first), end_(end) {}

  std::uint64_t offset() const { return next_ - (egptr() - gptr()); }
  /// Skips white space, and takes the next character if it is this one.
  bool take(char wanted);

 private:
  std::size_t fill(std::span<char> piece) override;

  const ReadHeader& read_;
  std::uint64_t next_;
  std::uint64_t end_;
};

/// The characters of a JSON string whose opening quote was just taken from `source`. Only ASCII may be escaped in it.
class StringText final : public PiecewiseText {
 public:
  explicit StringText(PiecewiseText& source) : source_(source) {}

  std::size_t fill(std::span<char> piece) override;

 private:
  inline char next();
  char next_escaped();

  PiecewiseText& source_;
  bool has_ended_ = false;
};

}  // namespace longfold::file
