// The new tokens of a call.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ops/backend.h"

namespace longfold::core {

/// Their shapes are valid, and those on the host can be stored.
struct Chunk {
  const Tensor& keys;
  const Tensor& values;
  std::array<float, 2> ranges;              ///< By side: those of the layer's formats, whatever page a token goes to.
  Buffer* fault_flag;                       ///< Null if both are on the host.
  std::span<const std::int64_t> token_ids;  ///< May be empty.

  /// Jobs that read these tokens, or else exact pages.
  WriteCall write_call(const SideFormat& format, int heads, bool reads_chunk, std::span<const WriteJob> jobs) const {
    if (!reads_chunk) return {format, heads, nullptr, jobs};
    const bool is_keys = format.side == Side::kKeys;
    return {.format = format,
            .heads = heads,
            .source = is_keys ? &keys : &values,
            .jobs = jobs,
            .fault_flag = fault_flag,
            .range = ranges.at(static_cast<std::size_t>(format.side)),
            .values = is_keys && values.device() ? &values : nullptr,
            .value_range = ranges[1]};
  }
};

}  // namespace longfold::core
