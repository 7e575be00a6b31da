// A file holds nothing of the tokens that were truncated away, and no token that could not be stored.
#include <cstring>
#include <map>
#include <numeric>

#include "formats/format.h"
#include "scratch_file.h"
#include "tokens.h"

namespace longfold::test::file_cuts_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;

template <typename Element>
std::vector<Element> stored_elements(const std::string& file, const std::string& name) {
  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.data(), sizeof header_bytes);
  const std::string entry = '"' + name + R"(":{"data_offsets":[)";
  const std::size_t at = file.find(entry) + entry.size();
  const std::int64_t begin = std::stoll(file.substr(at, 20));
  const std::int64_t bytes = std::stoll(file.substr(file.find(',', at) + 1, 20)) - begin;
  std::vector<Element> elements(bytes / sizeof(Element));
  std::memcpy(elements.data(), &file[sizeof header_bytes + header_bytes + begin], bytes);
  return elements;
}

Array stored_centres(const std::string& file, const std::string& name) {
  const auto elements = stored_elements<std::uint16_t>(file, name);
  return Array(Tensor::view(elements.data(), DType::kBF16, {std::ssize(elements) / kDim, 1, kDim}));
}

/// How many heads of pages have a gain for each channel.
std::map<int, int> stored_gains(const std::string& file) {
  std::map<int, int> counts;
  const auto codes = stored_elements<std::byte>(file, "layers.0.cold.keys.gains");
  for (int i = 0; i < std::ssize(codes) * 8 / core::kFineGains.bits; ++i) {
    if (core::kFineGains.exponent_at(codes.data(), i) != 0) ++counts[i % kDim];
  }
  return counts;
}

/// From token `first` on.
void change_channel(Array& k, int channel, std::int64_t first, float factor, float offset = 0) {
  for (std::int64_t token = first; token < k.tokens; ++token) {
    for (int head = 0; head < k.heads; ++head)
      k.at(token, head, channel) = factor * k.at(token, head, channel) + offset;
  }
}

double norm_of(const Array& x) {
  return std::sqrt(std::inner_product(x.values.begin(), x.values.end(), x.values.begin(), 0.0));
}

class FileCuts : public OnEachDevice {
 protected:
  static Cache make(Format format) {
    CacheOptions options = all_cold(one_layer(format, kHeads, kDim));
    options.layers[0].rope = Rope();
    return Cache(options);
  }

  /// The tokens that are to be cut away stand out by an offset.
  static Tokens with_secret(const Tokens& kept, std::int64_t count, float offset) {
    Tokens secret = Tokens::normal(count, kHeads, kDim, 9);
    for (Array* side : {&secret.k, &secret.v}) {
      for (float& x : side->values) x += offset;
    }
    return kept.followed_by(secret);
  }

  ScratchFile file_;
};

TEST_P(FileCuts, APageHasTheMeanOfTheKeysThatRemain) {
  for (const int count : {8, 32, 63}) {
    SCOPED_TRACE(count);
    const Tokens kept = Tokens::normal(count, kHeads, kDim, 1);
    Sequence sequence = with_secret(kept, 64 - count, count == 63 ? 1 : 2).stored_in(make(kInt4));
    sequence.truncate(count);
    const Tokens live = Tokens::read(sequence);
    sequence.save(file_.path());
    EXPECT_EQ(Tokens::read(sequence), live);
    const Tokens loaded = Tokens::read(load(file_.path(), device()));
    EXPECT_EQ(loaded.v, live.v);
    EXPECT_LE(relative_error(loaded.k, live.k), 0.13);

    // With the old mean, the differences of the remaining keys would add up to minus those of the others. The rotation
    // keeps distances, so the stored mean is as far from that of the loaded keys as the differences' mean is long.
    const Array means = stored_centres(file_.bytes(), "layers.0.cold.keys.means");
    for (int head = 0; head < kHeads; ++head) {
      Array mean(1, 1, kDim);
      for (int token = 0; token < count; ++token) {
        for (int j = 0; j < kDim; ++j) mean.at(0, 0, j) += loaded.k.at(token, head, j) / static_cast<float>(count);
      }
      std::vector<double> rotated(mean.values.begin(), mean.values.end());
      core::SideFormat::make(core::Side::kKeys, kInt4, kDim, DType::kF16, 0, core::Fit::kKeepNorm)
          .stages()[0]
          .rotation.apply(rotated);
      Array sum(1, 1, kDim);
      for (int j = 0; j < kDim; ++j) sum.at(0, 0, j) = static_cast<float>(count * (rotated[j] - means.at(head, 0, j)));
      EXPECT_LE(norm_of(sum), 0.2 * std::sqrt(kDim));  // One key that is gone would make it over the root itself.
    }
  }
}

TEST_P(FileCuts, ABasisHasNoRowOfTokensThatAreGone) {
  constexpr float kOffset = 20;
  // Inside a page, between two, and under later pages, which may name the rows.
  for (const auto& [count, more] : {std::pair(100, 0), std::pair(128, 0), std::pair(128, 200)}) {
    SCOPED_TRACE(::testing::Message() << count << " and " << more << " more");
    const Tokens all = with_secret(Tokens::normal(count, kHeads, kDim, 1), 512 - count, kOffset);
    constexpr std::int64_t kSecretId = 0x5EC2E7;
    std::vector<std::int64_t> ids(512, kSecretId);
    std::iota(ids.begin(), ids.begin() + count, 0);
    const auto longest_row = [&] {
      double longest = 0;
      for (const std::string side : {"keys", "values"}) {
        const Array rows = stored_centres(file_.bytes(), "layers.0.basis." + side);
        for (std::int64_t row = 0; row < rows.tokens; ++row) longest = std::max(longest, norm_of(rows.slice(row, 1)));
      }
      return longest / std::sqrt(kDim);
    };
    const auto has_secret_id = [&] {
      return file_.bytes().find(std::string("\xE7\xC2\x5E\0\0\0\0\0", 8)) != std::string::npos;
    };
    Sequence sequence = make(kBasisTq4).sequence();
    sequence.append(0, all.k.tensor(), all.v.tensor(), ids);
    sequence.save(file_.path());
    ASSERT_GT(longest_row(), kOffset / 2);
    ASSERT_TRUE(has_secret_id());

    // A sequence that was loaded must also know what its rows came from.
    for (Sequence& each : std::array{sequence.fork(), load(file_.path(), device())}) {
      each.truncate(count);
      Tokens::normal(more, kHeads, kDim, 2).append_to(each);
      each.save(file_.path());
      EXPECT_LE(longest_row(), 1.5);
      EXPECT_FALSE(has_secret_id());
      const Sequence loaded = load(file_.path(), device());
      EXPECT_LE(relative_error(Tokens::read(loaded).k, Tokens::read(each).k), 0.13);
      EXPECT_LE(relative_error(Tokens::read(loaded).v, Tokens::read(each).v), 0.13);
      EXPECT_LE(kernel_error(loaded, Array::normal(1, kHeads, kDim, 1)), kernel_bound(kBasisTq4));
    }
  }
}

TEST_P(FileCuts, APageHasTheGainsOfTheKeysThatRemain) {
  constexpr int kAlwaysLarge = 5;
  constexpr int kLargeAfterTheCut = 9;
  for (const Format format : {kInt4, kBasisTq4}) {
    SCOPED_TRACE(name_of(format));
    Tokens tokens = Tokens::normal(128, kHeads, kDim, 1);
    change_channel(tokens.k, kAlwaysLarge, 0, 100);
    change_channel(tokens.k, kLargeAfterTheCut, 96, 12);
    Sequence sequence = tokens.stored_in(Cache(all_cold(one_layer(format, kHeads, kDim))));
    sequence.save(file_.path());
    ASSERT_EQ(stored_gains(file_.bytes()),
              (std::map<int, int>{{kAlwaysLarge, 2 * kHeads}, {kLargeAfterTheCut, kHeads}}));

    sequence.truncate(96);
    sequence.save(file_.path());
    EXPECT_EQ(stored_gains(file_.bytes()), (std::map<int, int>{{kAlwaysLarge, 2 * kHeads}}));
    Array loaded = Tokens::read(load(file_.path(), device())).k;
    Array kept = tokens.k.slice(0, 96);
    EXPECT_LE(relative_error(loaded, kept), 0.17);
    // Without the gain, the other channels would drown in the large one's noise.
    for (Array* k : {&loaded, &kept}) change_channel(*k, kAlwaysLarge, 0, 0);
    EXPECT_LE(relative_error(loaded, kept), 0.17);
  }
}

TEST_P(FileCuts, AWholePageLosesTheGainsThatAStaleRowGaveIt) {
  constexpr int kChannel = 9;
  Tokens tokens = Tokens::normal(256, kHeads, kDim, 1);
  change_channel(tokens.k, kChannel, 128, 1, 12);
  Sequence sequence = Cache(all_cold(one_layer(kBasisTq4, kHeads, kDim))).sequence();
  sequence.append(0, tokens.k.tensor(), tokens.v.tensor(), std::vector<std::int64_t>(256, 3));
  sequence.truncate(128);
  const Array live = Tokens::read(sequence).k;
  sequence.save(file_.path());
  EXPECT_TRUE(stored_gains(file_.bytes()).empty());
  EXPECT_LE(relative_error(Tokens::read(load(file_.path(), device())).k, live), 0.13);
}

TEST_P(FileCuts, KeysNearTheTopOfTheRangeSurviveACut) {
  Tokens tokens = Tokens::normal(64, kHeads, kDim, 1);
  for (float& x : tokens.k.values) x = x > -1 ? 3e38F : -3e38F;  // Some are further from their mean than a float holds.
  CacheOptions options = all_cold(one_layer(kInt4, kHeads, kDim));
  options.dtype = DType::kBF16;
  Sequence sequence = tokens.stored_in(Cache(options));
  sequence.truncate(40);
  sequence.save(file_.path());
  EXPECT_LE(relative_error(Tokens::read(load(file_.path(), device())).k, tokens.k.slice(0, 40)), 0.2);
}

TEST_P(FileCuts, ADraftThatStayedExactLeavesTheBytesOfAStraightRun) {
  const Tokens tokens = Tokens::normal(400, kHeads, kDim, 1);
  const ScratchFile straight;
  for (const Format format : {kInt4, kBasisTq4}) {
    const Cache cache(one_layer(format, kHeads, kDim));
    Sequence sequence = tokens.stored_in(cache);
    sequence.save(straight.path());
    Tokens::normal(5, kHeads, kDim, 2).append_to(sequence);
    sequence.truncate(400);
    sequence.save(file_.path());
    EXPECT_TRUE(file_.bytes() == straight.bytes());
  }
}

TEST_P(FileCuts, AHugeKeyThatRemainsSparesItsNeighbours) {
  Tokens tokens = Tokens::normal(64, kHeads, kDim, 1);
  tokens.k.fill_token(0, 2000);
  Sequence sequence = tokens.stored_in(make(kInt4));
  sequence.truncate(40);
  sequence.save(file_.path());
  EXPECT_LE(worst_token_error(Tokens::read(load(file_.path(), device())).k, tokens.k.slice(0, 40)), 0.25);
}

LONGFOLD_RUN_ON_EACH_DEVICE(FileCuts);

using BadTokens = FileCuts;

TEST_P(BadTokens, KeepOnlyTheirOwnSequenceFromBeingSavedUntilTheyAreCutAway) {
  for (const Format format : {kF16, kInt4, kBasisTq4}) {
    for (const int position : {2, 100, 390}) {  // In the prefix, a cold page and the hot tier.
      SCOPED_TRACE(::testing::Message() << name_of(format) << " at " << position);
      const Cache cache(one_layer(format, kHeads, kDim));
      Tokens tokens = Tokens::normal(400, kHeads, kDim, 1);
      const Sequence sound = tokens.stored_in(cache);
      (position == 100 ? tokens.v : tokens.k).at(position, 1, 7) = INFINITY;
      Sequence spoilt = cache.sequence();
      spoilt.append(0, tokens.k.tensor().to(device()), tokens.v.tensor().to(device()));

      const ScratchFile file;
      for (int attempt = 0; attempt < 2; ++attempt) {
        expect_error<InvalidArgument>([&] { spoilt.save(file.path()); },
                                      "token " + std::to_string(position) + " of layer 0");
        EXPECT_FALSE(std::filesystem::exists(file.path()));
        sound.save(file_.path());
      }
      spoilt.truncate(position);
      spoilt.save(file.path());
      const Tokens loaded = Tokens::read(cache.load(file.path()));
      EXPECT_LE(relative_error(loaded.k, tokens.k.slice(0, position)), 0.15);
      EXPECT_LE(relative_error(loaded.v, tokens.v.slice(0, position)), 0.15);
    }
  }
}

LONGFOLD_RUN_ON_EACH_GPU(BadTokens);

}  // namespace
}  // namespace longfold::test::file_cuts_test
