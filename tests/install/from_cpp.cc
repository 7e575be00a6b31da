// Links a function of each public header, and catches an error by its type.
#include <longfold/basis_attention.h>
#include <longfold/cache.h>
#include <longfold/cuda.h>
#include <longfold/delta_rule.h>
#include <longfold/error.h>

#include <functional>
#include <iostream>
#include <vector>

using namespace longfold;

namespace {

template <typename Exception>
bool throws(const std::function<void()>& call) {
  try {
    call();
  } catch (const Exception&) {
    return true;
  }
  return false;
}

}  // namespace

int main() try {
  const Device cpu(devices().front().id);
  cpu.self_test();
  const std::vector<float> threes(64, 3);
  const Tensor token = Tensor::view(threes.data(), parse_dtype("f32"), {1, 1, 64});
  const Format format = parse_format(name_of(formats().front()));
  Sequence sequence = Cache({.layers = {{format, format, {}, cpu}}, .kv_heads = 1, .head_dim = 64}).sequence();
  std::cout << *reinterpret_cast<const float*>(sequence.step(0, token, token, token).out.data()) << '\n';

  const bool all_refuse =
      throws<InvalidArgument>([&] { Codec(format, 7); }) &&
      throws<InvalidArgument>([&] { attention(token, {}, {}); }) && throws<InvalidArgument>([&] { merge({}); }) &&
      throws<InvalidArgument>([&] { gated_delta_rule({}); }) &&
      throws<InvalidArgument>([&] { gated_delta_rule_backward({}, {}); }) &&
      throws<InvalidArgument>([&] { basis_attention({}, {}, {}, {}); }) && throws<Error>([&] { cuda::data(token); }) &&
      throws<Error>([&] { cuda::view(cpu, threes.data(), DType::kF32, {64}); }) &&
      throws<FileError>([&] { load("", cpu); });
  return all_refuse ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
