// ggml's structures and the numbers of its operations change between releases, often under one API version.
#pragma once

#include <optional>
#include <string>

namespace longfold::ggml {

/// How the ggml of this process differs from the one whose headers were compiled in, if it does. Changes nothing.
std::optional<std::string> abi_difference();

}  // namespace longfold::ggml
