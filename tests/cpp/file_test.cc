// Saving and loading, and what is said of a file that cannot be loaded.
#include <sys/stat.h>

#include <map>
#include <numeric>

#include "basis_support.h"
#include "scratch_file.h"
#include "tokens.h"
#include "values.h"

namespace longfold::test::file_test {
namespace {

using enum Format;
using Cause = FileError::Cause;

constexpr int kHeads = 2;
constexpr int kDim = 128;

void append_with_ids(Sequence& sequence, const Tokens& tokens, int layer = 0) {
  std::vector<std::int64_t> ids(tokens.count());
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<std::int64_t>(i % 3);
  sequence.append(layer, tokens.k.tensor(), tokens.v.tensor(), ids);
}

/// It has a prefix, a short page among its cold ones, and a last page that is partly filled. A file has rid it of the
/// traces of the cut, so another file changes nothing.
Sequence with_a_past(const Cache& cache, int heads = kHeads, int dim = kDim) {
  Sequence sequence = cache.sequence();
  append_with_ids(sequence, Tokens::normal(400, heads, dim, 1));
  sequence.truncate(150);
  append_with_ids(sequence, Tokens::normal(230, heads, dim, 2));
  const ScratchFile file;
  sequence.save(file.path());
  return cache.load(file.path());
}

class Files : public OnEachDevice {
 protected:
  ScratchFile file_;
};

TEST_P(Files, ALoadedSequenceHasTheSameBitsAndTheSameFuture) {
  const Tensor q = Array::normal(1, 4 * kHeads, kDim, 1).tensor();
  for (const Format format : {kF16, kInt4, kBasisTq4}) {
    SCOPED_TRACE(name_of(format));
    CacheOptions options = one_layer(format, kHeads, kDim);
    options.layers[0].rope = Rope();
    Sequence saved = with_a_past(Cache(options));
    saved.save(file_.path());
    Sequence loaded = load(file_.path(), device());
    EXPECT_EQ(loaded.length(), 380);
    EXPECT_EQ(Tokens::read(loaded), Tokens::read(saved));
    EXPECT_EQ(loaded.cache().nbytes(), saved.cache().nbytes());
    EXPECT_LE(relative_error(Array(loaded.attend(0, q).out), Array(saved.attend(0, q).out)), kernel_bound(format));

    for (Sequence* each : {&saved, &loaded}) append_with_ids(*each, Tokens::normal(200, kHeads, kDim, 3));
    EXPECT_EQ(Tokens::read(loaded), Tokens::read(saved));
  }
}

TEST_P(Files, CarryEveryFormatHereAndBackUnchanged) {
  const ScratchFile again;
  for (const int dim : {24, 64, 128, 256}) {
    for (const Format format : formats()) {
      SCOPED_TRACE(std::string(name_of(format)) + " at " + std::to_string(dim));
      const Sequence saved = with_a_past(
          Cache({.layers = {{format, format, std::nullopt, Device("cpu")}}, .kv_heads = 1, .head_dim = dim}), 1, dim);
      saved.save(file_.path());
      load(file_.path(), device()).save(again.path());
      EXPECT_TRUE(again.bytes() == file_.bytes());
    }
  }
}

TEST_P(Files, PagesThatWereEncodedHereAttendOnEveryOtherDevice) {
  for (const Format format : {kF16, kInt4, kTq3, kBasisTq4}) {
    const Sequence saved = with_a_past(Cache(one_layer(format, kHeads, kDim)));
    saved.save(file_.path());
    for (const std::string& name : device_names()) {
      if (name == GetParam() || (name.starts_with("webgpu") && GetParam().starts_with("webgpu"))) continue;
      if (name == "webgpu_portable") continue;  // It has the same pages as the other.
      SCOPED_TRACE(std::string(name_of(format)) + " on " + name);
      const Sequence loaded = load(file_.path(), shared_device(name));
      EXPECT_EQ(Tokens::read(loaded), Tokens::read(saved));
      EXPECT_LE(kernel_error(loaded, Array::normal(1, 4 * kHeads, kDim, 1)), kernel_bound(format));
    }
  }
}

TEST_P(Files, CarryTheGainsOfEachPageAndHead) {
  const Array q = Array::normal(1, 4 * kHeads, kDim, 1);
  Tokens tokens = Tokens::normal(400, kHeads, kDim, 1);
  tokens.k = with_large_channels(tokens.k);
  for (const Format format : {kInt4, kBasisTq4}) {
    SCOPED_TRACE(name_of(format));
    const Sequence saved = tokens.stored_in(Cache(one_layer(format, kHeads, kDim)));
    saved.save(file_.path());
    for (const Device& reader : {device(), Device("reference")}) {
      const Sequence loaded = load(file_.path(), reader);
      EXPECT_EQ(Tokens::read(loaded), Tokens::read(saved));
      EXPECT_LE(kernel_error(loaded, q), kernel_bound(format));
    }
  }
}

TEST_P(Files, HoldExtrasOfAnyStridesFromAnyHome) {
  const Values state = Values::normal({2, 3, 5}, 1, DType::kBF16);
  const std::array<std::int8_t, 3> bytes{1, -2, 3};
  for (const std::optional<Device>& home : homes_for(device())) {
    const Extras extras{{"state", state.tensor(DType::kBF16, Storage::kColumnMajor, home)},
                        {"some bytes", Tensor::view(bytes.data(), DType::kI8, {3})},
                        {"none", Tensor::empty(DType::kF32, {4, 0})}};
    Cache(one_layer(kInt4, kHeads, kDim)).sequence().save(file_.path(), extras);
    Extras found{{"older", Tensor()}};
    EXPECT_EQ(load(file_.path(), device(), &found).length(), 0);
    ASSERT_EQ(found.size(), 3U);
    for (const auto& [name, tensor] : extras) EXPECT_TRUE(have_same_bits(found.at(name), tensor.to_host())) << name;
  }
}

LONGFOLD_RUN_ON_EACH_DEVICE(Files);

class BadFile : public ::testing::Test {
 protected:
  static CacheOptions options() {
    const Device cpu("cpu");
    return {.layers = {{kBasisTq2, kTq3Qjl, std::nullopt, cpu, Rope()}, {kInt4, kF16, 100, cpu}},
            .kv_heads = 1,
            .head_dim = 8,
            .hot_tokens = 4,
            .exact_prefix = 0};
  }

  BadFile() {
    Sequence sequence = Cache(options()).sequence();
    for (const int layer : {0, 1}) append_with_ids(sequence, Tokens::normal(70, 1, 8, 1), layer);
    sequence.save(file_.path(), {{"state", Values::normal({2, 3}, 1).tensor()}});
    whole_ = file_.bytes();
  }

  FileError refusal_of(const std::string& bytes) const {
    file_.write(bytes);
    try {
      cache_.load(file_.path());
    } catch (const FileError& error) {
      EXPECT_EQ(cache_.reserved_bytes(), 0U);
      return error;
    }
    return {Cause::kSystem, "it was loaded"};
  }

  const ScratchFile file_;
  const Cache cache_{options()};
  std::string whole_;
};

TEST_F(BadFile, EveryCutIsCalledOne) {
  for (std::size_t size = 0; size < whole_.size(); size += size < 64 ? 1 : 7) {
    ASSERT_EQ(refusal_of(whole_.substr(0, size)).cause(), Cause::kCut) << size;
  }
  EXPECT_EQ(refusal_of(whole_.substr(0, whole_.size() - 1)).cause(), Cause::kCut);
  EXPECT_EQ(refusal_of(whole_ + '\0').cause(), Cause::kDamaged);
}

TEST_F(BadFile, NoFlippedBitPasses) {
  const std::size_t version = whole_.find(R"("format_version":"2")") + 18;
  for (std::size_t at = 0; at < whole_.size(); ++at) {
    std::string bytes = whole_;
    bytes[at] = static_cast<char>(bytes[at] ^ 1 << at % 8);
    const FileError error = refusal_of(bytes);
    ASSERT_NE(error.cause(), Cause::kSystem) << at << ": " << error.what();
    if (at > version) {  // Before that, damage may change what the file claims to be.
      ASSERT_EQ(error.cause(), Cause::kDamaged) << at << ": " << error.what();
    }
  }
}

TEST_F(BadFile, ANewerOneSaysBothVersions) {
  whole_.replace(whole_.find(R"("format_version":"2")") + 18, 1, "7");
  const FileError error = refusal_of(whole_);
  EXPECT_EQ(error.cause(), Cause::kNewer);
  EXPECT_TRUE(std::string(error.what()).ends_with("its format version is 7, and this one reads up to 2"));
}

TEST_F(BadFile, AForeignOneIsCalledThat) {
  EXPECT_EQ(refusal_of("Call me Ishmael. Some years ago").cause(), Cause::kForeign);
  EXPECT_EQ(refusal_of(std::string("\x02\0\0\0\0\0\0\0{}", 10)).cause(), Cause::kForeign);
}

TEST_F(BadFile, AMismatchNamesTheOption) {
  const std::map<std::string, std::function<void(CacheOptions&)>> changes{
      {"the number of layers is 2 in the file and 1 in the cache", [](auto& o) { o.layers.pop_back(); }},
      {"kv_heads is 1 in the file and 2", [](auto& o) { o.kv_heads = 2; }},
      {"value_dim is 8 in the file and 16", [](auto& o) { o.value_dim = 16; }},
      {"seed is 0 in the file and 5", [](auto& o) { o.seed = 5; }},
      {R"(keys of layer 1 is "int4" in the file and "tq4")", [](auto& o) { o.layers[1].keys = kTq4; }},
      {"window of layer 1 is 100 in the file and null", [](auto& o) { o.layers[1].window.reset(); }},
      {"rope of layer 0 differs", [](auto& o) { o.layers[0].rope = Rope{.theta = 500}; }}};
  for (const auto& [message, change] : changes) {
    CacheOptions other = options();
    change(other);
    expect_error<FileError>([&] { Cache(other).load(file_.path()); }, "does not match this cache: " + message);
  }
}

TEST_F(BadFile, TheSystemsRefusalsKeepTheirCode) {
  const auto code_of = [](const std::function<void()>& call) {
    try {
      call();
    } catch (const FileError& error) {
      return error.code();
    }
    return std::error_code();
  };
  const std::string absent = file_.path() + ".absent/file";
  EXPECT_EQ(code_of([&] { cache_.load(absent); }), std::errc::no_such_file_or_directory);
  EXPECT_EQ(code_of([&] { cache_.sequence().save(absent); }), std::errc::no_such_file_or_directory);
  EXPECT_EQ(code_of([&] { cache_.load(::testing::TempDir()); }), std::errc::is_a_directory);
  EXPECT_EQ(code_of([&] { cache_.sequence().save(::testing::TempDir()); }), std::errc::is_a_directory);
}

TEST_F(BadFile, APipeIsNeitherWaitedForNorReplaced) {
  const ScratchFile pipe;
  ASSERT_EQ(mkfifo(pipe.path().c_str(), 0600), 0);
  expect_error<InvalidArgument>([&] { cache_.load(pipe.path()); }, "not a regular file");
  expect_error<InvalidArgument>([&] { cache_.sequence().save(pipe.path()); }, "not a regular file");
}

TEST_F(BadFile, AHeaderThatCouldNotBeLoadedIsNotSaved) {
  const Extras extras{{std::string(std::size_t{32} << 20, 'x'), Values::normal({2}, 1).tensor()}};
  expect_error<InvalidArgument>([&] { cache_.sequence().save(file_.path(), extras); }, "the limit is 67108864");
  EXPECT_TRUE(file_.bytes() == whole_);
}

TEST_F(BadFile, AWrongNameOfAnExtraLeavesTheOldFile) {
  expect_error<InvalidArgument>([&] { cache_.sequence().save(file_.path(), {{"\xff", Tensor()}}); }, "printable ASCII");
  EXPECT_TRUE(file_.bytes() == whole_);
}

}  // namespace
}  // namespace longfold::test::file_test
