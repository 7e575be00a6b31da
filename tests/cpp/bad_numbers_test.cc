// A number in a GPU tensor that a cache cannot store gives NaN to just the queries that see it.
#include <utility>

#include "basis_support.h"
#include "tokens.h"

namespace longfold::test::bad_numbers_test {
namespace {

constexpr int kHeads = 2;
constexpr int kGroup = 4;
constexpr int kDim = 128;
constexpr int kTokens = 400;
constexpr int kBadHead = 1;

struct Variant {
  std::string device;
  Format keys;
  Format values;
  DType dtype = DType::kF32;  ///< Of the arguments.
  bool tries_prefill = true;
};

std::ostream& operator<<(std::ostream& stream, const Variant& variant) {
  return stream << variant.device << '_' << name_of(variant.keys) << '_' << name_of(variant.values) << "_in_"
                << name_of(variant.dtype);
}

/// One element of each of the tokens [first, end).
struct Fault {
  Array Tokens::* side;
  float number;
  int first;
  int end;
  int chunk;  ///< Tokens in each append.
};

/// Sets the heads of `x` that `is_bad(token, head)` names to zeros. Returns whether they were all NaN.
bool clear_nan_heads(Array& x, const std::function<bool(std::int64_t, int)>& is_bad) {
  bool were_nan = true;
  for (std::int64_t token = 0; token < x.tokens; ++token) {
    for (int head = 0; head < x.heads; ++head) {
      for (int j = 0; j < x.dim && is_bad(token, head); ++j)
        were_nan &= std::isnan(std::exchange(x.at(token, head, j), 0));
    }
  }
  return were_nan;
}

class BadNumbers : public ::testing::TestWithParam<Variant> {
 protected:
  static Tensor on_device(const Array& x) { return x.tensor(GetParam().dtype).to(shared_device(GetParam().device)); }

  static Cache new_cache() {
    const Variant& variant = GetParam();
    return Cache({.layers = {{variant.keys, variant.values, std::nullopt, shared_device(variant.device), Rope()}},
                  .kv_heads = kHeads,
                  .head_dim = kDim,
                  .dtype = variant.dtype == DType::kBF16 ? DType::kBF16 : DType::kF16});
  }

  /// The keys share an offset, as real ones do. A mean that counted bad keys as zeros would miss it.
  static Tokens good_tokens() {
    Tokens tokens = Tokens::normal(kTokens, kHeads, kDim, 1);
    if (!has_basis(GetParam().keys)) tokens.k = with_bias(tokens.k, {3, 70}, 16);
    return {tokens.k.rounded(GetParam().dtype), tokens.v.rounded(GetParam().dtype)};
  }

  static void append(Sequence& sequence, const Tokens& tokens, std::int64_t chunk) {
    for (std::int64_t first = 0; first < tokens.count(); first += chunk) {
      const Tokens part = tokens.slice(first, std::min(chunk, tokens.count() - first));
      sequence.append(0, on_device(part.k), on_device(part.v));
    }
  }

  /// The queries at [position, position + count) give NaN in the bad head from `first_bad` on, and else what is right.
  static void expect_attention(const Sequence& sequence, std::int64_t position, int count, std::int64_t first_bad) {
    SCOPED_TRACE(::testing::Message() << count << " queries at " << position);
    const Array q = Array::normal(count, kHeads * kGroup, kDim, 7).rounded(GetParam().dtype);
    const Tokens stored = Tokens::read(sequence);
    const AttendOptions options{{.scale = 0.03F}, true, position};
    Array got(sequence.attend(0, q.tensor(GetParam().dtype), options).out);
    Array want = attention_in_float64(q, stored.k, stored.v, {position}, options).out;
    const auto sees_it = [&](std::int64_t i, int head) {
      return position + i >= first_bad && head / kGroup == kBadHead;
    };
    EXPECT_TRUE(clear_nan_heads(got, sees_it));
    EXPECT_TRUE(clear_nan_heads(want, sees_it));
    EXPECT_LE(relative_error(got, want), kernel_bound(GetParam().dtype, true));
  }

  static void expect_only_its_keys_are_nan(Tokens stored, Tokens unspoilt, const Fault& fault) {
    const auto is_bad = [&](std::int64_t token, int head) {
      return token >= fault.first && token < fault.end && head == kBadHead;
    };
    EXPECT_TRUE(clear_nan_heads(stored.k, is_bad));
    EXPECT_TRUE(std::ranges::all_of(stored.v.values, [](float x) { return std::abs(x) < 10; }));
    Tokens given = good_tokens();
    for (Array Tokens::* side : {&Tokens::k, &Tokens::v}) {
      for (Tokens* tokens : {&stored, &unspoilt, &given}) clear_nan_heads(tokens->*side, is_bad);
      EXPECT_LE(relative_error(stored.*side, given.*side), 1.1 * relative_error(unspoilt.*side, given.*side));
    }
  }
};

TEST_P(BadNumbers, SpoilJustTheQueriesThatSeeThemUntilTheyAreCut) {
  const Variant& variant = GetParam();
  const bool has_16_bit_range = variant.dtype != DType::kBF16 && variant.keys != Format::kBF16;
  const bool has_short_range = has_basis(variant.keys) || name_of(variant.keys).ends_with("qjl");
  const float too_large = has_16_bit_range ? 1e5F : (has_short_range ? 1e20F : 3.4e38F);
  const Tokens good = good_tokens();
  for (const Fault& fault : {
           Fault{&Tokens::k, NAN, 1, 2, kTokens},         // In the exact prefix.
           {&Tokens::v, -INFINITY, 90, 91, kTokens},      // Encoded from the arguments.
           {&Tokens::k, too_large, 20, 60, kTokens},      // Most of a page.
           {&Tokens::v, -too_large, 90, 91, 100},         // Exact at first, and then aged.
           {&Tokens::k, INFINITY, 30, 140, 100},          // More than a page.
           {&Tokens::v, NAN, kTokens - 1, kTokens, 399},  // A step of decoding.
       }) {
    SCOPED_TRACE(::testing::Message() << fault.number << " from token " << fault.first);
    const Cache cache = new_cache();
    Sequence other = cache.sequence();
    append(other, good, fault.chunk);
    const Tokens unspoilt = Tokens::read(other);
    cache.check();

    Tokens bad = good;
    for (int token = fault.first; token < fault.end; ++token) (bad.*fault.side).at(token, kBadHead, 5) = fault.number;
    Sequence sequence = cache.sequence();
    append(sequence, bad, fault.chunk);
    expect_only_its_keys_are_nan(Tokens::read(sequence), unspoilt, fault);
    for (const int position : {fault.first - 1, fault.first, kTokens - 1}) {
      expect_attention(sequence, position, 1, fault.first);
    }
    if (variant.tries_prefill)
      expect_attention(sequence, std::clamp(fault.first - 40, 0, kTokens - 80), 80, fault.first);
    EXPECT_EQ(Tokens::read(other), unspoilt);
    expect_attention(other, kTokens - 1, 1, kTokens);

    expect_error<InvalidArgument>([&] { cache.check(); }, "NaN, inf or a value beyond");
    append(sequence, good.slice(0, 200), 100);
    EXPECT_NO_THROW(cache.check()) << "ageing must not report the fault again";
    expect_attention(sequence, kTokens + 199, 1, fault.first);

    sequence.truncate(fault.first);
    append(sequence, good.slice(0, 200), 100);
    expect_attention(sequence, fault.first + 199, 1, INT32_MAX);
    EXPECT_NO_THROW(cache.check());
  }
}

/// A software GPU takes seconds for each, so it gets one format of each kind.
std::vector<Variant> variants() {
  using enum Format;
  std::vector<Variant> list;
  for (const std::string& device : gpu_names()) {
    for (const Format format : formats()) {
      const bool is_typical = format == kF16 || format == kInt4 || format == kTq3Qjl || format == kBasisTq4;
      if (device == "webgpu" && !is_typical && format != kBF16 && format != kTq2) continue;
      if (device == "webgpu_portable" && format != kInt4) continue;
      list.push_back({device, format, format, DType::kF32, is_typical || device == "cuda"});
      for (const DType dtype : {DType::kF16, DType::kBF16}) {
        if (device == "cuda" || (device == "webgpu" && format == kInt4)) {
          list.push_back({device, format, format, dtype, device == "cuda"});
        }
      }
    }
    if (device != "webgpu_portable") list.push_back({device, kF16, kInt4, DType::kF32, false});
  }
  return list;
}

INSTANTIATE_TEST_SUITE_P(, BadNumbers, ::testing::ValuesIn(variants()), [](const auto& entry) {
  std::string name = ::testing::PrintToString(entry.param);
  std::ranges::replace(name, '-', '_');
  return name;
});

}  // namespace
}  // namespace longfold::test::bad_numbers_test
