// `merge` joins attention over disjoint keys into attention over all of them.
#include <algorithm>
#include <cmath>

#include "dense_problem.h"
#include "simd_targets.h"

namespace longfold::test::merge_test {
namespace {

using enum DType;
using enum Storage;

std::vector<ExpectedValues> normal_parts(unsigned count, const Shape& shape, DType dtype = kF32) {
  std::vector<ExpectedValues> parts;
  parts.reserve(count);
  for (unsigned i = 0; i < count; ++i) {
    parts.push_back({Values::normal(shape, 2 * i, dtype), Values::normal({shape.begin(), shape.end() - 1}, 2 * i + 1)});
  }
  return parts;
}

ExpectedValues merge_in_float64(const std::vector<ExpectedValues>& parts) {
  ExpectedValues whole = parts[0];
  const std::size_t dim = whole.out.shape.back();
  for (std::size_t row = 0; row < whole.lse.elements.size(); ++row) {
    double top = -1e300;
    for (const auto& [out, lse] : parts) top = std::max<double>(top, lse.elements[row]);
    double total = 0;
    for (const auto& [out, lse] : parts) total += std::exp(lse.elements[row] - top);
    std::vector<double> sum(dim);
    for (const auto& [out, lse] : parts) {
      if (lse.elements[row] == -INFINITY) continue;
      const double weight = std::exp(lse.elements[row] - top) / total;
      for (std::size_t j = 0; j < dim; ++j) sum[j] += weight * out.elements[row * dim + j];
    }
    std::ranges::copy(sum, &whole.out.elements[row * dim]);
    whole.lse.elements[row] = static_cast<float>(top + std::log(total));
  }
  return whole;
}

std::vector<Attention> tensors_of(const std::vector<ExpectedValues>& parts, DType dtype = kF32,
                                  Storage storage = kPacked, const std::optional<Device>& home = std::nullopt) {
  std::vector<Attention> tensors;
  tensors.reserve(parts.size());
  for (const auto& [out, lse] : parts)
    tensors.push_back({out.tensor(dtype, storage, home), lse.tensor(kF32, storage, home)});
  return tensors;
}

class Merge : public OnEachDevice {
 protected:
  static void expect_right(const std::vector<ExpectedValues>& parts, DType dtype = kF32, Storage storage = kPacked) {
    const ExpectedValues want = merge_in_float64(parts);
    on_each_target(GetParam(), [&](const Device& on) {
      for (const std::optional<Device>& home : homes_for(on)) {
        SCOPED_TRACE(home ? "tensors on the device" : "tensors on the host");
        const Attention got = merge(tensors_of(parts, dtype, storage, home), on);
        EXPECT_TRUE(matches(got, want));
        EXPECT_EQ(got.out.dtype(), dtype);
        EXPECT_EQ(got.out.device().has_value(), home.has_value());
      }
    });
  }
};

TEST_P(Merge, OfSplitsEqualsTheWhole) {
  DenseProblem whole{Values::normal({2, 6, 13, 32}, 1), Values::normal({2, 2, 300, 32}, 2),
                     Values::normal({2, 2, 300, 32}, 3)};
  whole.options.sink_logits = {5, 0, -3, -INFINITY, 9, 2};
  for (const std::optional<Device>& home : homes_for(device())) {
    AttentionOptions options = whole.options;
    options.return_lse = true;
    options.device = device();
    std::vector<Attention> parts;
    std::int64_t first = 0;
    for (const std::int64_t count : {1, 0, 199, 100}) {
      const auto split = [&](const Values& x) {
        const Tensor all = x.tensor(kF32, kPacked, home);
        return all.as_strided({2, 2, count, 32}, all.strides(), first * 32);
      };
      parts.push_back(attention(whole.q.tensor(kF32, kPacked, home), split(whole.k), split(whole.v), options));
      options.sink_logits.clear();
      first += count;
    }
    EXPECT_TRUE(matches(merge(parts, device()), whole.in_float64()));
  }
}

TEST_P(Merge, TakesEachTypeAndSize) {
  for (const DType dtype : {kF32, kF16, kBF16}) {
    for (const int dim : {1, 3, 27, 128, 575, 576}) {
      SCOPED_TRACE(::testing::Message() << name_of(dtype) << " of size " << dim);
      expect_right(normal_parts(3, {2, 3, 5, dim}, dtype), dtype);
    }
  }
}

TEST_P(Merge, TakesAnyNumberOfPartsAndRows) {
  expect_right(normal_parts(1, {5, 27}));
  expect_right(normal_parts(70, {1, 27}));
  expect_right(normal_parts(2, {0, 3, 27}));
  expect_right(normal_parts(2, {66'000, 4}));
}

TEST_P(Merge, TakesItsOwnResultsOfAnOddSize) {
  const std::vector<ExpectedValues> parts = normal_parts(3, {2, 5, 27});
  const std::vector<Attention> tensors = tensors_of(parts, kF32, kPacked, device());
  const Attention first_two = merge(std::span(tensors).first(2));
  EXPECT_TRUE(matches(merge(std::vector{first_two, tensors[2]}), merge_in_float64(parts)));
}

TEST_P(Merge, TakesStridedParts) {
  for (const Storage storage : {kPadded, kMisaligned, kColumnMajor})
    expect_right(normal_parts(3, {7, 27}, kF16), kF16, storage);
  const std::vector<ExpectedValues> parts = normal_parts(3, {2, 7, 27});
  for (const Storage storage : {kMisaligned, kColumnMajor, kReversed}) {
    EXPECT_TRUE(matches(merge(tensors_of(parts, kF32, storage), device()), merge_in_float64(parts)));
  }
}

TEST_P(Merge, TakesPartsFromTheHostAndTheDeviceTogether) {
  const std::vector<ExpectedValues> parts = normal_parts(4, {7, 27});
  std::vector<Attention> tensors = tensors_of(parts);
  tensors[1].out = tensors[1].out.to(device());
  tensors[2].lse = tensors[2].lse.to(device());
  EXPECT_TRUE(matches(merge(tensors), merge_in_float64(parts)));
}

TEST_P(Merge, LeavesOutEmptyPartsThatHoldNan) {
  // Row r lacks the parts whose bits are set in r, so the last lacks all.
  std::vector<ExpectedValues> parts = normal_parts(3, {8, 27});
  for (int row = 0; row < 8; ++row) {
    for (int part = 0; part < 3; ++part) {
      if ((row >> part & 1) == 0) continue;
      parts[part].lse.at({row}) = -INFINITY;
      std::fill_n(&parts[part].out.at({row, 0}), 27, NAN);
    }
  }
  expect_right(parts);
}

TEST_P(Merge, ANanOrInfiniteLogSumExpSpoilsOnlyItsRow) {
  std::vector<ExpectedValues> parts = normal_parts(3, {8, 27});
  for (int part = 0; part < 3; ++part) {
    parts[part].lse.at({part}) = NAN;
    parts[part].lse.at({4 + part}) = INFINITY;
  }
  expect_right(parts);
}

TEST_P(Merge, LargeLogSumExpsDoNotOverflow) {
  std::vector<ExpectedValues> parts = normal_parts(3, {4, 27});
  for (ExpectedValues& part : parts) {
    part.lse.at({0}) += 200;
    part.lse.at({1}) -= 200;
    part.lse.at({2}) *= 1e4F;
  }
  expect_right(parts);
}

TEST_P(Merge, HostPartsMayOutgrowABinding) {
  const std::vector<ExpectedValues> parts = normal_parts(2, {1100, 576});
  const Device small = own_device(GetParam(), {.max_buffer_bytes = std::size_t{1} << 20});
  EXPECT_TRUE(matches(merge(tensors_of(parts), small), merge_in_float64(parts)));
}

TEST_P(Merge, RefusesPartsThatDoNotFitTogether) {
  const auto part = [](const Shape& out, const Shape& lse, DType out_dtype = kF32, DType lse_dtype = kF32) {
    return Attention{Values(out).tensor(out_dtype), Values(lse).tensor(lse_dtype)};
  };
  const auto expect_refused = [](const std::vector<Attention>& parts, const std::string& cause) {
    expect_error<InvalidArgument>([&] { merge(parts, device()); }, "merge: " + cause);
  };
  const Attention good = part({3, 8}, {3});
  expect_refused({}, "there are no parts");
  expect_refused({good, part({4, 8}, {4})}, "output 1 is f32 [4, 8], but the first is f32 [3, 8]");
  expect_refused({good, part({3, 8}, {3}, kF16)}, "output 1 is f16 [3, 8]");
  expect_refused({good, part({3, 8}, {3, 1})}, "log-sum-exp 1 is f32 [3, 1], but its output needs f32 [3]");
  expect_refused({part({3, 8}, {3}, kF32, kF16)}, "log-sum-exp 0 is f16 [3]");
  expect_refused({{good.out, Tensor()}}, "log-sum-exp 0 is f32 [0]");
  expect_refused({part({3, 8}, {3}, kI8)}, "an output must be f32, f16 or bf16, not int8");
  expect_refused({part({8}, {1})}, "an output has the shape [8]");
  expect_refused({part({3, 0}, {3})}, "an output has the shape [3, 0]");
  expect_refused({part({3, 577}, {3})}, "an output has the shape [3, 577]");
}

LONGFOLD_RUN_ON_EACH_DEVICE(Merge);

class MergeOnGpu : public OnEachDevice {};

TEST_P(MergeOnGpu, RefusesPartsThatItCannotReach) {
  const std::vector<ExpectedValues> parts = normal_parts(2, {2, 7, 27});
  expect_error<InvalidArgument>([&] { merge(tensors_of(parts, kF32, kPacked, device()), Device("cpu")); },
                                "merge: a part lies on another device than cpu");
  expect_error<InvalidArgument>([&] { merge(tensors_of(parts, kF32, kPadded, device())); }, "must lie evenly apart");
}

LONGFOLD_RUN_ON_EACH_GPU(MergeOnGpu);

}  // namespace
}  // namespace longfold::test::merge_test
