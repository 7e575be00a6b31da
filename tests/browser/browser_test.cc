// Every workload in the browser, at WebGPU's default limits and with subgroups.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

#include "forwarding.h"
#include "support.h"
#include "workloads.h"

namespace longfold::browser {
namespace {

/// The files under wgsl/ that need a feature which only wgpu-native has.
const std::set<std::string> kNativeOnlyFiles{"slabs/read_many.wgsl", "slabs/write_many.wgsl"};

/// One for each adapter and mode, so that a shader is compiled once.
const Device& device(std::string_view adapter, bool portable) {
  static std::map<std::pair<std::string_view, bool>, Device> opened;
  if (!opened.contains({adapter, portable})) {
    const std::vector<DeviceInfo> found = devices();
    const auto info = std::ranges::find(found, adapter, &DeviceInfo::name);
    if (info == found.end()) throw DeviceError("the library did not list " + std::string(adapter));
    opened.emplace(std::pair{adapter, portable}, Device(info->id, {.portable = portable}));
  }
  return opened.at({adapter, portable});
}

std::vector<Workload> workloads_to_run() {
  std::vector<Workload> list = workloads();
  std::erase_if(list, [](const Workload& workload) { return !workload.tolerance; });
  return list;
}

test::Array flattened(const Tensor& tensor) {
  const Tensor floats = tensor.to_host(DType::kF32);
  return test::Array(Tensor::view(floats.data(), DType::kF32, {floats.size(), 1, 1}));
}

class WorkloadTest : public ::testing::TestWithParam<std::tuple<Workload, bool>> {};
class Compiles : public WorkloadTest {};
class Runs : public WorkloadTest {};

TEST_P(Compiles, WithoutError) {
  const auto& [workload, portable] = GetParam();
  EXPECT_NO_THROW(workload.run(device(kCompilingAdapter, portable)));
}

TEST_P(Runs, LikeTheReference) {
  const auto& [workload, portable] = GetParam();
  const std::vector<Tensor> got = workload.run(device(kRunningAdapter, portable));
  const std::vector<Tensor> want = workload.run(Device("reference"));
  ASSERT_FALSE(want.empty());
  ASSERT_EQ(got.size(), want.size());
  for (std::size_t index = 0; index < want.size(); ++index) {
    ASSERT_GT(want[index].size(), 0) << "result " << index;
    const double error = test::relative_error(flattened(got[index]), flattened(want[index]));
    EXPECT_LE(error, workload.tolerance.value_or(0)) << "result " << index;
    std::cout << "Result " << index << " is off by " << error << ".\n";
  }
}

std::string test_name(const ::testing::TestParamInfo<WorkloadTest::ParamType>& entry) {
  return std::get<0>(entry.param).name + (std::get<1>(entry.param) ? "_portable" : "_subgroups");
}

INSTANTIATE_TEST_SUITE_P(, Compiles, ::testing::Combine(::testing::ValuesIn(workloads()), ::testing::Bool()),
                         test_name);
INSTANTIATE_TEST_SUITE_P(, Runs, ::testing::Combine(::testing::ValuesIn(workloads_to_run()), ::testing::Bool()),
                         test_name);

TEST(Workloads, UseEveryShaderFile) {
  for (const Workload& workload : workloads()) {
    for (const bool portable : {false, true}) workload.run(device(kCompilingAdapter, portable));
  }
  const std::filesystem::path folder = LONGFOLD_WGSL_FOLDER;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
    if (file.path().extension() != ".wgsl") continue;
    const std::string name = file.path().lexically_relative(folder);
    const std::string text = (std::ostringstream() << std::ifstream(file.path()).rdbuf()).str();
    const bool is_used = std::ranges::any_of(
        compiled_shaders(), [&](const std::string& shader) { return shader.find(text) != std::string::npos; });
    EXPECT_EQ(is_used, !kNativeOnlyFiles.contains(name))
        << name << (is_used ? " is not native only" : " is in no shader that the browser compiled");
  }
  std::cout << "The browser compiled " << compiled_shaders().size() << " shaders.\n";
}

}  // namespace

}  // namespace longfold::browser
