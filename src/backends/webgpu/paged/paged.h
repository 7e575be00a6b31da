// The paged operations. The shaders under wgsl/paged turn the caller's tables into the lists that the host makes for a
// cache, and from there on both take the same way.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "backends/webgpu/runtime/context.h"
#include "ops/paged_call.h"

namespace longfold::webgpu {

class PagedOperations final : public core::PagedBackend {
 public:
  explicit PagedOperations(Context& context) : context_(context) {}

  std::size_t head_bytes(const core::PageFormat& format) const override;
  std::size_t workspace_bytes(const core::PagedFormat& format, const PagedCapacity& capacity) const override;
  std::string_view kernel(const core::PagedFormat& format, int heads, std::int64_t queries, DType dtype) const override;

  void store(const core::PagedCall& call, const Tensor& keys, const Tensor& values) override;
  void encode(const core::PagedCall& call) override;
  void attend(const core::PagedAttendCall& call) override;

 private:
  Context& context_;
};

/// One of the caller's pools.
struct Pool {
  const Tensor* tensor = nullptr;  ///< Null if the batch has no such pool.
  core::PageFormat format{};       ///< With the pool's stride between heads.

  WGPUBuffer buffer() const { return handle_of(tensor->buffer().get()); }
};

/// What the shaders under wgsl/paged share.
class BatchPlanner {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kCold = 0;
  static constexpr int kExact = 1;
  /// What a plan begins with: the tables of both sides' rotations.
  static constexpr std::size_t kRotationEntries = 2 * RotationTables::kMaxEntries;

  /// `Batch` in paged/batch.wgsl.
  struct Params {
    std::array<TableEntry, 2> pools;
    std::uint32_t block_table, lengths, query_starts, exact_slots, table_stride, rows, row_pages, pages, slots;
    std::uint32_t is_quantized, tokens, plan_start, first_copied, copied_count;
    std::array<std::uint32_t, 2> unused;
  };

  /// The plan begins `plan_start` entries into its buffer. A format that is not quantized has only the exact pool.
  BatchPlanner(Context& context, const core::PagedCall& call, std::int64_t tokens, WGPUBuffer plan,
               std::uint32_t plan_start);

  const Pool& pool(int index) const { return pools_.at(index); }
  const RotationTables& rotation(core::Side side) const { return rotations_.at(static_cast<std::size_t>(side)); }

  /// `params.batch` is filled in here.
  template <typename ShaderParams>
  void dispatch(std::string_view shader, ShaderParams params, std::array<std::size_t, 2> workgroups = {1, 1},
                const std::optional<Tensor>& sinks = std::nullopt) const {
    params.batch = batch_;
    params.batch.first_copied = context_.stream.begin_dispatch(lists_.size()).add(lists_);
    context_.stream.dispatch(params, {pipeline(shader), buffers(sinks), workgroups});
  }

 private:
  const Pipeline& pipeline(std::string_view shader) const;
  std::vector<WGPUBuffer> buffers(const std::optional<Tensor>& sinks) const;

  Context& context_;
  const PagedBatch& tables_;
  WGPUBuffer plan_;
  std::array<Pool, 2> pools_;
  std::vector<TableEntry> lists_;
  std::array<RotationTables, 2> rotations_;
  Params batch_{};
};

struct NamedTensor {
  std::string_view name;
  std::optional<Tensor> tensor;
};

/// A dispatch that writes a buffer may not bind it a second time.
void require_apart(std::string_view operation, const NamedTensor& written, std::initializer_list<NamedTensor> others);

}  // namespace longfold::webgpu
