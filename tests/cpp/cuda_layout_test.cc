// The CUDA back end's order of a page is plain host code, so this much of it is tested without a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "backends/cuda/attention/page_layout.h"
#include "formats/plain_layout.h"

namespace longfold::test {
namespace {

TEST(CudaLayout, GivesBackEveryBitOfAPlainPage) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run takes the same bytes.
  for (const Format format : formats()) {
    for (const int dim : {8, 24, 64, 80, 128, 192, 256, 576}) {
      for (const core::Side side : {core::Side::kKeys, core::Side::kValues}) {
        const auto layout = core::SideFormat::make(side, format, dim, DType::kF16, 0, core::Fit::kKeepNorm);
        std::vector<std::byte> plain(core::PlainLayout(layout).head_bytes());
        std::ranges::generate(plain, [&] { return static_cast<std::byte>(random()); });
        std::vector<std::byte> head(cuda::layout_of(layout).head_bytes, std::byte{0xA5});
        std::vector<std::byte> back(plain.size());
        cuda::from_plain(layout, plain.data(), head.data());
        cuda::to_plain(layout, head.data(), back.data());
        EXPECT_TRUE(back == plain) << name_of(format) << " at " << dim;
      }
    }
  }
}

}  // namespace
}  // namespace longfold::test
