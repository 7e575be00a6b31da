#include "cache/file/container.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <exception>
#include <functional>
#include <iomanip>
#include <numeric>
#include <utility>
#include <vector>

#include "common/numbers.h"

namespace longfold::file {
namespace {

constexpr int kVersion = 2;
constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{64} << 20;
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 56;
/// How Longfold's own headers begin. It tells a ruined file of ours from a foreign one; a sound one need not have it.
constexpr std::string_view kOpening = R"({"__metadata__":{"format":"longfold")";

constexpr std::array<std::string_view, 8> kElementNames{"F32", "F16", "BF16", "I8", "BOOL", "U8", "I64", "U16"};

std::int64_t size_of(Element element) {
  constexpr std::array kSizes{4, 2, 2, 1, 1, 1, 8, 2};
  return kSizes.at(static_cast<std::size_t>(element));
}

bool can_be_parsed(std::string_view header) try {
  const auto read = [&](std::uint64_t offset, std::span<std::byte> bytes) {
    std::memcpy(bytes.data(), header.data() + offset, bytes.size());
  };
  HeaderParser parser(read, header.size());
  parser.parse_metadata([](const std::string&, const Json&) {});
  parser.parse_description();
  return true;
} catch (const UnreadableText&) {
  return false;
}

std::string hex(std::uint64_t checksum) { return core::text(&std::hex, std::setw(16), std::setfill('0'), checksum); }

/// Zero if it is not one.
std::uint64_t parse_checksum(const Json& stored) {
  const auto& digits = stored.get_ref<const std::string&>();
  std::uint64_t checksum = 0;
  const char* end = std::to_address(digits.end());
  const bool is_lower_case = digits.find_first_of("ABCDEF") == std::string::npos;
  return is_lower_case && std::from_chars(digits.data(), end, checksum, 16).ptr == end ? checksum : 0;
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
  const std::string text = header();
  data_start_ = text.size();
  core::require(data_start_ <= kMaxHeaderBytes && can_be_parsed(std::string_view(text).substr(kLengthBytes)),
                "save: a header for ", types.size(), " tensors would be too large to load");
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

  HeaderParser parser([&](std::uint64_t offset, std::span<std::byte> bytes) { read(kLengthBytes + offset, bytes); },
                      length);
  std::exception_ptr bad_tensor;  // It counts only once the format and the version are known.
  Json metadata;
  try {
    metadata = parser.parse_metadata([&](const std::string& name, const Json& entry) {
      try {
        if (!bad_tensor) add_tensor(name, entry);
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

void Reader::add_tensor(const std::string& name, const Json& entry) {
  const auto require = [&](bool holds, const char* fault) {
    if (!holds) fail(Cause::kDamaged, core::text("the tensor ", quote(name), fault));
  };
  const auto [place, is_new] = tensors_.try_emplace(name);
  require(is_new, " is there twice");
  StoredTensor& tensor = place->second;
  const auto* element = std::ranges::find(kElementNames, entry.at("dtype").get_ref<const std::string&>());
  require(element != kElementNames.end(), " has an unknown type");
  tensor.type.element = static_cast<Element>(element - kElementNames.begin());
  std::int64_t room = kMaxBytes / size_of(tensor.type.element);
  const auto& extents = entry.at("shape").get_ref<const Json::array_t&>();
  tensor.type.shape.reserve(extents.size());
  for (const Json& extent : extents) {
    tensor.type.shape.push_back(count(extent, "the size of an axis", room));
    room /= std::max<std::int64_t>(tensor.type.shape.back(), 1);
  }
  tensor.begin = count(entry.at("data_offsets").at(0), "an offset", kMaxBytes);
  const std::uint64_t end = count(entry.at("data_offsets").at(1), "an offset", kMaxBytes);
  require(tensor.begin + tensor.type.bytes() == end, " has a shape that does not fit its offsets");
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
  expect(matches(parse_checksum(metadata.at("sequence_checksum")), checksum.value_or(0)),
         "its description fails its checksum");
  try {
    description_ = parser.parse_description();
  } catch (const UnreadableText& error) {
    fail(Cause::kDamaged, "its description " + fault_of(error));
  }
  const Json& checksums = description_.at("checksums");
  for (auto& [name, tensor] : tensors_) {
    const auto stored = checksums.find(name);
    if (stored == checksums.end()) fail(Cause::kDamaged, "the tensor " + quote(name) + " has no checksum");
    tensor.checksum = parse_checksum(*stored);
  }
  expect(checksums.size() == tensors_.size(), "a tensor is missing");
  description_.erase("checksums");
}

void Reader::check_offsets() const {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  ranges.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) ranges.emplace_back(tensor.begin, tensor.begin + tensor.type.bytes());
  std::ranges::sort(ranges);
  std::uint64_t data_bytes = 0;
  for (const auto& [begin, end] : ranges) {
    expect(begin == data_bytes, "its tensors overlap, or leave a gap");
    data_bytes = end;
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

std::int64_t Reader::count(const Json& value, std::string_view name, std::int64_t most) const {
  expect(value.is_number_unsigned() && std::cmp_less_equal(value.get<std::uint64_t>(), most), name,
         " is not a whole number from 0 to ", most);
  return value.get<std::int64_t>();
}

}  // namespace longfold::file
