// Vectors to rows of `PlainLayout`, each on its own.
#pragma once

#include <cstddef>
#include <vector>

#include "formats/format.h"
#include "longfold/tensor.h"

namespace longfold::core {

/// `vectors` is [count, dim] on the host. Neither a mean nor a row of a basis is taken from them.
std::vector<std::byte> encode_rows(const SideFormat& format, const Tensor& vectors);

}  // namespace longfold::core
