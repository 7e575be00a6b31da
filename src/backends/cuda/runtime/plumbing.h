// Kernels that serve tables and timings.
#pragma once

#include <cstddef>
#include <span>

#include "backends/cuda/runtime/call.h"
#include "ops/device_tables.h"

namespace longfold::cuda {

/// Copies from the host inside kernels' parameters, which needs neither pinned memory nor a wait, and keeps the copy
/// engines out of a chain of kernels. `target` is aligned to 16 bytes, and may be written up to a multiple of that.
void send_as_parameters(Call& call, std::span<const std::byte> bytes, std::byte* target);

/// Any kernel that is launched later may read the new bytes before it waits for earlier kernels.
void send_patches(Call& call, std::span<const core::Patch> patches);

/// Holds back later work until the word, in mapped host memory, is not zero, or for a fifth of a second.
void hold_stream(Call& call, const volatile int* word);

/// See `core::SumCall`.
void add_words(Call& call, const std::byte* words, std::size_t bytes, std::byte* sum);

}  // namespace longfold::cuda
