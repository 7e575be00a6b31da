// Append, attend and step on one layer, for a ragged batch of sequences. One sequence is a batch of one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "cache/device_row.h"

namespace longfold::core {

struct BatchMember {
  PageTable* table;
  std::int64_t tokens;
  std::unique_ptr<DeviceRow>* row;  ///< Null until a device keeps a copy of the table.

  DeviceRow& device_row(const Layer& layer) const {
    if (!*row) *row = std::make_unique<DeviceRow>(layer);
    return **row;
  }
  const PageTable& current_table() const {
    if (*row) (*row)->catch_up(*table);
    return *table;
  }
  /// Before the host changes the table. Room for replays is kept until the change cannot fail.
  void prepare_change() const {
    if (*row) (*row)->finish_calls(*table);
    current_table();
  }
};

/// `members` take consecutive rows of the tensors. Only `attend` may name a table twice, and it changes none.
struct LayerBatch {
  CacheState& cache;
  int layer;
  std::span<const BatchMember> members;
};

/// Refuses tokens beyond the limit of a sequence's length.
void require_room(std::string_view operation, const PageTable& table, std::int64_t tokens);

void append(const LayerBatch& batch, const Tensor& keys, const Tensor& values, std::span<const std::int64_t> token_ids);
Attention attend(const LayerBatch& batch, const Tensor& queries, const AttendOptions& options);
Attention step(const LayerBatch& batch, const Tensor& queries, const Tensor& keys, const Tensor& values,
               const ScoreOptions& options, std::span<const std::int64_t> token_ids);

}  // namespace longfold::core
