#include "support.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>

#include "arithmetic.h"

namespace longfold::test {

Array::Array(std::int64_t token_count, int head_count, int dimensions, float value)
    : tokens(token_count), heads(head_count), dim(dimensions), values(tokens * heads * dim, value) {}

Array::Array(const Tensor& tensor)
    : Array(tensor.shape()[0], static_cast<int>(tensor.shape()[1]),
            tensor.shape().size() == 3 ? static_cast<int>(tensor.shape()[2]) : 1) {
  const Tensor floats = tensor.to_host(DType::kF32);
  if (!values.empty()) std::memcpy(values.data(), floats.data(), values.size() * sizeof(float));
}

Array Array::normal(std::int64_t tokens, int heads, int dim, unsigned seed) {
  Array array(tokens, heads, dim);
  fill_normal(array.values.data(), array.values.size(), seed);
  return array;
}

void Array::fill_token(std::int64_t token, float value) { std::fill_n(&at(token, 0, 0), heads * dim, value); }

Array Array::slice(std::int64_t first, std::int64_t count) const {
  Array part(count, heads, dim);
  std::copy_n(values.begin() + first * heads * dim, part.values.size(), part.values.begin());
  return part;
}

Array Array::followed_by(const Array& more) const {
  Array joined = *this;
  joined.tokens += more.tokens;
  joined.values.insert(joined.values.end(), more.values.begin(), more.values.end());
  return joined;
}

Tensor Array::tensor(DType dtype) const {
  return Tensor::view(values.data(), DType::kF32, {tokens, heads, dim}).to_host(dtype);
}

double relative_error(const Array& got, const Array& want) {
  if (got.tokens != want.tokens || got.heads != want.heads || got.dim != want.dim) return INFINITY;
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < want.values.size(); ++i) {
    error += std::pow(double{got.values[i]} - want.values[i], 2);
    size += std::pow(double{want.values[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

Expected attention_in_float64(const Array& q, const Array& k, const Array& v, Positions positions,
                              const AttendOptions& options) {
  Expected expected{Array(q.tokens, q.heads, v.dim), Array(q.tokens, q.heads, 1)};
  const double scale = options.scale ? *options.scale : 1 / std::sqrt(q.dim);
  for (std::int64_t i = 0; i < q.tokens; ++i) {
    const std::int64_t own = positions.first_query + i - positions.first_key;
    const std::int64_t begin = std::max<std::int64_t>(own + 1 - positions.window, 0);
    const std::int64_t end = options.causal ? std::min(own + 1, k.tokens) : k.tokens;
    for (int head = 0; head < q.heads; ++head) {
      const int kv_head = head / (q.heads / k.heads);
      const float* query = &q.values[(i * q.heads + head) * q.dim];
      std::vector<double> scores;
      for (std::int64_t t = begin; t < end; ++t) {
        const double score = dot(query, &k.values[(t * k.heads + kv_head) * k.dim], q.dim);
        scores.push_back(options.softcap ? *options.softcap * std::tanh(scale * score / *options.softcap)
                                         : scale * score);
      }
      if (!options.sink_logits.empty()) scores.push_back(options.sink_logits[head]);
      const double top = scores.empty() ? 0 : std::ranges::max(scores);
      double total = 0;
      for (const double score : scores) total += std::exp(score - top);
      const double lse = top + std::log(total);
      std::vector<double> sum(v.dim);
      for (std::int64_t t = begin; t < end; ++t) {
        const double weight = std::exp(scores[t - begin] - lse);
        add_weighted(sum.data(), weight, &v.values[(t * v.heads + kv_head) * v.dim], v.dim);
      }
      std::ranges::copy(sum, &expected.out.at(i, head, 0));
      expected.lse.at(i, head, 0) = static_cast<float>(lse);
    }
  }
  return expected;
}

double kernel_bound(DType query_dtype, bool quantized) {
  if (query_dtype == DType::kBF16) return 1e-2;
  return quantized || query_dtype == DType::kF16 ? 2e-3 : 1e-4;
}

bool is_quantized(Format format) { return format != Format::kF16 && format != Format::kBF16; }

std::vector<Format> quantized_formats() {
  std::vector<Format> found;
  std::ranges::copy_if(formats(), std::back_inserter(found), is_quantized);
  return found;
}

const std::vector<std::string>& device_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> found{"reference", "cpu", "webgpu", "webgpu_portable"};
    try {
      const Device cuda("cuda");
      found.emplace_back("cuda");
    } catch (const DeviceError& error) {
      std::cerr << "The CUDA cases are left out: " << error.what() << '\n';
    }
    return found;
  }();
  return names;
}

std::vector<std::string> gpu_names() { return {device_names().begin() + 2, device_names().end()}; }

Device own_device(const std::string& name, DeviceOptions options) {
  options.portable = name == "webgpu_portable";
  return {options.portable ? "webgpu" : name, options};
}

Device shared_device(const std::string& name) {
  if (name != "webgpu_portable") return Device(name);
  static const auto* portable = new Device(own_device(name, {}));  // Like the library's own, it outlives main.
  return *portable;
}

CacheOptions OnEachDevice::one_layer(Format format, int kv_heads, int head_dim) {
  return {
      .layers = {{.keys = format, .values = format, .device = device()}}, .kv_heads = kv_heads, .head_dim = head_dim};
}

}  // namespace longfold::test
