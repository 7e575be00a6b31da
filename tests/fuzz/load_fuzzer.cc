// Any bytes must either be refused with a `FileError`, or give a sequence that can be used.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "longfold/cache.h"
#include "longfold/error.h"

namespace {

using longfold::DType;
using longfold::Tensor;

void use(longfold::Sequence& sequence, int layer) {
  const longfold::KeysAndValues stored = sequence.read(layer);
  const auto zeros_like = [](const Tensor& like, std::int64_t tokens) {
    const Tensor zeros = Tensor::empty(DType::kF32, {tokens, like.shape()[1], like.shape()[2]});
    std::memset(zeros.data(), 0, zeros.size() * sizeof(float));
    return zeros;
  };
  sequence.step(layer, zeros_like(stored.keys, 1), zeros_like(stored.keys, 1), zeros_like(stored.values, 1));
  sequence.append(layer, zeros_like(stored.keys, 70), zeros_like(stored.values, 70));
  sequence.read(layer);
}

/// A path to a file in memory that holds `bytes`.
std::string file_with(std::span<const std::uint8_t> bytes) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 || pwrite(descriptor, bytes.data(), bytes.size(), 0) != std::ssize(bytes))
    std::abort();
  return "/proc/self/fd/" + std::to_string(descriptor);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer names these.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    longfold::Extras extras;
    longfold::Sequence sequence = longfold::load(file_with({data, size}), longfold::Device("cpu"), &extras);
    try {
      use(sequence, 0);
      sequence.truncate(sequence.length() / 2);
      use(sequence, 0);
    } catch (const longfold::InvalidArgument&) {  // NOLINT(bugprone-empty-catch): a window, or the limit of tokens.
    }
    return 0;
  } catch (const longfold::FileError&) {
    return 0;
  }
}

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

/// Few changes of length would leave a header that fills its stated size, so half of them mend that.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  std::uint64_t length = 0;
  if (size >= sizeof length) std::memcpy(&length, data, sizeof length);
  if (seed % 2 == 0 || length == 0 || length > size - sizeof length) return LLVMFuzzerMutate(data, size, max_size);
  std::uint8_t* header = data + sizeof length;
  const std::vector<std::uint8_t> tensors(header + length, data + size);
  length = LLVMFuzzerMutate(header, length, max_size - sizeof length - tensors.size());
  std::memcpy(data, &length, sizeof length);
  return std::ranges::copy(tensors, header + length).out - data;
}
// NOLINTEND(readability-identifier-naming)
