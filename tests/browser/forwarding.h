// What the tests know of this folder's WebGPU, which takes wgpu-native's place and forwards each call to the browser.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace longfold::browser {

/// The name of the browser's adapter as it is.
constexpr std::string_view kRunningAdapter = "the browser's adapter";
/// The same, posing as a discrete GPU with subgroups of 32 so as to be given the shaders for one. It checks each
/// shader and pipeline but runs nothing, and its buffers read as zeros.
constexpr std::string_view kCompilingAdapter = "the browser's compiler";

/// Every shader that the compiling adapter has accepted so far.
const std::set<std::string>& compiled_shaders();

}  // namespace longfold::browser
