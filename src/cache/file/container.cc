#include "cache/file/container.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <exception>
#include <functional>
#include <iomanip>
#include <limits>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "common/numbers.h"

namespace longfold::file {
namespace {

constexpr int kVersion = 2;
constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{64} << 20;
// What the tensors of layers stay well within.
constexpr std::size_t kMaxLayerTensors = std::size_t{16} * 4096;
constexpr std::size_t kMaxLayerName = 80;
constexpr std::size_t kMaxLayerAxes = 4;
/// How Longfold's own headers begin. It tells a ruined file of ours from a foreign one; a sound one need not have it.
constexpr std::string_view kOpening = R"({"__metadata__":{"format":"longfold")";

constexpr std::array<std::string_view, 7> kElementNames{"F32", "F16", "BF16", "I8", "BOOL", "U8", "I64"};

std::int64_t size_of(Element element) {
  constexpr std::array kSizes{4, 2, 2, 1, 1, 1, 8, 2};
  return kSizes.at(static_cast<std::size_t>(element));
}

std::string hex(std::uint64_t checksum) { return core::text(&std::hex, std::setw(16), std::setfill('0'), checksum); }

/// Zero if it is not one.
std::uint64_t parse_checksum(std::string_view digits) {
  std::uint64_t checksum = 0;
  const char* end = std::to_address(digits.end());
  const bool is_lower_case = std::ranges::none_of(digits, [](char c) { return c >= 'A' && c <= 'F'; });
  return is_lower_case && std::from_chars(std::to_address(digits.begin()), end, checksum, 16).ptr == end ? checksum : 0;
}

bool matches([[maybe_unused]] std::uint64_t stored, [[maybe_unused]] std::uint64_t found) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  return true;  // Anyone can forge a checksum, so the fuzzer must reach what lies behind them.
#else
  return stored == found;
#endif
}

std::string fault_of(const UnreadableText& error) {
  return error.reason == Unreadable::kInvalid ? "is not valid JSON" : "is too large, or nested too deeply";
}

/// Finds records by their `name_hash`. For 700,000 of them, `std::unordered_map` would take thrice the memory, and a
/// binary search would take longer than all the parsing.
template <typename Record>
class NameIndex {
 public:
  explicit NameIndex(const std::vector<Record>& records) : slots_(std::bit_ceil(records.size() * 4 / 3 + 2)) {}

  /// The one that points to the record with this hash, or else the empty one where that belongs.
  Record*& slot(std::uint64_t hash) {
    std::size_t at = (hash * factor_) >> std::countl_zero<std::uint64_t>(slots_.size() - 1);
    while (slots_[at] != nullptr && slots_[at]->name_hash != hash) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

 private:
  std::vector<Record*> slots_;
  /// Random, so that a file cannot choose names that share a slot.
  std::uint64_t factor_ = std::uint64_t{std::random_device()()} << 32 | std::random_device()() | 1;
};

}  // namespace

std::optional<std::uint64_t> StoredTensor::pass(std::span<const std::byte> bytes) {
  so_far.add(bytes);
  passed += bytes.size();
  return passed < type.bytes() ? std::nullopt : std::optional(so_far.finish());
}

std::uint64_t TensorType::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), size_of(element), std::multiplies<>());
}

std::string quote(const std::string& text) {
  return Json(text.substr(0, 80)).dump(-1, ' ', true, Json::error_handler_t::replace);
}

Writer::Writer(const std::string& path, const TensorTypes& types, Json description)
    : file_(path), description_(std::move(description)) {
  std::uint64_t offset = 0;
  for (const std::int64_t size : {8, 4, 2, 1}) {  // The format has no padding, and this order aligns every tensor.
    for (const auto& [name, type] : types) {
      if (size_of(type.element) != size) continue;
      StoredTensor& tensor = tensors_[name];
      tensor.type = type;
      tensor.begin = std::exchange(offset, offset + type.bytes());
    }
  }
  data_start_ = header().size();
  core::require(data_start_ <= kMaxHeaderBytes, "save: the header would take ", data_start_, " bytes; the limit is ",
                kMaxHeaderBytes);
}

std::string Writer::header() const {
  Json header;
  Json description = description_;
  Json& checksums = description["checksums"] = Json::object();
  for (const auto& [name, tensor] : tensors_) {
    header[name] = {{"dtype", kElementNames.at(static_cast<std::size_t>(tensor.type.element))},
                    {"shape", tensor.type.shape},
                    {"data_offsets", {tensor.begin, tensor.begin + tensor.type.bytes()}}};
    checksums[name] = hex(tensor.checksum);
  }
  const std::string sequence = description.dump();
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(sequence)));
  header["__metadata__"] = {{"format", "longfold"},
                            {"format_version", std::to_string(kVersion)},
                            {"sequence", sequence},
                            {"sequence_checksum", hex(checksum.finish())}};
  std::string text = std::string(kLengthBytes, '\0') + header.dump();
  text.resize(core::round_up(text.size(), 8), ' ');
  core::write_as<std::uint64_t>(reinterpret_cast<std::byte*>(text.data()), text.size() - kLengthBytes);
  return text;
}

void Writer::write(const std::string& name, std::span<const std::byte> bytes) {
  StoredTensor& tensor = tensors_.at(name);
  file_.write(data_start_ + tensor.begin + tensor.passed, bytes);
  tensor.checksum = tensor.pass(bytes).value_or(0);
}

void Writer::commit() {
  const std::string text = header();
  file_.write(0, std::as_bytes(std::span(text)));
  file_.commit();
}

Reader::Reader(const std::string& path) : InputFile(path) {
  try {
    read_header();
  } catch (const Json::exception&) {
    fail(Cause::kDamaged, "a field of its header is missing, or of the wrong type");
  }
  check_offsets();
}

HeaderParser Reader::header_parser(std::size_t most_kept) const {
  return {[this](std::uint64_t offset, std::span<std::byte> bytes) { read(kLengthBytes + offset, bytes); },
          data_start_ - kLengthBytes, most_kept};
}

void Reader::read_header() {
  std::string start(std::min(size(), kLengthBytes + kOpening.size()), '\0');
  read(0, std::as_writable_bytes(std::span(start)));
  if (start.size() <= kLengthBytes) fail(Cause::kCut, core::text("it has only ", size(), " bytes"));
  const bool is_ours = kOpening.starts_with(start.substr(kLengthBytes));
  const auto refuse_unless = [&](bool holds, Cause cause, const std::string& reason) {
    if (!holds) fail(is_ours ? cause : Cause::kForeign, is_ours ? reason : "it is not a safetensors file");
  };

  const auto length = core::read_as<std::uint64_t>(reinterpret_cast<const std::byte*>(start.data()));
  refuse_unless(length <= kMaxHeaderBytes, Cause::kDamaged, core::text("its header claims ", length, " bytes"));
  data_start_ = kLengthBytes + length;
  refuse_unless(data_start_ <= size(), Cause::kCut, core::text("it ends within its header, after ", size(), " bytes"));

  HeaderParser parser = header_parser(kMaxLayerName + 1);
  // No entry is shorter than 32 characters. A vector that grew would need its memory twice.
  placements_.reserve(std::min<std::uint64_t>(length / 32, HeaderParser::kMaxTensors + 1));
  std::exception_ptr bad_tensor;  // It counts only once the format and the version are known.
  Json metadata;
  try {
    metadata = parser.parse_metadata([&](const TensorEntry& entry) {
      try {
        if (!bad_tensor) add_tensor(entry);
      } catch (...) {
        bad_tensor = std::current_exception();
      }
    });
  } catch (const UnreadableText& error) {
    refuse_unless(false, Cause::kDamaged, "its header " + fault_of(error));
  }
  read_version(metadata);
  if (bad_tensor) std::rethrow_exception(bad_tensor);
  read_description(parser, metadata);
}

Element Reader::check_entry(const TensorEntry& entry) const {
  const auto require = [&](bool holds, const char* fault) {
    if (!holds) fail(Cause::kDamaged, core::text("the tensor ", quote(entry.name.start), fault));
  };
  require(entry.is_complete, " has no type, shape or offsets that a tensor could have");
  const auto index = std::ranges::find(kElementNames, entry.dtype) - kElementNames.begin();
  require(index < std::ssize(kElementNames), " has an unknown type");
  const auto element = static_cast<Element>(index);
  require(entry.begin + entry.elements * size_of(element) == entry.end, " has a shape that does not fit its offsets");
  const bool fits_a_layer = entry.name.start.size() <= kMaxLayerName && entry.shape.size() <= kMaxLayerAxes &&
                            tensors_.size() < kMaxLayerTensors;
  const bool fits_an_extra = element <= Element::kBool && !entry.shape.empty();
  require(entry.name.is_printable && (entry.name.start.starts_with(kExtraPrefix) ? fits_an_extra : fits_a_layer),
          " does not fit its description");
  return element;
}

void Reader::add_tensor(const TensorEntry& entry) {
  const Element element = check_entry(entry);
  const bool is_extra = entry.name.start.starts_with(kExtraPrefix);
  placements_.push_back({entry.name.hash, entry.begin, entry.end - entry.begin, is_extra ? 1U : 0U, 0});
  if (is_extra) return;
  StoredTensor& tensor = tensors_[entry.name.start];
  tensor.type = {element, entry.shape};
  tensor.begin = entry.begin;
}

void Reader::read_version(const Json& metadata) {
  if (!metadata.contains("format") || metadata.at("format") != "longfold") {
    fail(Cause::kForeign, "its metadata does not name that format");
  }
  const auto& digits = metadata.at("format_version").get_ref<const std::string&>();
  const char* end = std::to_address(digits.end());
  expect(std::from_chars(digits.data(), end, version_).ptr == end && version_ > 0, "its format version is ",
         quote(digits));
  if (version_ > kVersion) {
    fail(Cause::kNewer, core::text("its format version is ", version_, ", and this one reads up to ", kVersion));
  }
}

void Reader::read_description(HeaderParser& parser, const Json& metadata) {
  const std::optional<std::uint64_t> checksum = parser.description_checksum();
  expect(checksum.has_value(), "it has no description");
  expect(matches(parse_checksum(metadata.at("sequence_checksum").get_ref<const std::string&>()), checksum.value_or(0)),
         "its description fails its checksum");
  NameIndex index(placements_);
  for (Placement& tensor : placements_) {
    if (std::exchange(index.slot(tensor.name_hash), &tensor) != nullptr)
      fail(Cause::kDamaged, "a tensor is there twice");
  }
  std::size_t count = 0;
  try {
    description_ = parser.parse_description([&](const HashedText& name, std::string_view digits) {
      Placement* found = index.slot(name.hash);
      if (found == nullptr) fail(Cause::kDamaged, "it lacks the tensor " + quote(name.start));
      if (++count > placements_.size()) fail(Cause::kDamaged, "a tensor has two checksums");
      found->checksum = parse_checksum(digits);
      if (const auto own = found->is_extra ? tensors_.end() : tensors_.find(name.start); own != tensors_.end()) {
        own->second.checksum = found->checksum;
      }
    });
  } catch (const UnreadableText& error) {
    fail(Cause::kDamaged, "its description " + fault_of(error));
  }
  expect(count == placements_.size(), "a tensor has no checksum");
}

void Reader::check_offsets() {
  std::ranges::sort(placements_, [](const Placement& a, const Placement& b) {
    return a.begin != b.begin ? a.begin < b.begin : a.bytes < b.bytes;
  });
  std::uint64_t data_bytes = 0;
  for (const Placement& tensor : placements_) {
    if (tensor.begin != data_bytes) fail(Cause::kDamaged, "its tensors overlap, or leave a gap");
    data_bytes += tensor.bytes;
  }
  const std::uint64_t whole = data_start_ + data_bytes;
  if (size() < whole) fail(Cause::kCut, core::text("it has ", size(), " of ", whole, " bytes"));
  expect(size() == whole, size() - whole, " bytes follow its last tensor");
}

void Reader::read_next(const std::string& name, std::span<std::byte> bytes) {
  StoredTensor& tensor = tensors_.at(name);
  read(data_start_ + tensor.begin + tensor.passed, bytes);
  const std::optional<std::uint64_t> found = tensor.pass(bytes);
  if (found && !matches(tensor.checksum, *found)) {
    fail(Cause::kDamaged, "the tensor " + quote(name) + " fails its checksum");
  }
}

void Reader::check_extras() const {
  // Small extras share a read.
  std::vector<std::byte> buffer(std::size_t{64} << 10);
  std::span<std::byte> piece;
  std::uint64_t piece_begin = 0;
  Checksum checksum;
  for (const Placement& extra : placements_) {
    if (!extra.is_extra) continue;
    const std::uint64_t end = extra.begin + extra.bytes;
    std::uint64_t next = extra.begin;
    while (end > piece_begin + piece.size()) {
      if (next < piece_begin + piece.size()) {
        checksum.add(piece.subspan(next - piece_begin));
        next = piece_begin + piece.size();
      }
      piece_begin = next;
      piece = std::span(buffer).first(std::min<std::uint64_t>(buffer.size(), size() - data_start_ - next));
      read(data_start_ + next, piece);
    }
    if (!matches(extra.checksum, checksum.finish(piece.subspan(next - piece_begin, end - next)))) {
      fail(Cause::kDamaged, core::text("the extra at byte ", data_start_ + extra.begin, " fails its checksum"));
    }
  }
}

std::map<std::string, Tensor> Reader::read_extras() const try {
  std::map<std::string, Tensor> extras;
  if (placements_.size() == tensors_.size()) return extras;
  header_parser(std::numeric_limits<std::size_t>::max()).parse_metadata([&](const TensorEntry& entry) {
    if (!entry.name.start.starts_with(kExtraPrefix)) return;
    const Element element = check_entry(entry);
    expect(data_start_ + entry.end <= size(), "it changed while it was read");
    const Tensor tensor = Tensor::empty(static_cast<DType>(element), entry.shape);
    read(data_start_ + entry.begin, {tensor.data(), static_cast<std::size_t>(entry.end - entry.begin)});
    extras.emplace(entry.name.start.substr(kExtraPrefix.size()), tensor);
  });
  return extras;
} catch (const UnreadableText&) {
  fail(Cause::kDamaged, "it changed while it was read");
}

std::int64_t Reader::count(const Json& value, std::string_view name, std::int64_t most) const {
  expect(value.is_number_unsigned() && std::cmp_less_equal(value.get<std::uint64_t>(), most), name,
         " is not a whole number from 0 to ", most);
  return value.get<std::int64_t>();
}

}  // namespace longfold::file
