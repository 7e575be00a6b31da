// The unit of work of attention on the CPU.
#pragma once

#include <array>
#include <cstdint>

#include "ops/backend.h"

namespace longfold::cpu {

/// The rows of a task are served in blocks of this many.
constexpr int kBlockRows = 4;

/// ggml's quantized types, q8_0 and q4_0: blocks of 32 elements with one scale.
enum class Blocks : std::uint8_t { kNone, kQ8, kQ4 };

/// What the keys and values of another engine may have, beyond a dense run's strides.
struct ForeignRows {
  Blocks keys = Blocks::kNone;  ///< A side with blocks has the type `kU8`, so that its strides count bytes.
  Blocks values = Blocks::kNone;
  /// The row at each position, if any; every span then lies at row zero. A mask hides the negative ones.
  const std::int32_t* indices = nullptr;
};

/// Some rows of one KV head, against the pages that start within `pages`. A row is a query and a head of the group:
/// row = query * group + head. All of them are served from one read of each page.
struct AttendTask {
  static constexpr int kMaxRows = 128;

  const core::AttendItem* item;
  int kv_head;
  std::int64_t first_row;
  int rows;
  core::KeyRange pages;
  int heads = 1;  ///< It may take several KV heads in turn, a page at a time.
  ForeignRows foreign{};

  AttendTask head(int index) const { return {item, kv_head + index, first_row, rows, pages, heads, foreign}; }
  std::array<std::int64_t, 2> query_and_head(int row, int group) const {
    return {(first_row + row) / group, kv_head * group + (first_row + row) % group};
  }
};

/// The softmax of some rows so far, in base 2: with weights 2^(score - top), their total and their sum of values.
struct Partial {
  static int stride(int value_dim) { return (value_dim + 15) / 16 * 16; }
  static std::size_t floats(int rows, int value_dim) { return std::size_t{1} * rows * (stride(value_dim) + 16); }

  Partial(float* memory, int rows, int value_dim)
      : sums(memory), tops(sums + std::ptrdiff_t{rows} * stride(value_dim)), totals(tops + rows) {}

  float* sums;  ///< [rows][stride]
  float* tops;
  float* totals;
};

/// These fill a `Partial` for each of the task's heads, `stride` floats apart: from pages, and from one dense run.
void attend_pages(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t stride);
void attend_dense(const core::AttendCall& call, const AttendTask& task, float* partials, std::size_t stride);
/// Writes the results of the task's rows from `count` partials that lie `stride` floats apart. It overwrites the first.
void merge_partials(const core::AttendCall& call, const AttendTask& task, float* partials, int count,
                    std::size_t stride);

/// The name of the one that the kernels run with.
const char* instruction_set();

}  // namespace longfold::cpu
