// Decoding steps whose tensors all lie on the GPU, which CUDA plans there, against float64.
#include "tokens.h"

namespace longfold::test::gpu_steps_test {
namespace {

struct Batch {
  Format keys;
  Format values;
  DType dtype;
  int dim;
  int group;
  std::vector<std::int64_t> lengths;
  std::optional<std::int64_t> window{};
  int steps = 70;
};

class GpuSteps : public OnEachDevice {
 protected:
  static constexpr int kKvHeads = 2;

  /// Each checked output is compared with attention over what the cache held before the step, and the step's token.
  static void check(const Batch& shape) {
    CacheOptions options = one_layer(shape.keys, kKvHeads, shape.dim);
    options.layers[0].values = shape.values;
    options.layers[0].window = shape.window;
    options.dtype = shape.dtype;
    const Cache cache(options);
    std::vector<Sequence> sequences;
    std::vector<BatchEntry> batch;
    sequences.reserve(shape.lengths.size());
    for (const std::int64_t length : shape.lengths) {
      sequences.push_back(Tokens::normal(length, kKvHeads, shape.dim, batch.size()).stored_in(cache));
      batch.push_back({sequences.back(), 1});
    }
    const std::int64_t rows = std::ssize(batch);
    AttendOptions scores{{.softcap = 30, .return_lse = true}};
    for (int head = 0; head < kKvHeads * shape.group; ++head)
      scores.sink_logits.push_back(static_cast<float>(head % 3));
    ScoreOptions on_device{.softcap = scores.softcap, .return_lse = true};
    on_device.sinks = Tensor::view(scores.sink_logits.data(), DType::kF32, {kKvHeads * shape.group}).to(device());

    for (int step = 0; step < shape.steps; ++step) {
      const Array q = Array::normal(rows, kKvHeads * shape.group, shape.dim, step).rounded(shape.dtype);
      const Tokens fresh = Tokens::normal(rows, kKvHeads, shape.dim, 1000 + step);
      const Tokens added{fresh.k.rounded(shape.dtype), fresh.v.rounded(shape.dtype)};
      const bool is_checked = step < 2 || step == shape.steps - 1;
      std::vector<Tokens> before;
      for (std::int64_t row = 0; row < rows && is_checked; ++row) before.push_back(Tokens::read(sequences[row]));
      const auto sent = [&](const Array& array) { return array.tensor(shape.dtype).to(device()); };
      const Attention got = cache.step(0, batch, sent(q), sent(added.k), sent(added.v), on_device);
      if (!is_checked) continue;
      const Array out(got.out);
      const Array lse(got.lse.as_strided({rows, q.heads, 1}, {q.heads, 1, 1}));
      for (std::int64_t row = 0; row < rows; ++row) {
        SCOPED_TRACE(testing::Message() << name_of(shape.keys) << ", step " << step << ", row " << row);
        const std::int64_t position = shape.lengths[row] + step;
        const Tokens seen = before[row].followed_by(added.slice(row, 1));
        const Positions positions{position, position - before[row].count(), shape.window.value_or(INT32_MAX)};
        const Expected want = attention_in_float64(q.slice(row, 1), seen.k, seen.v, positions, scores);
        const double bound = kernel_bound(shape.dtype, is_quantized(shape.keys) || is_quantized(shape.values));
        ASSERT_LT(relative_error(out.slice(row, 1), want.out), bound);
        ASSERT_LT(relative_error(lse.slice(row, 1), want.lse), bound);
      }
    }
    cache.check();

    // The first row's pages, the aged ones included, are those of a sequence that was given its tokens by the host.
    Sequence appended = Tokens::normal(shape.lengths[0], kKvHeads, shape.dim, 0).stored_in(cache);
    for (int step = 0; step < shape.steps; ++step) {
      Tokens::normal(rows, kKvHeads, shape.dim, 1000 + step).slice(0, 1).append_to(appended);
    }
    EXPECT_EQ(Tokens::read(sequences[0]), Tokens::read(appended));
  }
};

TEST_P(GpuSteps, OneLongRow) { check({Format::kInt4, Format::kInt4, DType::kF16, 128, 4, {20'000}}); }

TEST_P(GpuSteps, RowsOfUnequalLengths) {
  check({Format::kInt4, Format::kInt4, DType::kBF16, 128, 4, {300, 0, 9000, 63, 255, 1}});
  check({Format::kF16, Format::kF16, DType::kF16, 64, 3, {300, 0, 9000, 63}});
}

TEST_P(GpuSteps, MoreRowsThanTheGpuRunsAtOnce) {
  std::vector<std::int64_t> lengths(400);
  for (std::size_t row = 0; row < lengths.size(); ++row) lengths[row] = row == 77 ? 30'000 : 255 - row % 200;
  check({Format::kTq3, Format::kTq4, DType::kF16, 64, 2, lengths, std::nullopt, 3});
}

TEST_P(GpuSteps, WindowsAndOtherShapes) {
  check({Format::kInt8, Format::kInt8, DType::kF16, 128, 12, {700, 40}, 150});
  check({Format::kF16, Format::kTq3Qjl, DType::kF16, 40, 1, {500, 190}});
  check({Format::kInt4, Format::kInt4, DType::kF32, 256, 2, {250}});
  check({Format::kF16, Format::kF16, DType::kF16, 512, 20, {700, 40}, 150, 3});
  check({Format::kTq4Qjl, Format::kTq4Qjl, DType::kBF16, 512, 12, {400}, std::nullopt, 3});
}

// Only CUDA plans such steps by itself. On WebGPU they take the way that the other suites cover.
std::vector<std::string> planning_gpus() {
  std::vector<std::string> names = gpu_names();
  std::erase_if(names, [](const std::string& name) { return name != "cuda"; });
  return names;
}

INSTANTIATE_TEST_SUITE_P(, GpuSteps, ::testing::ValuesIn(planning_gpus()),
                         [](const auto& entry) { return entry.param; });
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GpuSteps);

}  // namespace
}  // namespace longfold::test::gpu_steps_test
