#include "dense_problem.h"

#include <algorithm>
#include <cmath>

#include "arithmetic.h"

namespace longfold::test {
namespace {

std::vector<std::size_t> axes_of(std::string_view layout) {
  std::vector<std::size_t> order;
  for (const char letter : layout) order.push_back(std::string_view("bhsd").find(letter));
  return order;
}

Values channels_of(const std::optional<Tensor>& given, const Values& of, float otherwise) {
  Values channels = given ? Values(*given) : Values({1}, otherwise);
  if (std::ssize(channels.elements) == of.shape[1] * of.shape[3]) channels.shape = {of.shape[1], of.shape[3]};
  return channels;
}

std::vector<double> scaled_and_biased(const Values& x, const std::optional<Tensor>& scale,
                                      const std::optional<Tensor>& bias) {
  const Values scales = channels_of(scale, x, 1);
  const Values biases = channels_of(bias, x, 0);
  std::vector<double> seen(x.elements.begin(), x.elements.end());
  for (std::int64_t i = 0; i < std::ssize(seen); ++i) {
    const std::int64_t head = i / (x.shape[2] * x.shape[3]) % x.shape[1];
    seen[i] = seen[i] * scales.at({head, i % x.shape[3]}) + biases.at({head, i % x.shape[3]});
  }
  return seen;
}

class Float64Attention {
 public:
  explicit Float64Attention(const DenseProblem& problem)
      : problem_(problem),
        options_(problem.options),
        q_(scaled_and_biased(problem.q, std::nullopt, options_.q_bias)),
        k_(scaled_and_biased(problem.k, options_.k_scale, options_.k_bias)),
        v_(scaled_and_biased(problem.v, options_.v_scale, options_.v_bias)) {}

  void solve_row(std::int64_t b, std::int64_t head, std::int64_t i, ExpectedValues& result) const {
    const std::int64_t kv_head = head / (problem_.q.shape[1] / problem_.k.shape[1]);
    const std::int64_t length = options_.kv_lengths ? options_.kv_lengths->at(b) : problem_.k.shape[2];
    const std::int64_t own = length - problem_.q.shape[2] + i;
    std::vector<double> scores;
    std::vector<const double*> values;
    for (std::int64_t t = 0; t < length; ++t) {
      const double added = mask_term({b, head, i, t});
      if ((options_.causal && t > own) || own - t >= options_.window.value_or(INT64_MAX) || added <= -1e29F) continue;
      scores.push_back(added + score(row(q_, problem_.q, {b, head, i, 0}), row(k_, problem_.k, {b, kv_head, t, 0})));
      values.push_back(row(v_, problem_.v, {b, kv_head, t, 0}));
    }
    if (!options_.sink_logits.empty()) scores.push_back(options_.sink_logits[head]);

    double top = -1e300;
    for (const double x : scores) top = std::max(top, x);
    double total = 0;
    for (const double x : scores) total += std::exp(x - top);
    std::vector<double> sum(problem_.v.shape[3]);
    for (std::size_t t = 0; t < values.size() && total != 0; ++t) {
      const double weight = std::exp(scores[t] - top) / total;
      add_weighted(sum.data(), weight, values[t], sum.size());
    }
    std::ranges::copy(sum, &result.out.at({b, head, i, 0}));
    result.lse.at({b, head, i}) = static_cast<float>(top + std::log(total));
  }

 private:
  static const double* row(const std::vector<double>& seen, const Values& x,
                           std::initializer_list<std::int64_t> index) {
    return &seen[&x.at(index) - x.elements.data()];
  }

  double mask_term(std::initializer_list<std::int64_t> index) const {
    if (!problem_.mask) return 0;
    const float entry = problem_.mask->at(index);
    if (problem_.mask_dtype != DType::kBool) return entry;
    return entry == 0 ? -INFINITY : 0;
  }

  double score(const double* query, const double* key) const {
    const std::int64_t dim = problem_.q.shape[3];
    double sum = dot(query, key, dim);
    sum *= options_.scale ? *options_.scale : 1 / std::sqrt(dim);
    return options_.softcap ? *options_.softcap * std::tanh(sum / *options_.softcap) : sum;
  }

  const DenseProblem& problem_;
  const AttentionOptions& options_;
  std::vector<double> q_;
  std::vector<double> k_;
  std::vector<double> v_;
};

}  // namespace

ExpectedValues DenseProblem::in_float64() const {
  ExpectedValues result{Values({q.shape[0], q.shape[1], q.shape[2], v.shape[3]}),
                        Values(Shape{q.shape[0], q.shape[1], q.shape[2]})};
  const Float64Attention solver(*this);
  for (std::int64_t b = 0; b < q.shape[0]; ++b) {
    for (std::int64_t head = 0; head < q.shape[1]; ++head) {
      for (std::int64_t i = 0; i < q.shape[2]; ++i) solver.solve_row(b, head, i, result);
    }
  }
  const std::vector<std::size_t> axes = axes_of(options.layout);
  return {result.out.transposed(axes), result.lse.transposed({axes.begin(), axes.end() - 1})};
}

Attention DenseProblem::run(const Device& device, const std::optional<Device>& home) const {
  const auto argument = [&](const Values& x, DType dtype) {
    const Tensor tensor = x.transposed(axes_of(options.layout)).tensor(dtype, storage, home);
    Shape shape = tensor.shape();
    Shape strides = tensor.strides();
    if (x.shape[0] != q.shape[0]) {
      shape[options.layout.find('b')] = q.shape[0];
      strides[options.layout.find('b')] = 0;
    }
    return tensor.as_strided(shape, strides);
  };
  AttentionOptions all = options;
  all.return_lse = true;
  all.device = device;
  if (mask) all.mask = mask->tensor(mask_dtype, storage, home);
  return attention(argument(q, q_dtype), argument(k, k_dtype), argument(v, v_dtype), all);
}

void DenseProblem::expect_right_on(const Device& device) const {
  const ExpectedValues want = in_float64();
  for (const std::optional<Device>& home : homes_for(device)) {
    if (home && storage == Storage::kReversed) continue;
    SCOPED_TRACE(home ? "tensors on the device" : "tensors on the host");
    const Attention got = run(device, home);
    EXPECT_TRUE(matches(got, want));
    EXPECT_EQ(got.out.dtype(), q_dtype);
    EXPECT_EQ(got.out.device().has_value(), home.has_value());
    EXPECT_EQ(got.lse.device().has_value(), home.has_value());
    const Attention again = run(device, home);
    EXPECT_TRUE(have_same_bits(got.out, again.out) && have_same_bits(got.lse, again.lse));
  }
  // On CUDA, 16-bit tensors take other kernels.
  if (device.info().backend != "cuda" || q_dtype != DType::kF32 || k_dtype != q_dtype || v_dtype != q_dtype) return;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    SCOPED_TRACE(name_of(dtype));
    DenseProblem narrow = *this;
    narrow.q_dtype = narrow.k_dtype = narrow.v_dtype = dtype;
    for (Values* x : {&narrow.q, &narrow.k, &narrow.v}) *x = Values(x->tensor(dtype));
    narrow.expect_right_on(device);
  }
}

}  // namespace longfold::test
