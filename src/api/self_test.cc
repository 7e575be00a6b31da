// Tries each kind of kernel on a device, against the float64 reference.
#include <cmath>
#include <random>

#include "common/numbers.h"
#include "common/text.h"
#include "longfold/cache.h"
#include "longfold/delta_rule.h"
#include "longfold/paged.h"
#include "ops/strided.h"

namespace longfold {
namespace {

constexpr int kDim = 128;
constexpr double kKernelBound = 2e-3;

class SelfTest {
 public:
  explicit SelfTest(const Device& device) : device_(device) {}

  /// The encoder is held to its format's loss, and attention to what the cache then holds.
  void try_cache(Format format, double loss) {
    const Tensor keys = uniform({400, 2, kDim});
    const Tensor values = uniform({400, 2, kDim});
    Sequence sequence =
        Cache({.layers = {{format, format, std::nullopt, device_, Rope()}}, .kv_heads = 2, .head_dim = kDim})
            .sequence();
    sequence.append(0, keys, values);
    const KeysAndValues stored = sequence.read(0);
    compare(core::text("storing ", name_of(format), " keys"), stored.keys, keys, loss);
    compare(core::text("storing ", name_of(format), " values"), stored.values, values, loss);
    for (const int count : {1, 20}) {
      const Tensor queries = uniform({count, 8, kDim}, -4, 4);
      compare(core::text(count == 1 ? "decode" : "prefill", " over ", name_of(format)), sequence.attend(0, queries).out,
              known_attention(queries, stored), kKernelBound);
    }
  }

  /// Decode and prefill in one batch, over a page that was encoded at once, one that was encoded from its exact copy,
  /// and exact ones. What the codes stand for is read from a cache that encodes the same tokens.
  void try_paged() {
    constexpr std::int64_t kTokens = 150;
    constexpr std::int64_t kQueries = 21;
    const Tensor keys = uniform({kTokens, 2, kDim});
    const Tensor values = uniform({kTokens, 2, kDim});
    const PagedKernels kernels({.kv_heads = 2, .head_dim = kDim, .device = device_});
    const auto bytes = [&](Shape shape, std::size_t last) {
      shape.push_back(static_cast<std::int64_t>(last));
      return Tensor::empty(DType::kU8, shape, device_);
    };
    const auto table = [&](const std::vector<std::int32_t>& numbers) {
      return Tensor::view(numbers.data(), DType::kI32, {std::ssize(numbers)}).to(device_);
    };
    PagedBatch batch{bytes({3, 2}, kernels.head_bytes()),
                     table({2, 0, 1, 2, 0, 1}).as_strided({2, 3}, {3, 1}),
                     table({kTokens, kTokens}),
                     table({0, kTokens, kTokens}),
                     bytes({2, 2}, kernels.exact_head_bytes()),
                     table({1, 0, -1})};
    kernels.store(batch, keys.to(device_), values.to(device_));
    kernels.encode(batch);
    batch.exact_slots = table({-1, 0, -1});
    batch.query_starts = table({0, 1, kQueries});
    const Tensor queries = uniform({kQueries, 8, kDim}, -4, 4);
    const Tensor out = Tensor::empty(DType::kF16, queries.shape(), device_);
    kernels.attend(batch, queries.to(device_), out, bytes({}, kernels.workspace_bytes({8, 2, 3, kQueries})));

    Sequence sequence =
        Cache({.layers = {{.device = device_}}, .kv_heads = 2, .head_dim = kDim, .hot_tokens = 0, .exact_prefix = 0})
            .sequence();
    sequence.append(0, keys, values);
    const KeysAndValues stored = sequence.read(0);
    for (const auto& [first, count] : {std::pair<std::int64_t, std::int64_t>{0, 1}, {1, kQueries - 1}}) {
      compare(count == 1 ? "paged decode" : "paged prefill", core::slice(out, first, count),
              known_attention(core::slice(queries, first, count), stored), kKernelBound);
    }
  }

  void try_delta_rule(int tokens) {
    const Shape vectors{1, tokens, 2, kDim};
    const DeltaInputs inputs{uniform(vectors), uniform(vectors), uniform(vectors), uniform({1, tokens, 2}, -0.2F, 0),
                             uniform({1, tokens, 2}, 0, 1)};
    const DeltaOutputs upstream{uniform(vectors)};
    const DeltaOptions tried{.use_qk_l2norm = true, .device = device_};
    const DeltaOptions known{.use_qk_l2norm = true, .device = reference_};
    const std::string name = core::text("the gated delta rule over ", tokens, " tokens");
    compare(name, gated_delta_rule(inputs, tried).out, gated_delta_rule(inputs, known).out, 1e-2);
    if (tokens == 1) return;
    const DeltaInputs got = gated_delta_rule_backward(inputs, upstream, tried);
    const DeltaInputs want = gated_delta_rule_backward(inputs, upstream, known);
    for (const auto gradient :
         {&DeltaInputs::q, &DeltaInputs::k, &DeltaInputs::v, &DeltaInputs::g, &DeltaInputs::beta}) {
      compare("a gradient of " + name, got.*gradient, want.*gradient, 1e-2);
    }
  }

 private:
  /// In f16, which takes the fast kernels.
  Tensor uniform(const Shape& shape, float low = -1, float high = 1) {
    const Tensor tensor = Tensor::empty(DType::kF16, shape);
    std::uniform_real_distribution<float> distribution(low, high);
    for (std::int64_t i = 0; i < tensor.size(); ++i) {
      core::store_element(DType::kF16, tensor.data() + 2 * i, distribution(random_));
    }
    return tensor;
  }

  Tensor known_attention(const Tensor& queries, const KeysAndValues& stored) const {
    return attention(queries, stored.keys, stored.values, {{}, "shd", true, {}, {}, {}, {}, {}, {}, {}, {}, reference_})
        .out;
  }

  void compare(const std::string& work, const Tensor& got, const Tensor& want, double bound) const {
    const double error = core::relative_error(got, want);
    if (error <= bound) return;
    throw DeviceError(core::text("self-test of ", device_.info().id, " (", device_.info().name, "): ", work,
                                 " has an error of ", error, ", where ", bound, " is the most"));
  }

  const Device& device_;
  Device reference_{"reference"};
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
};

}  // namespace

void Device::self_test() const {
  SelfTest test(*this);
  test.try_cache(Format::kF16, 0);
  test.try_cache(Format::kInt4, 0.12);
  test.try_cache(Format::kBasisTq4, 0.12);
  test.try_paged();
  test.try_delta_rule(1);
  test.try_delta_rule(70);
}

}  // namespace longfold
