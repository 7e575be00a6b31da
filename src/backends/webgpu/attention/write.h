// One dispatch of ops/store.wgsl or ops/encode.wgsl, over jobs that the host or a shader has listed.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backends/webgpu/runtime/operands.h"

namespace longfold::webgpu {

struct WriteJobs {
  static constexpr std::size_t kEntriesEach = 2;

  WGPUBuffer tables;  ///< Null for the stream's own.
  std::uint32_t first;
  std::size_t count;
  RotationTables rotation;
  const Operand& source;                         ///< If that is a tensor.
  std::array<std::vector<WGPUBuffer>, 2> slabs;  ///< The sources, and the targets.
};

/// For `Stream::begin_dispatch`.
std::int64_t work_per_token(const core::SideFormat& format, int heads);

/// After `Stream::begin_dispatch`. The jobs take the place of those of `call`.
void dispatch_write(Context& context, const core::WriteCall& call, const WriteJobs& jobs);

}  // namespace longfold::webgpu
