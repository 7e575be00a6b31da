// What the kernels that fill pages are told.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cuda/attention/page_layout.h"
#include "backends/cuda/runtime/call.h"

// NOLINTBEGIN(*-avoid-c-arrays): kernels index these.
namespace longfold::cuda {

/// Fills slots [slot, slot + count) of a page; a quantized side is always filled whole. One without tokens does
/// nothing.
struct Job {
  std::byte* page;
  const std::byte* sources[2];  ///< The first token, by side. Null keys make a page of bad tokens.
  int slot;
  int count;
};

/// How the tokens of one side get from their source to a page. An element beyond `range` makes its token bad.
struct Transfer {
  SideLayout source;
  SideLayout target;
  std::int64_t target_offset;  ///< In bytes from the start of the page.
  float range;
};

struct Write {
  Transfer sides[2];
  SideCodec codecs[2];
  int first_side;      ///< A block takes this side plus its third index.
  bool checks_values;  ///< Whether a bad value makes its key NaN, which exact pages have seen to already.
  int* fault_flag;     ///< May be null.
};

/// [tokens, heads, dim]
inline SideLayout layout_of(const View& tokens, int dim) {
  const auto size = static_cast<std::int64_t>(size_of(tokens.dtype));
  return {0, tokens.strides[1] * size, tokens.strides[0] * size, tokens.strides[2], dim, tokens.dtype, false};
}

/// The grid is [job, head, side].
void write_jobs(Call& call, const Write& write, std::span<const Job> jobs, dim3 blocks);
/// The same for jobs that will lie in the GPU's memory.
void write_listed(Call& call, const Write& write, const Job* jobs, dim3 blocks);

}  // namespace longfold::cuda
// NOLINTEND(*-avoid-c-arrays)
