// The caller's pools and tables, as kernels read them. Every number in a table is checked before it is used.
#pragma once

#include "backends/cuda/attention/attend_params.h"
#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/warps.cuh"
#include "ops/paged_call.h"

namespace longfold::cuda {

/// In the caller's pools a head is its keys and then its values.
inline ListLayout pool_layout(const core::PageFormat& format, const Tensor& pool) {
  ListLayout layout{layout_of(format.keys), layout_of(format.values), 0};
  layout.values_offset = layout.keys.head_bytes;
  layout.keys.head_stride = layout.values.head_stride = pool.shape()[1] > 1 ? pool.strides()[1] : 0;
  layout.base = reinterpret_cast<std::uintptr_t>(address_of(pool));
  return layout;
}

struct PagedTables {
  /// A row's new tokens are at positions [begin, end), and from `first_token` on in a call's tensors.
  struct Row {
    int index;
    int first_token;
    int count;
    int begin;  ///< Both are zero unless the row has new tokens, and a length that fits them and the table.
    int end;
  };

  /// Both are null if the page or its slot is out of range.
  struct Page {
    std::byte* own;
    std::byte* exact_copy;  ///< Null if it has none.
  };

  PagedTables() = default;
  PagedTables(const core::PagedCall& call, std::int64_t call_tokens)
      : pages(address_of(call.batch.pages)),
        page_stride(call.batch.pages.strides()[0]),
        block_table(reinterpret_cast<const int*>(address_of(call.batch.block_table))),
        row_stride(call.batch.block_table.strides()[0]),
        lengths(reinterpret_cast<const int*>(address_of(call.batch.lengths))),
        starts(reinterpret_cast<const int*>(address_of(call.batch.query_starts))),
        page_count(call.pages()),
        slot_count(call.slots()),
        rows(call.rows()),
        row_pages(call.row_pages()),
        tokens(static_cast<int>(call_tokens)) {
    if (!call.batch.exact_pages) return;
    exact_pages = address_of(*call.batch.exact_pages);
    exact_stride = call.batch.exact_pages->strides()[0];
    slots = reinterpret_cast<const int*>(address_of(*call.batch.exact_slots));
  }

  /// The whole block calls this. Nothing else here may be used unless it holds.
  __device__ bool are_starts_in_order() const {
    bool holds = true;
    for (int i = threadIdx.x; i < rows; i += blockDim.x) {
      holds = holds && (i > 0 || starts[0] == 0) && starts[i] <= starts[i + 1] && starts[i + 1] <= tokens;
    }
    return __syncthreads_and(holds);
  }

  __device__ Row row(int index) const {
    const int first = starts[index];
    const int count = starts[index + 1] - first;
    const int length = lengths[index];
    const bool fits = count > 0 && length >= count && length <= row_pages * kPageTokens;
    return {index, first, count, fits ? length - count : 0, fits ? length : 0};
  }

  __device__ Page page(const Row& of_row, int column) const {
    const int number = block_table[of_row.index * row_stride + column];
    if (number < 0 || number >= page_count) return {};
    const int slot = slots != nullptr ? slots[number] : -1;
    if (slot < -1 || slot >= slot_count) return {};
    return {pages + number * page_stride, slot >= 0 ? exact_pages + slot * exact_stride : nullptr};
  }

  std::byte* pages;
  std::int64_t page_stride;
  std::byte* exact_pages = nullptr;
  std::int64_t exact_stride = 0;
  const int* slots = nullptr;
  const int* block_table;
  std::int64_t row_stride;
  const int* lengths;
  const int* starts;
  int page_count;
  int slot_count;
  int rows;
  int row_pages;
  int tokens;
};

}  // namespace longfold::cuda
