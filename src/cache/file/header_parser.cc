#include "cache/file/header_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cache/file/checksum.h"

namespace longfold::file {
namespace {

constexpr std::size_t kMaxTreeBytes = 32'000'000;
constexpr int kMaxDepth = 8;
// These two keep the room small that an array or a string takes while it grows.
constexpr std::size_t kMaxArrayElements = 4096;
constexpr std::size_t kMaxStringLength = 32 << 10;
constexpr int kMaxFields = 8;  // Of a tensor's entry.

// What the parts of a tree take of a 64-bit heap.
constexpr std::size_t kValueBytes = sizeof(Json);
constexpr std::size_t kMemberBytes = 96;
/// An object, an array or a string, without its contents.
constexpr std::size_t kBoxBytes = 64;

void limit(bool holds) {
  if (!holds) throw UnreadableText(Unreadable::kTooLarge);
}

/// Hands over a string in pieces, and tells of each whether it is the last.
template <typename TakePiece>
void read_pieces(JsonReader& json, const TakePiece& take_piece) {
  std::array<char, 1024> piece;  // NOLINT(cppcoreguidelines-pro-type-member-init): most strings fill a few bytes of it.
  json.begin_string();
  for (bool is_last = false; !is_last;) {
    const std::size_t size = json.read_characters(piece);
    is_last = size < piece.size();
    take_piece(std::string_view(piece.data(), size), is_last);
  }
}

/// One that is not kept, so it is not counted either.
void read_short_string(JsonReader& json, std::string& text) {
  text.clear();
  read_pieces(json,
              [&](std::string_view piece, bool /*is_last*/) { limit(text.append(piece).size() <= kMaxStringLength); });
}

}  // namespace

HeaderParser::HeaderParser(ReadHeader read, std::uint64_t length, std::size_t most_kept)
    : read_(std::move(read)), length_(length), most_kept_(most_kept) {}

Json HeaderParser::parse_metadata(const TakeTensor& take_tensor) {
  JsonReader json = text_from(0);
  const auto skip_description = [&](const std::string& key) {
    if (key != "sequence" || json.peek() != '"') return false;
    description_offset_ = json.offset();
    Checksum checksum;
    read_pieces(json, [&](std::string_view piece, bool /*is_last*/) { checksum.add(std::as_bytes(std::span(piece))); });
    description_checksum_ = checksum.finish();
    return true;
  };

  Json metadata;
  TensorEntry entry;
  std::size_t count = 0;
  json.for_each('{', '}', [&] {
    limit(count++ <= kMaxTensors);
    read_text(json, entry.name);
    json.expect(':');
    if (entry.name.start == "__metadata__") {
      metadata = json.peek() == '{' ? read_object(json, 1, skip_description) : read_tree(json, 1);
    } else {
      read_entry(json, entry);
      take_tensor(entry);
    }
  });
  json.expect_end();
  return metadata;
}

Json HeaderParser::parse_description(const TakeChecksum& take_checksum) {
  JsonReader header = text_from(description_offset_);
  header.begin_string();
  JsonReader json([&](std::span<char> piece) { return header.read_characters(piece); });
  HashedText name;
  std::string digits;
  Json description = read_object(json, 0, [&](const std::string& key) {
    if (key != "checksums") return false;
    json.for_each('{', '}', [&] {
      read_text(json, name);
      json.expect(':');
      read_short_string(json, digits);
      take_checksum(name, digits);
    });
    return true;
  });
  json.expect_end();
  return description;
}

JsonReader HeaderParser::text_from(std::uint64_t offset) const {
  return JsonReader([this, offset](std::span<char> piece) mutable {
    piece = piece.first(std::min<std::uint64_t>(piece.size(), length_ - offset));
    read_(std::exchange(offset, offset + piece.size()), std::as_writable_bytes(piece));
    return piece.size();
  });
}

void HeaderParser::read_text(JsonReader& json, HashedText& text) const {
  text.start.clear();
  Checksum checksum;
  unsigned char unprintable = 0;
  read_pieces(json, [&](std::string_view piece, bool is_last) {
    text.start.append(piece.substr(0, most_kept_ - text.start.size()));
    for (const char c : piece) unprintable |= static_cast<unsigned char>(c < ' ' || c > '~');
    if (is_last) {
      text.hash = checksum.finish(std::as_bytes(std::span(piece)));
    } else {
      checksum.add(std::as_bytes(std::span(piece)));
    }
  });
  text.is_printable = unprintable == 0;
}

void HeaderParser::read_entry(JsonReader& json, TensorEntry& entry) {
  entry.is_complete = false;
  if (json.peek() != '{') {
    read_tree(json, 1);
    return;
  }
  bool has_dtype = false;
  bool has_shape = false;
  bool has_offsets = false;
  int fields = 0;
  std::string key;
  json.for_each('{', '}', [&] {
    limit(++fields <= kMaxFields);
    read_short_string(json, key);
    json.expect(':');
    if (key == "dtype" && json.peek() == '"') {
      read_short_string(json, entry.dtype);
      has_dtype = true;
    } else if (key == "shape") {
      entry.shape.clear();
      std::uint64_t product = 1;  // Of the axes that are not empty.
      bool is_empty = false;
      has_shape = read_numbers(json, [&](std::uint64_t size) {
        if (entry.shape.size() < most_kept_) entry.shape.push_back(static_cast<std::int64_t>(size));
        is_empty = is_empty || size == 0;
        return size <= 1 || (!__builtin_mul_overflow(product, size, &product) && product <= TensorEntry::kMaxElements);
      });
      entry.elements = is_empty ? 0 : product;
    } else if (key == "data_offsets") {
      std::size_t count = 0;
      has_offsets = read_numbers(json, [&](std::uint64_t offset) {
        (count++ == 0 ? entry.begin : entry.end) = offset;
        return offset <= TensorEntry::kMaxElements;
      });
      has_offsets = has_offsets && count == 2;
    } else {
      read_tree(json, 2);
    }
  });
  entry.is_complete = has_dtype && has_shape && has_offsets;
}

/// Takes any value, and tells whether it is an array of whole numbers that `take_number` accepts.
template <typename TakeNumber>
bool HeaderParser::read_numbers(JsonReader& json, const TakeNumber& take_number) {
  if (json.peek() != '[') {
    read_tree(json, 2);
    return false;
  }
  bool is_sound = true;
  json.for_each('[', ']', [&] {
    if (const char first = json.peek(); is_sound && first >= '0' && first <= '9') {
      is_sound = take_number(json.read_whole_number());
    } else {
      is_sound = false;
      read_tree(json, 3);
    }
  });
  return is_sound;
}

/// `read_own` may read the value of a key itself, and then returns true.
template <typename ReadOwn>
Json HeaderParser::read_object(JsonReader& json, int depth, const ReadOwn& read_own) {
  Json object = Json::object();
  json.for_each('{', '}', [&] {
    spend(kMemberBytes);
    const std::string key = read_string(json);
    json.expect(':');
    if (!read_own(key)) object[key] = read_tree(json, depth + 1);
  });
  return object;
}

Json HeaderParser::read_tree(JsonReader& json, int depth) {
  const char first = json.peek();
  spend(kValueBytes);
  if (first != '{' && first != '[' && first != '"') return json.read_word();
  spend(kBoxBytes);
  if (first == '"') return read_string(json);
  limit(depth < kMaxDepth);
  if (first == '{') return read_object(json, depth, [](const std::string& /*key*/) { return false; });
  Json::array_t array;
  json.for_each('[', ']', [&] {
    limit(array.size() < kMaxArrayElements);
    array.push_back(read_tree(json, depth + 1));
  });
  array.shrink_to_fit();
  return array;
}

std::string HeaderParser::read_string(JsonReader& json) {
  std::string text;
  read_short_string(json, text);
  text.shrink_to_fit();
  spend(text.size() <= std::string().capacity() ? 0 : text.size() + 24);
  return text;
}

void HeaderParser::spend(std::size_t bytes) {
  spent_bytes_ += bytes;
  limit(spent_bytes_ <= kMaxTreeBytes);
}

}  // namespace longfold::file
