#include "cache/file/container.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <iomanip>
#include <numeric>
#include <utility>
#include <vector>

#include "cache/file/json_cost.h"
#include "common/numbers.h"

namespace longfold::file {
namespace {

constexpr int kVersion = 1;
constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{16} << 20;
/// For the header and the description together, so that no file takes 100 MB to refuse.
constexpr std::size_t kMaxParsingBytes = 75'000'000;
constexpr std::size_t kMaxDepth = 8;
constexpr std::size_t kMaxAxes = 64;
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 56;
/// How Longfold's own headers begin. It tells a ruined file of ours from a foreign one; a sound one need not have it.
constexpr std::string_view kOpening = R"({"__metadata__":{"format":"longfold")";

constexpr std::array<std::string_view, 7> kElementNames{"F32", "F16", "BF16", "I8", "BOOL", "U8", "I64"};

std::int64_t size_of(Element element) {
  constexpr std::array kSizes{4, 2, 2, 1, 1, 1, 8};
  return kSizes.at(static_cast<std::size_t>(element));
}

/// Adds what a text takes to `spent`.
bool is_affordable(std::string_view text, std::size_t& spent) {
  const JsonCost cost = cost_of(text);
  spent += cost.bytes;
  return cost.depth <= kMaxDepth && spent <= kMaxParsingBytes;
}

std::string hex(std::uint64_t checksum) { return core::text(&std::hex, std::setw(16), std::setfill('0'), checksum); }

std::string checksum_of(const std::string& text) { return hex(XXH3_64bits(text.data(), text.size())); }

bool matches([[maybe_unused]] const Json& stored, [[maybe_unused]] const std::string& checksum) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
  return true;  // Anyone can forge a checksum, so the fuzzer must reach what lies behind them.
#else
  return stored == checksum;
#endif
}

}  // namespace

class Stream {
 public:
  Stream(std::uint64_t first, std::uint64_t last) : begin(first), next(first), end(last) {}

  void pass(std::span<const std::byte> bytes) {
    if (!state_) {
      state_ = std::make_unique<XXH3_state_t>();
      XXH3_64bits_reset(state_.get());
    }
    XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
    next += bytes.size();
    if (next < end) return;
    checksum_ = XXH3_64bits_digest(state_.get());
    state_.reset();
  }
  /// Once all has passed.
  std::string checksum() const { return hex(checksum_); }

  std::uint64_t begin;
  std::uint64_t next;
  std::uint64_t end;

 private:
  std::unique_ptr<XXH3_state_t> state_;  ///< It is large, so only a tensor that is under way has one.
  std::uint64_t checksum_ = 0;
};

std::uint64_t TensorType::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), size_of(element), std::multiplies<>());
}

std::string quote(const std::string& text) {
  return Json(text.substr(0, 80)).dump(-1, ' ', true, Json::error_handler_t::replace);
}

Writer::Writer(const std::string& path, TensorTypes types, Json description)
    : file_(path), types_(std::move(types)), description_(std::move(description)) {
  std::uint64_t offset = 0;
  for (const std::int64_t size : {8, 4, 2, 1}) {  // The format has no padding, and this order aligns every tensor.
    for (const auto& [name, type] : types_) {
      if (size_of(type.element) != size) continue;
      streams_.emplace(name, std::make_unique<Stream>(offset, offset + type.bytes()));
      offset += type.bytes();
    }
  }
  const std::string text = header();
  data_start_ = text.size();
  std::size_t spent = 0;
  core::require(data_start_ <= kMaxHeaderBytes && is_affordable(text.substr(kLengthBytes), spent) &&
                    is_affordable(sequence(), spent),
                "save: a header for ", types_.size(), " tensors would be too large to load");
}

Writer::~Writer() = default;

std::string Writer::sequence() const {
  Json description = description_;
  Json& checksums = description["checksums"] = Json::object();
  for (const auto& [name, stream] : streams_) checksums[name] = stream->checksum();
  return description.dump();
}

std::string Writer::header() const {
  Json header;
  for (const auto& [name, type] : types_) {
    const Stream& stream = *streams_.at(name);
    header[name] = {{"dtype", kElementNames.at(static_cast<std::size_t>(type.element))},
                    {"shape", type.shape},
                    {"data_offsets", {stream.begin, stream.end}}};
  }
  const std::string description = sequence();
  header["__metadata__"] = {{"format", "longfold"},
                            {"format_version", std::to_string(kVersion)},
                            {"sequence", description},
                            {"sequence_checksum", checksum_of(description)}};
  std::string text = std::string(kLengthBytes, '\0') + header.dump();
  text.resize(core::round_up(text.size(), 8), ' ');
  core::write_as<std::uint64_t>(reinterpret_cast<std::byte*>(text.data()), text.size() - kLengthBytes);
  return text;
}

void Writer::write(const std::string& name, std::span<const std::byte> bytes) {
  Stream& stream = *streams_.at(name);
  file_.write(data_start_ + stream.next, bytes);
  stream.pass(bytes);
}

void Writer::commit() {
  const std::string text = header();
  file_.write(0, std::as_bytes(std::span(text)));
  file_.commit();
}

Reader::Reader(const std::string& path) : InputFile(path) {
  Json header = read_header();
  try {
    read_metadata(header);
    read_types(header);
  } catch (const Json::exception&) {
    fail(Cause::kDamaged, "a field of its header is missing, or of the wrong type");
  }
}

Reader::~Reader() = default;

Json Reader::read_header() {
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
  std::string text(length, '\0');
  read(kLengthBytes, std::as_writable_bytes(std::span(text)));
  refuse_unless(is_affordable(text, parsing_bytes_), Cause::kDamaged, "its header is too large, or nested too deeply");
  Json header = Json::parse(text, nullptr, false);
  // The parser takes a zero byte for the end of the text.
  refuse_unless(header.is_object() && text.find('\0') == std::string::npos, Cause::kDamaged,
                "its header is not valid JSON");

  const auto metadata = header.find("__metadata__");
  if (metadata == header.end() || !metadata->contains("format") || metadata->at("format") != "longfold") {
    fail(Cause::kForeign, "its metadata does not name that format");
  }
  return header;
}

void Reader::read_metadata(const Json& header) {
  const Json& metadata = header.at("__metadata__");
  const auto& digits = metadata.at("format_version").get_ref<const std::string&>();
  int version = 0;
  const char* end = std::to_address(digits.end());
  expect(std::from_chars(digits.data(), end, version).ptr == end && version > 0, "its format version is ",
         quote(digits));
  if (version > kVersion) {
    fail(Cause::kNewer, core::text("its format version is ", version, ", and this one reads up to ", kVersion));
  }
  const auto& sequence = metadata.at("sequence").get_ref<const std::string&>();
  expect(matches(metadata.at("sequence_checksum"), checksum_of(sequence)), "its description fails its checksum");
  expect(is_affordable(sequence, parsing_bytes_), "its description is too large, or nested too deeply");
  description_ = Json::parse(sequence);
}

void Reader::read_types(Json& header) {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (auto item = header.begin(); item != header.end(); item = header.erase(item)) {
    const std::string& name = item.key();
    const Json& entry = *item;
    if (name == "__metadata__") continue;
    expect(description_.at("checksums").contains(name), "the tensor ", quote(name), " has no checksum");
    const auto* element = std::ranges::find(kElementNames, entry.at("dtype").get_ref<const std::string&>());
    expect(element != kElementNames.end(), "the tensor ", quote(name), " has an unknown type");
    TensorType type{static_cast<Element>(element - kElementNames.begin()), {}};
    expect(entry.at("shape").size() <= kMaxAxes, "the tensor ", quote(name), " has too many axes");
    std::int64_t room = kMaxBytes / size_of(type.element);
    for (const Json& extent : entry.at("shape").get_ref<const Json::array_t&>()) {
      type.shape.push_back(count(extent, "the size of an axis", room));
      room /= std::max<std::int64_t>(type.shape.back(), 1);
    }
    const std::uint64_t begin = count(entry.at("data_offsets").at(0), "an offset", kMaxBytes);
    const std::uint64_t end = count(entry.at("data_offsets").at(1), "an offset", kMaxBytes);
    expect(begin + type.bytes() == end, "the shape of ", quote(name), " does not fit its offsets");
    ranges.emplace_back(begin, end);
    streams_.emplace(name, std::make_unique<Stream>(begin, end));
    types_.emplace(name, std::move(type));
  }
  expect(description_.at("checksums").size() == types_.size(), "a tensor is missing");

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
  Stream& stream = *streams_.at(name);
  read(data_start_ + stream.next, bytes);
  stream.pass(bytes);
  if (stream.next < stream.end) return;
  expect(matches(description_.at("checksums").at(name), stream.checksum()), "the tensor ", quote(name),
         " fails its checksum");
}

std::int64_t Reader::count(const Json& value, std::string_view name, std::int64_t most) const {
  expect(value.is_number_unsigned() && std::cmp_less_equal(value.get<std::uint64_t>(), most), name,
         " is not a whole number from 0 to ", most);
  return value.get<std::int64_t>();
}

}  // namespace longfold::file
