#include "cache/file/header_parser.h"

#include <array>
#include <istream>
#include <utility>
#include <vector>

#include "cache/file/checksum.h"

namespace longfold::file {
namespace {

constexpr std::size_t kMaxBytes = 66'000'000;
constexpr std::size_t kMaxValues = 2'500'000;
/// Numbers with a fraction are slow to convert, and the slower the longer they are.
constexpr std::size_t kMaxFractions = 1'200'000;
constexpr std::size_t kMaxFractionLength = 32;
constexpr std::size_t kMaxDepth = 8;
constexpr std::size_t kMaxElements = 4096;

// What the parts of a tree take of a 64-bit heap.
constexpr std::size_t kValueBytes = sizeof(Json);
constexpr std::size_t kMemberBytes = 96;
/// An object, an array or a string, without its contents.
constexpr std::size_t kBoxBytes = 64;
/// The reader's own record of a tensor, without its name and its sizes.
constexpr std::size_t kTensorBytes = 160;

std::size_t bytes_of(const std::string& text) { return text.size() <= std::string().capacity() ? 0 : text.size() + 24; }

}  // namespace

/// Takes the events of the JSON library's SAX interface.
class HeaderParser::TreeBuilder : public Json::json_sax_t {
 public:
  TreeBuilder(HeaderParser& parser, PiecewiseText& text) : parser_(parser), text_(text) {}

  Json build() {
    std::istream stream(&text_);
    Json::json_sax_t* events = this;
    if (!Json::sax_parse(stream, events) || !root_.is_object()) throw UnreadableText(Unreadable::kInvalid);
    return std::move(root_);
  }

  bool null() final { return add(nullptr); }
  bool boolean(bool value) final { return add(value); }
  bool number_integer(number_integer_t value) final { return add_token(value); }
  bool number_unsigned(number_unsigned_t value) final { return add_token(value); }
  bool number_float(number_float_t value, const string_t& digits) final {
    if (++parser_.fraction_count_ > kMaxFractions || digits.size() > kMaxFractionLength) {
      throw UnreadableText(Unreadable::kTooLarge);
    }
    return add_token(value);
  }
  bool string(string_t& value) final { return add_token(value, kBoxBytes + bytes_of(value)); }
  bool binary(binary_t& /*value*/) final { return false; }
  bool start_object(std::size_t /*size*/) final { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) final { return open(Json::array()); }
  bool key(string_t& name) override {
    text_.note_progress();
    spend(kMemberBytes + bytes_of(name));
    member_ = &(*open_.back())[name];
    return true;
  }
  bool end_object() override {
    open_.pop_back();
    return true;
  }
  bool end_array() final {
    open_.back()->get_ref<Json::array_t&>().shrink_to_fit();
    open_.pop_back();
    return true;
  }
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Json::exception& /*error*/) final {
    return false;
  }

 protected:
  void spend(std::size_t bytes) {
    parser_.spent_bytes_ += bytes;
    if (parser_.spent_bytes_ > kMaxBytes) throw UnreadableText(Unreadable::kTooLarge);
  }

  HeaderParser& parser_;
  Json root_;
  std::vector<Json*> open_;

 private:
  Json& place(Json value, std::size_t bytes) {
    spend(kValueBytes + bytes);
    const bool is_element = !open_.empty() && open_.back()->is_array();
    if (++parser_.value_count_ > kMaxValues || (is_element && open_.back()->size() == kMaxElements)) {
      throw UnreadableText(Unreadable::kTooLarge);
    }
    return (is_element ? open_.back()->emplace_back() : *member_) = std::move(value);
  }
  bool add(Json value, std::size_t bytes = 0) {
    place(std::move(value), bytes);
    return true;
  }
  bool add_token(Json value, std::size_t bytes = 0) {
    text_.note_progress();
    return add(std::move(value), bytes);
  }
  bool open(Json container) {
    if (open_.size() == kMaxDepth) throw UnreadableText(Unreadable::kTooLarge);
    open_.push_back(&place(std::move(container), kBoxBytes));
    return true;
  }

  PiecewiseText& text_;
  Json* member_ = &root_;  ///< Where the next value goes, unless that is in an array.
};

/// Keeps neither the tensors' entries nor the description in its tree.
class HeaderParser::HeaderBuilder final : public TreeBuilder {
 public:
  HeaderBuilder(HeaderParser& parser, HeaderText& text, const TakeTensor& take_tensor)
      : TreeBuilder(parser, text), header_(text), take_tensor_(take_tensor) {}

  bool key(string_t& name) override {
    if (open_.size() == 1) {
      hand_over_tensor();
      name_ = name;
      spent_before_ = parser_.spent_bytes_;
    } else if (open_.size() == 2 && name_ == kMetadata && name == "sequence") {
      skip_description();
    }
    return TreeBuilder::key(name);
  }
  bool end_object() override {
    if (open_.size() == 1) hand_over_tensor();
    return TreeBuilder::end_object();
  }

  static constexpr const char* kMetadata = "__metadata__";

 private:
  void hand_over_tensor() {
    const auto entry = root_.find(name_);
    if (name_ == kMetadata || entry == root_.end()) return;
    take_tensor_(name_, *entry);
    const std::size_t axes = entry->contains("shape") ? entry->at("shape").size() : 0;
    root_.erase(entry);
    parser_.spent_bytes_ = spent_before_;
    spend(kTensorBytes + bytes_of(name_) + axes * sizeof(std::int64_t));
  }

  /// The library has read up to the key's closing quote. If a string follows, it gets a zero in place of that.
  void skip_description() {
    if (parser_.description_checksum_ || !header_.take(':')) throw UnreadableText(Unreadable::kInvalid);
    if (!header_.take('"')) {
      header_.prepend(":");
      return;
    }
    parser_.description_offset_ = header_.offset();
    StringText description(header_);
    Checksum checksum;
    std::array<char, 4096> piece{};
    while (const std::size_t size = description.fill(piece)) checksum.add(std::as_bytes(std::span(piece).first(size)));
    parser_.description_checksum_ = checksum.finish();
    header_.prepend(":0");
  }

  HeaderText& header_;
  const TakeTensor& take_tensor_;
  std::string name_;  ///< Of the header's member that is under way.
  std::size_t spent_before_ = 0;
};

Json HeaderParser::parse_metadata(const TakeTensor& take_tensor) {
  HeaderText text(read_, 0, length_);
  return std::move(HeaderBuilder(*this, text, take_tensor).build()[HeaderBuilder::kMetadata]);
}

Json HeaderParser::parse_description() {
  HeaderText header(read_, description_offset_, length_);
  StringText text(header);
  return TreeBuilder(*this, text).build();
}

}  // namespace longfold::file
