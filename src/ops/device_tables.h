// Page tables that a device keeps for a cache, so that it can take a decoding step without the host's planning.
//
// The host sets pages aside for a number of steps, and lists them in the device's memory. From a row's length alone,
// the device then knows where the next token goes, which pages its query sees, and whether a page ages. A step costs
// the host a few bytes for each row, and a captured step costs it nothing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "ops/backend.h"
#include "ops/row_state.h"

namespace longfold::core {

/// Sixteen bytes for the device's memory.
struct Patch {
  std::byte* target;
  std::array<std::byte, 16> bytes;
};

struct StepRow {
  RowState* state;
  std::int32_t steps_taken;  ///< Since the state was sent; fewer than a page's. A captured step ignores it.
  std::int32_t cold_pages;   ///< About how many the step reads, to share the work out by.
  std::int32_t exact_pages;
};

/// A full exact page, and the quantized one that it is encoded into.
struct Ageing {
  Location exact;
  Location cold;
};

/// One token for each row: it is stored, its query attends, and a page that is due then ages. The tensors lie on the
/// device. In both pools a page is the keys of all its heads and then their values.
struct StepCall {
  const PageFormat& exact;
  const PageFormat& cold;
  std::span<const StepRow> rows;
  const Tensor& queries;  ///< [rows, heads, key_dim]
  const Tensor& keys;     ///< [rows, kv_heads, key_dim], in the type of the exact pages, as are the values.
  const Tensor& values;
  const Tensor& out;  ///< Row-major, as is `lse`.
  const Tensor* lse;
  AttendCall scores;  ///< Without items.
  Buffer* fault_flag;
  std::span<const Ageing> ageings;  ///< Unless the step is being captured, and must find them by itself.
  /// Not empty if the step is being captured: the rows' states and the flag, which must live as long as the graph.
  std::span<const std::shared_ptr<Buffer>> kept;
};

class DeviceTables {
 public:
  DeviceTables() = default;
  DeviceTables(const DeviceTables&) = delete;
  DeviceTables& operator=(const DeviceTables&) = delete;
  virtual ~DeviceTables() = default;

  /// Working memory, which no `memory_limit` counts.
  virtual std::shared_ptr<Buffer> allocate_table(std::size_t bytes) = 0;
  virtual std::byte* address_of(Location location) const = 0;
  virtual void patch(std::span<const Patch> patches) = 0;

  /// Whether `step` has the fastest kernel for so many query heads on each KV head.
  virtual bool suits(const PageFormat& exact, const PageFormat& cold, int group, DType queries) const = 0;
  virtual void step(const StepCall& call) = 0;

  /// Whether this thread's work is being captured in a graph.
  virtual bool is_capturing() = 0;
  /// These three wait for all work on the device, since nothing tells where a graph is replayed. Under a
  /// capture the last does not wait, and the others throw.
  virtual void wait_for_replays() = 0;
  virtual std::int32_t read_after_replays(Location word) = 0;
  virtual void clear_after_replays(Location word) noexcept = 0;
};

}  // namespace longfold::core
