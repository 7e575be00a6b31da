// What the formats lose, in `Codec` and in each back end's encoder.
#include "longfold/codec.h"

#include <array>
#include <cmath>
#include <map>

#include "basis_support.h"
#include "tokens.h"

namespace longfold::test::codec_test {
namespace {

using enum Format;

constexpr int kDim = 128;
constexpr int kVectors = 2048;
constexpr std::array kQjlFormats{kTq4Qjl, kTq3Qjl, kTq2Qjl};

Array round_trip(const Codec& codec, const Array& x) {
  const Tensor decoded = codec.decode(codec.encode(Tensor::view(x.values.data(), DType::kF32, {x.tokens, x.dim})));
  return Array(Tensor::view(decoded.data(), DType::kF32, {x.tokens, 1, x.dim}));
}

double dot(const Array& a, const Array& b, std::int64_t token) {
  double sum = 0;
  for (int j = 0; j < a.dim; ++j) sum += double{a.at(token, 0, j)} * b.at(token, 0, j);
  return sum;
}

double mean_over_vectors(const Array& x, const std::function<double(std::int64_t)>& measure) {
  double sum = 0;
  for (std::int64_t token = 0; token < x.tokens; ++token) sum += measure(token);
  return sum / static_cast<double>(x.tokens);
}

/// Of unit vectors. It also equals the size times the squared error of an inner product with a random unit vector.
double squared_error(const Array& got, const Array& x) {
  return mean_over_vectors(x, [&](auto t) { return 1 + (dot(got, got, t) - 2 * dot(got, x, t)) / dot(x, x, t); });
}

/// What the squared error would be under the least-squares scale: the squared sine of the angle.
double squared_error_at_best_scale(const Array& got, const Array& x) {
  return mean_over_vectors(x,
                           [&](auto t) { return 1 - std::pow(dot(got, x, t), 2) / dot(got, got, t) / dot(x, x, t); });
}

/// By how many standard errors the mean of <got, x> / <x, x> misses 1.
double bias_in_standard_errors(const Array& got, const Array& x) {
  const auto miss = [&](std::int64_t t) { return dot(got, x, t) / dot(x, x, t) - 1; };
  const double mean = mean_over_vectors(x, miss);
  const double variance = mean_over_vectors(x, [&](auto t) { return std::pow(miss(t) - mean, 2); });
  return std::abs(mean) / std::sqrt(variance / static_cast<double>(x.tokens));
}

enum class Scale : std::uint8_t { kLeastSquares, kKeepsNorm, kUnbiased };

void expect_target_distortion(Format format, Scale scale, const Array& got, const Array& x) {
  struct Target {
    double error;
    double last_digit;
  };
  // At size 128: Lloyd-Max at 2 and 3 bits, the searched grids at 4, and QJL with an orthogonal projection.
  // int8's is a twelfth of its squared step, where the largest of 128 Gaussians has a mean square of 7.7.
  const std::map<Format, Target> targets{
      {kTq2, {.1160, 1e-4}}, {kTq3, {.0340, 1e-4}},  {kTq4, {.0079, 1e-4}},   {kInt4, {.0100, 1e-4}},
      {kInt8, {4e-5, 1e-5}}, {kTq2Qjl, {.20, 1e-2}}, {kTq3Qjl, {.066, 1e-3}}, {kTq4Qjl, {.019, 1e-3}},
  };
  constexpr double kSamplingNoise = 1.01;  // About three standard errors over `kVectors`.
  const double target = (targets.at(format).error + targets.at(format).last_digit / 2) * kSamplingNoise;
  SCOPED_TRACE(name_of(format));
  if (name_of(format).ends_with("qjl")) {
    EXPECT_LE(squared_error(got, x), target);
    return;
  }
  EXPECT_LE(squared_error_at_best_scale(got, x), target);
  // At the same angle, the three scales make the error its sine, its chord and its tangent.
  const std::array errors{target, 2 - 2 * std::sqrt(1 - target), target / (1 - target)};
  EXPECT_LE(squared_error(got, x), errors.at(static_cast<std::size_t>(scale)));
}

/// Vectors with `ones` equal coordinates, at every offset and at a few distances, in whole pages.
Array sparse_vectors(int dim, int ones) {
  Array x(std::int64_t{4 * dim + 63} / 64 * 64, 1, dim);
  const std::array distances{1, 2, 7, dim / 2};
  for (int token = 0; token < x.tokens; ++token) {
    for (int i = 0; i < ones; ++i) x.at(token, 0, (token + i * distances.at(token / dim % 4)) % dim) = 1;
  }
  return x;
}

void expect_sparse_as_good_as_dense(int dim, const std::function<Array(const Array&)>& through_format) {
  const Array dense = Tokens::normal(512, 1, dim, 1).v;
  const double dense_error = squared_error(through_format(dense), dense);
  for (const int ones : {1, 2}) {
    const Array sparse = sparse_vectors(dim, ones);
    EXPECT_LE(squared_error(through_format(sparse), sparse), 1.15 * dense_error) << ones << " of " << dim;
  }
}

TEST(CodecAlone, ReachesTheTargetDistortion) {
  const Array x = Array::normal(kVectors, 1, kDim, 1);
  for (const Format format : without_a_basis(quantized_formats())) {
    expect_target_distortion(format, Scale::kLeastSquares, round_trip({format, kDim}, x), x);
  }
}

TEST(CodecAlone, LosesTheSameAtEveryMagnitude) {
  const Array x = Array::normal(64, 1, kDim, 1);
  for (const Format format : without_a_basis(quantized_formats())) {
    const Codec codec(format, kDim);
    for (const float factor : {0x1p-40F, 0x1p40F}) {
      Array scaled = x;
      for (float& value : scaled.values) value *= factor;
      Array got = round_trip(codec, scaled);
      for (float& value : got.values) value /= factor;
      EXPECT_LE(relative_error(got, round_trip(codec, x)), 1e-6) << name_of(format) << " times " << factor;
    }
  }
}

TEST(CodecAlone, QjlAveragesToTheVectorOverSeeds) {
  constexpr int kSeeds = 400;
  const Array x = Array::normal(1, 1, kDim, 1);
  // The squared error of the mean over what noise alone leaves. Without a bias it is 1, with a deviation of 1/8.
  const auto excess = [&](Format format) {
    Array mean(1, 1, kDim);
    double noise = 0;
    for (int seed = 0; seed < kSeeds; ++seed) {
      const Array got = round_trip(Codec(format, kDim, seed), x);
      for (int j = 0; j < kDim; ++j) mean.values[j] += got.values[j] / kSeeds;
      noise += squared_error(got, x) / kSeeds / kSeeds;
    }
    return squared_error(mean, x) / noise;
  };
  for (const Format format : kQjlFormats) EXPECT_LT(excess(format), 1.5) << name_of(format);
  for (const Format biased : {kTq3, kTq2}) EXPECT_GT(excess(biased), 1.5) << name_of(biased);
}

TEST(CodecAlone, SparseVectorsDoAsWellAsDenseOnes) {
  for (const int dim : {24, 64, 72, 80, 96, 128, 248, 256}) {
    for (const Format format : without_a_basis(quantized_formats())) {
      SCOPED_TRACE(name_of(format));
      const Codec codec(format, dim);
      expect_sparse_as_good_as_dense(dim, [&](const Array& x) { return round_trip(codec, x); });
    }
  }
}

TEST(CodecAlone, PacksTightlyAtEverySize) {
  struct Packing {
    Format format;
    int bits;
    int scale_bytes;
  };
  const std::vector<Packing> packings{{kF16, 16, 0}, {kBF16, 16, 0}, {kInt8, 8, 2},   {kInt4, 4, 2},   {kTq4, 4, 2},
                                      {kTq3, 3, 2},  {kTq2, 2, 2},   {kTq4Qjl, 4, 4}, {kTq3Qjl, 3, 4}, {kTq2Qjl, 2, 4}};
  ASSERT_EQ(packings.size(), without_a_basis(formats()).size());
  for (const auto& [format, bits, scale_bytes] : packings) {
    for (int dim = 8; dim <= 576; dim += 8) {
      const Codec codec(format, dim);
      const Array x = Array::normal(3, 1, dim, 1);
      const std::size_t bytes = dim * bits / 8 + scale_bytes;
      EXPECT_EQ(codec.bytes_per_vector(), bytes) << name_of(format) << " at " << dim;
      EXPECT_EQ(codec.encode(Tensor::view(x.values.data(), DType::kF32, {3, dim})).size(), 3 * bytes);
    }
  }
}

TEST(CodecAlone, TheSeedMattersAndRepeats) {
  const Array x = Array::normal(8, 1, kDim, 1);
  for (const Format format : without_a_basis(quantized_formats())) {
    const auto with_seed = [&](std::uint64_t seed) { return round_trip({format, kDim, seed}, x); };
    EXPECT_TRUE(with_seed(7) == with_seed(7)) << name_of(format);
    EXPECT_FALSE(with_seed(7) == with_seed(8)) << name_of(format);
    EXPECT_FALSE(with_seed(7) == with_seed(7 + (std::uint64_t{1} << 63))) << name_of(format);
  }
}

class Encoder : public OnEachDevice {
 protected:
  static Tokens encoded(const Tokens& tokens, Format format, const Device& on = device(), std::uint64_t seed = 0) {
    CacheOptions options = all_cold(one_layer(format, 1, tokens.k.dim));
    options.layers[0].device = on;
    options.seed = seed;
    return Tokens::read(tokens.stored_in(Cache(options)));
  }

  /// Stores each pair's first number, and its negative, as keys and as values, and expects the second back.
  static void expect_rounding(Format format, const std::vector<std::pair<float, float>>& pairs) {
    Array given(2, 1, kDim);
    for (int j = 0; j < std::ssize(pairs); ++j) {
      given.at(0, 0, j) = pairs[j].first;
      given.at(1, 0, j) = -pairs[j].first;
    }
    const Tokens stored = encoded({given, given}, format);
    for (const Array& got : {stored.k, stored.v, round_trip({format, kDim}, given)}) {
      for (int j = 0; j < std::ssize(pairs); ++j) {
        EXPECT_EQ(got.at(0, 0, j), pairs[j].second) << std::hexfloat << pairs[j].first;
        EXPECT_EQ(got.at(1, 0, j), -pairs[j].second) << std::hexfloat << -pairs[j].first;
      }
    }
  }
};

TEST_P(Encoder, ReachesTheTargetDistortion) {
  const Tokens tokens = Tokens::normal(kVectors, 1, kDim, 1);
  for (const Format format : without_a_basis(quantized_formats())) {
    const Tokens got = encoded(tokens, format);
    expect_target_distortion(format, Scale::kKeepsNorm, got.k, tokens.k);
    expect_target_distortion(format, Scale::kUnbiased, got.v, tokens.v);
  }
}

TEST_P(Encoder, ValuesAndTheQjlFormsAreUnbiased) {
  const Tokens tokens = Tokens::normal(kVectors, 1, kDim, 2);
  for (const Format format : kQjlFormats) {
    const Tokens got = encoded(tokens, format);
    EXPECT_LT(bias_in_standard_errors(got.k, tokens.k), 4) << name_of(format);
    EXPECT_LT(bias_in_standard_errors(got.v, tokens.v), 4) << name_of(format);
  }
  for (const Format format : {kInt4, kTq4, kTq3, kTq2}) {
    const Tokens got = encoded(tokens, format);
    EXPECT_GT(bias_in_standard_errors(got.k, tokens.k), 4) << name_of(format);
    EXPECT_LT(bias_in_standard_errors(got.v, tokens.v), 4) << name_of(format);
  }
}

TEST_P(Encoder, SparseVectorsDoAsWellAsDenseOnes) {
  for (const auto& size_and_format : {std::pair{128, kInt4}, {72, kTq2}, {80, kTq3}, {96, kTq4}}) {
    expect_sparse_as_good_as_dense(size_and_format.first,
                                   [&](const Array& x) { return encoded({x, x}, size_and_format.second).v; });
  }
}

TEST_P(Encoder, KeepsZerosExactly) {
  const Tokens zeros{Array(64, 1, kDim), Array(64, 1, kDim)};
  for (const Format format : with_one_basis(formats())) EXPECT_EQ(encoded(zeros, format), zeros) << name_of(format);
}

TEST_P(Encoder, TheSeedMattersAndRepeats) {
  const Tokens tokens = Tokens::normal(64, 1, kDim, 3);
  const Tokens first = encoded(tokens, kInt4, device(), 7);
  const Tokens other = encoded(tokens, kInt4, device(), 8);
  EXPECT_EQ(encoded(tokens, kInt4, device(), 7), first);
  for (const auto side : {&Tokens::k, &Tokens::v}) {
    EXPECT_GT(relative_error(other.*side, first.*side), 0.1);  // Two independent errors of 0.1.
    EXPECT_LT(relative_error(other.*side, tokens.*side), 0.11);
  }
}

TEST_P(Encoder, AgreesWithTheReferenceAndCodecNearlyEverywhere) {
  // Arithmetic in f32 may settle a tie the other way. One other code moves even an int8 vector by 2e-3.
  const auto share_that_agrees = [](const Array& got, const Array& want) {
    return mean_over_vectors(want, [&](auto t) { return relative_error(got.slice(t, 1), want.slice(t, 1)) < 2e-4; });
  };
  const Tokens tokens = Tokens::normal(512, 1, kDim, 4);
  for (const Format format : without_a_basis(quantized_formats())) {
    SCOPED_TRACE(name_of(format));
    const Tokens got = encoded(tokens, format);
    const Tokens want = encoded(tokens, format, Device("reference"));
    EXPECT_GE(share_that_agrees(got.k, want.k), 0.98);
    EXPECT_GE(share_that_agrees(got.v, want.v), 0.98);
    // A `Codec` has the same codes under another scale.
    const Array alone = round_trip({format, kDim}, tokens.v);
    const auto is_parallel = [&](std::int64_t t) {
      return squared_error_at_best_scale(got.v.slice(t, 1), alone.slice(t, 1)) < 2e-4 * 2e-4;
    };
    EXPECT_GE(mean_over_vectors(alone, is_parallel), 0.98);
  }
}

TEST_P(Encoder, ChunkingChangesNothing) {
  // Not rounded to f16: a page must be the same whether or not its tokens waited in the hot tier.
  const Tokens tokens{Array::normal(400, 2, kDim, 5), Array::normal(400, 2, kDim, 6)};
  for (const Format format : {kF16, kInt4, kTq4Qjl}) {
    const Cache cache(one_layer(format, 2, kDim));
    const Tokens at_once = Tokens::read(tokens.stored_in(cache));
    for (const int chunk : {1, 7, 64, 65, 333}) {
      Sequence sequence = cache.sequence();
      tokens.append_in_chunks(sequence, chunk);
      EXPECT_EQ(Tokens::read(sequence), at_once) << name_of(format) << " in chunks of " << chunk;
    }
  }
}

TEST_P(Encoder, F16RoundsToNearestEven) {
  expect_rounding(kF16, {
                            {0x1.002p0F, 1},
                            {0x1.002002p0F, 0x1.004p0F},
                            {0x1.005FFEp0F, 0x1.004p0F},
                            {0x1.006p0F, 0x1.008p0F},
                            {0x1.FFEp0F, 2},
                            {65504, 65504},
                            {65488, 65472},
                            // Subnormals, which are the multiples of 2^-24.
                            {0x1p-24F, 0x1p-24F},
                            {0x1p-25F, 0},
                            {0x1.000002p-25F, 0x1p-24F},
                            {0x3p-25F, 0x2p-24F},
                            {0x5p-25F, 0x2p-24F},
                            {0x3FFp-24F, 0x3FFp-24F},
                            {0x7FFp-25F, 0x1p-14F},
                            {0x1p-140F, 0},
                        });
}

TEST_P(Encoder, Bf16RoundsToNearestEven) {
  expect_rounding(kBF16, {
                             {0x1.01p0F, 1},
                             {0x1.010002p0F, 0x1.02p0F},
                             {0x1.02FFFEp0F, 0x1.02p0F},
                             {0x1.03p0F, 0x1.04p0F},
                             {0x1.FFp0F, 2},
                             {0x1.FEp127F, 0x1.FEp127F},
                             // Subnormals, which are the multiples of 2^-133.
                             {0x1p-133F, 0x1p-133F},
                             {0x1p-134F, 0},
                             {0x3p-134F, 0x2p-133F},
                             {0x5p-134F, 0x2p-133F},
                             {0xFFp-134F, 0x1p-126F},
                         });
}

LONGFOLD_RUN_ON_EACH_DEVICE(Encoder);

}  // namespace
}  // namespace longfold::test::codec_test
